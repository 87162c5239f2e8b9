"""The one way to add, change or end a slice: under the registry's lock, with a true list of the others.

Each step is ordered so that a failure or a kill at any point leaves no less booked than can be used.
"""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Iterator
from pathlib import Path

import vgpu_shim
from vgpu.base import files
from vgpu.base.options import option
from vgpu.base.users import user_name
from vgpu.errors import VgpuError
from vgpu.hardware import dmem
from vgpu.placement.allocation import Allocation
from vgpu.preflight.command import UnenforceableError
from vgpu.registry import folder as slice_folder
from vgpu.registry import history, queue, record, sweep
from vgpu.registry.entry import Entry, find_entry, with_usage
from vgpu.registry.locations import state_errors
from vgpu.registry.lock import locked
from vgpu.registry.record import Record
from vgpu.registry.shim_copy import lasting_shim
from vgpu.registry.store import Registry, living

LOCK_WAIT_SECONDS = 30.0
# A command's exit must not hang on a stopped holder of the lock. The next transaction ends the slice then.
_RELEASE_WAIT_SECONDS = 2.0


@contextlib.contextmanager
def transaction(registry: Registry, wait_seconds: float | None = None) -> Iterator[Transaction]:
    """Clears the dead slices first. If the block raises, the slices that it added are removed again."""
    dead_ids = None
    while True:
        lock = _locked_and_waking(registry, LOCK_WAIT_SECONDS if wait_seconds is None else wait_seconds)
        with state_errors(registry.folder), lock as (folder, freed):
            entries = registry.all_entries()
            known_ids = sweep.known_dead(folder, entries)
            suspects = {entry.id for entry in entries if entry.seems_dead} - known_ids
            if dead_ids is not None or not suspects:
                dead_ids = known_ids | (suspects & (dead_ids or set()))
                freed += sweep.sweep(registry, folder, entries, dead_ids)
                change = Transaction(registry, folder, living(entries, dead_ids), freed)
                try:
                    yield change
                except BaseException:
                    change.roll_back()
                    raise
                break
        # Without the lock, since this sleeps.
        dead_ids = registry.confirm_dead(suspects)
    if change.has_ended_any:
        with transaction(registry, wait_seconds):
            pass  # its sweep clears them, unless a process still holds one


def release(registry: Registry, slice_id: str, own_record: Record, grant: int, keep_link: bool) -> None:
    """Ends a slice that only the caller's open `grant` holds. It reads no other slice, so it is quick."""
    lock = _locked_and_waking(registry, _RELEASE_WAIT_SECONDS)
    with contextlib.suppress(OSError, VgpuError), lock as (_, freed):
        entry = registry.entry(slice_id)
        if entry and entry.record is None:
            entry = entry._replace(record=own_record, allocations=entry.allocations or own_record.allocations)
        if entry and not entry.is_standing and not vgpu_shim.is_held(grant):
            sweep.finish(registry, entry, keep_link)
            freed.append(slice_id)


@contextlib.contextmanager
def _locked_and_waking(registry: Registry, wait_seconds: float) -> Iterator[tuple[int, list[str]]]:
    """Gives the registry's folder, and a list for the ids of slices that free room."""
    freed: list[str] = []
    with contextlib.ExitStack() as afterwards, locked(registry.state, wait_seconds) as folder:
        try:
            yield folder, freed
        finally:
            # Under the lock, so that whoever takes it next sees that these waiters have a turn.
            if freed and queue.wake_first(registry.folder):
                afterwards.callback(queue.wake_rest, registry.folder)


