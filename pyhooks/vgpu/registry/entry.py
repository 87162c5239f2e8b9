"""Reading one slice's folder, whoever owns it and whatever state it is in."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Iterable, Sequence
from pathlib import Path

import vgpu_shim
from vgpu.base import files
from vgpu.base.text import list_names
from vgpu.base.units import mask_of
from vgpu.base.users import find_uid, owner_name, user_name
from vgpu.errors import VgpuError
from vgpu.hardware.topology import Gpu
from vgpu.placement.allocation import Allocation, Booking, Turn
from vgpu.registry import folder as slice_folder
from vgpu.registry import record
from vgpu.registry.record import Record
from vgpu_shim import GpuGrant, Grant, ShimError, Usage
from vgpu_shim.grant import Loans
from vgpu_shim.tuples import NamedTuple

_AWAITED_SECONDS = 10.0
# A process may act on a loan for a moment after it has lapsed.
LOAN_MARGIN_SECONDS = 1.0
_NO_LOANS = Loans()


class NoSuchSliceError(VgpuError):
    """Nothing has that name."""


class Entry(NamedTuple):
    """A slice as it was read from the registry."""

    id: str
    uid: int
    """The folder's, which is the only proof of ownership."""
    record: Record | None
    allocations: tuple[Allocation, ...] = ()
    """What is booked. Where the grant and the record differ, the grant is right: it is what binds."""
    grant: Grant | None = None
    grant_inode: tuple[int, int] | None = None
    """None where there is no grant file: a standing slice not used since the reboot, or an ended one."""
    is_held: bool = False
    """A process is in it. Also true where permissions hide the answer."""
    store: Path | None = None
    """Where it is kept across reboots."""
    can_be_recalled: bool = False
    """It has borrowed memory, and an agent would get that back for the caller."""

    @property
    def name(self) -> str:
        return self.id.rpartition("@")[0]

    @property
    def parent(self) -> str | None:
        return self.record.parent if self.record else None

    @property
    def turn(self) -> Turn | None:
        if self.record is None or self.record.group is None or self.record.turn is None:
            return None
        # With the uid, so that one user cannot join another's group and overlap their slices.
        return Turn(f"{self.uid}/{self.record.group}", self.record.turn)

    @property
    def is_standing(self) -> bool:
        """Whether it lives with no process. A kind that this version does not know may."""
        return self.store is not None or (self.record is not None and self.record.kind != record.RUN)

    @property
    def seems_dead(self) -> bool:
        """Not proof: a process lets go of its slice for a moment during exec."""
        return self.grant_inode is not None and not self.is_held and not self.is_standing

    @property
    def is_ours_to_change(self) -> bool:
        return os.geteuid() in (0, self.uid)

    def check_is_ours(self, action: str) -> None:
        if not self.is_ours_to_change:
            owner = user_name(self.uid)
            raise VgpuError(
                f"cannot {action} slice {self.name!r}: it belongs to {owner}", f"ask {owner} or root"
            )

    @property
    def has_expired(self) -> bool:
        return self.record is not None and self.record.expires_at <= time.time()

    def writable_record(self, action: str) -> Record:
        """The record, where this version may rewrite it. `action` is a verb, for the error."""
        if self.record is None:
            raise VgpuError(
                f"cannot {action} slice {self.name!r}: its record is damaged", "make the slice again"
            )
        if self.record.version != record.VERSION:
            raise VgpuError(f"cannot {action} slice {self.name!r}: a newer vgpu made it", "use that version")
        return self.record


def find_entry(live: Sequence[Entry], name: str) -> Entry:
    """By NAME, USER/NAME or id. Where several users have that NAME, it means the caller's own."""
    named = [entry for entry in live if is_named(name, entry.id, entry.uid)]
    if own := [entry for entry in named if entry.uid == os.geteuid()]:
        return own[0]
    if len({entry.uid for entry in named}) > 1:
        choices = sorted({full_name(entry.name, entry.uid) for entry in named})
        raise VgpuError(f"several users have a slice named {name!r}", f"say which: {list_names(choices)}")
    if named:
        return named[0]
    names = sorted({full_name(entry.name, entry.uid) if "/" in name else entry.name for entry in live})
    there = f"there are: {list_names(names)}" if names else "there are none"
    raise NoSuchSliceError(f"there is no slice named {name[:80]!r}", there)


