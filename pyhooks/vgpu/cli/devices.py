"""List the AMD GPUs in the order that ROCr numbers them, and what is free on each."""

from __future__ import annotations

import argparse
import os
from collections.abc import Sequence
from pathlib import Path

from vgpu.base.units import format_count, format_cu_list, format_size
from vgpu.cli.frame import add_json_argument, print_json
from vgpu.errors import VgpuError
from vgpu.hardware.other_vendors import read_other_gpus
from vgpu.hardware.recording import record
from vgpu.hardware.topology import Gpu, count_hidden_gpus
from vgpu.host import open_host
from vgpu.placement.outside import Outside
from vgpu.placement.policy import Policy
from vgpu.placement.room import Room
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
    gpus, policy = host.gpus(), host.policy()
    rooms = survey(host, policy)
    if arguments.json:
        print_json([_describe(room, outside, policy) for room, outside in rooms])
        return 0
    if rooms:
        _print_table([_capacity_row(room, policy) for room, _ in rooms])
        print()
        _print_table([_location_row(gpu) for gpu in gpus])
    else:
        print("No AMD GPU was found. See vgpu doctor, or try a simulated one with --simulate mi300x.")
    for note in _notes(host.sysroot, [room for room, _ in rooms]):
        print(note)
    return 0


def _save(text: str, file: str) -> None:
    try:
        Path(file).write_text(text)
    except OSError as error:
        raise VgpuError(
            f"cannot write {file!r}: {error.strerror}", "give --record a file to create"
        ) from error


def _describe(room: Room, outside: Outside | None, policy: Policy) -> dict[str, object]:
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
        "bookable_memory_bytes": room.card_bytes if is_sized else None,
        "free_memory_bytes": (0 if excluded else room.free_bytes) if is_sized else None,
        "free_cus": free_cu_mask.bit_count(),
        "free_cu_list": format_cu_list(free_cu_mask),
        "shared_pool_cus": room.shared_cu_mask.bit_count(),
        "outside_memory_bytes": outside.memory_bytes if outside else None,
        "outside_processes": [
            {"pid": holder.pid, "name": holder.name, "user": holder.user, "memory_bytes": holder.memory_bytes}
            for holder in (outside.holders if outside else ())
        ],
    }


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


def _notes(sysroot: Path, rooms: Sequence[Room]) -> list[str]:
    notes = [f"GPU {room.gpu.index}: {room.outside}." for room in rooms if room.outside]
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
