"""The parameters of the routes."""

from typing import Literal

from pydantic import BaseModel, ConfigDict, Field

from swarmpulse.schemas.base import PeerId
from swarmpulse.schemas.history import EventKind


class RunQuery(BaseModel):
    """The parameter that all routes share: `run`, an index into the dashboard's state folders."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    run: int = Field(0, ge=0)


class PeerQuery(RunQuery):
    """The parameters of /api/status."""

    offset: int = Field(0, ge=0)
    limit: int = Field(100, ge=0, le=1000)
    q: str = Field("", max_length=64)
    only: Literal["all", "active", "flagged", "banned"] = "all"
    shared: bool = False


class OnePeerQuery(RunQuery):
    """The parameters of /api/peer."""

    id: PeerId


class HistoryQuery(RunQuery):
    """The parameters of /api/history."""

    spans: int = Field(300, ge=1, le=2000)
    last: float | None = Field(None, gt=0)
    start: float = 0.0
    end: float = 1e12
    first_step: float | None = None
    last_step: float | None = None
    peer: PeerId | None = None


class EventQuery(RunQuery):
    """The parameters of /api/events."""

    limit: int = Field(100, ge=1, le=1000)
    offset: int | None = Field(None, ge=0)
    kind: EventKind | None = None
    q: str = Field("", max_length=64)
    peer: PeerId | None = None
