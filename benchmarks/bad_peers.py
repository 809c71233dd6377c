"""What a third of bad peers do to a model, simulated with the product's own updates, checks and steps.

python benchmarks/bad_peers.py {kinds,honest} [--defences NAME...] [--jobs N] [--tiny]

`kinds` has six peers of one speed fine-tune the small Llama of recipe.py, two of them badly. A peer that alters its
update first does the work, so that its witnesses are true. `honest` has eight good ones train it from scratch, with
speeds 100 times apart and half of them in bfloat16. The coordinator recomputes two sequences a step, which is a fifth
of what one of six peers computes.
"""

import argparse
import copy
import json
import multiprocessing
import random
import tempfile
from collections import Counter, deque
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import mean

import torch
import transformers
from recipe import SEEDS, corpus, llama_that_knows_english, small_llama

from swarmpulse.peers.training.objectives.sft import NextToken
from swarmpulse.peers.training.objectives.token_rows import pack_rows
from swarmpulse.peers.training.objectives.witness import InputGradients
from swarmpulse.peers.training.recomputation import Recomputation
from swarmpulse.schemas.chain import Corpus, Start
from swarmpulse.schemas.spec import RunSpec
from swarmpulse.schemas.task import OptimizerChoice, Task
from swarmpulse.swarm.protocol.identity import Identity
from swarmpulse.swarm.protocol.records import Rejected
from swarmpulse.swarm.rounds.chain.chain import Chain, begin_chain, describe_model
from swarmpulse.swarm.rounds.chain.files import blobs_in
from swarmpulse.swarm.rounds.chain.tensors import Named, split_model
from swarmpulse.swarm.rounds.checks.candidates import Candidates
from swarmpulse.swarm.rounds.checks.clipping import MAX_BATCHES
from swarmpulse.swarm.rounds.checks.trust import Trust, newcomer_share
from swarmpulse.swarm.rounds.codecs import update_codec
from swarmpulse.swarm.rounds.codecs.top_k import Entries
from swarmpulse.swarm.rounds.coordinator.open_step import Arrival, OpenStep
from swarmpulse.swarm.rounds.dealing.dealer import locate
from swarmpulse.swarm.rounds.optimizers.step_rule import StepRule
from swarmpulse.swarm.rounds.peer.error_buffer import ErrorBuffer
from swarmpulse.swarm.rounds.updates import Update, pack_update

BATCH, LENGTH, PER_SHARD, SHARDS = 64, 32, 1024, 64
CHECKS_A_STEP = 2
STALE_SHARE = 0.25
SESSION = "0" * 16
FLIPS = {"flipped": -1.0, "flipped, 1000 times": -1e3, "flipped, a thousandth": -1e-3, "honest at first": -1.0}
KINDS = [*FLIPS, "noise", "zeros", "another's update", "its last update", "other data", "inflated counts"]
DEFENCES = ["checks", "screens alone", "clipping", "median", "none"]


@dataclass(frozen=True)
class Trial:
    steps: int
    fine_tunes: bool
    seed: int = 1
    defence: str = "checks"
    kind: str | None = None
    speeds: tuple[float, ...] = (1,) * 4
    bad: int = 0
    mixed_precision: bool = False

    @property
    def bad_from(self) -> int:
        return self.steps // 2 if self.kind == "honest at first" else 0


class Ours:
    """The coordinator's rules."""

    def __init__(self, chain: Chain, spec: RunSpec, folder: Path, trial: Trial) -> None:
        self.trust = Trust(recomputes=trial.defence == "checks")
        self._chain = chain
        self._candidates = Candidates(self.trust, random.Random(trial.seed)) if self.trust.recomputes else None
        self._step = OpenStep(chain, spec.task, SESSION, self.trust, self._candidates)
        self._recomputation = Recomputation(spec, folder, small_llama())

    def add(self, peer: Identity, update: Update) -> int:
        try:
            arrival = Arrival(pack_update(update, peer, SESSION), self._chain.head.step, others_work=True)
            return self._step.add(arrival).counted
        except Rejected:
            return 0

    def close(self, owner: Identity) -> None:
        self._step.close(owner, 0.0)
        for _ in range(CHECKS_A_STEP):
            sample = self._candidates and self._candidates.take(self._chain.head.step)
            if sample and (check := self._recomputation.check(sample, self._chain.head)):
                self.trust.checked(sample.peer, check)


