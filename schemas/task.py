"""What `swarmpulse peer` trains. It comes from a stranger, so it names things on the hub and never a path or code."""

import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, JsonValue, model_validator

from swarmpulse.schemas.base import Count, Message, Positive

BYTE_TOKENIZER = "bytes"
TINY_GPT: dict[str, JsonValue] = {
    "model_type": "gpt2",
    "n_layer": 2,
    "n_head": 4,
    "n_embd": 64,
    "attn_pdrop": 0.0,
    "embd_pdrop": 0.0,
    "resid_pdrop": 0.0,
}

_PART = r"[A-Za-z0-9][A-Za-z0-9_.-]{0,95}"
HubName = Annotated[str, Field(pattern=rf"^{_PART}(/{_PART})?$")]
Word = Annotated[str, Field(pattern=rf"^{_PART}$")]
Revision = Annotated[str, Field(pattern=rf"^{_PART}(/{_PART}){{0,3}}$")]
Seconds = Annotated[float, Field(gt=0, le=86400)]
LearningRate = Annotated[float, Field(gt=0, le=10)]
WeightDecay = Annotated[float, Field(ge=0, le=10)]
Method = Literal["allreduce", "sparse"]
ObjectiveName = Literal["sft"]
OptimizerName = Literal["adamw"]
Setting = Literal["learning_rate", "weight_decay"]
SETTINGS: tuple[Setting, ...] = ("learning_rate", "weight_decay")

_LOADER_KEYS = ("auto_map", "custom_pipelines", "quantization_config", "transformers_weights", "trust_remote_code")


def is_hub_name(name: str) -> bool:
    return re.fullmatch(f"{_PART}(/{_PART})?", name) is not None


def steers_loading(key: str) -> bool:
    """Whether transformers takes this key of a model's config as a cue to fetch code or to open a file."""
    if key == "__float__":  # how transformers spells infinity in JSON
        return False
    return key.startswith("_") or key in _LOADER_KEYS or key.endswith(("_implementation", "_path", "_file"))


def _refuse_loader_keys(config: Any) -> Any:
    if isinstance(config, dict):
        for key, value in config.items():
            if steers_loading(key):
                raise ValueError(f"{key!r} could make a volunteer run code or read a file; remove it")
            _refuse_loader_keys(value)
    return config


class LoraChoice(Message):
    """Low-rank adapters beside a frozen model. Only the adapters are trained and sent between peers."""

    rank: Annotated[int, Field(ge=1, le=1024)] = 8
    alpha: Annotated[int, Field(ge=1, le=10**6)] | None = None
    """The default is twice the rank."""
    target_modules: Annotated[list[Word], Field(min_length=1, max_length=64)] | None = None
    """The default is every linear layer but the output."""

    @property
    def scale(self) -> int:
        return self.alpha or 2 * self.rank


class ModelChoice(Message):
    """A task's model: one from the hub, or a bare architecture."""

    name: HubName | None = None
    revision: Revision | None = None
    pretrained: bool = True
    """With a `name`: start from its weights, not only from its architecture."""
    config: Annotated[dict[str, JsonValue], AfterValidator(_refuse_loader_keys)] = {}
    """A transformers config with its `model_type` or, beside a `name`, values that override that model's."""
    tokenizer: HubName | None = None
    """`bytes` or a hub name. The default is the named model's own, or else `bytes`."""
    lora: LoraChoice | None = None

    @property
    def has_hub_weights(self) -> bool:
        return self.name is not None and self.pretrained

    @model_validator(mode="after")
    def _is_named_or_described(self) -> Self:
        if self.name is None and not isinstance(self.config.get("model_type"), str):
            raise ValueError('give a hub `name`, or a `config` with a `model_type` such as "gpt2"')
        return self


