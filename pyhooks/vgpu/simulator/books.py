"""What the simulated driver knows. It is kept apart from the shim's ledger, so it can judge that."""

from __future__ import annotations

from collections import Counter, defaultdict
from functools import lru_cache
from typing import Any, Literal, NamedTuple

from vgpu.base.units import cus_of


class GpuBooks(NamedTuple):
    index: int  # type: ignore[assignment]  # hides tuple.index, as Gpu does
    gpu_id: int
    render_minor: int
    cus: int
    xcds: int
    total_bytes: int
    vram_bytes: int  # every live buffer once, and prefetched memory; without graphics
    peak_vram_bytes: int
    graphics_bytes: int
    refusals: int  # allocations for which the card had no room
    launches: int


class ProcessBooks(NamedTuple):
    """A live process. Its bytes are by GPU: buffers that it made and still holds, and its prefetches."""

    pid: int
    vram_bytes: tuple[int, ...]
    peak_vram_bytes: tuple[int, ...]
    live_allocations: int  # of any kind, imports included


class Queue(NamedTuple):
    """A queue, also one that is gone. A mask of None is no mask."""

    pid: int
    gpu: int
    kind: Literal["compute", "sdma"]
    priority: int
    live: bool
    mask: frozenset[int] | None
    masks: tuple[frozenset[int], ...]  # all that it was given, in order
    ran_with: tuple[frozenset[int] | None, ...]  # those under which it completed a packet
    cus_reached: frozenset[int]  # where hardware could have run those packets
    packets: int
    launches: int  # of the program's own kernels
    skipped_blits: int  # kernels of the runtime whose effect is not simulated


class Allocation(NamedTuple):
    pid: int
    gpu: int
    size_bytes: int
    kind: Literal["vram", "gtt", "userptr", "doorbell", "mmio"]
    flags: int
    address: int
    imported: bool


class Books(NamedTuple):
    gpus: list[GpuBooks]
    processes: list[ProcessBooks]
    queues: list[Queue]
    queues_are_complete: bool  # False once there were more queues or masks than the books hold

    @property
    def compute_queues(self) -> list[Queue]:
        return [queue for queue in self.queues if queue.kind == "compute"]


def parse_books(records: list[list[Any]]) -> Books:
    by_kind = defaultdict(list)
    for kind, *fields in records:
        by_kind[kind].append(fields)
    gpus = [GpuBooks._make([*fields, 0]) for fields in by_kind["gpu"]]
    processes = {
        owner: ProcessBooks(pid, tuple(figures[::2]), tuple(figures[1::2]), live_allocations)
        for owner, pid, live_allocations, *figures in by_kind["process"]
    }
    masks = defaultdict(list)
    for number, packets, digits in by_kind["mask"]:
        masks[number].append((cus_of(int(digits, 16)), packets))
    queues = [_queue(fields, masks[number], gpus, processes) for number, *fields in by_kind["queue"]]
    launches: Counter[int] = Counter()
    for queue in queues:
        launches[queue.gpu] += queue.launches
    gpus = [gpu._replace(launches=launches[gpu.index]) for gpu in gpus]
    return Books(gpus, list(processes.values()), queues, "overflow" not in by_kind)


def _queue(
    fields: list[Any],
    masks: list[tuple[frozenset[int], int]],
    gpus: list[GpuBooks],
    processes: dict[int, ProcessBooks],
) -> Queue:
    owner, pid, gpu, kind, priority, destroyed, launches, skipped_blits, unmasked_packets = fields
    periods = [(None, unmasked_packets), *masks]
    ran_with = tuple(mask for mask, packets in periods if packets)
    reached = [_reach(mask, gpus[gpu].cus, gpus[gpu].xcds) for mask in ran_with if kind == "compute"]
    return Queue(
        pid=processes[owner].pid if owner in processes else pid,
        gpu=gpu,
        kind=kind,
        priority=priority,
        live=owner in processes and not destroyed,
        mask=periods[-1][0],
        masks=tuple(mask for mask, _ in masks),
        ran_with=ran_with,
        cus_reached=frozenset().union(*reached),
        packets=sum(packets for _, packets in periods),
        launches=launches,
        skipped_blits=skipped_blits,
    )


@lru_cache(maxsize=256)
def _reach(mask: frozenset[int] | None, cus: int, xcds: int) -> frozenset[int]:
    """Bit i is on XCD i modulo their number, and an XCD with no bit runs on all of its CUs."""
    named = {cu for cu in mask or () if cu < cus}
    masked_xcds = {cu % xcds for cu in named}
    return frozenset(cu for cu in range(cus) if cu in named or cu % xcds not in masked_xcds)
