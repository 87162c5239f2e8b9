"""The one way to add, change or end a slice: under the registry's lock, with a true list of the others.

Each step is ordered so that a failure or a kill at any point leaves no less booked than can be used.
"""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Container, Iterator
from pathlib import Path

import vgpu_shim
from vgpu.base import files
from vgpu.base.options import option
from vgpu.errors import VgpuError
from vgpu.hardware import dmem
from vgpu.placement.room import shortfall_bytes
from vgpu.preflight.command import UnenforceableError
from vgpu.registry import agents, history, queue, record, sweep
from vgpu.registry import folder as slice_folder
from vgpu.registry.entry import Entry, bookings_of, find_entry
from vgpu.registry.locations import state_errors
from vgpu.registry.lock import locked
from vgpu.registry.record import Record
from vgpu.registry.shim_copy import lasting_shim
from vgpu.registry.store import Registry, living

LOCK_WAIT_SECONDS = 30.0
# A command's exit must not hang on a stopped holder of the lock. The next transaction ends the slice then.
_RELEASE_WAIT_SECONDS = 2.0


@contextlib.contextmanager
def transaction(
    registry: Registry, wait_seconds: float | None = None, skipped_ids: Container[str] = ()
) -> Iterator[Transaction]:
    """Clears the dead slices first. If the block raises, the slices that it added are removed again.

    It does not read or list `skipped_ids`, so nothing may be booked or lent on their GPUs.
    """
    dead_ids = None
    while True:
        lock = _locked_and_waking(registry, LOCK_WAIT_SECONDS if wait_seconds is None else wait_seconds)
        with state_errors(registry.folder), lock as (folder, freed):
            entries = registry.all_entries(skipped_ids=skipped_ids)
            known_ids = sweep.known_dead(folder, entries)
            suspects = {entry.id for entry in entries if entry.seems_dead} - known_ids
            if dead_ids is not None or not suspects:
                dead_ids = known_ids | (suspects & (dead_ids or set()))
                freed += sweep.sweep(registry, folder, entries, dead_ids)
                change = Transaction(registry, folder, living(entries, dead_ids), freed)
                for entry in entries:
                    if entry.is_standing and entry.has_expired and not entry.is_held:
                        change.end_expired(entry)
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
        """As they were when the lock was taken, or last read again. Slices that were added are not here."""
        self.has_ended_any = False
        self._folder = folder
        self._freed = freed
        self._added: list[Path] = []

    def find_own(self, name: str, action: str) -> Entry:
        """A slice that the caller may change. `action` is a verb, for the error."""
        entry = find_entry(self.live, name)
        entry.check_is_ours(action)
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

    def reread(self, entry: Entry) -> Entry:
        """The slice as it is now, which also takes its place in `live`."""
        found = self.registry.entry(entry.id)
        if found is None or found.record is None:  # it lies in a store alone
            found = next((one for one in self.registry.all_entries() if one.id == entry.id), entry)
        found = found._replace(store=entry.store, can_be_recalled=entry.can_be_recalled)
        self.live = [found if one.id == entry.id else one for one in self.live]
        return found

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
            self._write_files(folder, entry.id, entry.uid, content)

    def resize(self, entry: Entry, content: Record, only_cus: bool = False) -> Entry:
        """Brings the guarantees, ceilings and priority in `content` into force."""
        content = history.with_resize(content, entry.allocations, time.time())._replace(
            # The record covers the old and the new while the grant changes.
            allocations=tuple(
                new._replace(
                    still_used_bytes=old.held_bytes,
                    still_used_cu_mask=(old.cu_mask | old.still_used_cu_mask) & ~new.cu_mask,
                )
                for new, old in zip(content.allocations, entry.allocations, strict=True)
            ),
        )
        self._update_with_backstop(entry, content, only_cus)
        self._freed.append(entry.id)
        if entry.grant is not None:
            with self.open_grant(entry) as grant:
                slice_folder.change_grant(grant, self._with_shortfall(entry.id, entry.uid, content))
        # The shim notes what it takes and then reads the grant again, so this reading misses nothing.
        entry = self.reread(entry)
        allocations = entry.allocations
        if entry.grant_inode is None:
            allocations = tuple(one._replace(still_used_bytes=0) for one in allocations)
        self._update_with_backstop(entry, content._replace(allocations=allocations), only_cus)
        return self.reread(entry)

    @contextlib.contextmanager
    def open_grant(self, entry: Entry) -> Iterator[int]:
        with (
            self.registry.opened(entry.id) as folder,
            files.closing(slice_folder.open_grant(folder, os.O_RDWR)) as grant,
        ):
            yield grant

    def note_freed(self, entry: Entry) -> None:
        """The waiters are woken when the transaction ends."""
        self._freed.append(entry.id)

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

    def end_expired(self, entry: Entry) -> None:
        """An unused standing slice books nothing past its time limit, whether or not this succeeds."""
        if entry.is_ours_to_change and entry.record is not None:
            content = entry.record._replace(
                end_reason=record.TIME_LIMIT, end_reason_at=entry.record.expires_at
            )
            with contextlib.suppress(OSError, VgpuError):
                self.update(entry, content)
                self.end(entry._replace(record=content))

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
            self._write_files(folder, slice_id, uid, content)

    def _write_files(self, folder: int, slice_id: str, uid: int, content: Record) -> None:
        slice_folder.write_record(folder, content)
        content = self._with_shortfall(slice_id, uid, content)
        # So that its first allocation can ask for memory before the agent has seen the slice.
        needs_agent = content.is_elastic or any(one.lent_bytes for one in content.allocations)
        seen_at_ns = agents.agent_seen_at_ns(self.registry.folder, uid) if needs_agent else None
        slice_folder.write_grant(folder, content, seen_at_ns)

    def _with_shortfall(self, slice_id: str, uid: int, content: Record) -> Record:
        """What borrowers hold of a new guarantee counts as lent, until the agent has got it back."""
        others = [entry for entry in self.live if entry.id != slice_id]
        if content.parent or not any(one.borrowed_bytes for entry in others for one in entry.allocations):
            return content
        bookings, policy = bookings_of(others), self.registry.policy()
        turn = Entry(slice_id, uid, content).turn
        allocations = tuple(
            one._replace(lent_bytes=shortfall_bytes(one, bookings, policy, turn))
            for one in content.allocations
        )
        return content._replace(allocations=allocations)

    def _update_store(self, entry: Entry, content: Record) -> None:
        if entry.store is not None:
            with (
                state_errors(entry.store),
                files.closing(files.open_folder(entry.store / entry.id)) as folder,
            ):
                slice_folder.write_record(folder, content, durable=True)

    def _update_with_backstop(self, entry: Entry, content: Record, only_cus: bool) -> None:
        self.update(entry, content)
        if content.cgroup is None or only_cus:
            return
        try:
            dmem.move_backstop(self.registry.sysroot, content.cgroup, entry.id, entry.uid, dmem_caps(content))
        except OSError as error:
            raise VgpuError(
                f"cannot change the dmem.max of slice {entry.name!r}: {error.strerror}"
            ) from error


def dmem_caps(content: Record) -> dict[str, int]:
    """By PCI address. The kernel's cap lies above all that the shim allows, so the shim refuses first."""
    # The largest overdraft, not this slice's: after a lowering it may still hold what it took before.
    return dmem.caps_by_card(
        (one.gpu, max(one.with_loan_booked().held_bytes, one.max_memory_bytes) + vgpu_shim.OVERDRAFT_BYTES)
        for one in content.allocations
    )
