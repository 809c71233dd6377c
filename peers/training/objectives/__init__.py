"""What a model is trained to do. `objective.py` has the protocol."""

from collections.abc import Callable
from functools import partial

from transformers import PreTrainedTokenizerFast

from swarmpulse.peers.training.data.files import Splits
from swarmpulse.peers.training.data.reading import DataReader
from swarmpulse.peers.training.objectives.objective import Objective
from swarmpulse.peers.training.objectives.sft import NextToken
from swarmpulse.schemas.task import Task

OBJECTIVES: dict[str, Callable[[Task], Objective]] = {"sft": NextToken}


def objective_of(task: Task) -> Objective:
    return OBJECTIVES[task.objective](task)


def read_task_data(task: Task, files: Splits, tokenizer: PreTrainedTokenizerFast, vocabulary: int) -> DataReader:
    """A pass over the task's data, for its objective. `vocabulary` is the size of the model's."""
    return DataReader(task, files, partial(objective_of(task).encoder, tokenizer, vocabulary))
