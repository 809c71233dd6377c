"""Sparse rounds beside dense AdamW at equal tokens, simulated with the product's own codec and step rule.

python benchmarks/recipe.py {scratch,long,continued,distilgpt2} [--device cuda] [--jobs N] [--tiny]

Both methods first have their learning rate tuned, and AdamW its beta2, on a seed of their own. The data is the source
of Python's standard library, and every tenth file is held out. `scratch` trains a small byte-level Llama, `long`
does so four times as long, `continued` fine-tunes one that has first learnt English, and `distilgpt2`
fine-tunes the model of that name.
"""

import argparse
import copy
import json
import math
import multiprocessing
import random
import sysconfig
from collections import deque
from dataclasses import dataclass, replace
from functools import cache
from itertools import product
from pathlib import Path
from pydoc_data.topics import topics
from statistics import mean

import torch
import transformers

from swarmpulse.schemas.task import OptimizerChoice
from swarmpulse.swarm.control.schedule import learning_rate_factor
from swarmpulse.swarm.rounds.chain.tensors import Named
from swarmpulse.swarm.rounds.codecs.codec import take_message
from swarmpulse.swarm.rounds.codecs.top_k import TopK
from swarmpulse.swarm.rounds.optimizers.adamw import BETA2, AdamW
from swarmpulse.swarm.rounds.optimizers.step_rule import StepRule

TUNING_SEED, SEEDS = 0, (1, 2, 3)
HUB_MODEL = "distilbert/distilgpt2"
DENSE_BETAS2 = (0.95, 0.999)


@dataclass(frozen=True)
class Trial:
    setting: str
    steps: int
    batch: int = 32
    length: int = 64
    held_out: int = 512
    device: str = "cpu"
    dense: bool = False
    seed: int = TUNING_SEED
    rate: float = 0.0
    beta2: float = BETA2
    speeds: tuple[float, ...] = (1,) * 2
    stale_share: float = 0.25
    """Of each peer's samples, those that it computed while the last step was on its way."""
    lag: int = 0
    """The first peer's work is so many steps older still."""
    churn: float = 0.0
    """Each peer's chance, at each step, of being replaced by one with an empty error buffer."""
    restart: bool = False
    """Half way, the coordinator loses its optimizer's state."""
    update_keeps_one_in: int | None = None
    step_keeps_one_in: int | None = None


SWARMS = {
    "2 peers": {},
    "32 peers": {"speeds": (1,) * 32},
    "8 peers, speeds 100 times apart": {"speeds": tuple(100 ** (n / 7) for n in range(8))},
    "4 peers, churn, a new coordinator": {"speeds": (1,) * 4, "churn": 0.05, "restart": True},
    "half stale": {"stale_share": 0.5},
    "all stale": {"stale_share": 1.0},
    "an eighth 16 steps old": {"speeds": (1, 7), "lag": 16},
    "1/16 up": {"update_keeps_one_in": 16},
}
# The first trial, the learning rates to try, and how many of the swarms.
SETTINGS = {
    "scratch": (Trial("scratch", 500), (2e-3, 3e-3, 5e-3), 8),
    "long": (Trial("long", 2000), (1.5e-3, 3e-3), 1),
    "continued": (Trial("continued", 100), (1e-3, 2e-3, 4e-3, 8e-3), 4),
    "distilgpt2": (Trial("distilgpt2", 30, batch=8, length=32, held_out=128), (1.5e-4, 4e-4), 1),
}


@cache
def corpus(tokenizer_name: str | None, length: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Training and held-out sequences, in bytes or in a model's tokens."""
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    texts = [path.read_text(errors="replace") for path in files]
    if tokenizer_name is None:
        documents = [list(text.encode()) for text in texts]
    else:
        documents = transformers.AutoTokenizer.from_pretrained(tokenizer_name)(texts, verbose=False).input_ids
    parts = (
        [token for number, document in enumerate(documents) if (number % 10 == 0) == held_out for token in document]
        for held_out in (False, True)
    )
    train, held_out = (torch.tensor(part).unfold(0, length, length) for part in parts)
    return train, held_out


def small_llama() -> torch.nn.Module:
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=256, use_cache=False, **sizes))


