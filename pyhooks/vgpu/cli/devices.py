"""List the AMD GPUs in the order that ROCr numbers them, and what is free on each."""

from __future__ import annotations

import argparse
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from vgpu.base.units import format_count, format_cu_list, format_size
from vgpu.cli.frame import add_json_argument, print_json
from vgpu.errors import VgpuError
from vgpu.hardware.other_vendors import read_other_gpus
from vgpu.hardware.readings import SILENCE, is_silent
from vgpu.hardware.recording import record
from vgpu.hardware.topology import Gpu, count_hidden_gpus
from vgpu.host import open_host
from vgpu.placement.fit import fit_count
from vgpu.placement.outside import Outside
from vgpu.placement.policy import Policy
from vgpu.placement.room import Room
from vgpu.request.parse import Request
from vgpu.slices.outside import survey

EXAMPLES = """
  vgpu devices
  vgpu devices --simulate mi300x:2 --json
  vgpu devices --record node7.json      # replay it anywhere with --simulate node7.json
"""

_UNKNOWN = "unknown"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_json_argument(parser)
    parser.add_argument("--record", metavar="FILE", help="also save the topology, for --simulate FILE")


def run(arguments: argparse.Namespace) -> int:
    host = open_host(arguments.simulate)
    if arguments.record is not None:
        _save(record(host.sysroot), arguments.record)
    policy = host.policy()
    rooms = survey(host, policy)
    if arguments.json:
        print_json([_describe(host.sysroot, room, outside, policy) for room, outside in rooms])
        return 0
    if rooms:
        _print_table([_capacity_row(room, policy) for room, _ in rooms])
        print()
        _print_table([_location_row(room.gpu) for room, _ in rooms])
    else:
        print("No AMD GPU was found. See vgpu doctor, or try a simulated one with --simulate mi300x.")
    for note in _notes(host.sysroot, [room for room, _ in rooms], policy):
        print(note)
    return 0


def _save(text: str, file: str) -> None:
    try:
        Path(file).write_text(text)
    except OSError as error:
        raise VgpuError(
            f"cannot write {file!r}: {error.strerror}", "give --record a file to create"
        ) from error


def _describe(sysroot: Path, room: Room, outside: Outside | None, policy: Policy) -> dict[str, object]:
    gpu, excluded = room.gpu, policy.excludes(room.gpu)
    is_sized = gpu.memory_bytes is not None
    free_cu_mask = 0 if excluded else room.free_cu_mask
    return {
        "index": gpu.index,
        "id": gpu.id,
        "model": gpu.model and gpu.model.name,
        "series": gpu.series,
        "gfx": gpu.gfx,
        "device_id": None if gpu.device_id is None else f"{gpu.device_id:04x}",
        "cus": gpu.cus,
        "xcds": gpu.xcds,
        "cus_per_wgp": gpu.cus_per_wgp,
        "memory_bytes": gpu.memory_bytes,
        "apu": gpu.is_apu,
        "compute_partition": gpu.compute_partition,
        "memory_partition": gpu.memory_partition,
        "partition": gpu.partition,
        "pci_address": gpu.pci_address,
        "render_minor": gpu.render_minor,
        "numa_node": gpu.numa_node,
        # Text, because JSON readers round 64-bit numbers.
        "xgmi_hive": f"{gpu.hive_id:016x}" if gpu.hive_id else None,
        "excluded": excluded,
        "silent": is_silent(sysroot, gpu),
        "bookable_memory_bytes": room.card_bytes if is_sized else None,
        "free_memory_bytes": (0 if excluded else room.free_bytes) if is_sized else None,
        "free_cus": free_cu_mask.bit_count(),
        "free_cu_list": format_cu_list(free_cu_mask),
        "shared_pool_cus": room.shared_cu_mask.bit_count(),
        "bookable_cus": 0 if excluded else _bookable_cus(room, policy),
        **_loans(room)._asdict(),
        "outside_memory_bytes": outside.memory_bytes if outside else None,
        "outside_processes": [
            {"pid": holder.pid, "name": holder.name, "user": holder.user, "memory_bytes": holder.memory_bytes}
            for holder in (outside.holders if outside else ())
        ],
    }


def _bookable_cus(room: Room, policy: Policy) -> int:
    """The free CUs, and those that the shared pool would give up."""
    free_cus = room.free_cu_mask.bit_count()
    for count in range(free_cus + room.yielding_cu_mask.bit_count(), free_cus, -1):
        if isinstance(cu_mask := fit_count(Request(cus=count), room, policy), int):
            return cu_mask.bit_count()
    return free_cus


