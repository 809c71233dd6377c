"""A run's model card. Text from peers and from the config is escaped, so that it is never read as markup."""

import re

from huggingface_hub import ModelCard, ModelCardData

from swarmpulse.peers.publishing.curves import CURVES_FILE
from swarmpulse.schemas.history import Point
from swarmpulse.schemas.report import perplexity_of
from swarmpulse.schemas.spec import RunSpec
from swarmpulse.schemas.status import RunStatus
from swarmpulse.schemas.stored import ADAPTER_FOLDER
from swarmpulse.swarm.metrics.progress import by_contribution

_TABLE_ROWS = 20
_MERGED = f"The LoRA adapter is merged into them, and is also in `{ADAPTER_FOLDER}/`."
_UNMERGED = "They are a LoRA adapter for the base model. The merged model follows when the run has ended."
_SOURCES = {
    "builtin": "the Python language reference",
    "files": "each volunteer's own files",
    "organiser": "the organiser's files",
}


def model_card(
    spec: RunSpec, status: RunStatus, step: int, points: list[Point], changes: list[str], *, merged: bool = True
) -> ModelCard:
    task = spec.task
    is_language_model = not spec.own_model
    metadata = ModelCardData(
        base_model=task.model.name if is_language_model and task.model.pretrained else None,
        datasets=[task.data.name] if task.data.name else None,
        library_name="transformers" if is_language_model else None,
        pipeline_tag="text-generation" if is_language_model else None,
        tags=["swarmpulse", "collaborative-training"],
    )
    sections = [
        f"---\n{metadata.to_yaml()}\n---",
        f"# {_text(spec.run_id)}",
        f"Volunteers trained this model together, with swarmpulse. These are the weights of step {step:,}.",
        *([_MERGED if merged else _UNMERGED] if task.model.lora else []),
        "## Task",
        _table(["Setting", "Value"], _settings(spec, status, changes)),
        "## Loss",
        f"![The loss at each step]({CURVES_FILE})",
        *_evaluations(points),
        "## Contributors",
        *_contributors(status),
    ]
    return ModelCard("\n\n".join(sections) + "\n")


def _settings(spec: RunSpec, status: RunStatus, changes: list[str]) -> list[list[str]]:
    task = spec.task
    optimizer = spec.optimizer
    rows = [["Model", "the organiser's own"]]
    if not spec.own_model:
        choice = spec.pinned_task.model
        origin = "from an earlier checkpoint" if spec.start and spec.start.own_weights else "from random weights"
        origin = f"at revision {choice.revision or 'main'}" if choice.has_hub_weights else origin
        rows = [
            ["Model", f"{choice.name or choice.config['model_type']}, {origin}"],
            *([["LoRA", f"rank {choice.lora.rank}, alpha {choice.lora.scale}"]] if choice.lora else []),
            ["Data", task.data.name or _SOURCES[task.data.source]],
            ["Sequence length", f"{task.sequence_length:,}"],
        ]
    rows += [
        ["Samples in a step", f"{task.target_batch_size:,}"],
        ["Optimizer", f"AdamW, learning rate {optimizer.learning_rate:g}, {optimizer.schedule} schedule"],
        *([["Passes over the data", f"{status.passes:,.2f}"]] if status.passes else []),
        *(["Changed on the way", change] for change in changes if change.startswith(("tuned", "rolled back"))),
    ]
    return rows


def _evaluations(points: list[Point]) -> list[str]:
    losses = {point.step: point.eval_loss for point in points if point.step is not None and point.eval_loss is not None}
    steps = sorted(losses)
    shown = {*steps[:: len(steps) // _TABLE_ROWS + 1], *steps[-1:], *sorted(steps, key=losses.__getitem__)[:1]}
    rows = [
        [f"{at:,}", f"{losses[at]:.4f}", f"{perplexity_of(losses[at]) or float('inf'):,.2f}"] for at in sorted(shown)
    ]
    return [_table(["Step", "Evaluation loss", "Perplexity"], rows)] if rows else []


def _contributors(status: RunStatus) -> list[str]:
    """The card's table of contributors, with their samples over the whole run."""
    rows = [
        [peer.name or "unnamed", peer.id[-8:], f"{peer.credit:,}", f"{100 * peer.credit / status.credit:.3g}%"]
        for peer in by_contribution(status.peers)
        if peer.credit
    ]
    counted = "each peer reported" if status.samples_accepted is None else "went into the run's steps"
    return [f"By the samples that {counted}.", _table(["Name", "ID ends in", "Samples", "Share"], rows)]


def _table(header: list[str], rows: list[list[str]]) -> str:
    cells = [header, ["---"] * len(header), *([_text(cell) for cell in row] for row in rows)]
    return "\n".join(f"| {' | '.join(row)} |" for row in cells)


def _text(text: str) -> str:
    """Escapes markup as character references, which Markdown and HTML both show literally."""
    marks = r"[][\\`*<>&|~$@:!#{}]|(?<![^\W_])_|_(?![^\W_])|(?i:(?<=www))\."
    return re.sub(marks, lambda found: f"&#{ord(found[0])};", text)
