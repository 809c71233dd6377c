"""What a sparse run's coordinator has found out about each peer's updates."""

from typing import Literal, NamedTuple

from pydantic import BaseModel

from swarmpulse.schemas.stored import Stored

Fault = Literal[
    "non_finite", "zeros", "outsized", "undersized", "copied", "undealt", "not_computed", "points_away", "noise"
]

FAILED_CHECKS = "failed_checks"
EXPLANATIONS: dict[str, str] = {
    "non_finite": "its gradients hold NaN or infinity",
    "zeros": "its gradients are all zero",
    "outsized": "its gradients are over a hundred times the size of the others'",
    "undersized": "its gradients are under a hundredth of the size that the coordinator and other peers get",
    "copied": "its updates repeat earlier ones, as when peers seed their data alike",
    "undealt": "its work is not on data that was dealt to it, as that of `swarmpulse peer` is",
    "not_computed": "the coordinator gets other gradients from the sequences that it names",
    "points_away": "its updates point away from the gradients of its sequences",
    "noise": "its updates have nothing in common with the gradients of its sequences",
}


class Check(NamedTuple):
    """The result of recomputing one sequence of one update."""

    witnessed: bool
    """False if the peer's witness shows that it clearly did not compute the same gradient."""
    alignment: float | None
    """How far the update points along the recomputed gradient: standard normal for noise, None if too small to tell."""
    gradient_norm: float | None = None


class CheckHistory(BaseModel):
    """One peer's latest screening and recomputation results, oldest first, and the trust that follows from them."""

    screens: list[Fault | None] = []
    witnesses: list[bool] = []
    alignments: list[float] = []
    left_out: Fault | None = None
    proven: bool = False
    clean_since: float | None = None


class CheckHistories(Stored):
    """Every peer's `CheckHistory`, as a run's database stores them."""

    peers: dict[str, CheckHistory] = {}
