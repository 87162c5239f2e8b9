"""Reading one slice's folder, whoever owns it and whatever state it is in."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable, Sequence
from pathlib import Path

import vgpu_shim
from vgpu.base import files
from vgpu.base.units import mask_of
from vgpu.errors import VgpuError
from vgpu.hardware.topology import Gpu
from vgpu.placement.allocation import Allocation, Booking, Turn
from vgpu.registry import folder as slice_folder
from vgpu.registry import record
from vgpu.registry.record import Record
from vgpu_shim import Grant, ShimError, Usage
from vgpu_shim.tuples import NamedTuple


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
    """Where stores that could not see each other have the same name, the caller's own slice is meant."""
    if named := [entry for entry in live if entry.name == name]:
        return min(named, key=lambda entry: entry.uid != os.geteuid())
    names = sorted(entry.name for entry in live)
    there = f"there are: {', '.join(names[:10])}{', ...' * (len(names) > 10)}" if names else "there are none"
    raise VgpuError(f"there is no slice named {name[:80]!r}", there)


def bookings_of(entries: Iterable[Entry], parent: str | None = None) -> list[Booking]:
    """What competes for the machine, or for the slice `parent`."""
    return [
        Booking(entry.name, allocation, entry.uid, entry.turn)
        for entry in entries
        if entry.parent == parent
        for allocation in entry.allocations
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
    if entry.grant is None:
        return entry._replace(record=content, allocations=recorded)
    if [allocation.gpu.gpu_id for allocation in recorded] == [granted.gpu_id for granted in entry.grant.gpus]:
        allocations = tuple(
            allocation._replace(
                memory_bytes=granted.limit_bytes,
                cu_mask=mask_of(granted.cus) if granted.cus else allocation.cu_mask,
                still_used_bytes=allocation.held_bytes if allocation.held_bytes > granted.limit_bytes else 0,
            )
            for allocation, granted in zip(recorded, entry.grant.gpus, strict=True)
        )
        return entry._replace(record=content, allocations=allocations)
    return entry._replace(record=content, allocations=granted_allocations(entry.grant, gpus))


def granted_allocations(grant: Grant, gpus: Sequence[Gpu]) -> tuple[Allocation, ...]:
    """What a grant alone says, for those of its GPUs that are among `gpus`."""
    by_gpu_id = {gpu.gpu_id: gpu for gpu in gpus}
    return tuple(
        Allocation(
            gpu,
            min(granted.limit_bytes, gpu.memory_bytes or 0),
            mask_of(granted.cus) if granted.cus else gpu.all_cus_mask,
            exclusive=granted.cus is not None,
        )
        for granted in grant.gpus
        if (gpu := by_gpu_id.get(granted.gpu_id))
    )


def with_usage(allocation: Allocation, usage: Usage | None, most_bytes: int) -> Allocation:
    """Notes what is in use above the limit. Workloads write the ledger, so it counts up to `most_bytes`."""
    on_gpu = usage.gpus.get(allocation.gpu.gpu_id or 0) if usage else None
    used_bytes = min(on_gpu.use.used_bytes, most_bytes) if on_gpu else 0
    return allocation._replace(still_used_bytes=used_bytes if used_bytes > allocation.memory_bytes else 0)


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
    return _with_memory_still_used(with_record(entry, content, gpus), folder)


def _with_memory_still_used(entry: Entry, folder: int) -> Entry:
    """Asks the ledger what a lowered slice has yet to give back. With no record, any slice may be one."""
    has_record = entry.record is not None and bool(entry.record.allocations)
    if has_record and not any(allocation.still_used_bytes for allocation in entry.allocations):
        return entry
    usage = slice_folder.read_usage(folder) if entry.is_held else None
    if usage is None and entry.is_held:
        return entry
    allocations = tuple(
        with_usage(one, usage, one.held_bytes if has_record else one.gpu.memory_bytes or 0)
        for one in entry.allocations
    )
    return entry._replace(allocations=allocations)
