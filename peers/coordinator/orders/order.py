"""An order is a command's flags, and what they do to the run. It raises `ConfigError` if it cannot be given."""

from abc import abstractmethod
from pkgutil import resolve_name
from typing import ClassVar, cast

from pydantic import Field

from swarmpulse.peers.coordinator.orders import ORDERS
from swarmpulse.peers.coordinator.orders.controls import RunControls
from swarmpulse.schemas.decision import Decision
from swarmpulse.swarm.runtime.options import Options, Seconds


class Order(Options):
    """The base class of an organiser's commands. Each field with a description becomes a flag."""

    for_operators: ClassVar[bool] = True
    """Whether an operator may send this order from another machine."""
    argument: ClassVar[tuple[str, str] | None] = None
    """The name and the help of the command's positional argument, which fills the field `subject`."""

    reason: str | None = Field(None, description="what is kept on record")

    @abstractmethod
    def give(self, run: RunControls) -> object:
        """Write the order into the run's database, from where a coordinator delivers it."""


class DecisionOrder(Order):
    """An order that peers acknowledge. Any other revises the run's spec."""

    reason: str | None = Field(None, description="what peers are told, and what is kept on record")
    ack_timeout: Seconds = Field(30.0, description="how long to wait for peers to acknowledge (default: 30s)")

    @abstractmethod
    def give(self, run: RunControls) -> Decision: ...


def order_type(command: str) -> type[Order]:
    return cast(type[Order], resolve_name(f"{__package__}.{ORDERS[command][0]}"))
