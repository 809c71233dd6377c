"""Reading a run's spec from its record, which lists the features it needs so that no peer trains what it misreads."""

from swarmpulse.schemas.spec import FEATURES, PublishedSpec, Requirements, RunSpec
from swarmpulse.swarm.protocol.records import Record, Rejected


class MissingFeatures(Rejected):
    """The run needs a newer swarmpulse."""

    def __init__(self, run_id: str, features: list[str]) -> None:
        super().__init__("invalid")
        self.advice = f"run {run_id} needs {', '.join(features)}, which this release lacks. Upgrade swarmpulse"


def open_spec(record: Record) -> RunSpec:
    """Parse a spec, or raise `Rejected`. The features are checked first, as the rest may be unreadable without them."""
    if missing := [each for each in record.parse(Requirements).features if each not in FEATURES]:
        raise MissingFeatures(record.run_id, missing)
    return record.parse(PublishedSpec).spec
