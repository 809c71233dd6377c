"""GPU temperatures and the battery. What cannot be read is None, never 0."""

import contextlib
import os
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path

import psutil

_WSL_NVIDIA_SMI = "/usr/lib/wsl/lib/nvidia-smi"  # not always on PATH there
POWER_SUPPLIES = Path("/sys/class/power_supply")
_QUERY = ["--query-gpu=index,uuid,temperature.gpu", "--format=csv,noheader,nounits"]


def hottest_gpu(devices: Sequence[int] | None) -> float | None:
    """The highest temperature in °C among these CUDA devices, or else among those where this process holds memory."""
    names = [_driver_name(index) for index in (gpus_in_use() if devices is None else devices)]
    readings = {name: _from_nvml(name) for name in names}
    if None in readings.values():
        table = _from_nvidia_smi()
        readings = {name: table.get(name) if value is None else value for name, value in readings.items()}
    return max((value for value in readings.values() if value is not None), default=None)


def gpus_in_use() -> list[int]:
    import torch

    if not torch.cuda.is_initialized():
        return []
    return [index for index in range(torch.cuda.device_count()) if torch.cuda.memory_reserved(index)]


def on_battery() -> bool | None:
    """Whether the machine is unplugged. psutil counts a mouse's battery too, so Linux's "Device" ones are skipped."""
    supplies = sorted(POWER_SUPPLIES.glob("*"))
    if any(_attribute(each, "scope") == "Device" for each in supplies):
        return _runs_on_battery([each for each in supplies if _attribute(each, "scope") != "Device"])
    try:
        battery = psutil.sensors_battery()
    except (AttributeError, OSError):  # not every system has the call, or its files
        return None
    return None if battery is None or battery.power_plugged is None else not battery.power_plugged


def _runs_on_battery(supplies: list[Path]) -> bool | None:
    states = [_attribute(each, "status") for each in supplies if _attribute(each, "type") == "Battery"]
    if not states:
        return None
    return "Discharging" in states and not any(_attribute(each, "online") == "1" for each in supplies)


def _attribute(supply: Path, name: str) -> str | None:
    with contextlib.suppress(OSError):
        return (supply / name).read_text().strip()
    return None


def _driver_name(index: int) -> str:
    """A CUDA device's name for the driver: its UUID if possible, as the driver ignores CUDA's order and visibility."""
    import torch

    if torch.cuda.is_available() and index < torch.cuda.device_count():
        return f"GPU-{torch.cuda.get_device_properties(index).uuid}"
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return str(index) if visible is None else "".join(visible.split(",")[index : index + 1]).strip()


def _from_nvml(name: str) -> float | None:
    import pynvml

    with contextlib.suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
        try:
            by_index = name.isdigit()
            gpu = pynvml.nvmlDeviceGetHandleByIndex(int(name)) if by_index else pynvml.nvmlDeviceGetHandleByUUID(name)
            # The older call is deprecated since driver 580, and the newer one is missing from driver 550.
            for call in "nvmlDeviceGetTemperatureV", "nvmlDeviceGetTemperature":
                with contextlib.suppress(pynvml.NVMLError, AttributeError):
                    return float(getattr(pynvml, call)(gpu, pynvml.NVML_TEMPERATURE_GPU))
        finally:
            pynvml.nvmlShutdown()
    return None


def _from_nvidia_smi() -> dict[str, float]:
    """GPU temperatures, by index and by UUID. One without a sensor ([N/A] or [Not Supported]) is left out."""
    try:
        command = [shutil.which("nvidia-smi") or _WSL_NVIDIA_SMI, *_QUERY]
        output = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=10).stdout
    except (OSError, subprocess.TimeoutExpired):
        return {}
    rows = ([cell.strip() for cell in line.split(",")] for line in output.splitlines())
    return {name: float(row[2]) for row in rows if len(row) == 3 and row[2].isdecimal() for name in row[:2]}
