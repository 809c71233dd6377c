"""Fills a state folder with a long, simulated run, to look at the dashboard and to time it.

python benchmarks/made_up_run.py DIR [--peers 10000] [--days 30]
"""

import argparse
import math
import random
import time
from contextlib import closing
from pathlib import Path

from swarmpulse.peers.coordinator.store.database import Database
from swarmpulse.peers.coordinator.store.history_store import HistoryStore
from swarmpulse.schemas.decision import Decision
from swarmpulse.schemas.history import Event, Point
from swarmpulse.schemas.report import Averaging, Evaluation, LocalMetrics, Report
from swarmpulse.schemas.spec import RunSpec
from swarmpulse.schemas.status import RunStatus
from swarmpulse.swarm.metrics.ledger import Ledger
from swarmpulse.swarm.protocol.addresses import join_line
from swarmpulse.swarm.protocol.identity import peer_id_of
from swarmpulse.swarm.runtime.state_folder import StateFolder

DAY = 86400
DEVICES = {"NVIDIA RTX 4090": 9, "NVIDIA RTX 3080": 4, "NVIDIA RTX 3060": 2, "Tesla T4": 1.4, "mps": 0.8, "cpu": 0.2}
WORDS = ["otter", "heron", "lynx", "kestrel", "marmot", "gecko", "ibis", "tapir", "écureuil", "狐", "сова", "غزال"]
PAUSE = (0.44, 0.46)  # shares of the run so far


def make_run(folder: Path, peers: int, days: float, period: float = 5.0) -> None:
    rng, now = random.Random(1), time.time()
    start, owner = now - days * DAY, peer_id_of(rng.randbytes(32))
    folder.mkdir(parents=True)
    StateFolder(folder).remember(join_line=join_line([f"/ip4/203.0.113.5/tcp/31337/p2p/{owner}"]))
    with closing(Database(folder)) as database:
        history_store, points = HistoryStore(database), history(rng, start, now, peers, period)
        for first in range(0, len(points), 20_000):
            history_store.add_points(points[first : first + 20_000])
        last = points[-1]
        targets = {"max_steps": 10_000 * math.ceil(1.4 * last.step / 10_000), "time_limit": 1.8 * days * DAY}
        spec = RunSpec(run_id="simulated-run", instance="0" * 16, revision=1, started_at=start, **targets)
        database.add_spec(spec)
        common = {"instance": spec.instance, "revision": 1, "signer": owner, "cause": "organiser"}
        decisions = [("pause", PAUSE[0], "new data"), ("resume", PAUSE[1], "go on"), ("checkpoint", 0.8, "release")]
        database.add_decisions(
            Decision(number=number, action=action, reason=reason, issued_at=start + share * days * DAY, **common)
            for number, (action, share, reason) in enumerate(decisions, 1)
        )
        ledger, launches, now = Ledger(), [], time.time()
        for number in range(peers):
            report = peer_report(rng, number, number < last.active_peers, last, now, days)
            launches.append(ledger.record(peer_id_of(rng.randbytes(32)), report, now, watching=False))
        rejected = {"bad_signature": 212, "expired": 37, "non_finite": 4}
        database.save_turn(launches, RunStatus(run_id=spec.run_id, rejected=rejected, updated_at=now))
        deeds = [("joined", "joined"), ("left", "left"), ("joined", "came back"), ("lost", "stopped reporting")]
        history_store.add_events(
            [
                Event(time=now - 97 * age, kind=kind, text=f"{rng.choice(launches).report.name} {deed}")
                for age, (kind, deed) in reversed(list(enumerate(deeds * 5)))
            ]
        )


def history(rng: random.Random, start: float, end: float, peers: int, period: float) -> list[Point]:
    points, samples, wobble = [], 0.0, 0.0
    for turn in range(int((end - start) / period)):
        at = start + turn * period
        share = (at - start) / (end - start)
        active = max(1, round(peers * (0.1 + 0.5 * share**0.6) * (1 + 0.1 * math.sin(2 * math.pi * at / DAY))))
        speed = None if PAUSE[0] < share < PAUSE[1] else 2.9 * active * rng.uniform(0.98, 1.02)
        samples += period * (speed or 0)
        step = int(samples / (40 * peers))
        trend, wobble = 2.3 + 5 / (1 + step / 900) ** 0.6, 0.999 * wobble + rng.gauss(0, 0.001)
        spike = 1.6 * math.exp(-(share - 0.63) * 400) if share > 0.63 else 0
        evaluation = 2.42 + 5 / (1 + step // 250 * 250 / 900) ** 0.6
        rates, totals = (speed, speed and 512 * speed), (int(samples), 512 * int(samples))
        points.append(Point(at, step, trend + wobble + spike, evaluation, *rates, active, *totals))
    return points


def peer_report(rng: random.Random, number: int, active: bool, last: Point, now: float, days: float) -> Report:
    device = rng.choice(list(DEVICES))
    speed = DEVICES[device] * rng.uniform(0.8, 1.2)
    samples = int(speed * days * DAY * rng.uniform(0.01, 0.9))
    metrics = LocalMetrics(
        step=last.step, samples_per_second=speed, samples_accumulated=32, loss=rng.gauss(last.loss, 0.03), mini_steps=1
    )
    return Report(
        launch=rng.randbytes(8).hex(),
        sequence=1,
        sent_at=now - (rng.uniform(3, 10) if active else rng.uniform(0.05, days / 8) * DAY),
        period=10.0,
        state="training" if active else "left",
        name=f"{rng.choice(WORDS)}-{number}",
        device=device,
        averaging=Averaging(failing=rng.random() < 0.03),
        metrics=metrics,
        evaluation=Evaluation(step=last.step, loss=last.eval_loss),
        samples_total=samples,
        tokens_total=512 * samples,
        steps_per_second=2.9 * last.active_peers * last.step / last.samples_total,
        tokens_per_second=512 * speed,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--peers", type=int, default=10_000)
    parser.add_argument("--days", type=float, default=30)
    args = parser.parse_args()
    make_run(args.folder, args.peers, args.days)
