"""A small convolutional classifier in a swarm, with its accuracy on the dashboard. Start its coordinator, then peers:

python examples/image_classifier.py --coordinate
python examples/image_classifier.py --initial_peers ADDR
"""

import argparse

import torch
from torch import nn

import swarmpulse

parser = argparse.ArgumentParser()
role = parser.add_mutually_exclusive_group(required=True)
role.add_argument("--coordinate", action="store_true")
role.add_argument("--initial_peers", nargs="+")
parser.add_argument("--max_steps", type=int, default=200, help="with --coordinate")
parser.add_argument("--host_maddrs", nargs="+")
parser.add_argument("--name")
parser.add_argument("--output", default="classifier.pt")
args = parser.parse_args()

BATCH_SIZE = 32
EVALUATE_EVERY = 10
SIDE = 16


def draw(count, generator):
    """Noisy pictures of a disc, a ring, a square or a cross. Put your own DataLoader in its place."""
    labels = torch.randint(4, [count], generator=generator)
    across, down = torch.linspace(-1, 1, SIDE).view(1, 1, -1), torch.linspace(-1, 1, SIDE).view(1, -1, 1)
    shift = 0.6 * torch.rand(2, count, 1, 1, generator=generator) - 0.3
    x, y = (across - shift[0]).abs(), (down - shift[1]).abs()
    radius = x.hypot(y)
    shapes = torch.stack([radius < 0.5, (radius - 0.5).abs() < 0.12, x.maximum(y) < 0.55, x.minimum(y) < 0.12])
    noise = 0.5 * torch.randn(count, SIDE, SIDE, generator=generator)
    return (shapes[labels, torch.arange(count)] + noise).unsqueeze(1), labels


def block(inputs, outputs):
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU(), nn.MaxPool2d(2))


model = nn.Sequential(block(1, 16), block(16, 32), nn.Flatten(), nn.Linear(32 * (SIDE // 4) ** 2, 4))

if args.coordinate:
    task = {"target_batch_size": 128, "optimizer": {"learning_rate": 0.003}}
    options = {"max_steps": args.max_steps, "host_maddrs": args.host_maddrs, "report_period": 2, "refresh_period": 1}
    with swarmpulse.coordinate(
        "shapes", model=model, task=task, alert="accuracy < 0.5 for 1m", **options
    ) as coordinator:
        coordinator.wait()
    raise SystemExit(coordinator.exit_code)

device = "cuda" if torch.cuda.is_available() else "cpu"
model.to(device)
test_images, test_labels = (each.to(device) for each in draw(512, torch.Generator().manual_seed(0)))


@torch.no_grad()
def evaluate(peer):
    scores = model.eval()(test_images)
    model.train()
    peer.report_evaluation(nn.functional.cross_entropy(scores, test_labels), samples=len(test_labels))
    peer.report_metrics({"accuracy": (scores.argmax(dim=1) == test_labels).float().mean()})


with swarmpulse.join(args.initial_peers, host_maddrs=args.host_maddrs, name=args.name) as peer:
    generator = torch.Generator().manual_seed(peer.seed)
    optimizer = peer.optimizer(model, batch_size_per_step=BATCH_SIZE)
    next_evaluation = 0
    while not peer.should_stop():
        if peer.should_checkpoint():
            torch.save(model.state_dict(), args.output)
        if optimizer.local_epoch >= next_evaluation:
            evaluate(peer)
            next_evaluation = optimizer.local_epoch + EVALUATE_EVERY
        images, labels = draw(BATCH_SIZE, generator)
        loss = nn.functional.cross_entropy(model(images.to(device)), labels.to(device))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        peer.report(step=optimizer.local_epoch, loss=loss, samples=BATCH_SIZE)
    if peer.should_save:
        evaluate(peer)
        torch.save(model.state_dict(), args.output)
raise SystemExit(peer.exit_code)
