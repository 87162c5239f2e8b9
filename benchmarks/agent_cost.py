"""What `vgpu agent` costs beside a crowd of slices.

Each slice has one process with the real shim. A thousand ROCm runtimes would not fit a small machine, so
slow_runtime.c stands in for them. The agent reads KFD's files as ordinary files, written once.
"""

from __future__ import annotations

import math
import os
import random
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from comparison import Row, alone
from stage import Options, open_bench, processor_seconds, running_agent
from support.bench import Bench, Launcher, changed
from support.client import GIB, Client, Route
from vgpu.errors import VgpuError
from vgpu.host import open_host
from vgpu.registry.entry import Entry
from vgpu.request.parse import parse_request
from vgpu.slices import book
from vgpu.slices.host import Host
from vgpu.slices.lease import Lease

_SLICES_PER_GPU = 25
_ELASTIC = {"lend": "cores,memory", "max_cores": 100, "max_memory": "16G"}
_SETTLE_SECONDS = 2
_PERIOD_MS, _BUSY_MS = 10_000, 3000
_LOANS = 5


class _Cost(NamedTuple):
    idle_percent: float
    busy_percent: float
    resident_mb: float
    loans_ms: list[float]  # of those that were granted

    def loans_row(self) -> Row:
        case = f"  a loan of free memory among them ({len(self.loans_ms)} of {_LOANS} granted)"
        return alone(case, "ms", self.loans_ms or [math.inf], None)


def crowds(options: Options) -> Iterator[Row]:
    fixed, usual = _measure(options, 100, {}), _measure(options, 100, _ELASTIC)
    case = "The agent with 100 slices at rest, of a core"
    yield alone(case, "%", [usual.idle_percent], 5, f"{fixed.idle_percent:.2f} %")
    yield alone("  each busy 3 s in 10", "%", [usual.busy_percent], 5, f"{fixed.busy_percent:.2f} %")
    yield alone("  its resident memory", "MB", [usual.resident_mb], 60, f"{fixed.resident_mb:.1f} MB")
    yield usual.loans_row()
    large = _measure(options, 1000, _ELASTIC)
    yield alone("With 1,000 at rest, against 100", "x", [large.idle_percent / usual.idle_percent], 10)
    yield alone("  each busy 3 s in 10", "x", [large.busy_percent / usual.busy_percent], 10)
    yield alone("  its resident memory", "x", [large.resident_mb / usual.resident_mb], 10)
    yield large.loans_row()


def _measure(options: Options, count: int, sizing: dict[str, Any]) -> _Cost:
    seconds, chance = options.rounds / 5, random.Random(1)
    with open_bench(options, f"mi300x:{count // _SLICES_PER_GPU}+clock@0us") as bench:
        # By its sysroot, or the agent would spend its time on keeping the simulator's files up to date.
        variables = {"VGPU_SIMULATE": None, "VGPU_SYSROOT": bench.sysroot}
        bench.command_environment = changed(bench.command_environment, variables)
        leases = _book(open_host(None, bench.command_environment), count, sizing)
        for lease in leases:
            bench.cleanup.callback(lease.release, True)
        clients = [_start_process(bench, lease) for lease in leases]
        bench.machine.refresh_sysfs()
        with running_agent(bench) as agent:
            idle_percent = _percent_of_a_core(agent.process.pid, seconds)
            for client, _ in clients:
                client.check("set_spells", _PERIOD_MS, _BUSY_MS, chance.randrange(_PERIOD_MS))
            busy_percent = _percent_of_a_core(agent.process.pid, seconds)
            if sizing and not all(len(gpu_masks) > 1 for gpu_masks in _mask_sizes(bench)):
                raise VgpuError(f"the agent has lent no CUs on some GPU: {agent.log[-1000:]}")
            loans_ms = list(_loans_ms(clients[:_LOANS])) if sizing else []
            resident_mb = psutil.Process(agent.process.pid).memory_info().rss / 1e6
    return _Cost(idle_percent, busy_percent, resident_mb, loans_ms)


def _book(host: Host, count: int, sizing: dict[str, Any]) -> list[Lease]:
    """In one transaction, since each one reads every slice."""
    leases: list[Lease] = []
    with host.transaction() as change:
        for gpu in range(count // _SLICES_PER_GPU):
            request, neighbours = parse_request(gpu=gpu, memory="4G", cus=8, **sizing), []
            for _ in range(_SLICES_PER_GPU):
                description = book.Description(f"slice-{len(leases)}")
                record = book.make_offer(host, neighbours, request, description, os.geteuid()).record
                leases.append(Lease(host, change, change.add(record), record, []))
                neighbours.append(Entry(leases[-1].id, os.geteuid(), record, record.allocations))
    return leases


def _start_process(bench: Bench, lease: Lease) -> tuple[Client, Route]:
    gpu = lease.record.allocations[0].gpu
    program = bench.toolchain.client("-O2", Path(__file__).with_name("slow_runtime.c"))
    client = Launcher(bench, lease.environment(bench.environment)).client(program=program)
    route = bench.open_driver(client, gpu.index)
    client.check("start_runtime", client.symbol("drmIoctl"), route.extra >> 32, gpu.gpu_id)
    return client, route


def _percent_of_a_core(pid: int, seconds: float) -> float:
    time.sleep(_SETTLE_SECONDS)
    started, before_seconds = time.monotonic(), processor_seconds([pid])
    time.sleep(seconds)
    return 100 * (processor_seconds([pid]) - before_seconds) / (time.monotonic() - started)


def _mask_sizes(bench: Bench) -> list[set[int]]:
    """For each GPU, the sizes of all masks that its queues have had."""
    sizes: list[set[int]] = [set() for _ in bench.gpus]
    for queue in bench.machine.books().compute_queues:
        sizes[queue.gpu].update(map(len, queue.masks))
    return sizes


def _loans_ms(clients: list[tuple[Client, Route]]) -> Iterator[float]:
    for client, route in clients:
        start_ns = time.perf_counter_ns()
        if client.try_allocate(5 * GIB, route) == 0:
            yield (time.perf_counter_ns() - start_ns) / 1e6
