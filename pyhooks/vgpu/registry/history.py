"""The accounting records of finished slices. docs/monitoring.md gives the format.

Each user appends to files of their own in the store, a record in one write. Full files are never renamed or
rewritten, only dropped, so writers need no lock and a kill can tear no more than the record being written.
"""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Iterable, Sequence

from vgpu.base import files as folders
from vgpu.errors import VgpuError
from vgpu.registry.folder import Entry
from vgpu.registry.locations import State
from vgpu.registry.record import Record, RecordGpu
from vgpu_shim import Usage

VERSION = 1
FILE_PREFIX = "history-"
FILE_SUFFIX = ".jsonl"
FULL_FILE_BYTES = 1 << 20
KEPT_FILES = 16


def booked_byte_seconds(content: Record, shares: Sequence[RecordGpu], until: float) -> float:
    """Memory booked over time, where `shares` have held since the last resize."""
    since = max(content.created_at, content.resized_at or 0)
    return content.earlier_byte_seconds + sum(share.memory_bytes for share in shares) * max(until - since, 0)


def note_end(state: State, entry: Entry, usage: Usage | None, ended_at: float, is_end_exact: bool) -> None:
    """A store that is full or read-only costs the record, and nothing else."""
    content, shares = entry.record, entry.shares(())
    if content is None or not shares:
        return
    fields = {
        "version": VERSION,
        "id": entry.id,
        "uid": entry.uid,
        "labels": dict(content.labels),
        "parent": content.parent,
        "started_at": content.created_at,
        "ended_at": max(ended_at, content.created_at),
        "is_end_exact": is_end_exact,
        "booked_byte_seconds": booked_byte_seconds(content, shares, ended_at),
        "gpus": [_gpu_fields(share, usage) for share in shares],
    }
    with (
        contextlib.suppress(OSError, VgpuError),
        folders.closing(folders.open_folder(state.writable_store())) as store,
        folders.closing(_open_newest(store)) as file,
    ):
        # The first newline ends whatever a killed writer left unfinished.
        os.write(file, f"\n{json.dumps(fields, separators=(',', ':'))}\n".encode())


def file_names(names: Iterable[str], prefix: str = FILE_PREFIX) -> list[str]:
    """Each user's oldest first."""
    return sorted(name for name in names if name.startswith(prefix) and name.endswith(FILE_SUFFIX))


def _gpu_fields(share: RecordGpu, usage: Usage | None) -> dict[str, object]:
    fields = {"id": share.id, "limit_bytes": share.memory_bytes, "cus": share.cu_mask.bit_count()}
    if usage is not None:
        found = usage.gpus.get(share.gpu_id)
        fields["peak_bytes"] = found.peak_bytes if found else 0
        fields["refusals"] = found.refusal_count if found else 0
    return {**fields, "shared": share.shared}


def _open_newest(store: int) -> int:
    """Names hold a serial number, and a random part so that nobody can take the next one first."""
    prefix = f"{FILE_PREFIX}{os.geteuid()}-"
    own = []
    for name in file_names(os.listdir(store), prefix):
        with contextlib.suppress(OSError, ValueError):
            if os.lstat(name, dir_fd=store).st_uid == os.geteuid():
                own.append((int(name.split("-")[2]), name))
    serial, name = max(own, default=(0, ""))
    flags = os.O_WRONLY | os.O_APPEND | os.O_NOFOLLOW | os.O_NONBLOCK
    with contextlib.suppress(OSError):
        found = os.lstat(name, dir_fd=store)
        # With a second link it could be any file of ours, put here by someone else.
        if found.st_size < FULL_FILE_BYTES and found.st_nlink == 1:
            return os.open(name, flags, dir_fd=store)
    for _, old in sorted(own)[: 1 - KEPT_FILES]:
        with contextlib.suppress(OSError):
            os.unlink(old, dir_fd=store)
    name = f"{prefix}{serial + 1:08}-{os.urandom(4).hex()}{FILE_SUFFIX}"
    file = os.open(name, flags | os.O_CREAT | os.O_EXCL, 0o644, dir_fd=store)
    os.fchmod(file, 0o644)
    return file