class Baseline:
    """The same optimizer, with other ways to merge updates."""

    trust = None

    def __init__(self, chain: Chain, spec: RunSpec, folder: Path, trial: Trial) -> None:
        self._chain = chain
        self._defence = trial.defence
        self._rule = StepRule(chain.info.parameters, spec.task.optimizer)
        self._means: list[torch.Tensor] = []

    def add(self, peer: Identity, update: Update) -> int:
        blocks = self._rule.decode(update.gradients)
        if self._defence == "median":
            self._means.append(torch.zeros_like(self._chain.vector))
            for block in blocks:
                block.add_to([self._means[-1]], 1 / update.samples)
            return min(update.samples, BATCH // 6 + 1)  # every peer has one vote
        counted = min(update.samples, MAX_BATCHES * BATCH) if self._defence == "clipping" else update.samples
        self._add(peer.id if self._defence == "clipping" else None, blocks, update.samples, counted)
        return counted

    def close(self, owner: Identity) -> None:
        if self._means:
            median = torch.stack(self._means).quantile(0.5, dim=0)
            self._add(None, [Entries(torch.arange(len(median)), median)], 1, 1)
            self._means = []
        chain = self._chain
        chain.close_step(owner, self._rule.close_step(chain.vector, chain.head.step), torch.zeros(0), {}, 0.0)

    def _add(self, voter: str | None, blocks: list[Entries], samples: int, counted: int) -> None:
        self._rule.clipper.forget([""])  # so that one without a voter is not clipped
        self._rule.add(voter or "", blocks, samples, counted)


class Swarm:
    """All peers compute on one model, each with its own error buffer."""

    def __init__(self, trial: Trial, folder: Path) -> None:
        torch.manual_seed(trial.seed)
        self.trial = trial
        self.rng = random.Random(trial.seed)
        self.model = copy.deepcopy(llama_that_knows_english()) if trial.fine_tunes else small_llama()
        torch.manual_seed(trial.seed)
        self.inputs = InputGradients(self.model)
        train, self.held_out = corpus(None, LENGTH)
        self.rows = train[torch.randperm(len(train))][: SHARDS * PER_SHARD].int().numpy()
        self.owner = Identity()
        self.spec = self._begin(folder)
        self.chain = Chain.load(folder)
        self.published = deque([(self.chain.link, self.chain.vector.clone())], maxlen=2)
        self.peers = [Identity() for _ in range(len(trial.speeds) + trial.bad)]
        codec = update_codec([Named([name], each).describe() for name, each in self.model.named_parameters()])
        self.buffers = [ErrorBuffer(list(self.model.parameters()), codec) for _ in self.peers]
        self.last_updates: dict[int, Update] = {}
        self.position = 0

    def _begin(self, folder: Path) -> RunSpec:
        trial, store = self.trial, blobs_in(folder)
        shards = b"".join(bytes.fromhex(store.put(pack_rows(each))) for each in self.rows.reshape(SHARDS, -1, LENGTH))
        listed = Corpus(sequences=len(self.rows), per_shard=PER_SHARD, shards=store.put_payload(shards), longest=LENGTH)
        start = Start(corpus=listed)
        parts = split_model(self.model, self.model.parameters())
        info = describe_model(store, parts, {}, "0" * 64).model_copy(update={"start": start})
        begin_chain(folder, self.owner, SESSION, parts, info, 0.0)
        optimizer = OptimizerChoice(
            learning_rate=3e-3, schedule="cosine", warmup_steps=trial.steps // 10, total_steps=trial.steps
        )
        task = Task(sequence_length=LENGTH, target_batch_size=BATCH, optimizer=optimizer)
        return RunSpec(run_id="run", instance=SESSION, revision=1, started_at=0.0, task=task, start=start)

    def work(self, peer: int, samples: int) -> Update:
        trial = self.trial
        kind = trial.kind if peer >= len(trial.speeds) and self.chain.head.step >= trial.bad_from else None
        claimed = samples * (8 if kind == "inflated counts" else 1)
        positions = range(self.position, self.position + claimed)
        self.position += claimed
        places = [locate(self.spec.corpus, self.spec.task.seed, each) for each in positions[:samples]]
        batch = self.rows[[shard * PER_SHARD + row for shard, row in places]]
        link, weights = self.published[0 if self.rng.random() < STALE_SHARE else -1]
        torch.nn.utils.vector_to_parameters(weights, self.model.parameters())
        self.model.zero_grad()
        with torch.autocast("cpu", torch.bfloat16, enabled=trial.mixed_precision and peer % 2 == 1):
            loss = NextToken(Task()).loss(
                self.model, batch[:, ::-1].copy() if kind == "other data" else batch, weights.device
            )
        loss.backward()
        signs = self.inputs.take_signs(positions[:samples])
        for gradient in (each.grad for each in self.model.parameters()):
            if kind == "noise":
                gradient.normal_(std=float(gradient.square().mean().sqrt()))
            gradient *= FLIPS.get(kind, kind != "zeros")
        self.buffers[peer].add(claimed, link, torch.zeros(0), dict(zip(positions, signs * 8, strict=False)))
        update = self.buffers[peer].take()
        source = self.last_updates.get({"another's update": 0, "its last update": peer}.get(kind))
        self.last_updates[peer] = update._replace(gradients=source.gradients) if source else update
        return self.last_updates[peer]

    @torch.no_grad()
    def held_out_loss(self) -> float:
        torch.nn.utils.vector_to_parameters(self.chain.vector, self.model.parameters())
        sample = self.held_out[:: len(self.held_out) // 1024]
        return self.model(sample, labels=sample).loss.item()


def train(swarm: Swarm, rules: Ours | Baseline) -> dict:
    """Peers that are left out send one sequence each round, and the others share what the step lacks."""
    trial, trust = swarm.trial, rules.trust
    speeds = [*trial.speeds, *[1] * trial.bad]
    owed = [0.0] * len(speeds)
    in_step: Counter[int] = Counter()
    work: Counter[tuple[bool, bool]] = Counter()  # by whether it was late in training, and whether it counted
    left_out_at: dict[int, int] = {}
    waiting: deque[tuple[int, Update]] = deque()
    while (step := swarm.chain.head.step) < trial.steps:
        out = {peer for peer, each in enumerate(swarm.peers) if trust and each.id in trust.left_out}
        left_out_at = dict.fromkeys(out, step) | left_out_at
        pace = (BATCH - in_step.total()) / sum(speed for peer, speed in enumerate(speeds) if peer not in out)
        for peer in [] if waiting else swarm.rng.sample(range(len(speeds)), len(speeds)):
            owed[peer] += 1 if peer in out else pace * speeds[peer]
            if trust and swarm.peers[peer].id not in trust.proven:
                owed[peer] = min(owed[peer], max(0, newcomer_share(BATCH) - in_step[peer]))
            if samples := int(owed[peer]):
                owed[peer] -= samples
                if peer in out:
                    swarm.buffers[peer].clear()
                waiting.append((peer, swarm.work(peer, samples)))
        while waiting and in_step.total() < BATCH:
            peer, update = waiting.popleft()
            in_step[peer] += (counted := rules.add(swarm.peers[peer], update))
            if peer < len(trial.speeds):
                late = 2 * step >= trial.steps
                work.update({(late, True): counted, (late, False): update.samples - counted})
        if in_step.total() >= BATCH:
            rules.close(swarm.owner)
            swarm.published.append((swarm.chain.link, swarm.chain.vector.clone()))
            in_step.clear()
    bad = range(len(trial.speeds), len(speeds))
    return {
        "loss": swarm.held_out_loss(),
        "steps_to_leave_out": [left_out_at[peer] - trial.bad_from if peer in left_out_at else None for peer in bad],
        "honest_left_out": sum(peer not in bad for peer in left_out_at),
        "refused": [work[late, False] / (work[late, False] + work[late, True] or 1) for late in (False, True)],
    }


def run(trial: Trial) -> dict:
    torch.set_num_threads(1)
    transformers.logging.set_verbosity_error()
    with tempfile.TemporaryDirectory() as folder:
        swarm = Swarm(trial, Path(folder))
        rules = Ours if trial.defence in ("checks", "screens alone") else Baseline
        return train(swarm, rules(swarm.chain, swarm.spec, Path(folder), trial))


def measure(rows: list[Trial], seeds: tuple[int, ...], jobs: int) -> None:
    """Each ratio is over the first row."""
    with multiprocessing.get_context("spawn").Pool(jobs) as pool:
        results = pool.imap(run, [replace(trial, seed=seed) for trial in rows for seed in seeds])
        baseline = None
        for trial in rows:
            found = [next(results) for _ in seeds]
            loss = mean(each["loss"] for each in found)
            baseline = baseline or loss
            row = {
                "kind": trial.kind,
                "defence": trial.defence,
                "ratio": round(loss / baseline, 3),
                "steps_to_leave_out": [steps for each in found for steps in each["steps_to_leave_out"]],
                "honest_left_out": sum(each["honest_left_out"] for each in found),
                "refused_early_and_late": [round(max(each["refused"][half] for each in found), 4) for half in (0, 1)],
            }
            print(json.dumps(row), flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("setting", choices=["kinds", "honest"])
    parser.add_argument("--defences", nargs="+", choices=DEFENCES, help="by default all, or for `honest` the first two")
    parser.add_argument("--jobs", type=int, default=2, help="trials at once")
    parser.add_argument("--tiny", action="store_true", help="only check that it works; the figures mean nothing")
    args = parser.parse_args()
    first = Trial(2, False) if args.tiny else Trial(80, True) if args.setting == "kinds" else Trial(600, False)
    if args.setting == "kinds":
        defences = args.defences or DEFENCES
        trials = [first, *(replace(first, defence=each, kind=kind, bad=2) for each in defences for kind in KINDS)]
    else:
        speeds = tuple(100 ** (n / 7) for n in range(8))
        defences = args.defences or DEFENCES[:2]
        trials = [replace(first, speeds=speeds, mixed_precision=True, defence=each) for each in defences]
    measure(trials, SEEDS[:1] if args.tiny else SEEDS, args.jobs)
