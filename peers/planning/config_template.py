"""The config that `swarmpulse init` writes."""

import json
import os
from pathlib import Path
from typing import NamedTuple

from swarmpulse.peers.planning.first_settings import Settings

_TEMPLATE = """\
# Check it with `swarmpulse plan`, and start it with `swarmpulse coordinator --config`. docs/tasks.md lists every key.

run_id = "{run_id}"
{start}epochs = {chosen.epochs}  # passes over about {chosen.sequences:,} sequences, in about {chosen.steps:,} steps
# patience = 5  # stop early, after so many evaluations that are not the best
# time_limit = "8h"
# invite_only = true  # a line for each volunteer, which you can revoke. Otherwise all share one

[task]
sync = {{ method = "sparse" }}  # volunteers need no open port
sequence_length = {chosen.sequence_length}  # in tokens. A longer chat is cut
target_batch_size = {chosen.batch_size}  # sequences in a step, over all volunteers
{model}
{data}
evaluation = {{ every = {chosen.evaluate_every}, samples = 256 }}  # on documents that are held out for it

[task.optimizer]
learning_rate = {chosen.learning_rate}  # `swarmpulse tune` changes it while the run trains
warmup_steps = {chosen.warmup_steps}
schedule = "linear"  # it falls until the last epoch ends
"""
_PRETRAINED = 'model = {{ name = "{}", lora = {{ rank = 8 }} }}  # without lora, every weight is trained'
_TINY = (
    '# model = { name = "HuggingFaceTB/SmolLM2-135M-Instruct", lora = { rank = 8 } }  # the default is a tiny new GPT'
)
_BUILT_IN = '# data = { source = "organiser", files = ["chats"] }  # the default is the Python language reference'


class Inputs(NamedTuple):
    """The model and the data that the organiser has given to `swarmpulse init`."""

    model: str | None
    init_from: Path | None
    files: list[Path]
    validation: list[Path]
    text_field: str | None


def render_config(run_id: str, inputs: Inputs, chosen: Settings, folder: Path) -> str:
    """The text of the config file. Paths inside `folder` are written relative to it."""

    def quoted(path: Path) -> str:
        return json.dumps(
            os.path.relpath(path, folder) if path.is_relative_to(folder) else str(path), ensure_ascii=False
        )

    lists = {"files": inputs.files, "validation": inputs.validation}
    keys = ['source = "organiser"'] if inputs.files else []
    keys += [f"{key} = [{', '.join(map(quoted, paths))}]" for key, paths in lists.items() if paths]
    if inputs.text_field:
        keys.append(f'text_field = "{inputs.text_field}"')
    return _TEMPLATE.format(
        run_id=run_id,
        start=f"init_from = {quoted(inputs.init_from)}  # the weights to start from\n" if inputs.init_from else "",
        chosen=chosen,
        model=_PRETRAINED.format(inputs.model) if inputs.model else _TINY,
        data=f"data = {{ {', '.join(keys)} }}  # paths are relative to this file" if keys else _BUILT_IN,
    )
