"""Reading a model's config and the data, for `swarmpulse init` to choose settings from."""

from collections import Counter

from loguru import logger

from swarmpulse.peers.planning.config_template import Inputs
from swarmpulse.peers.planning.first_settings import LONGEST_CHOSEN, ModelShape, Settings, choose_settings
from swarmpulse.peers.training.data.file_report import describe_files
from swarmpulse.peers.training.data.files import find_splits
from swarmpulse.peers.training.data.survey import measure
from swarmpulse.peers.training.models.architecture import load_config, longest_sequence
from swarmpulse.peers.training.models.tokenizer import load_tokenizer
from swarmpulse.peers.training.objectives import read_task_data
from swarmpulse.schemas.task import DataChoice, EvaluationChoice, ModelChoice, Task
from swarmpulse.swarm.runtime.errors import HubUnreachable
from swarmpulse.swarm.runtime.logs import adopt_library_logs

_BYTES_A_TOKEN = 3


def settings_for(inputs: Inputs) -> tuple[Settings, list[str]]:
    """The settings for these inputs, and lines that say how each file was read. Raises `ConfigError`."""
    adopt_library_logs()
    files = find_splits(inputs.files, inputs.validation)
    data = DataChoice(source="organiser" if inputs.files else "builtin", text_field=inputs.text_field)
    task = Task(data=data, sequence_length=LONGEST_CHOSEN, evaluation=EvaluationChoice())
    tokenizer = load_tokenizer(task.model)
    vocabulary = len(tokenizer)
    shape = None
    bytes_per_token = 1
    if inputs.model is not None:
        model = ModelChoice(name=inputs.model)
        try:
            own = load_tokenizer(model)
            config = load_config(Task(model=model, sequence_length=2), own)
        except HubUnreachable as error:
            logger.warning("The lengths are estimates, and the learning rate suits a model of 1B. {}", error)
            shape, bytes_per_token = ModelShape(), _BYTES_A_TOKEN
        else:
            text = config.get_text_config(decoder=True)
            shape = ModelShape(
                getattr(text, "hidden_size", ModelShape().width), longest_sequence(config) or LONGEST_CHOSEN
            )
            tokenizer, vocabulary = own, text.vocab_size
    reading = read_task_data(task, files, tokenizer, vocabulary)
    chats, text_tokens = measure(reading)
    lengths = Counter[int]()
    for length, count in chats.items():
        lengths[length // bytes_per_token] += count
    return choose_settings(lengths, text_tokens // bytes_per_token, shape), describe_files(reading.findings, files)
