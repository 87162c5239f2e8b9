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
            found = {pid: mapped_grants(pid) for pid in named - {os.getpid()}}
        return [pid for pid, mappings in found.items() if any(one.is_of(entry) for one in mappings)]

    def _listing(self) -> KfdProcesses | None:
        if self._kfd is None and self._has_kfd_pids:
            self._kfd = KfdProcesses(self._host.usage_root())
            known = self._mappings
            self._mappings = {
                key: known[key] if key in known else mapped_grants(key[0]) for key in self._kfd.inodes.items()
            }
        return self._kfd if self._kfd is not None and self._kfd.is_listed else None


def send_signal(entry: Entry, pid: int, *numbers: signal.Signals) -> bool:
    """Only if the process is in the slice now."""
    with contextlib.suppress(psutil.NoSuchProcess):
        process = psutil.Process(pid)  # first, so that one which takes over the PID is not mistaken for it
        return any(one.is_of(entry) for one in mapped_grants(pid)) and send_signals(process, *numbers)
    return False
