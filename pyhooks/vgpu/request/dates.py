"""Moments and months as people type them. Without a zone they are in local time."""

from __future__ import annotations

import contextlib
import re
import time
from datetime import date, datetime, timedelta

from vgpu.errors import VgpuError
from vgpu.request.durations import parse_duration
from vgpu.request.values import bad_value

_DAYS_AGO = {"today": 0, "yesterday": 1}
# strptime takes these without leading zeros too.
_SHORT_FORMS = ("%Y-%m", "%Y-%m-%d", "%Y-%m-%d %H:%M", "%Y-%m-%dT%H:%M")
_BAD_DATE = (ValueError, OverflowError, OSError)


def parse_moment(text: str, name: str) -> float:
    """Seconds since 1970. A day or a month stands for its start, and a duration for that long ago."""
    word = text.strip().lower()
    if word == "now":
        return time.time()
    if word in _DAYS_AGO:
        word = str(date.today() - timedelta(days=_DAYS_AGO[word]))
    # A bare number could be a year, and 08:00:00 a time of day.
    if re.fullmatch(r"[0-9][^:-]*[a-z]", word):
        with contextlib.suppress(VgpuError):
            return time.time() - parse_duration(word.removesuffix("ago"), name)
    word = re.sub(r"\s*(Z|UTC|GMT)$", "+00:00", word.upper().replace("/", "-"))
    # Python would take the zone of 2026-03-01+01:00 for a time of day.
    word = re.sub(r"^([0-9]{4}-[0-9]{2}-[0-9]{2})\s*(?=[+-])", r"\1T00:00", word)
    with contextlib.suppress(*_BAD_DATE):
        return datetime.fromisoformat(word).timestamp()
    for form in _SHORT_FORMS:
        with contextlib.suppress(*_BAD_DATE):
            return datetime.strptime(word, form).timestamp()
    raise bad_value(name, text, "it is not a date", "write it like 2026-03-01, 2026-03-01T14:30, today or 7d")


def parse_month(text: str, name: str) -> tuple[float, float]:
    """Its start, and the next month's."""
    with contextlib.suppress(*_BAD_DATE):
        first = datetime.strptime(text.strip().replace("/", "-"), "%Y-%m")
        return first.timestamp(), (first + timedelta(days=31)).replace(day=1).timestamp()
    raise bad_value(name, text, "it is not a month", "write it like 2026-03")
