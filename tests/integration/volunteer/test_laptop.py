"""Heat, battery, hours and memory. The hardware is faked, and nothing else."""

import os
import random
import sys
import threading
import time
from types import SimpleNamespace

import psutil
import pynvml
import pytest
import torch

import swarmpulse
from support import LOOPBACK, lines_with, wait_until
from support.styles import STYLES, Regression, checkpoints, fit
from swarmpulse.peers.loop import sensors
from swarmpulse.peers.training.device import choose_precision
from swarmpulse.peers.training.options import TrainerOptions
from swarmpulse.peers.training.trainer import Trainer


@pytest.fixture(autouse=True)
def quick_checks(monkeypatch):
    monkeypatch.setattr("swarmpulse.peers.loop.throttle.CHECK_PERIOD", 0.02)


@pytest.fixture
def two_gpus(monkeypatch):
    """CUDA's device 1 is the only one in use, and the driver lists it first."""
    uuids = ["idle", "ours"]
    for name, fake in {
        "is_available": lambda: True,
        "is_initialized": lambda: True,
        "device_count": lambda: 2,
        "memory_reserved": lambda index: index,
        "get_device_properties": lambda index: SimpleNamespace(uuid=uuids[index]),
    }.items():
        monkeypatch.setattr(torch.cuda, name, fake)


@pytest.fixture
def nvidia_smi(tmp_path, monkeypatch):
    def prints(text):
        (tmp_path / "nvidia-smi").write_text(f"#!{sys.executable}\nprint({text!r})")
        (tmp_path / "nvidia-smi").chmod(0o755)

    def no_driver():
        raise pynvml.NVMLError(pynvml.NVML_ERROR_LIBRARY_NOT_FOUND)

    monkeypatch.setattr(pynvml, "nvmlInit", no_driver)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    return prints


def test_nvml_is_asked_by_uuid_and_falls_back_to_its_older_call(two_gpus, monkeypatch):
    def missing(*_):
        raise pynvml.NVMLError(pynvml.NVML_ERROR_FUNCTION_NOT_FOUND)

    for name, fake in {
        "nvmlInit": lambda: None,
        "nvmlShutdown": lambda: None,
        "nvmlDeviceGetHandleByUUID": {"GPU-ours": 61, "GPU-idle": 99}.get,
        "nvmlDeviceGetTemperatureV": missing,
        "nvmlDeviceGetTemperature": lambda celsius, _: celsius,
    }.items():
        monkeypatch.setattr(pynvml, name, fake)
    assert (sensors.hottest_gpu(None), sensors.hottest_gpu([0, 1])) == (61, 99)


@pytest.mark.parametrize(("ours", "expected"), [("61", 61), ("[N/A]", None), ("[Not Supported]", None)])
def test_nvidia_smi_is_next_and_no_sensor_is_unknown(two_gpus, nvidia_smi, ours, expected):
    nvidia_smi(f"0, GPU-ours, {ours}\n1, GPU-idle, 99")
    assert sensors.hottest_gpu(None) == expected


@pytest.mark.parametrize(("battery", "expected"), [(None, None), ([None], None), ([True], False), ([False], True)])
def test_the_battery_may_be_unknown(monkeypatch, battery, expected):
    monkeypatch.setattr(psutil, "sensors_battery", lambda: battery and SimpleNamespace(power_plugged=battery[0]))
    assert sensors.on_battery() is expected


def test_without_a_sensor_there_is_one_warning_and_no_pause(monkeypatch, log):
    looks = []
    monkeypatch.setattr(sensors, "hottest_gpu", looks.append)
    with swarmpulse.TemperatureSlowdownCallback(sleep_time=0.01) as guard:
        wait_until(lambda: guard.wait() or len(looks) > 3)
    assert lines_with(log, "temperature", "Paused") == [
        "The GPU's temperature is unknown, so heat will not pause training."
    ]


@pytest.mark.parametrize("style", STYLES[1:])
def test_the_callback_pauses_once_and_resumes_once(tmp_path, monkeypatch, log, style):
    readings, batches_when_read = [80, 86, 83, 74], []

    def thermometer(devices):
        if readings[0] == 83:
            wait_until(lambda: any(line.startswith("Paused") for line in log))
        batches_when_read.append(model.batches)
        return readings.pop(0) if len(readings) > 1 else readings[0]

    def until_it_is_hot(model, loss):
        if model.batches == 2 and not any(line.startswith("Paused") for line in log):
            wait_until(lambda: guard._controller.throttle.reason)

    model, guard = Regression(until_it_is_hot), swarmpulse.TemperatureSlowdownCallback(85, 0.01, [0])
    monkeypatch.setattr(sensors, "hottest_gpu", thermometer)
    fit(style, model, tmp_path, guards=[guard], steps=5)
    assert [line for line in log if line.startswith(("Paused", "Resumed"))] == [
        "Paused: GPU too hot, cooling to 75 °C.",
        "Resumed.",
    ]
    assert batches_when_read[2] == batches_when_read[3] < model.batches == 5


