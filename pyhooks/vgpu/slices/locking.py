"""Slices that root has locked. Their owners can use and lower them, but not raise or remove them."""

from __future__ import annotations

import math
import os

from vgpu.errors import VgpuError
from vgpu.registry.entry import Entry
from vgpu.registry.record import PRIORITY_RANKS, Record


def require_root() -> None:
    if os.geteuid() != 0:
        raise VgpuError("only root can lock or unlock a slice", "use sudo")


def check_unlocked(entry: Entry, action: str) -> None:
    """`action` is a verb, for the error."""
    if entry.record is not None and entry.record.is_locked and os.geteuid() != 0:
        raise VgpuError(f"cannot {action} slice {entry.name!r}: root has locked it", "ask the admin")


def is_raised(entry: Entry, new: Record) -> bool:
    """Whether `new` gives the slice more of anything than it has."""
    old = entry.writable_record("resize")._replace(allocations=entry.allocations)
    return any(after > before for before, after in zip(_amounts(old), _amounts(new), strict=True))


def _amounts(content: Record) -> list[float]:
    amounts = [
        PRIORITY_RANKS[content.priority],
        content.time_limit_seconds or math.inf,
        content.idle_timeout_seconds or math.inf,
        not content.lends_cores,
        not content.lends_memory,
    ]
    for one in content.allocations:
        amounts += [one.memory_bytes, max(one.memory_bytes, one.max_memory_bytes)]
        amounts += [one.exclusive * one.cus, max(one.cus, one.max_cus)]
    return amounts
