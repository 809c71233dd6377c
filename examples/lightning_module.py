"""Lightning in a swarm. Start its coordinator, then a peer on each machine:

python examples/lightning_module.py --coordinate
python examples/lightning_module.py --initial_peers ADDR
"""

import argparse
from pathlib import Path

import lightning
import torch

import swarmpulse

parser = argparse.ArgumentParser()
role = parser.add_mutually_exclusive_group(required=True)
role.add_argument("--coordinate", action="store_true")
role.add_argument("--initial_peers", nargs="+")
parser.add_argument("--max_steps", type=int, default=200, help="with --coordinate")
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
        return peer.optimizer(self)


if args.coordinate:
    task = {"target_batch_size": 256, "optimizer": {"learning_rate": 0.02}}
    options = {"max_steps": args.max_steps, "host_maddrs": args.host_maddrs, "report_period": 2, "refresh_period": 1}
    with swarmpulse.coordinate("lightning-module", model=Distance(), task=task, **options) as coordinator:
        coordinator.wait()
    raise SystemExit(coordinator.exit_code)

with swarmpulse.join(args.initial_peers, host_maddrs=args.host_maddrs) as peer:
    swarmpulse.set_random_seed(peer.seed)
    train, validation = (torch.utils.data.DataLoader(torch.randn(size, 2), batch_size=32) for size in (2048, 256))
    callbacks = [swarmpulse.LightningCallback(peer, checkpoint_path=args.checkpoint), swarmpulse.TimeCallback()]
    trainer = lightning.Trainer(max_epochs=-1, callbacks=callbacks)
    trainer.fit(Distance(), train, validation, ckpt_path=args.checkpoint if args.checkpoint.exists() else None)
raise SystemExit(peer.exit_code)
