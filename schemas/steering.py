"""An order that an operator sends to a run's owner, and what came of it."""

from typing import Annotated

from pydantic import AfterValidator, Field

from swarmpulse.schemas.base import Label, Message, RunId
from swarmpulse.schemas.calls import Request
from swarmpulse.schemas.text import printable


class SentOrder(Request):
    """A command that an operator sends to the run's owner, with its `flags` as they were typed."""

    run_id: RunId
    command: Label
    flags: Annotated[dict[Label, Annotated[str, Field(max_length=1024)] | bool], Field(max_length=16)] = {}


class Outcome(Message):
    """What the command would have printed on the coordinator's machine, and its exit code."""

    authorised: bool = True
    text: Annotated[str, Field(max_length=8192), AfterValidator(printable)] = ""
    exit_code: Annotated[int, Field(ge=0, le=5)] = 0
