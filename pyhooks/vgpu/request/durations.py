"""Lengths of time, from the command line, a file or Python."""

from __future__ import annotations

import datetime
import math
import re

from vgpu.base.units import SECONDS_BY_UNIT
from vgpu.request.values import bad_value

_MOST_SECONDS = 3650 * SECONDS_BY_UNIT["d"]
_NUMBER = r"[0-9]{1,12}(?:\.[0-9]{0,9})?|\.[0-9]{1,9}"
_PART = rf"({_NUMBER})\s*(d(?:ays?)?|h(?:ours?|rs?)?|m(?:inutes?|ins?)?|s(?:econds?|ecs?)?)(?![a-z])\s*"
_AS_IN_SLURM = r"(?:([0-9]{1,6})-)?([0-9]{1,6}):([0-5][0-9]):([0-5][0-9])"
_FIX = "write it like 90s, 10m, 1h30m, 2d or 08:00:00"


def parse_duration(value: object, name: str, least_seconds: float = 0) -> float:
    """Seconds. `unlimited` is infinity."""
    seconds = _seconds_of(value)
    if seconds is None or not seconds >= 0:
        raise bad_value(name, value, "it is not a length of time", _FIX)
    if seconds < least_seconds:
        raise bad_value(name, value, f"it must be at least {least_seconds:g}s", "for none, write unlimited")
    if math.inf > seconds > _MOST_SECONDS:
        raise bad_value(name, value, "it is more than ten years", "write unlimited")
    return float(seconds)


def _seconds_of(value: object) -> float | None:
    if isinstance(value, datetime.timedelta):
        return value.total_seconds()
    if isinstance(value, (int, float)):
        return None if isinstance(value, bool) else value
    # TOML reads an unquoted 08:00:00 as a time of day.
    text = str(value).strip().lower() if isinstance(value, (str, datetime.time)) else ""
    if text in ("unlimited", "inf", "infinity", "none"):
        return math.inf
    if re.fullmatch(_NUMBER, text):
        return float(text)
    if clock := re.fullmatch(_AS_IN_SLURM, text):
        parts = zip(clock.groups(), SECONDS_BY_UNIT.values(), strict=True)
        return sum(int(part or 0) * unit for part, unit in parts)
    if re.fullmatch(f"(?:{_PART}){{1,4}}", text):
        return sum(float(count) * SECONDS_BY_UNIT[unit[0]] for count, unit in re.findall(_PART, text))
    return None
