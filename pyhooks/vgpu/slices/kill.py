"""Ending a slice, or cancelling a waiter, by name."""

from __future__ import annotations

import contextlib
import os
import shlex

import psutil

from vgpu.base.users import user_name
from vgpu.errors import VgpuError
from vgpu.registry import queue, record
from vgpu.registry.entry import Entry, find_entry
from vgpu.slices import settle
from vgpu.slices.ending import Ended, end_processes, wait_for_supervisors
from vgpu.slices.host import Host
from vgpu.slices.members import Holder

_ROLES = {
    "member": "which did not end",
    "supervisor": "its supervisor, which may be stopping a container",
    "reserver": "which holds it through the Python API and is not in it",
}


def kill(host: Host, name: str, grace_seconds: float) -> Ended | None:
    """None if it cancelled a waiter. Raises VgpuError if something still keeps the slice booked."""
    waiters = {
        f"{one.wish.name}@{one.ticket}": one for one in queue.read_queue(host.registry.folder) if one.wish
    }
    waiting = [Entry(slice_id, one.uid, None) for slice_id, one in waiters.items()]
    # Waiters first: one that waits to join a standing slice has that slice's name.
    entry = find_entry([*waiting, *host.registry.live_entries()], name)
    entry.check_is_ours("kill")
    if entry.id in waiters:
        queue.cancel(host.registry.folder, waiters[entry.id].ticket)
        return None
    if not entry.is_held and entry.is_standing:
        return Ended(0, 0)
    ended = end_processes(host, entry, record.KILLED, grace_seconds)
    holders = [one for one in wait_for_supervisors(entry) if one.process.pid != os.getpid()]
    if holders:
        hint = "try again" if holders[0].role == "supervisor" else "end that process"
        raise VgpuError(f"slice {entry.name!r} is still held by {_describe(holders[0])}", hint)
    with contextlib.suppress(VgpuError), host.transaction(settle.LET_GO_SECONDS) as change:
        settle.settle(change)  # the sweep before it has cleared the slice, and woken the waiters
    current = host.registry.entry(entry.id)
    if current and current.is_held and entry.grant_inode != host.outer_limits().grant_inode:
        raise VgpuError(
            f"slice {entry.name!r} is still held by a process that {user_name(os.geteuid())} cannot see",
            "run this as root, on the host",
        )
    return ended


def _describe(holder: Holder) -> str:
    command = ""
    with contextlib.suppress(psutil.Error):
        command = f" ({shlex.join(filter(None, holder.process.cmdline()))[:80]})"
    return f"PID {holder.process.pid}{command}, {_ROLES[holder.role]}"
