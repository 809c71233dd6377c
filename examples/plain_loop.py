"""A plain PyTorch loop in a swarm. Start its coordinator, then a peer on each machine with the address it prints:

python examples/plain_loop.py --coordinate
python examples/plain_loop.py --initial_peers ADDR
"""

import argparse

import torch

import swarmpulse

parser = argparse.ArgumentParser()
role = parser.add_mutually_exclusive_group(required=True)
role.add_argument("--coordinate", action="store_true")
role.add_argument("--initial_peers", nargs="+")
parser.add_argument("--max_steps", type=int, default=200, help="with --coordinate")
parser.add_argument("--host_maddrs", nargs="+")
parser.add_argument("--name")
parser.add_argument("--output", default="model.pt")
args = parser.parse_args()

BATCH_SIZE = 32
model = torch.nn.Sequential(torch.nn.Linear(2, 64), torch.nn.Tanh(), torch.nn.Linear(64, 1))

if args.coordinate:
    task = {"target_batch_size": 256, "optimizer": {"learning_rate": 0.02}}
    options = {"max_steps": args.max_steps, "host_maddrs": args.host_maddrs, "report_period": 2, "refresh_period": 1}
    with swarmpulse.coordinate("plain-loop", model=model, task=task, **options) as coordinator:
        coordinator.wait()
    raise SystemExit(coordinator.exit_code)

with swarmpulse.join(args.initial_peers, host_maddrs=args.host_maddrs, name=args.name) as peer:
    # To report without averaging weights, keep your own optimizer and count your own steps.
    optimizer = peer.optimizer(model, batch_size_per_step=BATCH_SIZE)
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