def is_named(name: str, slice_id: str, uid: int) -> bool:
    user, slash, own_name = name.rpartition("/")
    return own_name in (slice_id, slice_id.rpartition("@")[0]) and (not slash or find_uid(user) == uid)


def full_name(name: str, uid: int) -> str:
    return f"{owner_name(uid).removeprefix('uid ')}/{name}"


def bookings_of(entries: Iterable[Entry], parent: str | None = None) -> list[Booking]:
    """What competes for the machine, or for the slice `parent`. A loan counts if nobody can recall it."""
    return [
        Booking(
            entry.name,
            one if entry.can_be_recalled else one.with_loan_booked(),
            entry.uid,
            entry.turn,
            lends_cores=entry.record is not None and entry.record.lends_cores,
        )
        for entry in entries
        if entry.parent == parent
        for one in entry.allocations
    ]


def read_entry(slice_id: str, parent: int, gpus: Sequence[Gpu]) -> Entry | None:
    """None if there is no such folder. A failure to read raises OSError: the slice may well be alive."""
    with files.unless_absent():
        try:
            with files.closing(files.open_folder(slice_id, parent)) as folder:
                return _read_folder(slice_id, folder, gpus)
        except PermissionError:
            return Entry(slice_id, os.lstat(slice_id, dir_fd=parent).st_uid, None, is_held=True)
    return None


def with_record(entry: Entry, content: Record | None, gpus: Sequence[Gpu]) -> Entry:
    """Works out `allocations`. Either the grant or the record will do without the other."""
    recorded = content.allocations if content else ()
    if content and content.awaited_at and abs(time.time() - content.awaited_at) > _AWAITED_SECONDS:
        recorded = tuple(one._replace(awaited_cu_mask=0) for one in recorded)
    if entry.grant_inode is None and not entry.is_held:
        recorded = tuple(one._replace(borrowed_bytes=0, still_used_cu_mask=0) for one in recorded)
    if entry.grant is None:
        return entry._replace(record=content, allocations=recorded)
    if [allocation.gpu.gpu_id for allocation in recorded] == [granted.gpu_id for granted in entry.grant.gpus]:
        allocations = tuple(
            _as_granted(allocation, granted, entry.grant)
            for allocation, granted in zip(recorded, entry.grant.gpus, strict=True)
        )
        return entry._replace(record=content, allocations=allocations)
    return entry._replace(record=content, allocations=granted_allocations(entry.grant, gpus))


def _as_granted(recorded: Allocation, granted: GpuGrant, grant: Grant) -> Allocation:
    """They differ for a moment during a change, and after one that was cut short. Then both count."""
    # A GPU that has gone has no CUs to count.
    cu_mask = _granted_cu_mask(granted, recorded.gpu) if recorded.gpu.cus else recorded.cu_mask
    loans = granted.loans
    live = loans if (loans.borrowed_bytes or loans.borrowed_cu_mask) and _loans_may_hold(grant) else _NO_LOANS
    return recorded._replace(
        memory_bytes=granted.limit_bytes,
        cu_mask=cu_mask,
        still_used_bytes=recorded.held_bytes if recorded.held_bytes > granted.limit_bytes else 0,
        still_used_cu_mask=(recorded.cu_mask | recorded.still_used_cu_mask) & ~cu_mask,
        lent_bytes=min(loans.lent_bytes, granted.limit_bytes),
        borrowed_bytes=max(recorded.borrowed_bytes, live.borrowed_bytes),
        borrowed_cu_mask=live.borrowed_cu_mask,
    )


def _granted_cu_mask(granted: GpuGrant, gpu: Gpu) -> int:
    return gpu.all_cus_mask if granted.cus is None else mask_of(granted.cus)


