"""Shares, sizes and CU sets, and how they are spelt for people. A CU set is an int whose bit k is CU k."""

from __future__ import annotations

from collections.abc import Iterable
from functools import lru_cache

import vgpu_shim
from vgpu_shim.parsing import cus_of as cus_of
from vgpu_shim.tuples import NamedTuple

MIB = 1 << 20
GIB = 1 << 30
SECONDS_BY_UNIT = {"d": 86400, "h": 3600, "m": 60, "s": 1}


class Share(NamedTuple):
    """A fraction of a GPU: a percentage, or some sixteenths."""

    parts: int
    whole: int = 100

    def of(self, amount: int) -> int:
        return amount * self.parts // self.whole


WHOLE = Share(100)


def format_size(size_bytes: int) -> str:
    """`16 GiB`, `1.5 GiB`, `512 MiB`. It rounds down, so that a size shown as free can be asked for."""
    for shift, unit in ((40, "TiB"), (30, "GiB"), (20, "MiB"), (10, "KiB")):
        if size_bytes >> shift > 0:
            whole, hundredths = divmod(size_bytes * 100 >> shift, 100)
            return f"{whole}.{hundredths:02}".rstrip("0").rstrip(".") + f" {unit}"
    return format_count(size_bytes, "byte")


def format_duration(seconds: float) -> str:
    """As --time takes it, to the second: `45s`, `1h30m`, `2d`."""
    parts, left = [], round(seconds)
    for unit, unit_seconds in SECONDS_BY_UNIT.items():
        count, left = divmod(left, unit_seconds)
        parts += [f"{count}{unit}"] * (count > 0)
    return "".join(parts) or "0s"


def format_count(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def mask_of(cus: Iterable[int]) -> int:
    return _mask_of_set(frozenset(cus))


@lru_cache(maxsize=256)
def _mask_of_set(cus: frozenset[int]) -> int:
    return sum(1 << cu for cu in cus)


def format_cu_list(cu_mask: int) -> str:
    """`0-75,100-103`, as HSA_CU_MASK spells it."""
    return vgpu_shim.format_cu_list(cus_of(cu_mask))