@cache
def llama_that_knows_english() -> torch.nn.Module:
    torch.manual_seed(0)
    model = small_llama()
    text = torch.tensor(list("".join(topics.values()).encode())).unfold(0, 64, 1)
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
    for _ in range(600):
        batch = text[torch.randint(len(text), [32])]
        model(batch, labels=batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


def first_model(trial: Trial) -> torch.nn.Module:
    if trial.setting == "distilgpt2":
        return transformers.AutoModelForCausalLM.from_pretrained(HUB_MODEL, dtype=torch.float32)
    if trial.setting == "continued":
        return copy.deepcopy(llama_that_knows_english())
    torch.manual_seed(trial.seed)
    return small_llama()


class Workbench:
    """A model whose weights and gradient are each one vector, and its data in one order for each seed."""

    def __init__(self, trial: Trial) -> None:
        self.model = first_model(trial).to(trial.device).eval()  # no dropout
        parameters = list(self.model.parameters())
        self.weights = torch.nn.utils.parameters_to_vector(parameters).detach()
        self.weights.grad = torch.zeros_like(self.weights)
        sizes = [each.numel() for each in parameters]
        for each, data, grad in zip(parameters, self.weights.split(sizes), self.weights.grad.split(sizes), strict=True):
            each.data = data.view_as(each)
            each.grad = grad.view_as(each)
        train, held_out = corpus(HUB_MODEL if trial.setting == "distilgpt2" else None, trial.length)
        torch.manual_seed(trial.seed)
        self._train = train[torch.randperm(len(train))].to(trial.device)
        self._held_out = held_out[:: len(held_out) // trial.held_out].to(trial.device)
        self.samples_used = 0

    def next_gradient(self, samples: int) -> torch.Tensor:
        """The mean over the next so many sequences."""
        batch = self._train[self.samples_used : self.samples_used + samples]
        self.samples_used += samples
        self.weights.grad.zero_()
        self.model(batch, labels=batch).loss.backward()
        return self.weights.grad

    @torch.no_grad()
    def held_out_loss(self) -> float:
        return sum(len(each) * self.model(each, labels=each).loss.item() for each in self._held_out.split(64)) / len(
            self._held_out
        )


def train_dense(bench: Workbench, trial: Trial, choice: OptimizerChoice) -> None:
    optimizer = torch.optim.AdamW([bench.weights], betas=(0.9, trial.beta2), weight_decay=choice.weight_decay)
    for step in range(trial.steps):
        optimizer.param_groups[0]["lr"] = choice.learning_rate * learning_rate_factor(choice, step)
        bench.next_gradient(trial.batch)
        torch.nn.utils.clip_grad_norm_([bench.weights], choice.max_grad_norm)
        optimizer.step()


def train_sparse(bench: Workbench, trial: Trial, choice: OptimizerChoice) -> None:
    def new_rule() -> StepRule:
        tensors = [Named([], bench.weights[None]).describe()]
        with bench.weights.device:
            rule = StepRule(tensors, choice)
            rule.optimizer = AdamW(tensors, trial.beta2)
        if trial.update_keeps_one_in:
            rule.update_codec = TopK(tensors, trial.update_keeps_one_in)
        if trial.step_keeps_one_in:
            rule.step_codec = TopK(tensors, trial.step_keeps_one_in)
        return rule

    rng = random.Random(trial.seed)
    rule = new_rule()
    shares = [trial.batch * speed / sum(trial.speeds) for speed in trial.speeds]
    published = deque([bench.weights.clone()], maxlen=int(1 / min(shares)) + trial.lag + 2)  # by age
    buffers = [torch.zeros_like(bench.weights) for _ in shares]
    for step in range(trial.steps):
        if trial.restart and step == trial.steps // 2:
            rule = new_rule()
        for peer, (share, buffer) in enumerate(zip(shares, buffers, strict=True)):
            if rng.random() < trial.churn:
                buffer.zero_()
            samples = int(share * (step + 1)) - int(share * step)
            stale = int(samples * trial.stale_share + rng.random())
            age = math.ceil(1 / share) - 1 + (0 if peer else trial.lag)  # a slow peer began its sample steps ago
            for count, count_age in (stale, age + 1), (samples - stale, age):
                if count:
                    bench.weights.copy_(published[min(count_age, len(published) - 1)])
                    buffer.add_(bench.next_gradient(count), alpha=count)
            if samples:
                rule.add(str(peer), rule.decode(take_message(rule.update_codec, buffer)), samples, samples)
        weights = published[0].clone()
        for part in rule.step_codec.decode(rule.close_step(weights, step)):
            part.add_to([weights])
        published.appendleft(weights)
    bench.weights.copy_(published[0])


def run(trial: Trial) -> float:
    torch.set_num_threads(1)
    torch.set_float32_matmul_precision("high")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    bench = Workbench(trial)
    choice = OptimizerChoice(
        learning_rate=trial.rate, schedule="cosine", warmup_steps=trial.steps // 10, total_steps=trial.steps
    )
    (train_dense if trial.dense else train_sparse)(bench, trial, choice)
    assert bench.samples_used <= trial.steps * trial.batch
    loss = bench.held_out_loss()
    del bench
    torch.cuda.empty_cache()
    return loss


def measure(
    base: Trial, rates: tuple[float, ...], swarms: int, seeds: tuple[int, ...], jobs: int, betas2: list[float]
) -> None:
    with multiprocessing.get_context("spawn").Pool(jobs) as pool:
        grid = [replace(base, rate=rate, beta2=beta2) for rate, beta2 in product(rates, betas2)]
        grid += [replace(base, dense=True, rate=rate, beta2=beta2) for rate, beta2 in product(rates, DENSE_BETAS2)]
        tuning = dict(zip(grid, pool.map(run, grid, chunksize=1), strict=True))
        for trial, loss in tuning.items():
            print(f"tuning {'dense' if trial.dense else 'sparse'}, rate {trial.rate}, beta2 {trial.beta2}: {loss:.4f}")
        dense, sparse = (min((each for each in grid if each.dense == kind), key=tuning.get) for kind in (True, False))

        rows = {"dense AdamW": dense} | {name: replace(sparse, **each) for name, each in list(SWARMS.items())[:swarms]}
        losses = pool.imap(run, [replace(trial, seed=seed) for trial in rows.values() for seed in seeds])
        baseline = None
        for name in rows:
            found = [next(losses) for _ in seeds]
            baseline = baseline or mean(found)
            row = {"row": name, "ratio": round(mean(found) / baseline, 4), "losses": [round(each, 4) for each in found]}
            print(json.dumps(row), flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("setting", choices=SETTINGS)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--jobs", type=int, default=2, help="trials at once")
    parser.add_argument("--beta2", type=float, nargs="+", default=[BETA2], help="those to try for sparse rounds")
    parser.add_argument("--tiny", action="store_true", help="only check that it works; the figures mean nothing")
    args = parser.parse_args()
    keep = slice(1 if args.tiny else None)
    first, rates, swarms = SETTINGS[args.setting]
    first = replace(first, steps=3 if args.tiny else first.steps, device=args.device)
    measure(first, rates[keep], swarms, SEEDS[keep], args.jobs, args.beta2)
