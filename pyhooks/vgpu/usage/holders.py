"""Adds to a snapshot who keeps each slice booked, and command lines. For `vgpu ps` and `vgpu top` only.

It reads all of /proc, which is too slow for a scrape, and a command line may hold a secret.
"""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator, Sequence

import psutil

from vgpu.base.users import owner_name
from vgpu.registry.entry import Entry
from vgpu.registry.store import Registry
from vgpu.slices import members
from vgpu.usage import untrusted
from vgpu.usage.snapshot import Holder, Process, Slice, Snapshot

# After a scan, wait this many times as long as it took, so that `vgpu top` stays cheap on a large machine.
_REST_FACTOR = 10
_LONGEST_COMMAND = 4096


class HolderFinder:
    def __init__(self, registry: Registry) -> None:
        self._registry = registry
        self._found: dict[str, list[members.Holder]] = {}
        self._scan_at = 0.0

    def add_to(self, snapshot: Snapshot, entries: Sequence[Entry]) -> Snapshot:
        held = {entry.id: entry for entry in entries if entry.is_held}
        if time.monotonic() >= self._scan_at or not all(map(self._is_known, held)):
            started_at = time.process_time()
            self._found = members.find_holders(list(held.values()))
            self._scan_at = time.monotonic() + _REST_FACTOR * (time.process_time() - started_at)
        return snapshot._replace(
            slices=tuple(self._with_holders(one, one.id in held) for one in snapshot.slices),
            outside_processes=_with_commands(snapshot.outside_processes),
        )

    def _is_known(self, slice_id: str) -> bool:
        """False also if all of its holders have ended, since others must have taken their place."""
        found = self._found.get(slice_id)
        return found is not None and (not found or any(one.process.is_running() for one in found))

    def _with_holders(self, slice_: Slice, is_held: bool) -> Slice:
        slice_ = slice_._replace(processes=_with_commands(slice_.processes))
        if slice_.id is None:
            return slice_
        holders = tuple(_describe(self._found[slice_.id])) if is_held else ()
        # Its last process may have ended since the registry was read.
        entry = self._registry.entry(slice_.id) if is_held and not holders else None
        return slice_._replace(holders=holders, has_hidden_holder=entry is not None and entry.is_held)


def _describe(holders: Sequence[members.Holder]) -> Iterator[Holder]:
    for process, role in holders:
        with contextlib.suppress(psutil.Error):
            name, user = untrusted.text(process.name()), owner_name(process.uids().effective)
            holder = Holder(process.pid, role, name, user, process.create_time(), _command(process))
            if process.is_running():
                yield holder


def _with_commands(processes: Sequence[Process] | None) -> tuple[Process, ...] | None:
    return None if processes is None else tuple(map(_with_command, processes))


def _with_command(process: Process) -> Process:
    if process.pid:
        with contextlib.suppress(psutil.Error, OverflowError):
            running = psutil.Process(process.pid)
            return process._replace(started_at=running.create_time(), command=_command(running))
    return process


def _command(process: psutil.Process) -> str:
    return untrusted.text(" ".join(process.cmdline()), _LONGEST_COMMAND)
