"""The shape of a simulated run, drawn from its seed."""

import math
import random
from dataclasses import dataclass, replace

_MEGABIT = 125_000
TINY_MODEL = {"model_type": "gpt2", "n_layer": 1, "n_embd": 16, "n_head": 1, "n_positions": 16}


@dataclass(frozen=True)
class Plan:
    """`spread` is the fastest peer's speed over the slowest's. A `dealt` run trains the task's model, with checks."""

    seed: int = 0
    step_time: float = 60.0
    peers: int = 3
    spread: float = 1.0
    dealt: bool = False
    standby: bool = False
    step_samples: int = 48
    batches_a_step: int = 4
    report_period: float = 10.0
    public_share: float = 0.0
    bursts: int = 0
    calm_steps: int = 4

    @classmethod
    def drawn(cls, seed, **fixed):
        """Very short and very long steps cost the most to simulate, so those runs are smaller."""
        rng = random.Random(f"plan {seed}")
        step_time = fixed.get("step_time") or _log_uniform(rng, 1, 3600 if rng.random() < 0.15 else 120)
        peers = fixed.get("peers") or int(_log_uniform(rng, 1, 9 if 10 < step_time < 120 else 5))
        spread = rng.choice([1, 3, 10, 100, 1000]) if peers > 1 else 1
        plan = cls(
            seed=seed,
            step_time=round(step_time, 1),
            peers=peers,
            spread=spread,
            dealt=rng.random() < (0.5 if step_time > 5 else 0.2),
            standby=rng.random() < 0.4,
            step_samples=max(rng.choice([16, 32]) * peers, spread // 2),
            batches_a_step=rng.choice([2, 4]),
            report_period=round(min(max(10, step_time / 12), 120)),
            public_share=rng.choice([0, 0, 0.3]),
            bursts=4 if 5 < step_time < 120 else 2,
            calm_steps=2,
        )
        return replace(plan, **fixed)

    @property
    def slack(self):
        return min(max(0.1, self.step_time / 20), 2.0 if self.step_time > 200 else 1.0)

    @property
    def task(self):
        task = {"target_batch_size": self.step_samples, "optimizer": {"learning_rate": 0.002}}
        model = {"config": TINY_MODEL | dict.fromkeys(["attn_pdrop", "embd_pdrop", "resid_pdrop"], 0.0)}
        return task | {"model": model, "sequence_length": 16} if self.dealt else task

    def peer_machines(self):
        """For each peer, its batch size and the keywords of its `Machine`. The first is the fastest."""
        rng = random.Random(f"machines {self.seed}")
        speeds = [self.spread ** -(number / max(1, self.peers - 1)) for number in range(self.peers)]
        for speed in speeds:
            samples = self.step_samples * speed / sum(speeds)
            batch_size = max(1 if self.dealt else 2, round(samples / self.batches_a_step))  # batch norm needs two
            up = _log_uniform(rng, 0.5, 50) * _MEGABIT
            link = {"up": up, "down": 5 * up, "latency": _log_uniform(rng, 0.005, 0.1)}
            batch_time = self.step_time * batch_size / samples
            yield batch_size, link | {"batch_time": batch_time, "public": rng.random() < self.public_share}


def _log_uniform(rng, low, high):
    return math.exp(rng.uniform(math.log(low), math.log(high)))
