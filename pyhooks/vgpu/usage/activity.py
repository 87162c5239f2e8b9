"""How busy a slice or a process is: what its ticks counted, and the long kernels that they cannot see.

A tick sees a queue's pointers move, and they stand still while one kernel runs. Starting a kernel moves them.
So if the driver shows waves while the ticks show nothing new, those waves have run since the last activity.
"""

from __future__ import annotations

import time
from collections.abc import Hashable
from typing import NamedTuple

from vgpu_shim.ledger import Activity

# The time that a busy ratio covers, as in csrc/core/ticks.c.
_RATIO_SECONDS = 10.0
# Longer than the time between two ticks, so that nothing that they have yet to count is counted here.
_QUIET_SECONDS = 0.5


class Busy(NamedTuple):
    ratio: float | None = None
    seconds: float | None = None
    idle_seconds: float | None = None


_UNKNOWN, _ACTIVE = Busy(), Busy(idle_seconds=0.0)


class _LongKernels(NamedTuple):
    """The time in which a slice or a process had waves and its ticks saw nothing."""

    spans: tuple[tuple[float, float], ...] = ()
    """From and until: the latest ones, oldest first."""
    total_seconds: float = 0.0
    """From the first snapshot on."""


class BusyMeter:
    """Remembers long kernels from one snapshot to the next, so that they still count once they have ended.

    In each snapshot, `note` everything that still exists. The rest is forgotten.
    """

    def __init__(self) -> None:
        self._now = self._earlier_at = self._booted_at = 0.0
        self._kernels: dict[Hashable, _LongKernels] = {}
        self._earlier: dict[Hashable, _LongKernels] = {}

    def start_snapshot(self, now: float) -> None:
        self._earlier_at, self._now = min(self._now, now), now
        self._booted_at = time.time() - time.clock_gettime(time.CLOCK_BOOTTIME)
        self._earlier, self._kernels = self._kernels, {}

    def note(self, key: Hashable, counted: Activity | None, occupied_cus: int | None) -> None:
        """`counted` is None where there are no ticks."""
        kernels = self._earlier.get(key)
        if occupied_cus and counted and 0 < counted.active_at_ns / 1e9 < self._now - _QUIET_SECONDS:
            kernels = self._extend(kernels or _LongKernels(), counted.active_at_ns / 1e9)
        if kernels:
            self._kernels[key] = kernels

    def measure(
        self, key: Hashable, counted: Activity | None, occupied_cus: int | None, began_at: float | None
    ) -> Busy:
        """What has never been active is idle since `began_at`, or the boot, which clears all ledgers."""
        if counted is None:
            return _ACTIVE if occupied_cus else _UNKNOWN
        now, active_at = self._now, counted.active_at_ns / 1e9
        ratio, seconds = counted.busy_ratio, counted.busy_seconds
        if kernels := self._kernels.get(key):
            recent = (max(until - max(since, now - _RATIO_SECONDS), 0) for since, until in kernels.spans)
            ratio += sum(recent) / _RATIO_SECONDS
            seconds += kernels.total_seconds
            active_at = max(active_at, kernels.spans[-1][1])
        idle_since = now if occupied_cus else active_at or (began_at and max(began_at, self._booted_at))
        idle_seconds = round(max(now - idle_since, 0.0), 3) if idle_since else None
        return Busy(round(min(ratio, 1.0), 3), round(seconds, 3), idle_seconds)

    def _extend(self, kernels: _LongKernels, active_at: float) -> _LongKernels:
        """Waves may also be those of a launch since the last tick, so nothing goes back past a snapshot."""
        now, since = self._now, max(active_at, self._earlier_at)
        total_seconds = kernels.total_seconds + (now - since if self._earlier_at else 0)
        spans = [span for span in kernels.spans if now - _RATIO_SECONDS < span[1] <= since]
        if spans and spans[-1][1] == since:
            since = spans.pop()[0]
        return _LongKernels((*spans, (since, now)), total_seconds)
