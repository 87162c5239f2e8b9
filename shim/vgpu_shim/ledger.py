"""A slice's usage, read from a ledger that is not trusted."""

from __future__ import annotations

import time
from collections.abc import Container, Iterator
from itertools import takewhile

from ._core import ffi, lib
from .errors import checked, from_c
from .grant import GpuGrant, new_uncleared
from .parsing import mask_from_c
from .tuples import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from typing import Any

MAX_PROCESSES: int = lib.VGPU_MAX_SLOTS
LEDGER_MAPPING_BYTES: int = ffi.sizeof("struct vgpu_ledger")

_ACTION = "read the ledger"


class Activity(NamedTuple):
    """How much the queues of a process, or of a whole slice, have had to do on one GPU."""

    busy_seconds: float = 0.0
    busy_ratio: float = 0.0
    """From 0 to 1, over the last ten seconds."""
    active_at_ns: int = 0
    """By the wall clock. 0 is never. Work that waits in a paused queue counts here, but not as busy time."""


class Tick(NamedTuple):
    """What a process last noted for one GPU."""

    is_fresh: bool
    """False if the process gets no ticks, or is stopped. It then follows no change of its CUs."""
    cu_mask: int
    """The CUs that its queues may be using, borrowed ones included."""
    activity: Activity = Activity()
    wanted_bytes: int = 0
    """The limit that an allocation is waiting for, or 0."""
    asked_at_ns: int = 0


# Callers unpack and compare these tuples, so later figures are attributes only, as in os.stat_result.
class _UseTuple(NamedTuple):
    application_bytes: int = 0
    runtime_bytes: int = 0
    managed_bytes: int = 0
    overdraft_bytes: int = 0


class _GpuUsageTuple(NamedTuple):
    use: Use
    peak_bytes: int
    peak_overdraft_bytes: int
    refusal_count: int


class Use(_UseTuple):
    """Bytes held. ``overdraft_bytes`` is the part of ``runtime_bytes`` that was granted past the limit.

    ``spilled_bytes`` is the runtime's memory that lies in the host instead of in VRAM, and so is not "used".
    """

    spilled_bytes: int = 0
    tick: Tick | None = None
    """Of one process. None for an older shim, which keeps the CUs that it started with."""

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
    pinned_host_bytes: int = 0


class GpuUsage(_GpuUsageTuple):
    """``use`` sums the live processes; the other figures cover the slice's whole life."""

    peak_spilled_bytes: int = 0
    activity: Activity | None = None
    """None if no process of the slice has ever had a tick."""
    used_byte_seconds: float = 0.0
    busy_cu_seconds: float = 0.0
    """These two are counted at ticks."""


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


class TickSummary(NamedTuple):
    """A slice's work on one GPU."""

    has_processes: bool
    has_all_ticks: bool
    has_any_tick: bool
    """Fresh ones, among the processes that have opened the GPU."""
    has_request: bool
    """An allocation is waiting."""
    active_at_ns: int
    """When a process last had work on the GPU, or joined the slice."""


class EnvironmentGrant(NamedTuple):
    """What a bare environment granted, on the GPUs that its processes have opened, in their own order."""

    created_at_ns: int
    gpus: tuple[GpuGrant, ...]


def ledger_bytes(gpu_count: int) -> int:
    """The space that a ledger needs to serve every process that a slice of so many GPUs can have."""
    return int(lib.vgpu_column_offset(gpu_count))


