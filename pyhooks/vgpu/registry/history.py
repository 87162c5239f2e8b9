"""The accounting records of finished slices. docs/monitoring.md gives the format.

Each user appends to files of their own in the store, a record in one write. Full files are never renamed or
rewritten, only dropped, so writers need no lock and a kill can tear no more than the record being written.
"""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Iterable, Sequence

from vgpu.base import files
from vgpu.errors import VgpuError
from vgpu.placement.allocation import Allocation
from vgpu.registry.entry import Entry
from vgpu.registry.locations import State
from vgpu.registry.record import Record
from vgpu_shim import Usage

VERSION = 1
FILE_PREFIX = "history-"
FILE_SUFFIX = ".jsonl"
FULL_FILE_BYTES = 1 << 20
KEPT_FILES = 16
_KEPT_RESIZES = 32


def booked_byte_seconds(content: Record, allocations: Sequence[Allocation], until: float) -> float:
    """Memory booked over time, where `allocations` have held since the last resize."""
    since = max(content.created_at, content.resized_at or 0)
    return content.earlier_byte_seconds + sum(one.memory_bytes for one in allocations) * max(until - since, 0)


def booked_cu_seconds(content: Record, allocations: Sequence[Allocation], until: float) -> float:
    """The same for CUs. An older vgpu's resize kept no such sum, and changed no CUs."""
    since = content.created_at
    if content.earlier_cu_seconds is not None:
        since = max(since, content.resized_at or 0)
    return (content.earlier_cu_seconds or 0) + sum(one.cus for one in allocations) * max(until - since, 0)


def with_resize(content: Record, allocations: Sequence[Allocation], at: float) -> Record:
    """Closes the time in which `allocations` have held."""
    sums = booked_byte_seconds(content, allocations, at), booked_cu_seconds(content, allocations, at)
    resizes = [*content.resizes, (at, *sums)]
    if len(resizes) > _KEPT_RESIZES:
        # The one whose neighbours are nearest, since that blurs the shortest time.
        del resizes[
            min(range(1, len(resizes) - 1), key=lambda one: resizes[one + 1][0] - resizes[one - 1][0])
        ]
    return content._replace(
        resized_at=at, earlier_byte_seconds=sums[0], earlier_cu_seconds=sums[1], resizes=tuple(resizes)
    )


def account_fields(
    entry: Entry, usage: Usage | None, ended_at: float, is_end_exact: bool
) -> dict[str, object] | None:
    """None if its files do not say what it booked."""
    content = entry.record
    if content is None or not entry.allocations:
        return None
    if content.end_reason_at == content.expires_at:  # it expired unused, and is cleared only now
        ended_at, is_end_exact = content.expires_at, True
    return {
        "version": VERSION,
        "id": entry.id,
        "uid": entry.uid,
        "labels": dict(content.labels),
        "parent": content.parent,
        "started_at": content.created_at,
        "ended_at": max(ended_at, content.created_at),
        "is_end_exact": is_end_exact,
        "booked_byte_seconds": booked_byte_seconds(content, entry.allocations, ended_at),
        "booked_cu_seconds": booked_cu_seconds(content, entry.allocations, ended_at),
        "end_reason": content.end_reason,
        **({"resizes": content.resizes} if content.resizes else {}),
        "gpus": [_gpu_fields(allocation, usage) for allocation in entry.allocations],
    }


def note_end(state: State, entry: Entry, usage: Usage | None, ended_at: float, is_end_exact: bool) -> bool:
    """False if the store is full or read-only, which costs the record and nothing else."""
    if (fields := account_fields(entry, usage, ended_at, is_end_exact)) is None:
        return True
    with (
        contextlib.suppress(OSError, VgpuError),
        files.closing(files.open_folder(state.writable_store())) as store,
        files.closing(_open_newest(store)) as file,
    ):
        # The first newline ends whatever a killed writer left unfinished.
        line = f"\n{json.dumps(fields, separators=(',', ':'))}\n".encode()
        return os.write(file, line) == len(line)
    return False


def file_names(names: Iterable[str], prefix: str = FILE_PREFIX) -> list[str]:
    """Each user's oldest first."""
    return sorted(name for name in names if name.startswith(prefix) and name.endswith(FILE_SUFFIX))


def oldest_kept(names: Iterable[str]) -> list[str]:
    """The oldest file of each user who once had older ones."""
    oldest = {name.split("-")[1]: name for name in reversed(file_names(names))}
    return [name for name in oldest.values() if "-00000001-" not in name]


def _gpu_fields(allocation: Allocation, usage: Usage | None) -> dict[str, object]:
    fields = {"id": allocation.gpu.id, "limit_bytes": allocation.memory_bytes, "cus": allocation.cus}
    if usage is not None:
        on_gpu = usage.gpus.get(allocation.gpu.gpu_id or 0)
        fields["peak_bytes"] = on_gpu.peak_bytes if on_gpu else 0
        fields["refusals"] = on_gpu.refusal_count if on_gpu else 0
        if on_gpu and on_gpu.activity:
            fields["busy_seconds"] = round(on_gpu.activity.busy_seconds, 3)
            fields["active_at"] = on_gpu.activity.active_at_ns / 1e9
        if on_gpu is None or on_gpu.activity:  # it was never opened, or there were ticks to count by
            fields["used_byte_seconds"] = round(on_gpu.used_byte_seconds) if on_gpu else 0
            fields["used_cu_seconds"] = on_gpu.busy_cu_seconds if on_gpu else 0
    return {**fields, "shared": not allocation.exclusive}


def _open_newest(store: int) -> int:
    """Names hold a serial number, and a random part so that nobody can take the next one first."""
    prefix = f"{FILE_PREFIX}{os.geteuid()}-"
    own = []
    for name in file_names(os.listdir(store), prefix):
        with files.unless_absent(), contextlib.suppress(ValueError):
            if os.lstat(name, dir_fd=store).st_uid == os.geteuid():
                own.append((int(name.split("-")[2]), name))
    serial, name = max(own, default=(0, ""))
    flags = os.O_WRONLY | os.O_APPEND | os.O_NOFOLLOW | os.O_NONBLOCK
    with files.unless_absent(or_denied=True):
        found = os.lstat(name, dir_fd=store)
        # With a second link it could be any file of ours, put here by someone else.
        if found.st_size < FULL_FILE_BYTES and found.st_nlink == 1:
            return os.open(name, flags, dir_fd=store)
    # By serial number, not by count: writers that race each start a file with the same number.
    for old_serial, old in own:
        if old_serial <= serial + 1 - KEPT_FILES:
            files.remove_tree(old, store)
    name = f"{prefix}{serial + 1:08}-{os.urandom(4).hex()}{FILE_SUFFIX}"
    file = os.open(name, flags | os.O_CREAT | os.O_EXCL, 0o644, dir_fd=store)
    with files.closing_on_error(file):
        os.fchmod(file, 0o644)
    return file