class _Loans(NamedTuple):
    borrowed_memory_bytes: int
    borrowed_cus: int
    still_held_cus: int


def _loans(room: Room) -> _Loans:
    borrowed_bytes = borrowed_cu_mask = still_held_cu_mask = 0
    for one in (booking.allocation for booking in room.rivals):
        borrowed_bytes += one.borrowed_bytes
        borrowed_cu_mask |= one.borrowed_cu_mask
        still_held_cu_mask |= one.still_used_cu_mask
    return _Loans(borrowed_bytes, borrowed_cu_mask.bit_count(), still_held_cu_mask.bit_count())


def _capacity_row(room: Room, policy: Policy) -> dict[str, object]:
    gpu = room.gpu
    memory, free_memory, free_cus = _UNKNOWN, _UNKNOWN, str(room.free_cu_mask.bit_count())
    if gpu.memory_bytes is not None:
        memory, free_memory = format_size(gpu.memory_bytes), format_size(room.free_bytes)
    if policy.excludes(gpu):
        free_memory, free_cus = "excluded", "-"
    unknown_model = f"{_UNKNOWN} {gpu.device_id:04x}" if gpu.device_id else _UNKNOWN
    return {
        "GPU": gpu.index,
        "MODEL": (gpu.model.name if gpu.model else unknown_model) + (" (APU)" if gpu.is_apu else ""),
        "SERIES": gpu.series,
        "ARCH": gpu.gfx,
        "XCDS": gpu.xcds,
        "WGP": "pairs" if gpu.cus_per_wgp > 1 else "no",
        "CUS": gpu.cus,
        "FREE CUS": free_cus,
        "MEMORY": memory,
        "FREE": free_memory,
    }


def _location_row(gpu: Gpu) -> dict[str, object]:
    modes = f"{gpu.compute_partition or _UNKNOWN}/{gpu.memory_partition or _UNKNOWN}"
    if gpu.compute_partition is None and gpu.partition is None:
        modes = "none" if gpu.model and not gpu.model.xcds_per_partition else _UNKNOWN
    return {
        "GPU": gpu.index,
        "ID": gpu.id,
        "PCI": gpu.pci_address,
        "PARTITION": modes,
        "NUMA": gpu.numa_node,
        "XGMI HIVE": "none" if gpu.hive_id == 0 else gpu.hive_id and f"{gpu.hive_id:016x}",
    }


def _print_table(rows: Sequence[dict[str, object]]) -> None:
    """Plain padding, so that a narrow terminal never cuts an id short."""
    lines = [
        list(rows[0]),
        *([_UNKNOWN if cell is None else str(cell) for cell in row.values()] for row in rows),
    ]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        print("  ".join(map(str.ljust, line, widths)).rstrip())


def _gpu_notes(room: Room, policy: Policy) -> Iterator[str]:
    """What the free figures leave unsaid."""
    if room.outside:
        yield str(room.outside)
    if (cus := _bookable_cus(room, policy)) > room.free_cu_mask.bit_count() and not policy.excludes(room.gpu):
        yield f"the shared pool would shrink, so a new slice can have {format_count(cus, 'CU')}"
    loans = _loans(room)
    if loans.borrowed_memory_bytes:
        yield f"{format_size(loans.borrowed_memory_bytes)} is on loan, and only an agent can recall it"
    if loans.borrowed_cus:
        yield f"borrowers run on {format_count(loans.borrowed_cus, 'CU')}, and give way to any guarantee"
    if loans.still_held_cus:
        yield f"resized slices have yet to let go of {format_count(loans.still_held_cus, 'CU')}"


def _notes(sysroot: Path, rooms: Sequence[Room], policy: Policy) -> list[str]:
    notes = [f"GPU {room.gpu.index} {SILENCE}." for room in rooms if is_silent(sysroot, room.gpu)]
    notes += [f"GPU {room.gpu.index}: {note}." for room in rooms for note in _gpu_notes(room, policy)]
    notes += [
        f"The {other.vendor} GPU at {other.pci_address} is not visible to HIP."
        for other in read_other_gpus(sysroot)
    ]
    if hidden := count_hidden_gpus(sysroot):
        notes.append(
            f"Not listed: {format_count(hidden, 'GPU')} that this process may not use, as in a container."
        )
    if rooms and "ROCR_VISIBLE_DEVICES" in os.environ:
        notes.append("ROCR_VISIBLE_DEVICES is set: vgpu-run takes its GPUs, and --gpu counts in its order.")
    return ["", *notes] if notes else []
