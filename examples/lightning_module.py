"""Lightning in a swarm. Start a coordinator, then run this on each machine:

swarmpulse coordinator --config examples/run.toml
python examples/lightning_module.py --initial_peers ADDR
"""

import argparse
from pathlib import Path

import lightning
import torch

import swarmpulse

parser = argparse.ArgumentParser()
parser.add_argument("--initial_peers", nargs="+", required=True)
parser.add_argument("--host_maddrs", nargs="+")
parser.add_argument("--checkpoint", type=Path, default=Path("swarmpulse.ckpt"))
args = parser.parse_args()


class Distance(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Sequential(torch.nn.Linear(2, 64), torch.nn.Tanh(), torch.nn.Linear(64, 1))

    def training_step(self, points, _):
        return torch.nn.functional.mse_loss(self.net(points), points.norm(dim=1, keepdim=True))

    def validation_step(self, points, index):
        self.log("val_loss", self.training_step(points, index))

    def configure_optimizers(self):
        # Return your own optimizer to report and obey without averaging.
        return peer.optimizer(self, lambda params: torch.optim.Adam(params, lr=0.02))


with swarmpulse.join(args.initial_peers, host_maddrs=args.host_maddrs) as peer:
    swarmpulse.set_random_seed(peer.seed)
    train, validation = (torch.utils.data.DataLoader(torch.randn(size, 2), batch_size=32) for size in (2048, 256))
    callbacks = [swarmpulse.LightningCallback(peer, checkpoint_path=args.checkpoint), swarmpulse.TimeCallback()]
    trainer = lightning.Trainer(max_epochs=-1, callbacks=callbacks)
    trainer.fit(Distance(), train, validation, ckpt_path=args.checkpoint if args.checkpoint.exists() else None)
raise SystemExit(peer.exit_code)
