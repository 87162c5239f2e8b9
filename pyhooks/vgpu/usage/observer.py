"""Takes snapshots of a machine: its GPUs, the slices in its registry, and those of bare environments."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Mapping

from vgpu.base.users import owner_name
from vgpu.hardware.pids import PidMap
from vgpu.hardware.readings import KfdProcesses
from vgpu.hardware.sysfs import read_generation
from vgpu.hardware.topology import Gpu, read_gpus
from vgpu.registry import agents
from vgpu.registry.locations import state_errors
from vgpu.slices.host import Host
from vgpu.usage import unregistered
from vgpu.usage.activity import BusyMeter
from vgpu.usage.builder import Builder
from vgpu.usage.holders import HolderFinder
from vgpu.usage.snapshot import Snapshot
from vgpu.usage.sources import read_registry

# KFD's generation does not count a render node that comes or goes.
RESCAN_SECONDS = 60.0

_Ledgers = list[tuple[unregistered.Mapped, Mapping[str, str]]]


class Observer:
    """Keeps only long kernels, and what stays the same while a process lives. For one thread at a time."""

    def __init__(self, host: Host, with_holders: bool = False) -> None:
        """`with_holders` is not for vgpud: see holders.py."""
        self._host = host
        self._holders = HolderFinder(host.registry) if with_holders else None
        self._gpus: dict[str, Gpu] | None = None
        self._rescan_at = 0.0
        self._generation: int | None = None
        self._pids = PidMap()
        self._meter = BusyMeter()
        self._ledgers: dict[tuple[int, int], _Ledgers] = {}

    def rescan(self) -> None:
        """Have the next snapshot read the topology again. Any thread may call this."""
        self._rescan_at = 0.0

    def take(self, with_processes: bool = True, resets: Mapping[str, int] | None = None) -> Snapshot:
        """Raises VgpuError or OSError if the machine cannot be read. `resets` is by PCI address.

        Without the lists of processes and refusals it is faster, and its totals are the same.
        """
        sysroot = self._host.usage_root()
        earlier, self._generation = self._generation, read_generation(sysroot)
        if self._gpus is None or earlier != self._generation or time.monotonic() >= self._rescan_at:
            # Forget the old list first, so that a scan that fails is tried again at the next snapshot.
            self._gpus, self._rescan_at = None, time.monotonic() + RESCAN_SECONDS
            self._gpus = {gpu.id: gpu for gpu in read_gpus(sysroot)}
        folder = self._host.registry.folder
        with state_errors(folder):
            agent_uids, recalls = agents.running_agents(folder), agents.count_recalls(folder)
        # KFD is listed first, so that a process that starts meanwhile is not taken for an escape.
        with contextlib.closing(KfdProcesses(sysroot)) as kfd:
            self._pids.start_snapshot(kfd.inodes)
            builder = Builder(sysroot, self._gpus, kfd, self._pids, self._meter)
            for source in read_registry(self._host.registry, list(self._gpus.values()), agent_uids):
                builder.add(source)
            self._add_bare_slices(builder)
            snapshot = builder.snapshot(with_processes, resets)
        if self._holders:
            entries = [source.entry for source in builder.sources.values() if source.entry]
            snapshot = self._holders.add_to(snapshot, entries)
        return snapshot._replace(agents=tuple(map(owner_name, agent_uids)), recalls=recalls)

    def _add_bare_slices(self, builder: Builder) -> None:
        earlier, self._ledgers = self._ledgers, {}
        for key in builder.kfd.inodes.items():
            pid = key[0]
            if pid in builder.settled_pids:
                continue
            # A process maps its ledgers before it allocates, so cache the answer only once it holds memory.
            is_final = key in earlier or bool(builder.driver_bytes(pid))
            ledgers = earlier[key] if key in earlier else _find_ledgers(pid)
            if is_final:
                self._ledgers[key] = ledgers
            for mapped, labels in ledgers:
                if mapped.slice_id not in builder.sources and (
                    source := unregistered.read_slice(pid, mapped, labels, builder.gpus)
                ):
                    builder.add(source)


def _find_ledgers(pid: int) -> _Ledgers:
    return [
        (mapped, unregistered.describe_container(pid, mapped)) for mapped in unregistered.mapped_ledgers(pid)
    ]
