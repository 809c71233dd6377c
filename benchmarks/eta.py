"""Seeded runs with a simulated clock, through the product's meter, ledger, figures and ETA."""

import random
from collections.abc import Iterator
from dataclasses import dataclass, field
from statistics import mean, median

from swarmpulse.schemas.decision import Decision
from swarmpulse.schemas.report import RUN_PAUSED, Report
from swarmpulse.schemas.spec import RunSpec
from swarmpulse.schemas.status import RunStatus
from swarmpulse.swarm.control.orders import Orders
from swarmpulse.swarm.metrics.forecast import Forecast
from swarmpulse.swarm.metrics.ledger import Ledger
from swarmpulse.swarm.metrics.meter import Meter
from swarmpulse.swarm.metrics.progress import aggregate, with_orders
from swarmpulse.swarm.protocol.identity import peer_id_of

TRACES = ("steady", "capacity doubles", "half leave", "heavy churn", "a pause", "long averaging gaps")
PEERS, STEPS, GLOBAL_BATCH, BATCH = 12, 150, 2400, 16
CHANGE_AT, PAUSE, SETTLING = 900, 600, 60


@dataclass
class Worker:
    id: str
    speed: float
    meter: Meter = field(default_factory=Meter)
    unfinished: float = 0.0


def new_worker(rng: random.Random) -> Worker:
    return Worker(peer_id_of(rng.randbytes(32)), rng.lognormvariate(2.2, 0.5))


def change(trace: str, workers: list[Worker], second: int, rng: random.Random) -> None:
    if trace == "capacity doubles" and second == CHANGE_AT:
        workers += [Worker(peer_id_of(rng.randbytes(32)), each.speed) for each in workers]
    elif trace == "half leave" and second == CHANGE_AT:
        del workers[PEERS // 2 :]
    elif trace == "heavy churn":  # a peer stays for five minutes on average, and leaves without a goodbye
        workers[:] = workers[:2] + [each for each in workers[2:] if rng.random() > 1 / 300]
        workers += [new_worker(rng)] * (rng.random() < (PEERS - 2) / 300)


def simulate(trace: str, target: dict[str, int], seed: int) -> Iterator[RunStatus]:
    """A status every five seconds, until the last step."""
    rng, ledger, forecast = random.Random(seed), Ledger(), Forecast()
    spec = RunSpec(run_id="eta", instance="0" * 16, revision=1, started_at=0.0, **target)
    workers, status = [new_worker(rng) for _ in range(PEERS)], RunStatus(run_id="eta", updated_at=0.0)
    pause = {"signer": workers[0].id, "action": "pause", "cause": "organiser", "reason": "", "issued_at": 0.0}
    while_paused = Orders(spec).with_decisions([Decision(instance=spec.instance, revision=1, number=1, **pause)])
    step = gathered = averaging_until = 0
    for second in range(1, 10**5):
        now, paused = float(second), trace == "a pause" and CHANGE_AT <= second < CHANGE_AT + PAUSE
        change(trace, workers, second, rng)
        if second == averaging_until:
            step, gathered = step + 1, 0
        if step == STEPS:
            return
        for worker in workers:
            if paused:
                worker.meter.forget_pace()
            elif second >= averaging_until:
                batches, worker.unfinished = divmod(worker.unfinished + worker.speed * rng.uniform(0.8, 1.2), BATCH)
                if batches:
                    worker.meter.add(step, 3.0, BATCH * int(batches), None, now)
                    gathered += BATCH * int(batches)
            if (second + ord(worker.id[-1])) % 10 == 0:
                ledger.record(worker.id, report(worker.meter, paused, now), now, watching=True)
        if gathered >= GLOBAL_BATCH and second >= averaging_until:
            averaging_until = second + (rng.randint(60, 120) if trace == "long averaging gaps" else rng.randint(2, 4))
        if second % 5 == 0:
            orders = while_paused if paused else Orders(spec)
            yield (status := with_orders(forecast.add_to(aggregate(ledger, status, orders, now), orders), orders, now))


def report(meter: Meter, paused: bool, now: float) -> Report:
    state = {"state": "paused", "pause_reason": RUN_PAUSED} if paused else {"state": "training"}
    figures = {"metrics": meter.metrics(now), "steps_per_second": meter.steps.per_second(now)}
    return Report(
        launch="0" * 16,
        sequence=int(now),
        sent_at=now,
        period=10.0,
        samples_total=meter.samples_total,
        **state,
        **figures,
    )


def score(trace: str, seeds: int) -> dict[str, float]:
    """Each seed runs once to a number of steps and once to a number of samples. A missing ETA is an error of 100%."""
    changes = {"capacity doubles": CHANGE_AT, "half leave": CHANGE_AT, "a pause": CHANGE_AT + PAUSE}
    ours, usual, inside, widths = [], [], [], []
    for seed in range(seeds):
        for target in {"max_steps": STEPS}, {"max_samples": STEPS * GLOBAL_BATCH}:
            statuses = [each for each in simulate(trace, target, seed) if (each.progress or 0) < 1]
            finish = statuses[-1].updated_at + 2.5
            for status in statuses:
                now, truth = status.updated_at, finish - status.updated_at
                if now >= changes.get(trace, 0) + SETTLING and truth >= SETTLING:
                    low, high = status.eta_range or (0, 0)
                    ours.append(abs((status.eta_seconds or 0) / truth - 1))
                    usual.append(abs(now * (1 / status.progress - 1) / truth - 1) if status.progress else 1.0)
                    inside.append(low <= truth <= high)
                    widths.append((high - low) / truth)
    return {"ours": median(ours), "usual": median(usual), "in_range": mean(inside), "width": median(widths)}


def measure(seeds: int, traces: tuple[str, ...] = TRACES) -> dict[str, dict[str, float]]:
    return {trace: score(trace, seeds) for trace in traces}
