"""Interleaved measurements, and how they are summed up."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Mapping
from typing import Literal, NamedTuple

BASELINE, OURS = "none", "vgpu"
Unit = Literal["x", "ns", "ms", "KiB", "MB", "%", "calls", "/s"]


class Figure(NamedTuple):
    """The median over the rounds, and their quartiles."""

    median: float
    low: float
    high: float

    @classmethod
    def of(cls, values: list[float]) -> Figure:
        if len(values) == 1:
            return cls(values[0], values[0], values[0])
        low, median, high = statistics.quantiles(values, n=4, method="inclusive")
        return cls(median, low, high)


class Row(NamedTuple):
    case: str
    unit: Unit
    figures: Mapping[str, Figure]  # by column
    target: float | None = None  # the most that ours may be
    baseline: str = ""
    is_target_least: bool = False  # it is the least instead

    @property
    def is_missed(self) -> bool:
        if self.target is None:
            return False
        median = self.figures[OURS].median
        return median < self.target if self.is_target_least else median > self.target


def interleave(columns: Mapping[str, Callable[[], float]], rounds: int) -> dict[str, list[float]]:
    """Measures every column in each round, each taking its turn to go first, after one round to warm up."""
    names = list(columns)
    samples: dict[str, list[float]] = {name: [] for name in names}
    for number in range(rounds + 1):
        first = number % len(names)
        for name in names[first:] + names[:first]:
            samples[name].append(columns[name]())
    return {name: values[1:] for name, values in samples.items()}


def compare(case: str, unit: Unit, samples: Mapping[str, list[float]], target: float | None) -> Row:
    """Each round's sample against the baseline's of that round: a ratio for "x", else a difference.

    Samples of time are in nanoseconds.
    """
    base, scale = samples[BASELINE], 1e-6 if unit == "ms" else 1
    figures = {
        name: Figure.of(
            [a / b if unit == "x" else (a - b) * scale for a, b in zip(values, base, strict=True)]
        )
        for name, values in samples.items()
        if name != BASELINE
    }
    middle = statistics.median(base)
    return Row(case, unit, figures, target, f"{middle:.0f} KiB" if unit == "KiB" else _duration(middle))


def alone(case: str, unit: Unit, values: list[float], target: float | None, baseline: str = "") -> Row:
    return Row(case, unit, {OURS: Figure.of(values)}, target, baseline)


def _duration(nanoseconds: float) -> str:
    if nanoseconds < 1e3:
        return f"{nanoseconds:.0f} ns"
    return f"{nanoseconds / 1e3:.3g} us" if nanoseconds < 1e6 else f"{nanoseconds / 1e6:.3g} ms"
