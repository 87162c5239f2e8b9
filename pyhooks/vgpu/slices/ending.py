"""Ending a slice's processes: SIGTERM, and SIGKILL for those that are still there after a grace."""

from __future__ import annotations

import contextlib
import os
import signal
import time
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import psutil

from vgpu.errors import VgpuError
from vgpu.registry import record
from vgpu.registry.entry import Entry
from vgpu.registry.store import EXEC_GAP_SECONDS
from vgpu.slices.host import Host
from vgpu.slices.members import Holder, find_holders, send_signals
from vgpu_shim.process import SUPERVISOR_NAME, WITNESS_NAME

GRACE_SECONDS = 10.0

_POLL_SECONDS = 0.03
# A stopped holder of the registry's lock must not keep a slice from being ended.
_LOCK_SECONDS = 2.0
# For processes to go after SIGKILL.
_LEAVING_SECONDS = 3.0
# For a supervisor to have its container stopped, which by default takes up to 10 s, and to see it stay so.
_ENGINE_SECONDS = 20.0
_MOST_KILL_ROUNDS = 5
_HELPERS = (SUPERVISOR_NAME, WITNESS_NAME)


class Ended(NamedTuple):
    process_count: int
    killed_count: int
    """Those that needed SIGKILL."""
    is_first: bool = True
    """False if another supervisor or the agent had just begun the same."""


def end_processes(host: Host, entry: Entry, reason: str, grace_seconds: float = GRACE_SECONDS) -> Ended:
    """Returns when they have gone. It spares the caller and the supervisors, which report and release."""
    is_first = _note_reason(host, entry, reason, grace_seconds)
    deadline = time.monotonic() + grace_seconds
    targets = _targets(holders := find_holders([entry])[entry.id]) or _commands(holders)
    seen, killed = set(targets), set()
    if is_first:
        _signal(targets, signal.SIGTERM, signal.SIGCONT)  # a stopped process could not use its grace
    # What they start meanwhile, such as a copy of a checkpoint, has the rest of the grace.
    while targets and time.monotonic() < deadline:
        targets = _wait_for(targets, deadline) or _targets_of(entry)
    for _ in range(_MOST_KILL_ROUNDS):  # a process may fork between a scan and its signal
        if not (targets := [*targets, *_targets_of(entry)]):
            break
        killed |= _signal(targets, signal.SIGKILL)
        targets = _wait_for(targets, time.monotonic() + _LEAVING_SECONDS)
    # With no other process in reach, it is the supervisors that end, once they have stopped their containers.
    count = len(seen | killed) or sum(one.role == "supervisor" for one in holders)
    return Ended(count, len(killed), is_first)


def wait_for_supervisors(entry: Entry) -> list[Holder]:
    """After `end_processes`. Returns the processes that still keep the slice booked."""
    holders = find_holders([entry])[entry.id]
    supervisors = [one.process for one in holders if one.role == "supervisor"]
    _signal(supervisors, signal.SIGCONT)
    left = _wait_for(supervisors, time.monotonic() + _ENGINE_SECONDS)
    return [one for one in holders if one.role != "supervisor" or one.process in left]


def _note_reason(host: Host, entry: Entry, reason: str, grace_seconds: float) -> bool:
    """False if another supervisor or the agent has just begun the same, so that SIGTERM is sent only once."""
    with contextlib.suppress(VgpuError, OSError), host.transaction(_LOCK_SECONDS) as change:
        for current in (one for one in change.live if one.id == entry.id):
            content = current.writable_record("end")
            is_recent = 0 <= time.time() - (content.end_reason_at or 0) < grace_seconds
            if content.end_reason == reason != record.KILLED and is_recent:
                return False
            content = content._replace(end_reason=reason, end_reason_at=time.time())
            change.update(current, content)
            if current.is_standing and reason != record.KILLED:
                change.end(current._replace(record=content))
    return True


def _targets_of(entry: Entry) -> list[psutil.Process]:
    """A process maps no grant for a moment during exec, so finding none is checked once more."""
    if targets := _targets(find_holders([entry])[entry.id]):
        return targets
    time.sleep(EXEC_GAP_SECONDS)
    return _targets(find_holders([entry])[entry.id])


def _targets(holders: Sequence[Holder]) -> list[psutil.Process]:
    """With the members' descendants, which may have lost the shim."""
    members = [one.process for one in holders if one.role == "member"]
    return _without_helpers([*members, *_descendants(members)])


def _commands(holders: Sequence[Holder]) -> list[psutil.Process]:
    """For a slice with no member: its command runs unenforced, or is a container that has yet to start."""
    return _without_helpers(_descendants([one.process for one in holders if one.role == "supervisor"]))


def _descendants(ancestors: Sequence[psutil.Process]) -> list[psutil.Process]:
    """psutil's `children` reads every process for each ancestor."""
    children: dict[int, list[psutil.Process]] = {}
    for pid in psutil.pids() if ancestors else ():
        with contextlib.suppress(psutil.Error):
            process = psutil.Process(pid)
            children.setdefault(process.ppid(), []).append(process)
    found = [one for one in ancestors if one.is_running()]
    count = len(found)
    for process in found:
        found += children.pop(process.pid, [])
    return found[count:]


def _without_helpers(processes: Iterable[psutil.Process]) -> list[psutil.Process]:
    """A nested slice's supervisor would pass SIGTERM on, and its command would get it twice."""
    kept = []
    for process in dict.fromkeys(processes):
        with contextlib.suppress(psutil.Error):
            if process.pid != os.getpid() and process.name() not in _HELPERS and _is_alive(process):
                kept.append(process)
    return kept


def _signal(processes: Iterable[psutil.Process], *numbers: signal.Signals) -> set[psutil.Process]:
    reached = set()
    for process in processes:
        with contextlib.suppress(PermissionError):  # it has become another user
            if send_signals(process, *numbers):
                reached.add(process)
    return reached


def _wait_for(processes: list[psutil.Process], deadline: float) -> list[psutil.Process]:
    """Returns those that are left. psutil's `wait_procs` would reap the supervisor's own command."""
    while (processes := list(filter(_is_alive, processes))) and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
    return processes


def _is_alive(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.Error):
        return process.is_running() and (
            process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1
        )
    return False
