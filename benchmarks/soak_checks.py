"""What must hold throughout the soak. The driver's books are the judge."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import psutil

from soak_tenants import SLICES_PER_GPU, Tenant, Worker
from support.client import MIB
from vgpu.simulator.books import Books, Queue
from vgpu_shim import OVERDRAFT_BYTES

# Allocators and caches take a while to reach their working size, and do not hold it exactly.
_MEMORY_SLACK_BYTES = 16 * MIB
_DESCRIPTOR_SLACK = 4


def held_bytes(books: Books, tenants: Sequence[Tenant]) -> dict[Tenant, int]:
    """What the driver holds for each slice. Nothing may be held for anyone else."""
    by_pid = {process.pid: process.vram_bytes for process in books.processes}
    held = {
        tenant: sum(by_pid[worker.client.pid][tenant.gpu] for worker in tenant.workers) for tenant in tenants
    }
    for gpu in books.gpus:
        ours = sum(size_bytes for tenant, size_bytes in held.items() if tenant.gpu == gpu.index)
        assert gpu.vram_bytes == ours, f"GPU {gpu.index} holds {gpu.vram_bytes} bytes, its slices {ours}"
    return held


def check_limits(books: Books, held: Mapping[Tenant, int], allowed: Mapping[Tenant, int]) -> None:
    """`allowed` is the highest limit since the last check, or what a lowered slice still held then."""
    for tenant, size_bytes in held.items():
        overdraft_bytes = tenant.ledger_use().overdraft_bytes
        assert overdraft_bytes <= OVERDRAFT_BYTES, f"{tenant.name} overdrew by {overdraft_bytes} bytes"
        assert size_bytes <= allowed[tenant] + overdraft_bytes, (
            f"{tenant.name} holds {size_bytes} bytes of {allowed[tenant]}"
        )
    # The peak also covers the moments between checks. A new HIP process overdraws by a few blocks at most.
    for gpu in books.gpus:
        most_bytes = sum(size_bytes for tenant, size_bytes in allowed.items() if tenant.gpu == gpu.index)
        assert gpu.peak_vram_bytes <= most_bytes + SLICES_PER_GPU * 16 * MIB, (
            f"GPU {gpu.index} reached {gpu.peak_vram_bytes} bytes of {most_bytes}"
        )


def check_ledgers(held: Mapping[Tenant, int]) -> None:
    for tenant, size_bytes in held.items():
        use = tenant.ledger_use()
        counted_bytes = use.used_bytes - use.managed_bytes
        # A process stopped inside a call has been charged already, or not yet refunded.
        is_exact = not any(worker.is_busy for worker in tenant.workers)
        assert counted_bytes == size_bytes if is_exact else counted_bytes >= size_bytes, (
            f"the ledger of {tenant.name} has {counted_bytes} bytes, the driver {size_bytes}"
        )


def queues_by_worker(books: Books, tenants: Sequence[Tenant]) -> list[tuple[Worker, Queue]]:
    """The live compute queues."""
    assert books.queues_are_complete, "the driver's books of queues are full"
    workers = {worker.client.pid: worker for tenant in tenants for worker in tenant.workers}
    return [(workers[queue.pid], queue) for queue in books.compute_queues if queue.live]


def has_followed(books: Books, tenants: Sequence[Tenant]) -> bool:
    """Whether each queue has its slice's CUs. An old shim keeps its first ones, and a stopped one lags."""
    return all(
        worker.is_stopped or queue.mask == (worker.first_cus if worker.kind.is_old else worker.tenant.cus)
        for worker, queue in queues_by_worker(books, tenants)
    )


def check_masks(books: Books, tenants: Sequence[Tenant]) -> None:
    for queue in books.compute_queues:
        assert None not in queue.ran_with, f"a queue of process {queue.pid} ran with no mask"
        assert queue.cus_reached <= frozenset().union(*queue.masks), f"process {queue.pid} left an XCD open"
    queues = queues_by_worker(books, tenants)
    assert {worker.tenant for worker, _ in queues} == set(tenants), "a slice has no queue"
    assert all(queue.gpu == worker.tenant.gpu for worker, queue in queues), "a queue is on another GPU"


def check_cus_were_never_shared(books: Books, tenants: Sequence[Tenant]) -> None:
    """Replays the masks of the live queues, so it also covers the moments between checks."""
    queues = queues_by_worker(books, tenants)
    changes = [
        (change.at_ns, number, change.mask or frozenset())
        for number, (_, queue) in enumerate(queues)
        for change in queue.changes
    ]
    masks_by_gpu: defaultdict[int, dict[int, frozenset[int]]] = defaultdict(dict)
    for _, number, mask in sorted(changes):
        tenant = queues[number][0].tenant
        masks = masks_by_gpu[tenant.gpu]
        masks[number] = mask
        for other_number, other_mask in masks.items():
            other = queues[other_number][0].tenant
            assert other is tenant or mask.isdisjoint(other_mask), (
                f"{tenant.name} and {other.name} shared CUs"
            )


class Footprint(NamedTuple):
    descriptors: int
    private_bytes: int

    @classmethod
    def of(cls, pid: int) -> Footprint:
        memory = psutil.Process(pid).memory_info()
        return cls(len(os.listdir(f"/proc/{pid}/fd")), memory.rss - memory.shared)


def check_growth(name: str, before: Footprint, after: Footprint) -> None:
    assert after.descriptors <= before.descriptors + _DESCRIPTOR_SLACK, (
        f"{name} leaks: {before}, then {after}"
    )
    assert after.private_bytes <= before.private_bytes + _MEMORY_SLACK_BYTES, (
        f"{name} leaks: {before}, then {after}"
    )


def check_nothing_is_left(books: Books, registry: Path) -> None:
    """The link of a slice whose supervisor was killed is kept for a while, on purpose."""
    assert not books.processes, f"{len(books.processes)} processes are left"
    assert not any(gpu.vram_bytes for gpu in books.gpus), "the driver still holds memory"
    left = [path for folder in registry.glob("*@*") for path in folder.rglob("*")]
    files = [str(path) for path in left if not path.is_dir() and not path.is_symlink()]
    assert not files, f"files are left: {files[:5]}"
