"""The live slices of a machine: a folder of slice folders, with one kernel lock and no daemon."""

from __future__ import annotations

import contextlib
import fcntl
import os
import signal
import time
from collections.abc import Iterator, Sequence

from vgpu.base import files as folders
from vgpu.errors import VgpuError
from vgpu.hardware.topology import Gpu
from vgpu.placement.place import Booking, Turn
from vgpu.registry import folder as entries
from vgpu.registry import history
from vgpu.registry.folder import Entry
from vgpu.registry.locations import State, state_errors
from vgpu.registry.record import RecordGpu
from vgpu_shim import Usage

# A process lets go of its slice for a moment during exec, so one look does not prove a slice dead.
SECOND_LOOK_SECONDS = 0.075
_GLANCES = 8
LOCK_WAIT_SECONDS = 30.0
_LINK_KEPT_SECONDS = 600
_EXACT_END_SECONDS = 2.0
_STOPS = {signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU}


class Registry:
    def __init__(self, state: State) -> None:
        self.state = state
        self.folder = state.registry

    def all_entries(self) -> list[Entry]:
        """One look that never waits. It includes slices that have ended, and those that are half made."""
        with state_errors(self.folder):
            return self._read()

    def live_entries(self) -> list[Entry]:
        """A look that takes no lock and changes nothing."""
        with state_errors(self.folder):
            found = self._read()
            if suspects := _unheld(found):
                suspects = self._staying_unheld(suspects)
                found = self._read()
        return _living(found, dead=suspects & _unheld(found))

    @contextlib.contextmanager
    def locked(self) -> Iterator[list[Entry]]:
        """The live slices, with nobody else able to book until the block ends. Clears the dead ones."""
        suspects = None
        while True:
            with state_errors(self.folder), self._lock():
                found = self._read()
                unheld = _unheld(found)
                if suspects is not None or not unheld:
                    dead = unheld & (suspects or set())
                    self._sweep(found, dead)
                    yield _living(found, dead)
                    return
            suspects = self._staying_unheld(unheld)

    @contextlib.contextmanager
    def opened(self, slice_id: str) -> Iterator[int]:
        with (
            folders.closing(folders.open_folder(self.folder)) as registry,
            folders.closing(folders.open_folder(slice_id, registry)) as folder,
        ):
            yield folder

    def entry(self, slice_id: str) -> Entry | None:
        with contextlib.suppress(OSError), folders.closing(folders.open_folder(self.folder)) as registry:
            return entries.read_entry(slice_id, registry)
        return None

    def usage(self, slice_id: str) -> Usage | None:
        with contextlib.suppress(OSError), self.opened(slice_id) as folder:
            return entries.read_usage(folder)
        return None

    def bookings(
        self, live: Sequence[Entry], gpus: Sequence[Gpu], parent: str | None = None
    ) -> list[Booking]:
        """What competes for the machine, or for the slice `parent`."""
        return [
            Booking(
                slice_name=entry.name,
                gpu=share.id,
                memory_bytes=share.memory_bytes,
                cu_mask=share.cu_mask,
                exclusive=not share.shared,
                used_bytes=self.still_used_bytes(entry, share),
                uid=entry.uid,
                turn=turn_of(entry),
            )
            for entry in live
            if entry.parent == parent
            for share in entry.shares(gpus)
        ]

    def still_used_bytes(self, entry: Entry, share: RecordGpu) -> int:
        """What a lowered slice has yet to give back. A ledger is believed only within what was booked."""
        if share.booked_bytes <= share.memory_bytes or not entry.is_held:
            return 0
        usage = self.usage(entry.id)
        if usage is None:
            return share.booked_bytes if entry.record and entry.record.gpus else 0
        return min(used_bytes(usage, share.gpu_id), share.booked_bytes)

    def finish(self, entry: Entry, keep_link: bool, is_found_dead: bool = False) -> None:
        """Every slice ends here. Keep the link unless it is certain that no process of the slice is left."""
        with contextlib.suppress(OSError), self.opened(entry.id) as folder:
            now = time.time()
            ended_at = min(entries.last_sign_of_life(folder), now) if is_found_dead else now
            is_end_exact = now - ended_at < _EXACT_END_SECONDS
            history.note_end(self.state, entry, entries.read_usage(folder), ended_at, is_end_exact)
            entries.revoke(folder)
        if not keep_link:
            folders.remove_tree(str(self.folder / entry.id))

    def _read(self) -> list[Entry]:
        """Standing slices that the registry lost in a reboot are included, from their stores."""
        found: dict[str, Entry] = {}
        with (
            contextlib.suppress(FileNotFoundError),
            folders.closing(folders.open_folder(self.folder)) as folder,
        ):
            found = {entry.id: entry for entry in entries.read_entries(folder)}
        for store in self.state.stores:
            with contextlib.suppress(OSError), folders.closing(folders.open_folder(store)) as folder:
                for kept in entries.read_entries(folder):
                    live = found.get(kept.id)
                    if kept.record is None and (live is None or live.grant_inode is None or live.record):
                        continue  # removed, or too damaged to say what it books
                    if live is not None and live.uid == kept.uid:
                        found[kept.id] = live._replace(record=live.record or kept.record, store=store)
                    elif live is None or live.grant_inode is None:
                        found[kept.id] = Entry(kept.id, kept.uid, kept.record, store=store)
        return list(found.values())

    def _staying_unheld(self, suspects: set[str]) -> set[str]:
        for _ in glances():
            suspects = _unheld([entry for entry in map(self.entry, suspects) if entry])
            if not suspects:
                break
        return suspects

    def _sweep(self, found: Sequence[Entry], dead: set[str]) -> None:
        """Another user's dead slice stays where it is, and counts for nothing."""
        for entry in found:
            if not entry.is_ours_to_change:
                continue
            if entry.id in dead:
                self.finish(entry, keep_link=True, is_found_dead=True)
            elif entry.grant_inode is not None:
                self._publish_freed_room(entry)
            elif not entry.is_standing:
                with contextlib.suppress(OSError):
                    if time.time() - os.lstat(self.folder / entry.id).st_mtime > _LINK_KEPT_SECONDS:
                        folders.remove_tree(str(self.folder / entry.id))

    def _publish_freed_room(self, entry: Entry) -> None:
        """Root's and containers' ledgers are private, so the record tells what a lowered slice has freed."""
        if entry.record is None or entry.grant is None:
            return
        if all(share.booked_bytes <= share.memory_bytes for share in entry.record.gpus):
            return
        shares = tuple(
            share._replace(booked_bytes=max(share.memory_bytes, self.still_used_bytes(entry, share)))
            for share in entry.shares(())
        )
        if shares and shares != entry.record.gpus:
            with contextlib.suppress(OSError), self.opened(entry.id) as folder:
                entries.write_record(folder, entry.record._replace(gpus=shares))

    @contextlib.contextmanager
    def _lock(self) -> Iterator[None]:
        """Locks the folder itself, so that there is no lock file for anyone to own or delete."""
        with folders.closing(self.state.open_registry()) as folder:
            deadline, pause_seconds = time.monotonic() + LOCK_WAIT_SECONDS, 0.001
            while True:
                # Ctrl-Z must not stop a process while all others wait for it.
                mask = signal.pthread_sigmask(signal.SIG_BLOCK, _STOPS)
                try:
                    if _try_lock(folder):
                        yield
                        return
                finally:
                    # Closing would not do, if another thread forked meanwhile.
                    fcntl.flock(folder, fcntl.LOCK_UN)
                    signal.pthread_sigmask(signal.SIG_SETMASK, mask)
                if time.monotonic() > deadline:
                    raise VgpuError(
                        f"{self.folder} has been locked for {LOCK_WAIT_SECONDS:g} seconds",
                        "lslocks names the process; continue or end it",
                    )
                time.sleep(pause_seconds)
                pause_seconds = min(2 * pause_seconds, 0.02)


def glances() -> Iterator[None]:
    """Spread over the wait for a second look, because a chain of execs lets go again and again."""
    for _ in range(_GLANCES):
        time.sleep(SECOND_LOOK_SECONDS / _GLANCES)
        yield


def used_bytes(usage: Usage, gpu_id: int) -> int:
    return usage.gpus[gpu_id].use.used_bytes if gpu_id in usage.gpus else 0


def _try_lock(folder: int) -> bool:
    try:
        fcntl.flock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _unheld(found: Sequence[Entry]) -> set[str]:
    return {entry.id for entry in found if entry.grant_inode and not entry.is_held and not entry.is_standing}


def _living(found: Sequence[Entry], dead: set[str]) -> list[Entry]:
    return [entry for entry in found if entry.id not in dead and (entry.grant_inode or entry.is_standing)]


def turn_of(entry: Entry) -> Turn | None:
    if entry.record is None or entry.record.group is None or entry.record.turn is None:
        return None
    # One user cannot join another's group, and so overlap their slices.
    return Turn(f"{entry.uid}/{entry.record.group}", entry.record.turn)
