import time
from pathlib import Path

from tensorboardX import RecordWriter
from tensorboardX.proto.event_pb2 import Event
from tensorboardX.proto.summary_pb2 import Summary

from swarmpulse.peers.sinks.worker import SinkUpdate


class TensorBoard:
    """A sink that writes TensorBoard events. It avoids `SummaryWriter`, whose thread dies silently on a full disk."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._file = RecordWriter(str(folder / f"events.out.tfevents.{time.time():.6f}.swarmpulse"))
        self._write(Event(wall_time=time.time(), file_version="brain.Event:2"))

    def log(self, update: SinkUpdate) -> None:
        if update.status.step is not None:
            values = [Summary.Value(tag=name, simple_value=value) for name, value in update.figures().items()]
            self._write(
                Event(wall_time=update.status.updated_at, step=update.status.step, summary=Summary(value=values))
            )

    def close(self) -> None:
        self._file.close()

    def _write(self, event: Event) -> None:
        self._file.write(event.SerializeToString())
        self._file.flush()
