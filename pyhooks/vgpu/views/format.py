"""What the terminal views and the page share: figures as text, slices' symbols, and rows."""

from __future__ import annotations

import string
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from vgpu.base.units import cus_of, format_count
from vgpu.registry.record import IDLE_TIMEOUT
from vgpu.usage.snapshot import GpuState, Process, ProcessGpu, Slice, SliceGpu, Snapshot

UNKNOWN = "-"
FREE, SHARED, LOAN = ".", "~", "+"
DAY_SECONDS = 86400
LOAN_HEADINGS = ("GPU", "Max memory", "Loan", "Max CUs", "CU loan", "Notes")

SYMBOLS = string.ascii_uppercase + string.ascii_lowercase + string.digits


class Mark(NamedTuple):
    """A slice's symbol, which tells slices apart without colour too, and the number that picks its colour."""

    symbol: str
    number: int


def marks(snapshot: Snapshot) -> dict[str, Mark]:
    """By name, in order of age, so that a new slice changes no other's mark."""
    by_age = sorted(snapshot.slices, key=lambda slice_: slice_.created_at or 0)
    return {slice_.name: Mark(SYMBOLS[n % len(SYMBOLS)], n) for n, slice_ in enumerate(by_age)}


class Cu(NamedTuple):
    holder: Slice | str = FREE
    """The slice that has it alone, SHARED or FREE."""
    is_leaving: bool = False
    """A resize has taken it from its holder, whose programs have yet to let it go."""
    borrower: Slice | None = None


def cu_states(gpu: GpuState, tenants: Sequence[tuple[Slice, SliceGpu]]) -> list[Cu]:
    states = [Cu()] * gpu.cus
    for slice_, share in sorted(tenants, key=lambda tenant: not tenant[1].shares_cus):
        for cu in cus_of(share.cu_mask & (1 << gpu.cus) - 1):
            states[cu] = Cu(SHARED if share.shares_cus else slice_)
    for slice_, share in tenants:
        for cu in cus_of((share.still_held_cu_mask or 0) & (1 << gpu.cus) - 1):
            states[cu] = states[cu]._replace(holder=SHARED if share.shares_cus else slice_, is_leaving=True)
        for cu in cus_of((share.borrowed_cu_mask or 0) & (1 << gpu.cus) - 1):
            states[cu] = states[cu]._replace(borrower=slice_)
    return states


class Stretches(NamedTuple):
    """A slice's part of a GPU's memory bar. What it has lent is left out: the borrower's part shows that."""

    own_bytes: int
    own_used_bytes: int
    loan_bytes: int
    loan_used_bytes: int


def stretches(share: SliceGpu) -> Stretches:
    used_bytes, loan_bytes = share.used_bytes or 0, share.borrowed_bytes or 0
    kept_bytes = (share.limit_bytes or 0) - (share.lent_bytes or 0)
    loan_used_bytes = min(max(used_bytes - kept_bytes, 0), loan_bytes)
    own_used_bytes = used_bytes - loan_used_bytes
    return Stretches(max(kept_bytes, own_used_bytes), own_used_bytes, loan_bytes, loan_used_bytes)


def loan_rows(snapshot: Snapshot) -> Iterator[tuple[Slice, list[str]]]:
    """The cells under LOAN_HEADINGS, for each slice that has a part in loans or is letting CUs go."""
    indexes = snapshot.gpu_indexes()
    for slice_ in snapshot.slices:
        for share in slice_.gpus:
            if slice_.lends is not None or share.still_held_cu_mask:
                cus = ((mask or 0).bit_count() for mask in (share.borrowed_cu_mask, share.lent_cu_mask))
                cells = [
                    number(indexes.get(share.gpu)),
                    size(share.max_bytes or share.limit_bytes),
                    _loan(size(share.borrowed_bytes or 0), size(share.lent_bytes or 0)),
                    str(share.max_cus or share.cu_mask.bit_count()),
                    _loan(*map(str, cus)),
                    ", ".join(_loan_notes(slice_, share)),
                ]
                yield slice_, cells


def _loan(borrowed: str, lent: str) -> str:
    return " ".join(sign + amount for sign, amount in (("+", borrowed), ("-", lent)) if amount != "0") or "0"


def _loan_notes(slice_: Slice, share: SliceGpu) -> Iterator[str]:
    """The most urgent first, since a narrow terminal cuts the rest off."""
    notes = {
        "recalled": slice_.is_recalled,
        "paused": share.is_paused,
        "no agent": slice_.has_agent is False,
        f"still on {format_count((share.still_held_cu_mask or 0).bit_count(), 'old CU')}": (
            share.still_held_cu_mask
        ),
        "best effort": share.is_best_effort,
        f"lends {','.join(slice_.lends or ())}": slice_.lends,
    }
    return (note for note, applies in notes.items() if applies)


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
    for process in snapshot.outside_processes or ():
        if process.has_escaped_login and any(map(snapshot.is_escape, process.gpus)):
            yield f"{process.user}/login", f"escaped: process {process.pid} uses the GPU with no limit"


def summary(snapshot: Snapshot) -> str:
    """The agent is mentioned only where it runs or is missed."""
    parts = [format_count(len(snapshot.gpus), "GPU"), format_count(len(snapshot.slices), "slice")]
    if snapshot.agents or any(slice_.lends is not None for slice_ in snapshot.slices):
        parts.append("agent running" if snapshot.agents else "no agent")
    return ", ".join(parts)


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
    loan = f"{LOAN}{share.borrowed_cu_mask.bit_count()}" if share.borrowed_cu_mask else ""
    return f"{SHARED * share.shares_cus}{share.cu_mask.bit_count()}{loan}"


def percent(ratio: float | None) -> str:
    return number(None if ratio is None else 100 * ratio, "%")


def idle(seconds: float | None) -> str:
    """In four characters at most."""
    if seconds is None:
        return UNKNOWN
    for unit_seconds, unit in ((DAY_SECONDS, "d"), (3600, "h"), (60, "m")):
        if seconds >= 2 * unit_seconds:
            return f"{int(seconds / unit_seconds)}{unit}"
    return f"{int(seconds)}s"


def age(started_at: float | None, now: float) -> str:
    return idle(started_at and max(now - started_at, 0))


def time_left(slice_: Slice, now: float, if_idle: str) -> str:
    """`if_idle` marks an end that GPU work would put off."""
    if slice_.ends_at is None:
        return UNKNOWN
    left = idle(slice_.ends_at - now) if slice_.ends_at > now else "due"
    return left + if_idle * (slice_.ends_by == IDLE_TIMEOUT)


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
