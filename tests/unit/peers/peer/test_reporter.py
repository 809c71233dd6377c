import numpy
import pytest
import torch

from swarmpulse.peers.loop.batches import Batch
from swarmpulse.peers.loop.tally import Tally
from swarmpulse.peers.peer.reporter import Reporter


class BusyGpu:
    """Stands for a device, its stream and its events."""

    done = False

    def record_event(self):
        return self

    def query(self):
        return self.done

    def synchronize(self):
        self.done = True


class GpuTensor:
    is_cpu, device = False, "cuda:0"

    def __init__(self, value):
        self._value = value

    def numel(self):
        return 1

    def detach(self):
        return self

    def to(self, device, non_blocking):
        assert (device, non_blocking) == ("cpu", True)
        return torch.tensor(self._value)


def test_a_gpu_tensor_is_read_only_once_it_has_arrived(monkeypatch):
    gpu, tally = BusyGpu(), Tally()
    reporter = Reporter(tally, None)
    monkeypatch.setattr(torch.accelerator, "current_stream", lambda device: gpu)
    tally.add(Batch.capture(1, GpuTensor(2.5), 8, GpuTensor(512), now=0))
    assert reporter.compose("training", None, None, periodic=True, sent_at=0.0).metrics is None
    assert not gpu.done
    gpu.done = True
    report = reporter.compose("training", None, None, periodic=True, sent_at=0.0)
    assert (report.metrics.loss, report.samples_total, report.tokens_total) == (2.5, 8, 512)


def test_numpy_and_tensor_numbers_count_like_plain_ones():
    batch = Batch.capture(numpy.int64(3), numpy.float32(0.5), torch.tensor(4), 16.0, now=0)
    assert (batch.step, *batch.read()) == (3, 0.5, 4, 16)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((-1, 1.0, 1, None), "step must be a whole number"),
        ((1, 1.0, 0.5, None), "samples must be a whole number"),
        ((1, 1.0, 1, "many"), "tokens must be a whole number"),
        ((1, torch.ones(4), 1, None), r"shape \(4,\). Pass its .mean"),
        ((1, {"loss": 1}, 1, None), "loss must be a number"),
    ],
)
def test_a_wrong_argument_is_named(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Batch.capture(*arguments, now=0)
