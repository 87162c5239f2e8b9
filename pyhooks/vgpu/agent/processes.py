"""Which GPU processes are truly in a slice, and what the driver says that they hold.

No ledger has a say in that. A process is in a slice if it maps the slice's grant, as the shim makes it do.
"""

from __future__ import annotations

import contextlib
import os
import re
import signal
from collections.abc import Iterator
from typing import NamedTuple

from vgpu.agent.host import AgentHost
from vgpu.hardware import pids
from vgpu.hardware.readings import KfdProcesses
from vgpu.registry.entry import Entry
from vgpu_shim import GRANT_NAME

_MAPPED_GRANT = re.compile(
    rb"^\S+ \S+ \S+ (\w+):(\w+) (\d+) +(.*)/%s(?: \(deleted\))?$" % GRANT_NAME.encode(), re.MULTILINE
)


class _Mapping(NamedTuple):
    device: int
    inode: int
    folder: str

    def is_of(self, entry: Entry) -> bool:
        """On btrfs and overlayfs, /proc gives a file another device number than stat does."""
        device, inode = entry.grant_inode or (0, 0)
        return self.inode == inode and (self.device == device or entry.id in self.folder.split("/"))


class SliceProcesses:
    def __init__(self, host: AgentHost) -> None:
        self._host = host
        self._kfd: KfdProcesses | None = None
        # A process that has exited stays here for as long as the driver is still freeing its memory.
        self._mappings: dict[tuple[int, int], list[_Mapping]] = {}
        self._has_kfd_pids = host.machine is not None or pids.sees_host_pids()

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        """The driver's list of processes is read once within this, and only if it is needed."""
        try:
            yield
        finally:
            if self._kfd is not None:
                self._kfd.close()
                self._kfd = None

    def held_bytes(self, entry: Entry, gpu_id: int) -> int | None:
        """None where the driver does not tell."""
        if (kfd := self._listing()) is None:
            return None
        return sum(kfd.vram_bytes(pid, gpu_id) for pid in self.pids_of(entry))

    def pids_of(self, entry: Entry) -> list[int]:
        if self._listing() is not None:
            found = {pid: mappings for (pid, _), mappings in self._mappings.items()}
        else:
            # The driver's PIDs are not ours, as in a container. So the ledger suggests whom to look at.
            usage = self._host.registry.usage(entry.id)
            named = {process.pid for process in usage.processes} if usage else set()
            found = {pid: _read_mappings(pid) for pid in named - {os.getpid()}}
        return [pid for pid, mappings in found.items() if any(one.is_of(entry) for one in mappings)]

    def _listing(self) -> KfdProcesses | None:
        if self._kfd is None and self._has_kfd_pids:
            self._kfd = KfdProcesses(self._host.usage_root())
            known = self._mappings
            self._mappings = {
                key: known[key] if key in known else _read_mappings(key[0])
                for key in self._kfd.inodes.items()
            }
        return self._kfd if self._kfd is not None and self._kfd.is_listed else None


def send_signal(entry: Entry, pid: int, *numbers: signal.Signals) -> bool:
    """Only if the process is in the slice now. The pidfd comes first, so the PID cannot pass to another."""
    with contextlib.suppress(ProcessLookupError):
        process = os.pidfd_open(pid)
        try:
            if any(one.is_of(entry) for one in _read_mappings(pid)):
                for number in numbers:
                    signal.pidfd_send_signal(process, number)
                return True
        finally:
            os.close(process)
    return False


def _read_mappings(pid: int) -> list[_Mapping]:
    return [
        _Mapping(os.makedev(int(major, 16), int(minor, 16)), int(inode), os.fsdecode(folder))
        for major, minor, inode, folder in _MAPPED_GRANT.findall(pids.read_proc(pid, "maps"))
    ]
