"""What the terminal views and the page share: figures as text, slices' symbols, and rows."""

from __future__ import annotations

import string
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from vgpu.usage.snapshot import GpuState, Process, ProcessGpu, Slice, SliceGpu, Snapshot

UNKNOWN = "-"
FREE, SHARED = ".", "~"
DAY_SECONDS = 86400

SYMBOLS = string.ascii_uppercase + string.ascii_lowercase + string.digits


class Mark(NamedTuple):
    """A slice's symbol, which tells slices apart without colour too, and the number that picks its colour."""

    symbol: str
    number: int


def marks(snapshot: Snapshot) -> dict[str, Mark]:
    """By name, in order of age, so that a new slice changes no other's mark."""
    by_age = sorted(snapshot.slices, key=lambda slice_: slice_.created_at or 0)
    return {slice_.name: Mark(SYMBOLS[n % len(SYMBOLS)], n) for n, slice_ in enumerate(by_age)}


def cu_holders(gpu: GpuState, tenants: Sequence[tuple[Slice, SliceGpu]]) -> list[Slice | str]:
    """For each CU: the slice that has it alone, SHARED or FREE."""
    holders: list[Slice | str] = [FREE] * gpu.cus
    for slice_, share in sorted(tenants, key=lambda tenant: not tenant[1].shares_cus):
        for cu in range(gpu.cus):
            if share.cu_mask >> cu & 1:
                holders[cu] = SHARED if share.shares_cus else slice_
    return holders


def process_rows(snapshot: Snapshot) -> Iterator[tuple[Slice | None, Process, ProcessGpu]]:
    """A row for each process and GPU: the outsiders, then the rest under their innermost slice."""
    for process in snapshot.outside_processes or ():
        yield from ((None, process, use) for use in process.gpus)
    listed_within = {
        (slice_.parent, process[:2]) for slice_ in snapshot.slices for process in slice_.processes or ()
    }
    for slice_ in snapshot.slices:
        for process in slice_.processes or ():
            if (slice_.name, process[:2]) not in listed_within:
                uses = [use for use in process.gpus if use.used_bytes] or process.gpus[:1]
                yield from ((slice_, process, use) for use in uses)


def warnings(snapshot: Snapshot) -> Iterator[tuple[str, str]]:
    """What is wrong with which slice."""
    yield from ((problem.slice, problem.message) for problem in snapshot.errors)
    for slice_ in snapshot.slices:
        if held_bytes := sum(share.unenforced_bytes or 0 for share in slice_.gpus):
            cause = "its container holds {} without the shim, as a musl or static program does"
            yield slice_.name, f"unenforced: {cause.format(size(held_bytes))}"


def short_model(gpu: GpuState) -> str:
    return (gpu.model or UNKNOWN).removeprefix("AMD ").removeprefix("Instinct ").removeprefix("Radeon ")


def size(size_bytes: int | None) -> str:
    """To three or four digits, so that columns stay narrow."""
    if size_bytes is None:
        return UNKNOWN
    for shift, unit in ((60, "EiB"), (50, "PiB"), (40, "TiB"), (30, "GiB"), (20, "MiB"), (10, "KiB")):
        if size_bytes >> shift:
            amount = size_bytes / (1 << shift)
            return f"{round(amount, 0 if amount >= 100 else 1 if amount >= 10 else 2):g} {unit}"
    return str(size_bytes)


def limit(share: SliceGpu) -> str:
    return "none" if share.limit_bytes is None else size(share.limit_bytes)


def cus(share: SliceGpu) -> str:
    return f"{SHARED * share.shares_cus}{share.cu_mask.bit_count()}"


def number(value: float | None, unit: str = "") -> str:
    return UNKNOWN if value is None else f"{round(value)}{unit}"


def duration(seconds: float) -> str:
    for unit_seconds, unit in ((DAY_SECONDS, "d"), (3600, "h"), (60, "min")):
        if seconds >= unit_seconds:
            return f"{seconds / unit_seconds:.1f} {unit}"
    return f"{seconds:.1f} s"


def clock(seconds: float, with_date: bool = False) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S" if with_date else "%H:%M:%S", time.localtime(seconds))


def labels(pairs: Mapping[str, str]) -> str:
    return " ".join(f"{key}={value}" for key, value in pairs.items())