class DataChoice(Message):
    """Where a task's text comes from. The organiser's `files` and `validation` stay with the coordinator."""

    source: Literal["builtin", "dataset", "files", "organiser"] = "builtin"
    name: HubName | None = None
    subset: Word | None = None
    split: Word = "train"
    text_field: Word | None = None
    """A column that is plain text, whatever else its row has. Without one, the row's type decides."""

    @model_validator(mode="after")
    def _names_its_dataset(self) -> Self:
        # A name without a slash could be one of datasets' own loaders, such as "text", which read local files.
        if self.source == "dataset" and "/" not in (self.name or ""):
            raise ValueError('source = "dataset" needs a full hub `name`, such as "Salesforce/wikitext"')
        if self.source != "dataset" and self.name is not None:
            raise ValueError('`name` needs source = "dataset"; volunteers name their own files with --data')
        return self


class EvaluationChoice(Message):
    """How often the coordinator evaluates the shared weights, and on how much of the held-out data."""

    every: Positive = 10
    samples: Annotated[int, Field(ge=1, le=10_000)] = 256
    """The most sequences to evaluate on. No more than a tenth of the documents is held out for them."""


class OptimizerWish(Message):
    """The optimizer settings of a peer's own script. They apply where the organiser has set nothing."""

    learning_rate: LearningRate | None = None
    weight_decay: WeightDecay | None = None
    defaults: Annotated[list[Setting], Field(max_length=2)] = []
    """The settings that are only a framework's defaults. They give way to another script's explicit choice."""


class OptimizerChoice(Message):
    """The optimizer and its schedule, in global steps."""

    name: OptimizerName = "adamw"
    learning_rate: LearningRate = 1e-3
    weight_decay: WeightDecay = 0.01
    """Not applied to norms and biases."""
    max_grad_norm: Annotated[float, Field(gt=0)] = 1.0
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    warmup_steps: Count = 0
    total_steps: Positive | None = None
    """Where a decaying schedule ends. The default is the run's `max_steps`."""


class Timing(Message):
    """hivemind's averaging timings, in seconds. The defaults are its own, which suit the Internet."""

    matchmaking_time: Seconds = 15.0
    averaging_timeout: Seconds = 60.0
    average_state_every: Positive = 1

    @model_validator(mode="after")
    def _leaves_time_to_average(self) -> Self:
        if self.averaging_timeout <= self.matchmaking_time:
            raise ValueError("averaging_timeout includes matchmaking_time, so it must be longer")
        return self


class SyncChoice(Message):
    """How the peers keep one set of weights."""

    method: Method = "allreduce"


class Task(Message):
    """The model, data and optimizer of a run, and how its peers share the weights."""

    sync: SyncChoice = SyncChoice()
    objective: ObjectiveName = "sft"
    model: ModelChoice = ModelChoice(config=TINY_GPT)
    data: DataChoice = DataChoice()
    optimizer: OptimizerChoice = OptimizerChoice()
    evaluation: EvaluationChoice | None = None
    timing: Timing = Timing()
    sequence_length: Annotated[int, Field(ge=2, le=2**20)] = 128
    target_batch_size: Positive = 4096
    """Sequences per global step, over all peers."""
    compression: Literal["none", "float16", "uniform8bit"] = "none"
    """How all-reduce compresses the tensors that it sends."""
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0

    @property
    def coordinator_steps(self) -> bool:
        """Whether the coordinator holds the model and takes the steps. Otherwise each peer steps its own copy."""
        return self.sync.method == "sparse"

    @property
    def tunables(self) -> dict[str, float]:
        """The settings that may change while a sparse run trains, with their present values."""
        return {"learning_rate": self.optimizer.learning_rate, "target_batch_size": self.target_batch_size}

    def as_sparse(self) -> Self:
        return self.model_copy(update={"sync": SyncChoice(method="sparse")})

    def tuned(self, tunables: Mapping[str, float]) -> Self:
        new = self.tunables | dict(tunables)
        optimizer = self.optimizer.model_copy(update={"learning_rate": new["learning_rate"]})
        return self.model_copy(update={"optimizer": optimizer, "target_batch_size": new["target_batch_size"]})
