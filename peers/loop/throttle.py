"""Rests training for the machine's sake: GPU heat, battery power, active hours and the duty cycle."""

import time
from collections.abc import Sequence
from typing import Annotated, Self

from loguru import logger
from pydantic import BeforeValidator, Field, PlainValidator, model_validator

from swarmpulse.peers.loop import sensors
from swarmpulse.swarm.control.throttle import ActiveHours, Thermostat
from swarmpulse.swarm.runtime.options import Options
from swarmpulse.swarm.runtime.worker import Worker

CHECK_PERIOD = 5.0


def _fraction(value: object) -> object:
    return float(value[:-1]) / 100 if isinstance(value, str) and value.endswith("%") else value


Celsius = Annotated[float, Field(gt=0, le=150)]


class ThrottleOptions(Options):
    """When training should rest for the machine's sake."""

    max_gpu_temp: Celsius | None = None
    resume_gpu_temp: Celsius | None = Field(None, description="go on at this many °C (default: 10 less)")
    train_on_battery: bool = Field(False, description="do not pause while unplugged")
    active_hours: Annotated[ActiveHours, PlainValidator(ActiveHours.parse)] | None = Field(
        None, description="train only then, in local time, like 22:00-07:00"
    )
    duty_cycle: Annotated[float, Field(ge=0.01, le=1), BeforeValidator(_fraction)] = Field(
        1.0, description="the share of the time spent computing, like 0.5"
    )

    @model_validator(mode="after")
    def _resumes_cooler(self) -> Self:
        if self.resume_gpu_temp and self.resume_gpu_temp >= (self.max_gpu_temp or 0):
            raise ValueError(f"resume_gpu_temp ({self.resume_gpu_temp:g}) needs a max_gpu_temp above it")
        return self


class Throttle:
    """Watches heat, battery and the hour in the background. `reason` says why training must rest."""

    def __init__(
        self, options: ThrottleOptions, devices: Sequence[int] | None = None, period: float | None = None
    ) -> None:
        self.reason: str | None = None
        self.duty_cycle = options.duty_cycle
        self._options = options
        self._devices = devices
        self._period = period or CHECK_PERIOD
        self._thermostat = Thermostat(options.max_gpu_temp, options.resume_gpu_temp) if options.max_gpu_temp else None
        self._warned = False
        self._worker: Worker | None = None

    def start(self) -> None:
        """Start watching, once the model is on its device. The first reading is taken here, before any step."""
        if self._worker is None:
            self._worker = Worker("sensor check", self._poll)
            if self._thermostat or self._options.active_hours or not self._options.train_on_battery:
                self._worker.start(after=self._poll())

    def close(self) -> None:
        if self._worker is not None:
            self._worker.close()

    def _poll(self) -> float:
        heat = self._heat()
        hours = self._options.active_hours
        now = time.localtime()
        if hours is not None and not hours.include(60 * now.tm_hour + now.tm_min):
            self.reason = f"outside the active hours, {hours}"
        elif not self._options.train_on_battery and sensors.on_battery():
            self.reason = "on battery"
        else:
            self.reason = heat
        return self._period

    def _heat(self) -> str | None:
        if self._thermostat is None:
            return None
        celsius = sensors.hottest_gpu(self._devices)
        if celsius is None and not self._warned:
            self._warned = True
            logger.bind(all_ranks=True).warning("The GPU's temperature is unknown, so heat will not pause training.")
        return f"GPU too hot, cooling to {self._thermostat.resume_at:g} °C" if self._thermostat.read(celsius) else None
