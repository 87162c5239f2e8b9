"""What the agent makes of a ledger. A ledger may say anything, so it counts for its own slice alone."""

from __future__ import annotations

import time

import vgpu_shim
from vgpu.base.units import MIB
from vgpu.placement.allocation import Allocation
from vgpu.registry.entry import Entry
from vgpu_shim import GpuGrant, Usage, Use
from vgpu_shim.ledger import Tick

# What a lender keeps beyond its use, so that its runtime can start a process or a queue without asking.
_LENDERS_ROOM_BYTES = 512 * MIB


def read_usage(ledger: int, entry: Entry) -> Usage:
    """No time goes to other GPUs that a wrong ledger names."""
    return vgpu_shim.read_ledger(ledger, [one.gpu.gpu_id or 0 for one in entry.allocations if one.gpu.cus])


def use_on(usage: Usage, gpu_id: int) -> Use:
    return usage.gpus[gpu_id].use if gpu_id in usage.gpus else Use()


def ticks_on(usage: Usage, gpu_id: int) -> list[Tick | None]:
    """Of each process that has opened the GPU. None is a process with an older shim."""
    return [process.gpus[gpu_id].tick for process in usage.processes if gpu_id in process.gpus]


def has_older_shim(usage: Usage, gpu_id: int) -> bool:
    return None in ticks_on(usage, gpu_id)


def has_all_ticks(usage: Usage, gpu_id: int) -> bool:
    return all(tick and tick.is_fresh for tick in ticks_on(usage, gpu_id))


def requests_on(usage: Usage, granted: GpuGrant) -> list[Tick]:
    """The allocations that are waiting. One within the guarantee goes on waiting after a refusal."""
    now_ns = time.time_ns()
    return [
        tick
        for tick in ticks_on(usage, granted.gpu_id)
        if tick
        and tick.wanted_bytes
        and (
            tick.wanted_bytes <= granted.limit_bytes
            or granted.loans.answered_at_ns < tick.asked_at_ns <= now_ns
        )
    ]


def excess_bytes(allocation: Allocation, use: Use) -> int:
    """What the slice holds above its guarantee."""
    return max(0, use.used_bytes - use.overdraft_bytes - allocation.memory_bytes)


def needed_bytes(allocation: Allocation, usage: Usage) -> int:
    """The loan under which all that it holds or waits for fits, beside the room kept for its runtime."""
    gpu_id = allocation.gpu.gpu_id or 0
    use = use_on(usage, gpu_id)
    limits_bytes = [tick.wanted_bytes for tick in ticks_on(usage, gpu_id) if tick]
    limits_bytes = [wanted for wanted in limits_bytes if wanted <= allocation.max_memory_bytes]
    program_bytes = use.used_bytes - use.runtime_bytes
    if excess_bytes(allocation, use) or _is_past_reserve(program_bytes, allocation.memory_bytes):
        limits_bytes.append(use.used_bytes + vgpu_shim.reserve_bytes(allocation.max_memory_bytes))
    return max(0, max(limits_bytes, default=0) - allocation.memory_bytes)


def unused_bytes(allocation: Allocation, used_bytes: int) -> int:
    """The most that a lender can spare."""
    return max(0, allocation.memory_bytes - used_bytes - _LENDERS_ROOM_BYTES)


def _is_past_reserve(program_bytes: int, limit_bytes: int) -> bool:
    return program_bytes > limit_bytes - vgpu_shim.reserve_bytes(limit_bytes)
