"""A run's task, in a few words for each part."""

from swarmpulse.schemas.spec import RunSpec
from swarmpulse.schemas.status import RunStatus
from swarmpulse.schemas.task import DataChoice, ModelChoice, OptimizerChoice
from swarmpulse.swarm.control.schedule import learning_rate_factor, optimizer_after
from swarmpulse.swarm.methods import method_of

_SOURCES = {"builtin": "the built-in text", "files": "each volunteer's own files", "organiser": "the organiser's files"}


def describe_task(spec: RunSpec, status: RunStatus) -> dict[str, str]:
    task = spec.task
    step = status.model_step or 0
    samples = round((status.passes or 0) * spec.corpus.sequences) if spec.corpus else 0
    parts = {
        "model": "the organiser's own" if spec.own_model else _model(task.model),
        "data": "what the organiser's script reads" if spec.own_model else _data(task.data),
        "learning_rate": _learning_rate(optimizer_after(spec, step, samples), step),
        "step": f"{task.target_batch_size:,} samples, by {method_of(task).TITLE}",
    }
    if not task.coordinator_steps:
        parts["note"] = "This is what `swarmpulse peer` trains. A peer that runs its own code may train something else."
    return parts


def _model(model: ModelChoice) -> str:
    name = model.name or f"a new {model.config['model_type']}"
    start = ", from scratch" if model.name and not model.pretrained else ""
    return name + start + (f", with LoRA of rank {model.lora.rank}" if model.lora else "")


def _data(data: DataChoice) -> str:
    return _SOURCES.get(data.source) or ", ".join(filter(None, [data.name, data.subset, data.split]))


def _learning_rate(choice: OptimizerChoice, step: int) -> str:
    now = choice.learning_rate * learning_rate_factor(choice, step)
    if now == choice.learning_rate:
        return f"{now:g}"
    phase = "warm-up" if step < choice.warmup_steps else choice.schedule
    return f"{now:.3g} now, of {choice.learning_rate:g} ({phase})"
