"""Durations as people type and read them."""

import re
from datetime import timedelta

MINUTES = 60.0
SECONDS = 1.0
_LONGEST = 3650 * 86400
_NUMBER = r"(?:\d+(?:\.\d*)?|\.\d+)"
_UNIT_SECONDS = {
    **dict.fromkeys(("d", "day", "days"), 86400.0),
    **dict.fromkeys(("h", "hr", "hrs", "hour", "hours"), 3600.0),
    **dict.fromkeys(("m", "min", "mins", "minute", "minutes"), 60.0),
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), 1.0),
    "ms": 0.001,
}
_TERM = re.compile(rf"({_NUMBER})\s*([a-z]+)\s*")
_SLURM = re.compile(r"(?:(\d+)-)?(\d+)(?::(\d+))?(?::(\d+))?")


def parse_duration(value: object, bare_unit: float) -> float:
    """Seconds from `90s`, `1h30m`, `2d`, a SLURM form, a timedelta, or a bare number of `bare_unit`."""
    seconds: float | None = None
    if isinstance(value, timedelta):
        seconds = value.total_seconds()
    elif isinstance(value, int | float) and not isinstance(value, bool) and abs(value) <= _LONGEST:
        seconds = value * bare_unit
    elif isinstance(value, str) and len(value) <= 64:
        seconds = _from_text(value.strip().lower(), bare_unit)
    if seconds is None or not 0 <= seconds <= _LONGEST:
        raise ValueError(f"{value!r:.80} is not a duration of up to ten years; write it like 90s, 1h30m, 2d or 4:00:00")
    return seconds


def _from_text(text: str, bare_unit: float) -> float | None:
    if re.fullmatch(_NUMBER, text):
        return float(text) * bare_unit
    if slurm := _SLURM.fullmatch(text):
        days, *clock = slurm.groups()
        # Without days, two fields are minutes and seconds; in every other form the first field is hours.
        units = (60, 1) if days is None and clock[2] is None else (3600, 60, 1)
        return int(days or 0) * 86400.0 + sum(int(field or 0) * unit for field, unit in zip(clock, units, strict=False))
    terms = _TERM.findall(text)
    if terms and not _TERM.sub("", text) and all(unit in _UNIT_SECONDS for _, unit in terms):
        return sum(float(number) * _UNIT_SECONDS[unit] for number, unit in terms)
    return None


def format_duration(seconds: float) -> str:
    """The two largest units: `45s`, `3m05s`, `2h30m`, `1d12h`."""
    minutes, secs = divmod(max(0, round(seconds)), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    if days:
        return f"{days}d{hours:02}h"
    if hours:
        return f"{hours}h{minutes:02}m"
    return f"{minutes}m{secs:02}s" if minutes else f"{secs}s"