@pytest.mark.parametrize("cause", ["battery", "hours"])
def test_a_paused_peer_shows_its_reason_and_still_obeys(coordinate, join, monkeypatch, cause):
    monkeypatch.setattr(sensors, "on_battery", lambda: True)
    hours = "-".join(f"{(time.localtime().tm_hour + ahead) % 24:02}:00" for ahead in (2, 3))
    coordinator = coordinate()
    assert not join(coordinator, name="plugged in or not").should_stop()
    peer = join(coordinator, **{"train_on_battery": False} if cause == "battery" else {"active_hours": hours})
    loop = threading.Thread(target=peer.should_stop)
    loop.start()
    shown = wait_until(lambda: [each.pause_reason for each in coordinator.status().peers if each.state == "paused"])
    assert shown == ["on battery" if cause == "battery" else f"outside the active hours, {hours}"]
    coordinator.stop("enough")
    loop.join()
    assert peer.reason == "enough"


def test_a_paused_peer_keeps_its_time_limit(coordinate, join, monkeypatch):
    monkeypatch.setattr(sensors, "on_battery", lambda: True)
    age = time.time() - psutil.Process().create_time()
    peer = join(coordinate(), train_on_battery=False, time_limit=f"{age + 4}s", pre_terminate_time=0)
    assert (peer.should_stop(), peer.exit_code) == (True, 124)


def test_the_duty_cycle_rests_in_proportion(coordinate, join, monkeypatch):
    peer = join(coordinate(), duty_cycle="25%")
    clock = SimpleNamespace(now=0.0, time=time.time, monotonic=lambda: clock.now)
    clock.sleep = lambda seconds: setattr(clock, "now", clock.now + seconds + 1e-9)
    for module in "controller", "resting":
        monkeypatch.setattr(f"swarmpulse.peers.loop.{module}.time", clock)
    for _ in range(3):
        assert not peer.should_stop()
        clock.now += 1
    assert clock.now == pytest.approx(3 + 2 * 3)


@pytest.mark.parametrize(("capability", "precision"), [(9, "bfloat16"), (7, "float16"), (6, "float32")])
def test_mixed_precision_follows_the_gpu(monkeypatch, capability, precision):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (capability, 0))
    assert choose_precision(torch.device("cuda"), "auto") == precision
    assert choose_precision(torch.device("cpu"), "auto") == "float32"


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_out_of_memory_halves_the_batch_and_mixed_precision_trains(coordinate, join, log, precision, monkeypatch):
    monkeypatch.setattr("swarmpulse.peers.training.trainer.random", SimpleNamespace(Random=lambda: random.Random(0)))
    coordinator = coordinate(task={"sequence_length": 8, "target_batch_size": 16}, max_steps=6)
    peer = join(coordinator)
    options = TrainerOptions(
        initial_peers=coordinator.addresses, host_maddrs=LOOPBACK, batch_size=16, precision=precision
    )
    trainer, outputs = Trainer(peer, peer.spec, options, torch.device("cpu")), []

    def small_gpu(module, arguments, inputs, output):
        if len(output.logits) > 5:
            raise torch.OutOfMemoryError("CUDA out of memory")
        loss = torch.nn.functional.cross_entropy(output.logits[:, :-1].mT.float(), inputs["input_ids"][:, 1:])
        outputs.append((output.logits.dtype, loss.item()))

    trainer._model.register_forward_hook(small_gpu, with_kwargs=True)
    trainer.run()
    assert [line[-2] for line in log if line.startswith("Out of memory")] == ["8", "4"]
    assert (peer.reason, {dtype for dtype, _ in outputs}) == ("reached step 6", {getattr(torch, precision)})
    assert outputs[-1][1] < outputs[0][1] - 0.2


def test_a_gpu_that_never_cools_does_not_outlast_another_guards_time_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(sensors, "hottest_gpu", lambda devices: 99)
    clock = swarmpulse.TimeoutTerminateCallback(exit=False)
    model = Regression(lambda *_: setattr(clock._controller.limit, "stop_time", time.time() + 1))
    fit("trainer", model, tmp_path, guards=[clock, swarmpulse.TemperatureSlowdownCallback()])
    assert (model.batches, clock.exit_code, len(checkpoints(tmp_path))) == (1, 124, 1)
