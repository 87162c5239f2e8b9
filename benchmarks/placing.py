"""Placing one slice on a crowded machine."""

from __future__ import annotations

import os
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack

from comparison import Row, alone
from placement.machines import Machine
from stage import Options
from vgpu.host import open_host
from vgpu.placement.allocation import Booking
from vgpu.placement.place import place
from vgpu.request.parse import parse_request
from vgpu.slices import book

_SLICES_PER_GPU = 10


def crowded_machine(options: Options) -> Iterator[Row]:
    request = parse_request(memory="8G", cores=8)
    for gpu_count, target_ms in ((64, 20), (640, None)):
        machine = Machine(*["mi300x"] * gpu_count)
        for gpu in machine.gpus:
            booked = []
            for number in range(_SLICES_PER_GPU):
                (allocation,) = place(request, [gpu], booked, machine.policy)
                booked.append(Booking(f"{gpu.index}-{number}", allocation, None, None))
            machine.bookings += booked
        spent_ms = []
        for _ in range(options.rounds):
            start_ns = time.perf_counter_ns()
            place(request, machine.gpus, machine.bookings, machine.policy)
            spent_ms.append((time.perf_counter_ns() - start_ns) / 1e6)
        case = f"Placing a slice among {len(machine.bookings)} on {gpu_count} GPUs"
        yield alone(case, "ms", spent_ms, target_ms)


def crowded_registry(options: Options) -> Iterator[Row]:
    """All that booking takes: the lock, reading every slice's folder, placing, and writing a new one."""
    request, description = parse_request(memory="1G", cus=8), book.Description()
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder, ExitStack() as leases:
        host = open_host("mi300x:64", {"VGPU_STATE_DIR": folder, "VGPU_ADMIN_FILE": os.devnull})
        booked_count = 0
        for count in (64, 640):
            for _ in range(count - booked_count):
                leases.callback(book.book(host, request, description).release, False)
            booked_count, spent_ms = count, []
            for _ in range(options.rounds):
                start_ns = time.perf_counter_ns()
                lease = book.book(host, request, description)
                spent_ms.append((time.perf_counter_ns() - start_ns) / 1e6)
                lease.release(False)
            yield alone(f"Booking among {count}, with the registry's files", "ms", spent_ms, None)
