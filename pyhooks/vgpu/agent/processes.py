"""A slice's GPU processes, and what the driver says that they hold. No ledger has a say."""

from __future__ import annotations

import contextlib
import os
import signal
from collections.abc import Iterator

import psutil

from vgpu.agent.host import AgentHost
from vgpu.hardware import pids
from vgpu.hardware.readings import KfdProcesses
from vgpu.registry.entry import Entry
from vgpu.slices.members import GrantFile, mapped_grants, send_signals


class SliceProcesses:
    def __init__(self, host: AgentHost) -> None:
        self._host = host
        self._kfd: KfdProcesses | None = None
        # A process that has exited stays here for as long as the driver is still freeing its memory.
        self._mappings: dict[tuple[int, int], list[GrantFile]] = {}
        self._inodes: dict[int, int] | None = None
        self._by_inode: dict[int, list[tuple[int, GrantFile]]] = {}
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
            found = self._by_inode.get(entry.grant_inode[1], []) if entry.grant_inode else []
        else:
            # The driver's PIDs are not ours, as in a container. So the ledger suggests whom to look at.
            usage = self._host.read_usage(entry)
            named = {process.pid for process in usage.processes} if usage else set()
            found = [(pid, grant) for pid in named - {os.getpid()} for grant in mapped_grants(pid)]
        return list(dict.fromkeys(pid for pid, grant in found if grant.is_of(entry)))

    def refresh(self) -> None:
        """Reads new processes before a loan has to wait for that, and again those that were in no slice."""
        self._mappings = {key: grants for key, grants in self._mappings.items() if grants}
        self._inodes = None
        with self.reading():
            self._listing()

    def _listing(self) -> KfdProcesses | None:
        if self._kfd is None and self._has_kfd_pids:
            self._kfd = KfdProcesses(self._host.usage_root())
            if self._kfd.inodes != self._inodes:
                known = self._mappings
                self._mappings = {
                    key: known[key] if key in known else mapped_grants(key[0])
                    for key in self._kfd.inodes.items()
                }
                self._inodes, self._by_inode = self._kfd.inodes, {}
                for (pid, _), grants in self._mappings.items():
                    for grant in grants:
                        self._by_inode.setdefault(grant.inode, []).append((pid, grant))
        return self._kfd if self._kfd is not None and self._kfd.is_listed else None


def send_signal(entry: Entry, pid: int, *numbers: signal.Signals) -> bool:
    """Only if the process is in the slice now."""
    with contextlib.suppress(psutil.NoSuchProcess):
        process = psutil.Process(pid)  # first, so that one which takes over the PID is not mistaken for it
        return any(one.is_of(entry) for one in mapped_grants(pid)) and send_signals(process, *numbers)
    return False
