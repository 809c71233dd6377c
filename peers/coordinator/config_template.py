"""The config that `swarmpulse init` writes."""

import json
import os
from pathlib import Path

_TEMPLATE = """\
# Check it with `swarmpulse plan`, and start it with `swarmpulse coordinator --config`. docs/tasks.md lists every key.

run_id = "{run_id}"
max_steps = 200
patience = 5  # stop early, after so many evaluations that are not the best
# time_limit = "8h"
# invite_only = true  # a line for each volunteer, which you can revoke. Otherwise all share one

[task]
sync = {{ method = "sparse" }}  # volunteers need no open port
sequence_length = {length}  # in tokens. A longer chat is cut
target_batch_size = {batch}  # sequences in a step, over all volunteers
{model}
{data}
evaluation = {{ every = 10, samples = 256 }}  # on documents that are held out for it

[task.optimizer]
learning_rate = {rate}  # `swarmpulse tune` changes it while the run trains
warmup_steps = 5
"""
_PRETRAINED = 'model = {{ name = "{}", lora = {{ rank = 8 }} }}  # without lora, every weight is trained'
_TINY = (
    '# model = { name = "HuggingFaceTB/SmolLM2-135M-Instruct", lora = { rank = 8 } }  # the default is a tiny new GPT'
)
_OWN_DATA = 'data = {{ source = "organiser", files = [{}] }}  # relative to this file'
_BUILT_IN = '# data = { source = "organiser", files = ["chats"] }  # the default is the Python language reference'


def first_config(run_id: str, model: str | None, data: list[Path], folder: Path) -> str:
    paths = [os.path.relpath(path, folder) if path.is_relative_to(folder) else str(path) for path in data]
    return _TEMPLATE.format(
        run_id=run_id,
        length=512 if model else 128,
        batch=32 if model else 256,
        rate=0.001 if model else 0.003,
        model=_PRETRAINED.format(model) if model else _TINY,
        data=_OWN_DATA.format(", ".join(json.dumps(path, ensure_ascii=False) for path in paths)) if data else _BUILT_IN,
    )