class Transaction:
    """Get one from `transaction`. Whether a slice fits beside `live` is for placement to say beforehand."""

    def __init__(self, registry: Registry, folder: int, live: list[Entry], freed: list[str]) -> None:
        self.registry = registry
        self.live = live
        """As they were when the lock was taken."""
        self.has_ended_any = False
        self._folder = folder
        self._freed = freed
        self._added: list[Path] = []

    def find_own(self, name: str, action: str) -> Entry:
        """A slice that the caller may change. `action` is a verb, for the error."""
        entry = find_entry(self.live, name)
        if not entry.is_ours_to_change:
            owner = user_name(entry.uid)
            raise VgpuError(f"cannot {action} slice {name!r}: it belongs to {owner}", f"ask {owner} or root")
        return entry

    def add(self, content: Record, uid: int | None = None, slice_id: str | None = None) -> str:
        """Returns the slice's id, which is new unless containers already name one."""
        uid = os.geteuid() if uid is None else uid
        slice_id = slice_id or slice_folder.new_id(content.name)
        if not all(allocation.gpu.gpu_id for allocation in content.allocations):
            raise VgpuError(
                f"the topology under {self.registry.sysroot} has no gpu_id files",
                f"it can only be looked at; replay it with {option('simulate')}",
            )
        if content.kind == record.STANDING:
            store = self.registry.state.writable_store()
            self._added.append(store / slice_id)
            with state_errors(store), files.closing(files.open_folder(store)) as parent:
                with files.closing(slice_folder.make_folder(slice_id, parent, uid, is_stored=True)) as folder:
                    slice_folder.write_record(folder, content, durable=True)
                os.fsync(parent)
        self._added.append(self.registry.folder / slice_id)
        self._write_folder(slice_id, uid, content)
        return slice_id

    def update(self, entry: Entry, content: Record) -> None:
        """Rewrites the record, wherever it is kept. The limits stay as they are."""
        self._update_store(entry, content)
        with files.unless_absent(), files.closing(files.open_folder(entry.id, self._folder)) as folder:
            slice_folder.write_record(folder, content)

    def renew(self, entry: Entry, content: Record) -> None:
        """Gives an idle standing slice a new grant and ledger: after a reboot, damage or a resize."""
        self._update_store(entry, content)
        if entry.grant_inode is None:
            self._write_folder(entry.id, entry.uid, content)
            return
        with self.registry.opened(entry.id) as folder:
            slice_folder.revoke(folder)  # first, so that a full file system has room for the new files
            slice_folder.write_record(folder, content)
            slice_folder.write_grant(folder, content)

    def resize(self, entry: Entry, content: Record) -> tuple[Allocation, ...]:
        """Brings the limits in `content` into force. Returns them, with what is still in use above them."""
        now = time.time()
        content = content._replace(
            resized_at=now,
            earlier_byte_seconds=history.booked_byte_seconds(content, entry.allocations, now),
            # The record covers both limits while the grant changes.
            allocations=tuple(
                new._replace(still_used_bytes=old.held_bytes)
                for new, old in zip(content.allocations, entry.allocations, strict=True)
            ),
        )
        self._update_with_backstop(entry, content)
        self._freed.append(entry.id)
        if entry.grant is not None:
            self._set_limits(entry, content)
        # The shim charges and then reads the limit, so a charge under the old limit shows in this reading.
        usage = self.registry.usage(entry.id)
        if usage is not None or not entry.is_held:
            settled = tuple(with_usage(one, usage, one.held_bytes) for one in content.allocations)
            content = content._replace(allocations=settled)
            self._update_with_backstop(entry, content)
        return content.allocations

    def end(self, entry: Entry) -> None:
        """Ends a standing slice or a pod's. It stays booked for as long as a process holds it."""
        if entry.store is not None:
            with (
                state_errors(entry.store),
                files.closing(files.open_folder(entry.store / entry.id)) as folder,
            ):
                with contextlib.suppress(FileNotFoundError):
                    os.unlink(record.FILE_NAME, dir_fd=folder)
                os.fsync(folder)
            files.remove_tree(str(entry.store / entry.id))
        if entry.record is not None:
            with files.unless_absent(), self.registry.opened(entry.id) as folder:
                slice_folder.mark_ended(folder, entry.record.kind)
        if entry.grant_inode is None:  # unused since the reboot, so no sweep will find it
            history.note_end(self.registry.state, entry, None, time.time(), is_end_exact=True)
            self._freed.append(entry.id)
        self.has_ended_any = True

    def link_shim(self, slice_id: str) -> Path:
        """The path for LD_AUDIT. From now on the slice's new processes load this installation's shim."""
        registry = self.registry
        with contextlib.suppress(UnenforceableError):  # whoever starts a program reports that
            registry.shim = registry.shim or lasting_shim(registry.state)
        with registry.opened(slice_id) as folder:
            return registry.folder / slice_id / slice_folder.link_shim(folder, registry.shim)

    def roll_back(self) -> None:
        for path in self._added:
            files.remove_tree(str(path))

    def _write_folder(self, slice_id: str, uid: int, content: Record) -> None:
        # A container runtime that was asked to mount a missing slice has made empty folders in its place.
        files.remove_tree(slice_id, self._folder)
        with files.closing(slice_folder.make_folder(slice_id, self._folder, uid)) as folder:
            slice_folder.write_record(folder, content)
            slice_folder.write_grant(folder, content)

    def _update_store(self, entry: Entry, content: Record) -> None:
        if entry.store is not None:
            with (
                state_errors(entry.store),
                files.closing(files.open_folder(entry.store / entry.id)) as folder,
            ):
                slice_folder.write_record(folder, content, durable=True)

    def _update_with_backstop(self, entry: Entry, content: Record) -> None:
        self.update(entry, content)
        if content.cgroup is None:
            return
        try:
            dmem.move_backstop(self.registry.sysroot, content.cgroup, entry.id, entry.uid, dmem_caps(content))
        except OSError as error:
            raise VgpuError(
                f"cannot change the dmem.max of slice {entry.name!r}: {error.strerror}"
            ) from error

    def _set_limits(self, entry: Entry, content: Record) -> None:
        with (
            self.registry.opened(entry.id) as folder,
            files.closing(slice_folder.open_grant(folder, os.O_RDWR)) as grant,
        ):
            for allocation in content.allocations:
                vgpu_shim.set_limit(grant, allocation.gpu.gpu_id or 0, allocation.memory_bytes)
            if content.overdraft_bytes is not None:
                vgpu_shim.set_overdraft(grant, content.overdraft_bytes)


def dmem_caps(content: Record) -> dict[str, int]:
    """By PCI address. The kernel's cap lies above all that the shim allows, so the shim refuses first."""
    # The largest overdraft, not this slice's: after a lowering it may still hold what it took before.
    return dmem.caps_by_card(
        (allocation.gpu, allocation.held_bytes + vgpu_shim.OVERDRAFT_BYTES)
        for allocation in content.allocations
    )
