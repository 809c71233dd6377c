"""What all messages share: strict types, finite numbers, bounded fields and harmless text."""

from typing import Annotated

from pydantic import AfterValidator, BaseModel, ConfigDict, Field

from swarmpulse.schemas.text import printable

MAX_SENTENCE = 300
MAX_COUNT = 10**18  # fits SQLite's integers
MAX_MAGNITUDE = 1e30  # sums and weighted means of such numbers cannot overflow


STRICT = ConfigDict(strict=True, extra="ignore", allow_inf_nan=False, ser_json_bytes="base64", val_json_bytes="base64")


class Message(BaseModel):
    """The immutable base of all messages. Unknown fields are ignored, so that a newer writer may add some."""

    model_config = STRICT | {"frozen": True}


Count = Annotated[int, Field(ge=0, le=MAX_COUNT)]
Positive = Annotated[int, Field(ge=1, le=MAX_COUNT)]
Number = Annotated[float, Field(ge=-MAX_MAGNITUDE, le=MAX_MAGNITUDE)]
Rate = Annotated[float, Field(ge=0, le=MAX_MAGNITUDE)]
Share = Annotated[float, Field(ge=0, le=1)]
Timestamp = Annotated[float, Field(ge=0, le=1e11)]
Period = Annotated[float, Field(ge=0.05, le=300)]
Token = Annotated[str, Field(pattern=r"^[0-9a-f]{16}$")]
Digest = Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]
RunId = Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9_.-]{0,63}$")]
PeerId = Annotated[str, Field(pattern=r"^[1-9A-HJ-NP-Za-km-z]{46,52}$")]
SignerId = Annotated[str, Field(pattern=r"^12D3KooW[1-9A-HJ-NP-Za-km-z]{44}$")]
Label = Annotated[str, Field(max_length=64), AfterValidator(printable)]
Sentence = Annotated[str, Field(max_length=MAX_SENTENCE), AfterValidator(printable)]
