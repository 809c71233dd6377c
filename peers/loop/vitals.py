"""A process's memory use and GPU temperature, for its reports."""

import sys

import psutil

from swarmpulse.peers.loop import sensors
from swarmpulse.peers.loop.hardware import describe
from swarmpulse.swarm.runtime.worker import Worker

_TEMPERATURE_PERIOD = 5.0


class Vitals:
    """Reads memory and temperature without initialising a GPU. A thread reads the latter, which can take seconds."""

    def __init__(self) -> None:
        self.gpu_temperature: float | None = None
        self._process = psutil.Process()
        self._worker = Worker("temperature reading", self._read_temperature)

    def start(self) -> None:
        self._worker.start()

    def close(self) -> None:
        self._worker.close()

    def memory(self) -> int:
        return int(self._process.memory_info().rss)

    def gpu(self) -> tuple[str, int | None]:
        """The device on which this process trains, and the memory that it holds there."""
        import torch

        if gpus := sensors.gpus_in_use():
            return describe(torch.device("cuda", gpus[0])), sum(map(torch.cuda.memory_reserved, gpus))
        if sys.platform == "darwin" and torch.mps.is_available() and torch.mps.current_allocated_memory():
            return "mps", torch.mps.driver_allocated_memory()
        return "cpu", None

    def _read_temperature(self) -> float:
        self.gpu_temperature = sensors.hottest_gpu(None)
        return _TEMPERATURE_PERIOD
