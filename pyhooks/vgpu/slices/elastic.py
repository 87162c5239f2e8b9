"""What a slice may borrow and lend, from its request and the admin's defaults. See docs/elastic.md."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence

from vgpu.base.options import option
from vgpu.base.units import Share, format_size
from vgpu.base.users import user_name
from vgpu.errors import VgpuError
from vgpu.placement.allocation import Allocation, Booking
from vgpu.placement.policy import Policy
from vgpu.placement.room import shortfall_bytes
from vgpu.registry import agents
from vgpu.registry.entry import full_name
from vgpu.registry.record import Record
from vgpu.request.parse import Request
from vgpu.slices.host import Host


def with_admins_defaults(request: Request, uid: int, policy: Policy) -> Request:
    caps = policy.caps_for(uid)
    percent = caps.max_cores_percent
    request = request._replace(
        max_memory=request.max_memory or caps.max_memory,
        max_cores=request.max_cores or (Share(min(percent, 100)) if percent else None),
        lend=caps.lend if request.lend is None else request.lend,
    )
    return request.as_best_effort() if caps.best_effort and not request.names_cus else request


def with_lending(content: Record, lend: frozenset[str] | None) -> Record:
    if lend is None:
        return content
    return content._replace(lends_cores="cores" in lend, lends_memory="memory" in lend)


def nested_error() -> VgpuError:
    return VgpuError(
        "a slice inside another cannot lend or borrow",
        f"give {option('max_cores')}, {option('max_memory')} or {option('lend')} to the outer slice",
    )


def pool_warnings(request: Request, allocation: Allocation, policy: Policy) -> Iterator[str]:
    """A ceiling bounds only loans, so a slice in the shared pool can run on more CUs than its ceiling."""
    most_cus = max(allocation.cus, Share(policy.shared_cores_percent).of(allocation.gpu.cus))
    if request.max_cores and not allocation.exclusive and allocation.max_cus < most_cus:
        yield (
            f"{option('max_cores')} bounds only loans, and the slice runs on the whole shared pool, of up to"
            f" {most_cus} CUs (give {option('cores')} too, or {option('best_effort')})"
        )


def recall_warnings(
    allocations: Sequence[Allocation], others: Sequence[Booking], policy: Policy
) -> Iterator[str]:
    if borrowers := [booking for booking in others if booking.allocation.borrowed_bytes]:
        for one in allocations:
            if short_bytes := shortfall_bytes(one, others, policy):
                names = ", ".join(
                    _name_of(other) for other in borrowers if other.allocation.gpu.id == one.gpu.id
                )
                yield (
                    f"{format_size(short_bytes)} of its memory on GPU {one.gpu.index} is on loan"
                    f" (to {names}): the agent may end borrowers to get it back, and an allocation may wait"
                )


def _name_of(booking: Booking) -> str:
    if booking.uid is None or booking.uid == os.geteuid():
        return booking.slice_name
    return full_name(booking.slice_name, booking.uid)


def warnings(host: Host, content: Record, uid: int, policy: Policy) -> Iterator[str]:
    if not content.is_elastic:
        return
    if not agents.has_agent(host.registry.folder, uid):
        is_best_effort = any(one.is_best_effort for one in content.allocations)
        result = "has no CUs, and its GPU work waits" if is_best_effort else "keeps to its guarantee"
        yield f"no agent is running, so the slice {result} (start vgpu agent)"
    first = content.allocations[0]
    most_bytes, most_percent = policy.caps_with_loans(uid, first.gpu)
    if most_bytes is not None and first.max_memory_bytes > max(most_bytes, first.memory_bytes):
        yield f"the admin file allows {user_name(uid)} {format_size(most_bytes)} in all, loans included"
    if most_percent is not None and first.max_cus > max(Share(most_percent).of(first.gpu.cus), first.cus):
        yield f"the admin file allows {user_name(uid)} {most_percent} % of a GPU's CUs in all, loans included"
