"""Placing one slice on a crowded machine."""

from __future__ import annotations

import time
from collections.abc import Iterator

from comparison import Row, alone
from placement.machines import Machine
from stage import Options
from vgpu.slices.placement import place
from vgpu.slices.request import parse_request

_SLICES_PER_GPU = 10


def crowded_machine(options: Options) -> Iterator[Row]:
    request = parse_request(memory="8G", cores=8)
    for gpu_count, target_ms in ((64, 20), (640, None)):
        machine = Machine(*["mi300x"] * gpu_count)
        for gpu in machine.gpus:
            booked = []
            for number in range(_SLICES_PER_GPU):
                (grant,) = place(request, [gpu], booked, machine.policy)
                booked.append(grant.booking(f"{gpu.index}-{number}", None, None))
            machine.bookings += booked
        spent_ms = []
        for _ in range(options.rounds):
            start_ns = time.perf_counter_ns()
            place(request, machine.gpus, machine.bookings, machine.policy)
            spent_ms.append((time.perf_counter_ns() - start_ns) / 1e6)
        case = f"Placing a slice among {len(machine.bookings)} on {gpu_count} GPUs"
        yield alone(case, "ms", spent_ms, target_ms)
