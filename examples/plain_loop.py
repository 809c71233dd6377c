"""A plain PyTorch loop in a swarm. Start a coordinator, then run this on each machine with the address it prints:

swarmpulse coordinator --config examples/run.toml
python examples/plain_loop.py --initial_peers ADDR
"""

import argparse

import torch

import swarmpulse

parser = argparse.ArgumentParser()
parser.add_argument("--initial_peers", nargs="+", required=True)
parser.add_argument("--host_maddrs", nargs="+")
parser.add_argument("--name")
parser.add_argument("--output", default="model.pt")
args = parser.parse_args()

BATCH_SIZE = 32
model = torch.nn.Sequential(torch.nn.Linear(2, 64), torch.nn.Tanh(), torch.nn.Linear(64, 1))

with swarmpulse.join(args.initial_peers, host_maddrs=args.host_maddrs, name=args.name) as peer:
    # To report without averaging weights, keep your own optimizer and count your own steps.
    optimizer = peer.optimizer(model, lambda params: torch.optim.Adam(params, lr=0.02), batch_size_per_step=BATCH_SIZE)
    while not peer.should_stop():
        if peer.should_checkpoint():  # the organiser asks for one
            torch.save(model.state_dict(), args.output)
        points = torch.randn(BATCH_SIZE, 2)
        loss = torch.nn.functional.mse_loss(model(points), points.norm(dim=1, keepdim=True))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        peer.report(step=optimizer.local_epoch, loss=loss, samples=BATCH_SIZE)
    if peer.should_save:
        torch.save(model.state_dict(), args.output)
raise SystemExit(peer.exit_code)
