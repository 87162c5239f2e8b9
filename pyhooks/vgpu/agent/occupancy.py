"""Asks the driver whether a slice that seems idle still occupies CUs, as one long kernel does.

Such a kernel moves no queue pointer, so the ticks miss it. The driver may block, so this is a thread.
"""

from __future__ import annotations

import contextlib
import queue
import time
from collections.abc import Callable
from typing import NamedTuple

from vgpu.agent.host import FAILURES, AgentHost
from vgpu.agent.rate_limit import RateLimit
from vgpu.agent.slice_state import SliceOnGpu
from vgpu.hardware.pids import PidMap
from vgpu.hardware.readings import KfdProcesses
from vgpu_shim import Usage

# By then the main loop has asked all its questions, so the two threads do not fight over Python's lock.
_GATHER_SECONDS = 0.01


class Occupancy(NamedTuple):
    at: float
    is_occupied: dict[SliceOnGpu, bool]


class OccupancyReader:
    def __init__(self, host: AgentHost) -> None:
        self._host = host
        self._asked: queue.SimpleQueue[tuple[SliceOnGpu, Usage] | None] = queue.SimpleQueue()
        self._pids = PidMap()
        self._cpu_limit = RateLimit(most=0.05, per_second=0.01)

    def ask(self, part: SliceOnGpu, usage: Usage) -> None:
        self._asked.put((part, usage))

    def stop(self) -> None:
        self._asked.put(None)

    def run(self, report: Callable[[Occupancy], None]) -> None:
        while True:
            batch = [self._asked.get()]
            time.sleep(max(_GATHER_SECONDS, self._cpu_limit.seconds_until()))
            batch += [self._asked.get() for _ in range(self._asked.qsize())]
            if None in batch:
                return
            at, started, asked = time.time(), time.thread_time(), dict(filter(None, batch))
            try:
                occupied = self._occupied(asked)
            except FAILURES:
                occupied = set(asked)
            self._cpu_limit.spend(time.thread_time() - started)
            report(Occupancy(at, {part: part in occupied for part in asked}))

    def _occupied(self, asked: dict[SliceOnGpu, Usage]) -> set[SliceOnGpu]:
        """Where the driver has no such figure, as on a Radeon, none is."""
        with contextlib.closing(KfdProcesses(self._host.usage_root())) as kfd:
            self._pids.start_snapshot(kfd.inodes)
            return {
                part
                for part, usage in asked.items()
                if any(
                    kfd.occupied_cus(pid, part.gpu_id)
                    for process in usage.processes
                    for pid in self._pids.candidates(process.pid_namespace_inode, process.pid)
                )
            }
