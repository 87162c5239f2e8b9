"""What the simulated driver knows. It is kept apart from the shim's ledger, so it can judge that."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import lru_cache
from typing import Any, Literal, NamedTuple

from vgpu.base.units import cus_of


# Callers unpack and compare these tuples, so later figures are attributes only, as in os.stat_result.
class _GpuTuple(NamedTuple):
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


class GpuBooks(_GpuTuple):
    mask_changes: int = 0  # SET_CU_MASK calls that succeeded, also those that changed nothing
    queue_updates: int = 0  # the same of UPDATE_QUEUE


class _ProcessTuple(NamedTuple):
    pid: int
    vram_bytes: tuple[int, ...]
    peak_vram_bytes: tuple[int, ...]
    live_allocations: int  # of any kind, imports included


class ProcessBooks(_ProcessTuple):
    """A live process. Its bytes are by GPU: buffers that it made and still holds, and its prefetches."""

    cu_seconds: tuple[float, ...] = ()  # by GPU, the sum over its queues


class QueueChange(NamedTuple):
    """A queue's state from the moment that it was given a mask, paused or resumed."""

    at_ns: int  # by time.monotonic_ns
    mask: frozenset[int] | None
    paused: bool


class _QueueTuple(NamedTuple):
    pid: int
    gpu: int
    kind: Literal["compute", "sdma"]
    priority: int
    live: bool
    mask: frozenset[int] | None
    masks: tuple[frozenset[int], ...]  # all that it was given, in order
    ran_with: tuple[frozenset[int] | None, ...]  # those under which it took a packet, or ran a launch
    cus_reached: frozenset[int]  # where hardware could have run those packets
    packets: int
    launches: int  # of the program's own kernels
    skipped_blits: int  # kernels of the runtime whose effect is not simulated


class Queue(_QueueTuple):
    """A queue, also one that is gone. A mask of None is no mask."""

    paused: bool = False
    mask_changed_at_ns: int | None = None  # by time.monotonic_ns
    changes: tuple[QueueChange, ...] = ()
    cu_seconds: float = 0  # the work of its launches so far, on a machine with a clock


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

    def vacated_at_ns(self, pid: int, gpu: int, cus: frozenset[int], since_ns: int) -> int | None:
        """The first moment from `since_ns` at which no live queue of the process could run on these CUs."""
        card = self.gpus[gpu]
        queues = [one for one in self.compute_queues if one.live and (one.pid, one.gpu) == (pid, gpu)]

        def is_clear(queue: Queue, at_ns: int) -> bool:
            earlier = (change for change in reversed(queue.changes) if change.at_ns <= at_ns)
            state = next(earlier, QueueChange(0, None, False))
            return state.paused or cus.isdisjoint(reach(state.mask, card.cus, card.xcds))

        later_ns = sorted(one.at_ns for queue in queues for one in queue.changes if one.at_ns > since_ns)
        return next((at for at in (since_ns, *later_ns) if all(is_clear(one, at) for one in queues)), None)


class _Mask(NamedTuple):
    cus: frozenset[int] | None
    packets: int
    cu_ns: int
    at_ns: int


def parse_books(records: list[list[Any]]) -> Books:
    by_kind = defaultdict(list)
    for kind, *fields in records:
        by_kind[kind].append(fields)
    launches: Counter[int] = Counter()
    for _, _, _, gpu, *_, launched, _, _, _ in by_kind["queue"]:
        launches[gpu] += launched
    gpus = [_gpu(fields, launches[fields[0]]) for fields in by_kind["gpu"]]
    processes = {
        owner: ProcessBooks(pid, tuple(figures[::2]), tuple(figures[1::2]), live_allocations)
        for owner, pid, live_allocations, *figures in by_kind["process"]
    }
    masks, pauses = defaultdict(list), defaultdict(list)
    for number, *figures, digits in by_kind["mask"]:
        masks[number].append(_Mask(_cus(digits), *figures))
    for number, at_ns, paused in by_kind["pause"]:
        pauses[number].append((at_ns, paused))
    queues = [
        _queue(fields, masks[number], pauses[number], gpus, processes) for number, *fields in by_kind["queue"]
    ]
    cu_seconds: dict[tuple[int, int], float] = defaultdict(float)
    for (_, owner, *_), queue in zip(by_kind["queue"], queues, strict=True):
        cu_seconds[owner, queue.gpu] += queue.cu_seconds
    for owner, process in processes.items():
        process.cu_seconds = tuple(cu_seconds[owner, gpu.index] for gpu in gpus)
    return Books(gpus, list(processes.values()), queues, "overflow" not in by_kind)


def _gpu(fields: list[Any], launches: int) -> GpuBooks:
    *figures, mask_changes, queue_updates = fields
    gpu = GpuBooks._make([*figures, launches])
    gpu.mask_changes, gpu.queue_updates = mask_changes, queue_updates
    return gpu


def _queue(
    fields: list[Any],
    masks: list[_Mask],
    pauses: list[tuple[int, bool]],
    gpus: list[GpuBooks],
    processes: dict[int, ProcessBooks],
) -> Queue:
    owner, pid, gpu, kind, priority, destroyed, launches, skipped_blits, packets, cu_ns = fields
    periods = [_Mask(None, packets, cu_ns, 0), *masks]
    ran_with = tuple(mask.cus for mask in periods if mask.packets or mask.cu_ns)
    reached = [reach(mask, gpus[gpu].cus, gpus[gpu].xcds) for mask in set(ran_with) if kind == "compute"]
    queue = Queue(
        pid=processes[owner].pid if owner in processes else pid,
        gpu=gpu,
        kind=kind,
        priority=priority,
        live=owner in processes and not destroyed,
        mask=periods[-1].cus,
        masks=tuple(mask.cus for mask in masks if mask.cus is not None),
        ran_with=ran_with,
        cus_reached=frozenset().union(*reached),
        packets=sum(mask.packets for mask in periods),
        launches=launches,
        skipped_blits=skipped_blits,
    )
    queue.paused = bool(pauses) and pauses[-1][1]
    queue.mask_changed_at_ns = masks[-1].at_ns if masks else None
    queue.changes = tuple(_changes(masks, pauses))
    queue.cu_seconds = sum(mask.cu_ns for mask in periods) / 1e9
    return queue


def _changes(masks: list[_Mask], pauses: list[tuple[int, bool]]) -> Iterator[QueueChange]:
    events: list[tuple[int, dict[str, Any]]] = [(mask.at_ns, {"mask": mask.cus}) for mask in masks]
    events += [(at_ns, {"paused": paused}) for at_ns, paused in pauses]
    state = QueueChange(0, None, False)
    for at_ns, change in sorted(events, key=lambda event: event[0]):
        state = state._replace(at_ns=at_ns, **change)
        yield state


@lru_cache(maxsize=256)
def _cus(digits: str) -> frozenset[int]:
    return cus_of(int(digits, 16))


@lru_cache(maxsize=256)
def reach(mask: frozenset[int] | None, cus: int, xcds: int) -> frozenset[int]:
    """Bit i is on XCD i modulo their number, and an XCD with no bit runs on all of its CUs."""
    named = {cu for cu in mask or () if cu < cus}
    masked_xcds = {cu % xcds for cu in named}
    return frozenset(cu for cu in range(cus) if cu in named or cu % xcds not in masked_xcds)
