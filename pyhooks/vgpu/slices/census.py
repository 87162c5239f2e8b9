"""Divides a GPU's used memory between its slices and everything else, as far as the caller may see.

Where it cannot tell, it takes memory for a slice's. That is booked already, and must not count twice.
"""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path

import vgpu_shim
from vgpu.hardware import pids
from vgpu.hardware.readings import KfdProcesses, card_used_bytes
from vgpu.hardware.topology import Gpu
from vgpu.placement.outside import Holder, Outside
from vgpu.registry.entry import Entry, granted_allocations
from vgpu.slices.host import Host
from vgpu_shim.tuples import NamedTuple

# Not imported: a waiter of commit 86eeb23 loads this file after an upgrade, beside its own older modules.
_SUPERVISOR = "vgpu-run"
_MOST_COUNTS = 4


class Census(NamedTuple):
    outside: Outside
    ownerless_bytes: int
    """In no live KFD process that we can see: graphics memory, or what the driver is still freeing."""


class _Tenant(NamedTuple):
    """An outermost slice that has processes. Its ledger covers the slices inside it."""

    entry: Entry
    usage: vgpu_shim.Usage | None  # None if the ledger is private or damaged
    # Managed memory is charged wherever its pages are, so a ledger gives a range.
    least_bytes: int
    most_bytes: int


def take_census(
    host: Host, sysroot: Path, live: Sequence[Entry], gpu: Gpu, ignored_bytes: int | None = None
) -> Census | None:
    """None if the driver gives no figure, or if the ledgers show that at most `ignored_bytes` are outside."""
    # The figures are not read at one instant, so what a busy slice has just freed can seem to be outside.
    counts = []
    for _ in range(_MOST_COUNTS):
        if (census := _count(host, sysroot, live, gpu, ignored_bytes)) is None:
            return None
        counts.append(census)
        unnamed_bytes = census.outside.memory_bytes - sum(one.memory_bytes for one in census.outside.holders)
        if unnamed_bytes <= (ignored_bytes or 0):
            break
    return min(counts, key=lambda census: census.outside.memory_bytes)


def _count(
    host: Host, sysroot: Path, live: Sequence[Entry], gpu: Gpu, ignored_bytes: int | None
) -> Census | None:
    card_bytes = card_used_bytes(sysroot, gpu)
    # Read before the ledgers. A process joins its ledger first, so one that holds memory now will be there.
    with contextlib.closing(KfdProcesses(sysroot)) as kfd:
        held_by_pid = kfd.vram_by_pid(gpu.gpu_id or 0)
    if card_bytes is None and not (kfd.is_listed and gpu.gpu_id):
        return None
    tenants = list(_tenants(host, live, gpu))
    used_bytes = sum(held_by_pid.values())
    if card_bytes is not None:
        # The lower figure, so that what a slice has freed since the first is not taken for outside.
        used_bytes = min(card_bytes, card_used_bytes(host.usage_root(), gpu) or 0)
    if ignored_bytes is not None and used_bytes - sum(one.least_bytes for one in tenants) <= ignored_bytes:
        return None

    if host.machine is not None or pids.sees_host_pids():
        statuses = {pid: status for pid in held_by_pid if (status := pids.read_status(pid))}
        held_by_pid = {pid: held_by_pid[pid] for pid, status in statuses.items() if not status.is_exiting}
        pid_map = pids.PidMap()
        pid_map.start_snapshot(kfd.inodes)
        holders = [
            Holder(pid, held_by_pid[pid], statuses[pid].name, statuses[pid].uid)
            for pid in held_by_pid.keys() - _members(tenants, pid_map)
            if not _may_be_in_private_slice(pid, statuses[pid], tenants, pid_map)
        ]
    else:
        holders = [] if tenants else [Holder(*pair) for pair in held_by_pid.items()]
    holders.sort(key=lambda holder: (-holder.memory_bytes, holder.pid))
    outside_bytes = max(
        used_bytes - sum(tenant.most_bytes for tenant in tenants),
        sum(holder.memory_bytes for holder in holders),
    )
    return Census(Outside(outside_bytes, tuple(holders)), max(0, used_bytes - sum(held_by_pid.values())))


def _tenants(host: Host, live: Sequence[Entry], gpu: Gpu) -> Iterator[_Tenant]:
    for entry in live:
        if not entry.is_held or entry.parent is not None:
            continue
        # A waiter blanks the allocations of slices that it imagines ended.
        allocations = entry.allocations or (granted_allocations(entry.grant, [gpu]) if entry.grant else ())
        if (booked := next((one for one in allocations if one.gpu.id == gpu.id), None)) is None:
            continue
        if (usage := host.registry.usage(entry.id)) is None:
            yield _Tenant(entry, None, 0, booked.with_loan_booked().held_bytes + vgpu_shim.OVERDRAFT_BYTES)
            continue
        use = on_gpu.use if (on_gpu := usage.gpus.get(gpu.gpu_id or 0)) else vgpu_shim.Use()
        yield _Tenant(entry, usage, use.used_bytes - use.managed_bytes, use.used_bytes)


def _members(tenants: Sequence[_Tenant], pid_map: pids.PidMap) -> set[int]:
    slots = (slot for tenant in tenants if tenant.usage for slot in tenant.usage.processes)
    return {pid for slot in slots for pid in pid_map.candidates(slot.pid_namespace_inode, slot.pid)}


def _may_be_in_private_slice(
    pid: int, status: pids.Status, tenants: Sequence[_Tenant], pid_map: pids.PidMap
) -> bool:
    """By what any user may read of a process: its user, its mounts and its ancestors."""
    private = [tenant.entry for tenant in tenants if tenant.usage is None]
    if not private:
        return False
    owners = {entry.uid for entry in private}
    return (
        status.uid in owners
        or any(entry.id in pid_map.mounted_slices(pid) for entry in private)
        or any(one.name == _SUPERVISOR and one.uid in owners for one in pids.ancestors(status))
    )