def read_ledger(ledger_fd: int, gpu_ids: Container[int] | None = None) -> Usage:
    """Dead processes count for nothing. Raises RegionError or OSError, whatever the file holds.

    With ``gpu_ids``, no time goes to any other GPU that the file names.
    """
    head = _read_head(ledger_fd)
    live = []
    owners = new_uncleared("struct vgpu_slot[]", head.slot_count)
    is_live = ffi.new("bool[]", head.slot_count)
    for slot in range(head.slot_count):
        owner = owners + slot
        if checked(lib.vgpu_ledger_read_slot(ledger_fd, slot, owner), _ACTION):
            name = from_c(owner.name)
            process = ProcessUsage(
                owner.pid,
                owner.pid_namespace_inode,
                owner.uid,
                name,
                owner.joined_at_ns,
                {},
                owner.host_bytes,
            )
            is_live[slot] = True
            live.append((slot, owner, process))

    gpus = {}
    use = ffi.new("struct vgpu_use *")
    ticks = new_uncleared("struct vgpu_tick[]", head.slot_count)
    report = ffi.new("struct vgpu_tick_report *")
    activity, cus = report.activity, ffi.buffer(report.cus.words)  # views of `report`
    for index, gpu_id, column in _read_columns(ledger_fd, head, head.slot_count, gpu_ids):
        if column.totals.import_count:
            holdings = new_uncleared("struct vgpu_holdings *")
            checked(
                lib.vgpu_ledger_add_unpaid(ledger_fd, index, head.slot_count, is_live, column, holdings),
                _ACTION,
            )
        if live:
            checked(lib.vgpu_ticks_read(ledger_fd, index, head.slot_count, ticks), _ACTION)
        now_ns = time.time_ns()
        uses = []
        for slot, owner, process in live:
            if lib.vgpu_ledger_use(column, slot, owner, use):
                own = Use(use.application_bytes, use.runtime_bytes, use.managed_bytes, use.overdraft_bytes)
                own.spilled_bytes = use.spilled_bytes
                if lib.vgpu_tick_describe(ticks + slot, owner, now_ns, report):
                    cu_mask = int.from_bytes(cus[:], "little")
                    own.tick = Tick(
                        report.is_fresh, cu_mask, _activity(activity), report.wanted_bytes, report.asked_at_ns
                    )
                uses.append(own)
                process.gpus[gpu_id] = own
        totals = column.totals
        total = Use(*map(sum, zip(*uses, strict=True)))
        total.spilled_bytes = sum(own.spilled_bytes for own in uses)
        gpus[gpu_id] = GpuUsage(total, totals.peak_bytes, totals.peak_overdraft_bytes, totals.refusal_count)
        gpus[gpu_id].peak_spilled_bytes = totals.peak_spilled_bytes
        if totals.has_ticked:
            lib.vgpu_activity_describe(ffi.addressof(totals.activity), now_ns, ffi.addressof(activity))
            gpus[gpu_id].activity = _activity(activity)
            gpus[gpu_id].used_byte_seconds = (totals.used_mib_ms << 20) / 1000
            gpus[gpu_id].busy_cu_seconds = totals.busy_cu_ms / 1000

    refusals = sorted(
        Refusal(e.at_ns, e.gpu_id, e.pid, e.pid_namespace_inode, e.request_bytes, e.used_bytes, e.limit_bytes)
        for e in head.refusals
        if e.at_ns
    )
    return Usage(gpus, tuple(process for _, _, process in live), tuple(refusals))


def read_tick_summary(ledger_fd: int, gpu_id: int) -> TickSummary:
    """Far quicker than `read_ledger`, and raises as that does."""
    found = ffi.new("struct vgpu_tick_summary *")
    checked(lib.vgpu_ticks_summarize(ledger_fd, gpu_id, found), _ACTION)
    return TickSummary(
        found.has_processes, found.has_all_ticks, found.has_any_tick, found.has_request, found.active_at_ns
    )


def read_environment_grant(ledger_fd: int) -> EnvironmentGrant | None:
    """None for the ledger of a slice folder, whose grant is a file of its own. Raises as `read_ledger`."""
    head = _read_head(ledger_fd)
    stored = ffi.new("struct vgpu_grant *")
    result = lib.vgpu_grant_read(ledger_fd, ffi.offsetof("struct vgpu_ledger", "grant"), stored)
    # In a folder's ledger that part is zeros, or lies beyond the end of the file.
    if not stored.flags & lib.VGPU_GRANT_FROM_ENVIRONMENT:
        return None
    checked(result, _ACTION)
    places = [(column.totals.grant_index, gpu_id) for _, gpu_id, column in _read_columns(ledger_fd, head, 0)]
    gpus = tuple(
        GpuGrant(gpu_id, stored.gpus[index].limit_bytes, mask_from_c(stored.gpus[index].cus) or None)
        if index < stored.gpu_count
        else GpuGrant(gpu_id, stored.other_gpus_limit_bytes)
        for index, gpu_id in sorted(places)
    )
    return EnvironmentGrant(head.created_at_ns, gpus)


def _activity(report: Any) -> Activity:
    return Activity(report.busy_seconds, report.busy_ratio, report.active_at_ns)


def _read_head(ledger_fd: int) -> Any:
    head = ffi.new("struct vgpu_ledger_head *")
    checked(lib.vgpu_ledger_read_head(ledger_fd, head), _ACTION)
    return head


def _read_columns(
    ledger_fd: int, head: Any, slot_count: int, gpu_ids: Container[int] | None = None
) -> Iterator[tuple[int, int, Any]]:
    """Each GPU's place, id and column, in one buffer. Like the shim, it takes an id's first column."""
    column, seen = new_uncleared("struct vgpu_column *"), set()
    for index, gpu_id in enumerate(takewhile(bool, head.gpu_ids)):
        if gpu_id not in seen and (gpu_ids is None or gpu_id in gpu_ids):
            seen.add(gpu_id)
            checked(lib.vgpu_ledger_read_column(ledger_fd, index, slot_count, column), _ACTION)
            yield index, gpu_id, column
