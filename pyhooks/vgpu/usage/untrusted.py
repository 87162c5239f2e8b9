"""Text and times from files that anyone may have written, made safe for every view."""

from __future__ import annotations

from collections.abc import Mapping
from itertools import islice

_LONGEST_TEXT = 512
_MOST_LABELS = 64
_LATEST_TIME = 1e11


def text(value: str, longest: int = _LONGEST_TEXT) -> str:
    """File names and JSON can hold lone surrogates, which no encoder takes."""
    value = value[:longest]
    return value if value.isascii() else value.encode(errors="backslashreplace").decode()


def labels(pairs: Mapping[str, str]) -> dict[str, str]:
    return {text(key): text(value) for key, value in islice(pairs.items(), _MOST_LABELS)}


def moment(seconds: float) -> float | None:
    """None for NaN, and for a time that cannot be shown as a date."""
    return seconds if 0 < seconds < _LATEST_TIME else None


def slice_name(slice_id: str) -> str:
    return text(slice_id.rpartition("@")[0] or slice_id)
