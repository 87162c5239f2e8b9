"""The threads that serve a process's queues."""

from __future__ import annotations

import os
import time
from pathlib import Path

from support import wait_for
from support.client import MIB, Client


def engine_wakeups(client: Client) -> list[int]:
    """For each thread of the pool."""
    statuses = [path.read_text() for path in sorted(Path(f"/proc/{client.pid}/task").glob("*/status"))]
    return [
        int(status.split("\nvoluntary_ctxt_switches:")[1].split()[0])
        for status in statuses
        if "vgpu-sim-engine" in status
    ]


def test_the_pool_fits_the_affinity_and_sleeps_when_idle(make_bench):
    bench = make_bench(count=2)
    allowed = sorted(os.sched_getaffinity(0))
    free, pinned = bench.client(), bench.client()
    pinned.check("sched_setaffinity", 0, 128, (1 << allowed[0]).to_bytes(128, "little"))
    for client in (free, pinned):
        for device in (0, 1):
            client.check("hipSetDevice", device)
            client.check("hipMemset", client.allocate(MIB), 1, MIB)
            client.check("hipDeviceSynchronize")
    assert len(engine_wakeups(pinned)) == 1
    assert min(len(allowed), 2) <= len(engine_wakeups(free)) <= min(len(allowed), 24)

    def is_asleep() -> bool:
        before = sum(engine_wakeups(free))
        time.sleep(0.3)
        return sum(engine_wakeups(free)) - before <= 6

    wait_for(is_asleep, "the pool to fall asleep")
    free.check("hipMemset", free.allocate(MIB), 1, MIB)
    free.check("hipDeviceSynchronize")
