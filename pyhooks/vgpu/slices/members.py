"""Which processes are in a slice, and which others keep it booked. /proc says so, and no ledger has a say.

A process is in a slice if it maps the slice's grant read-only, as the shim makes it do. The agent and
`vgpu resize` also map it for a moment, but for writing. Only root sees every process.
"""

from __future__ import annotations

import contextlib
import os
import re
import signal
import threading
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

import psutil

from vgpu.hardware import pids, sysfs
from vgpu.registry.entry import Entry
from vgpu_shim import GRANT_NAME
from vgpu_shim.process import SUPERVISOR_NAME

Role = Literal["member", "supervisor", "reserver"]

_GRANT_ENDING = f"/{GRANT_NAME}".encode()
_MAPPED_GRANT = re.compile(
    rb"^\S+ r-\S+ \S+ (\w+):(\w+) (\d+) +(.*)%s(?: \(deleted\))?$" % _GRANT_ENDING, re.MULTILINE
)

# Scans side by side take several times as long in all, and starve a thread that holds the registry's lock.
_scanning = threading.RLock()
os.register_at_fork(
    before=_scanning.acquire, after_in_parent=_scanning.release, after_in_child=_scanning.release
)


class GrantFile(NamedTuple):
    """A grant as /proc shows it."""

    device: int
    inode: int
    folder: str

    def is_of(self, entry: Entry) -> bool:
        """On btrfs and overlayfs, /proc gives a file another device number than stat does."""
        device, inode = entry.grant_inode or (0, 0)
        return self.inode == inode and (self.device == device or entry.id in self.folder.split("/"))


class Holder(NamedTuple):
    """A process that keeps a slice booked. A reserver holds it through the Python API, and is not in it."""

    process: psutil.Process
    role: Role


def find_holders(entries: Sequence[Entry]) -> dict[str, list[Holder]]:
    """By the slices' ids. It reads every process, once."""
    with _scanning:
        return _scan(entries)


def _scan(entries: Sequence[Entry]) -> dict[str, list[Holder]]:
    by_inode = {entry.grant_inode[1]: entry for entry in entries if entry.grant_inode}
    found: dict[str, list[Holder]] = {entry.id: [] for entry in entries}
    for pid in psutil.pids() if by_inode else ():
        with contextlib.suppress(psutil.Error):
            # First, so that a process which takes over this PID meanwhile is not mistaken for it.
            process = psutil.Process(pid)
            outside_role: Role = "supervisor" if process.name() == SUPERVISOR_NAME else "reserver"
            mapped, roles = mapped_grants(pid), {}
            for grant in (*_locked_grants(pid), *mapped):
                if (entry := by_inode.get(grant.inode)) and grant.is_of(entry):
                    roles[entry.id] = Holder(process, "member" if grant in mapped else outside_role)
            for slice_id, holder in roles.items():
                found[slice_id].append(holder)
    return found


def mapped_grants(pid: int) -> list[GrantFile]:
    maps = pids.read_proc(pid, "maps")
    if _GRANT_ENDING not in maps:  # most processes, and far quicker than the pattern
        return []
    maps = b"\n".join(line for line in maps.split(b"\n") if _GRANT_ENDING in line)
    return [
        GrantFile(os.makedev(int(major, 16), int(minor, 16)), int(inode), os.fsdecode(folder))
        for major, minor, inode, folder in _MAPPED_GRANT.findall(maps)
    ]


def _locked_grants(pid: int) -> Iterator[GrantFile]:
    """Listings and the agent open grants too, but take no lock on them."""
    for name in sysfs.list_folder(f"/proc/{pid}/fd"):
        with sysfs.may_be_absent(link := f"/proc/{pid}/fd/{name}"):
            folder, _, file_name = os.readlink(link).rpartition("/")
            if file_name == GRANT_NAME and b"\nlock:" in pids.read_proc(pid, f"fdinfo/{name}"):
                status = os.stat(link)
                yield GrantFile(status.st_dev, status.st_ino, folder)


def send_signals(process: psutil.Process, *numbers: signal.Signals) -> bool:
    """False if it has ended. The pidfd comes before that check, so the PID cannot pass to another process."""
    with contextlib.suppress(ProcessLookupError):
        handle = os.pidfd_open(process.pid)
        try:
            if process.is_running():
                for number in numbers:
                    signal.pidfd_send_signal(handle, number)
                return True
        finally:
            os.close(handle)
    return False
