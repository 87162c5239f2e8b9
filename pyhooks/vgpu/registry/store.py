"""Reading the slices of a machine. Nothing here takes the lock or writes: transaction.py does both."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Callable, Container, Iterator, Sequence
from pathlib import Path

from vgpu.base import files
from vgpu.hardware.topology import Gpu
from vgpu.placement.policy import Policy
from vgpu.registry import agents
from vgpu.registry import folder as slice_folder
from vgpu.registry.entry import Entry, read_entry, with_record
from vgpu.registry.locations import State, state_errors
from vgpu_shim import Usage

# A process lets go of its slice for a moment during exec, so a slice is dead only if it stays unheld so long.
EXEC_GAP_SECONDS = 0.075
_PROBES = 8


class Registry:
    """Every method raises StateError where it cannot read, and never takes that for an absent slice."""

    def __init__(
        self,
        state: State,
        sysroot: Path,
        gpus: Callable[[], Sequence[Gpu]],
        policy: Callable[[], Policy] = Policy,
    ) -> None:
        self.state = state
        self.folder = state.registry
        self.sysroot = sysroot
        self.gpus = gpus
        self.policy = policy
        self.shim: Path | None = None
        """What this process's slices link to, once it has been chosen."""

    def all_entries(self, gpus: Sequence[Gpu] | None = None, skipped_ids: Container[str] = ()) -> list[Entry]:
        """Never waits. It includes slices that have ended, and those that are half made."""
        gpus = self.gpus() if gpus is None else gpus
        entries: dict[str, Entry] = {}
        with state_errors(self.folder), contextlib.suppress(FileNotFoundError):
            entries = {entry.id: entry for entry in _read_entries(self.folder, gpus, skipped_ids)}
        # A reboot empties the registry, and leaves the standing slices in their stores.
        for store in self.state.stores:
            with state_errors(store), files.unless_absent(or_denied=True):
                for stored in _read_entries(store, gpus, skipped_ids):
                    if entry := _merged(entries.get(stored.id), stored._replace(store=store), gpus):
                        entries[stored.id] = entry
        return [self._with_recall(entry) for entry in entries.values()]

    def _with_recall(self, entry: Entry) -> Entry:
        if not any(one.borrowed_bytes for one in entry.allocations):
            return entry
        # Another user's agent could not clear what the caller's new slice has to wait for.
        with state_errors(self.folder):
            uid = entry.uid if entry.uid == os.geteuid() else 0
            return entry._replace(can_be_recalled=agents.has_agent(self.folder, uid))

    def live_entries(self) -> list[Entry]:
        entries = self.all_entries()
        if suspects := {entry.id for entry in entries if entry.seems_dead}:
            suspects = self.confirm_dead(suspects)
            entries = self.all_entries()
        return living(entries, suspects)

    def confirm_dead(self, suspects: set[str]) -> set[str]:
        """Those of these slices that no process takes up again after an exec."""
        for _ in probe_times():
            suspects = {entry.id for entry in map(self.entry, suspects) if entry and entry.seems_dead}
            if not suspects:
                break
        return suspects

    def entry(self, slice_id: str) -> Entry | None:
        """From the registry alone, without the stores."""
        with (
            state_errors(self.folder),
            files.unless_absent(),
            files.closing(files.open_folder(self.folder)) as registry,
        ):
            return read_entry(slice_id, registry, self.gpus())
        return None

    def usage(self, slice_id: str) -> Usage | None:
        with state_errors(self.folder), files.unless_absent(or_denied=True), self.opened(slice_id) as folder:
            return slice_folder.read_usage(folder)
        return None

    def cu_recalls(self, slice_id: str) -> tuple[int, float | None]:
        """How often the agent has recalled CUs from a pod's slice, and when it last did."""
        with state_errors(self.folder), files.unless_absent(), self.opened(slice_id) as folder:
            return slice_folder.read_cu_recalls(folder)
        return 0, None

    @contextlib.contextmanager
    def opened(self, slice_id: str) -> Iterator[int]:
        with (
            files.closing(files.open_folder(self.folder)) as registry,
            files.closing(files.open_folder(slice_id, registry)) as folder,
        ):
            yield folder


def probe_times() -> Iterator[None]:
    """Several moments within the gap, because a chain of execs lets go again and again."""
    for _ in range(_PROBES):
        time.sleep(EXEC_GAP_SECONDS / _PROBES)
        yield


def living(entries: Sequence[Entry], dead_ids: set[str]) -> list[Entry]:
    return [
        entry
        for entry in entries
        if entry.is_held
        or (not entry.has_expired if entry.is_standing else entry.grant_inode and entry.id not in dead_ids)
    ]


def _read_entries(path: Path, gpus: Sequence[Gpu], skipped_ids: Container[str]) -> Iterator[Entry]:
    with files.closing(files.open_folder(path)) as parent:
        for name in sorted(os.listdir(parent)):
            if "@" in name and name not in skipped_ids and (entry := read_entry(name, parent, gpus)):
                yield entry


def _merged(entry: Entry | None, stored: Entry, gpus: Sequence[Gpu]) -> Entry | None:
    """A slice from its folders in the registry and in a store. None if the stored one does not count."""
    has_grant = entry is not None and entry.grant_inode is not None
    if stored.record is None and (entry is None or not has_grant or entry.record):
        return None  # removed, or too damaged to say what it books
    if entry is not None and entry.uid == stored.uid:
        entry = entry._replace(store=stored.store)
        return entry if entry.record else with_record(entry, stored.record, gpus)
    return None if has_grant else stored
