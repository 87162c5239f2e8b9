"""A slice's usage, read from a ledger that is not trusted."""

from __future__ import annotations

from itertools import takewhile
from typing import NamedTuple

from ._core import ffi, lib
from .errors import checked, from_c

MAX_PROCESSES: int = lib.VGPU_MAX_SLOTS


class Use(NamedTuple):
    """Bytes held. ``overdraft_bytes`` is the part of ``runtime_bytes`` that was granted past the limit."""

    application_bytes: int = 0
    runtime_bytes: int = 0
    managed_bytes: int = 0
    overdraft_bytes: int = 0

    @property
    def used_bytes(self) -> int:
        return self.application_bytes + self.runtime_bytes + self.managed_bytes


class ProcessUsage(NamedTuple):
    """A live process that opened the GPU. ``pid`` is valid in its own namespace; ``gpus`` is by KFD id."""

    pid: int
    pid_namespace_inode: int
    uid: int
    name: str
    joined_at_ns: int
    gpus: dict[int, Use]


class GpuUsage(NamedTuple):
    """``use`` sums the live processes; the other figures cover the slice's whole life."""

    use: Use
    peak_bytes: int
    peak_overdraft_bytes: int
    refusal_count: int


class Refusal(NamedTuple):
    at_ns: int
    gpu_id: int
    pid: int
    pid_namespace_inode: int
    request_bytes: int
    used_bytes: int
    limit_bytes: int


class Usage(NamedTuple):
    """``gpus`` is by KFD id and lacks GPUs that no process has opened. Refusals are oldest first."""

    gpus: dict[int, GpuUsage]
    processes: tuple[ProcessUsage, ...]
    recent_refusals: tuple[Refusal, ...]


def read_ledger(ledger_fd: int) -> Usage:
    """Dead processes count for nothing. Raises RegionError or OSError, whatever the file holds."""
    action = "read the ledger"
    head = ffi.new("struct vgpu_ledger_head *")
    checked(lib.vgpu_ledger_read_head(ledger_fd, head), action)

    live = []
    for slot in range(head.slot_count):
        owner = ffi.new("struct vgpu_slot *")
        if checked(lib.vgpu_ledger_read_slot(ledger_fd, slot, owner), action):
            name = from_c(owner.name)
            process = ProcessUsage(
                owner.pid, owner.pid_namespace_inode, owner.uid, name, owner.joined_at_ns, {}
            )
            live.append((slot, owner, process))

    gpus = {}
    column, use = ffi.new("struct vgpu_column *"), ffi.new("struct vgpu_use *")
    for index, gpu_id in enumerate(takewhile(bool, head.gpu_ids)):
        checked(lib.vgpu_ledger_read_column(ledger_fd, index, head.slot_count, column), action)
        uses = []
        for slot, owner, process in live:
            if lib.vgpu_ledger_use(column, slot, owner, use):
                uses.append(
                    Use(use.application_bytes, use.runtime_bytes, use.managed_bytes, use.overdraft_bytes)
                )
                process.gpus[gpu_id] = uses[-1]
        totals = column.totals
        total = Use(*map(sum, zip(*uses, strict=True)))
        gpus[gpu_id] = GpuUsage(total, totals.peak_bytes, totals.peak_overdraft_bytes, totals.refusal_count)

    refusals = sorted(
        Refusal(*(getattr(entry, field) for field in Refusal._fields))
        for entry in head.refusals
        if entry.at_ns
    )
    return Usage(gpus, tuple(process for _, _, process in live), tuple(refusals))