def _loans_may_hold(grant: Grant) -> bool:
    return grant.loans_hold(LOAN_MARGIN_SECONDS)


def granted_allocations(grant: Grant, gpus: Sequence[Gpu]) -> tuple[Allocation, ...]:
    """What a grant alone says, for those of its GPUs that are among `gpus`."""
    by_gpu_id = {gpu.gpu_id: gpu for gpu in gpus}
    return tuple(
        Allocation(
            gpu,
            min(granted.limit_bytes, gpu.memory_bytes or 0),
            _granted_cu_mask(granted, gpu),
            exclusive=granted.cus is not None,
            borrowed_bytes=granted.loans.borrowed_bytes,
        )
        for granted in grant.gpus
        if (gpu := by_gpu_id.get(granted.gpu_id))
    )


def with_usage(allocation: Allocation, usage: Usage | None, loan_bytes: int) -> Allocation:
    """Drops what has been given back. Workloads write the ledger, so it can only lower what is booked.

    `loan_bytes` is the loan in force, which counts whether it is used or not.
    """
    gpu_id = allocation.gpu.gpu_id or 0
    use = usage.gpus[gpu_id].use if usage and gpu_id in usage.gpus else vgpu_shim.Use()
    used_bytes = min(use.used_bytes, allocation.held_bytes)
    excess_bytes = use.used_bytes - use.overdraft_bytes - allocation.memory_bytes
    used_cu_mask = 0
    for process in usage.processes if usage else ():
        ticks = {other_id: one.tick for other_id, one in process.gpus.items() if one.tick}
        # One that has yet to note its CUs, or never will, may be using all that it has ever had.
        # One with notes for other GPUs alone is in a nested slice that lacks this one.
        if gpu_id in process.gpus or not ticks:
            used_cu_mask |= ticks[gpu_id].cu_mask if gpu_id in ticks else -1
    return allocation._replace(
        still_used_bytes=used_bytes if used_bytes > allocation.memory_bytes else 0,
        still_used_cu_mask=allocation.still_used_cu_mask & used_cu_mask,
        borrowed_bytes=min(allocation.borrowed_bytes, max(excess_bytes, loan_bytes)),
    )


def _read_folder(slice_id: str, folder: int, gpus: Sequence[Gpu]) -> Entry:
    uid, is_held = os.fstat(folder).st_uid, False
    content = grant = inode = None
    with files.unless_absent(or_denied=True), contextlib.suppress(record.RecordError):
        content = record.decode(files.read_file(record.FILE_NAME, folder, record.MOST_BYTES, uid), gpus)
    with files.unless_absent(), contextlib.suppress(ShimError):
        try:
            with files.closing(slice_folder.open_grant(folder)) as file:
                inode, is_held = slice_folder.inode_of(file), vgpu_shim.is_held(file)
                grant = vgpu_shim.read_grant(file)
        except PermissionError:
            is_held = True
    entry = Entry(slice_id, uid, None, (), grant, inode, is_held)
    return _without_what_is_back(with_record(entry, content, gpus), folder)


def _without_what_is_back(entry: Entry, folder: int) -> Entry:
    """Asks the ledger what a slice has yet to give back. With no record, any slice may have been lowered."""
    has_record = entry.record is not None and bool(entry.record.allocations)
    if has_record and not any(one.owes for one in entry.allocations):
        return entry
    usage = slice_folder.read_usage(folder) if entry.is_held else None
    if usage is None and entry.is_held:
        return entry
    granted = entry.grant.gpus if entry.grant and _loans_may_hold(entry.grant) else ()
    loans_bytes = {one.gpu_id: one.loans.borrowed_bytes for one in granted}
    allocations = tuple(
        with_usage(
            one if has_record else one._replace(still_used_bytes=one.gpu.memory_bytes or 0),
            usage,
            loans_bytes.get(one.gpu.gpu_id or 0, 0),
        )
        for one in entry.allocations
    )
    return entry._replace(allocations=allocations)
