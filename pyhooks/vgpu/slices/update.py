"""Changing a slice while it runs."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from vgpu.base.units import Share
from vgpu.errors import VgpuError
from vgpu.hardware.topology import Gpu
from vgpu.placement.allocation import Allocation, Booking
from vgpu.placement.place import on_present_gpus, resize_memory
from vgpu.placement.room import Bound
from vgpu.registry.entry import Entry, bookings_of
from vgpu.slices.host import Host
from vgpu.slices.outer_limits import slice_bounds
from vgpu.slices.outside import OutsideMeter


def resize(host: Host, name: str, memory: int | Share) -> tuple[Allocation, ...]:
    """Returns the new allocations, with what their programs still hold above the limit."""
    gpus, policy = host.require_gpus(), host.policy()
    with host.transaction() as change:
        entry = change.find_own(name, "resize")
        content = entry.writable_record("resize")
        if entry.grant_inode is not None and entry.grant is None:
            raise VgpuError(f"cannot resize slice {name!r}: its grant is damaged", "make the slice again")
        on_present_gpus(entry.allocations, gpus, name)  # raises if a GPU has gone
        own = [Booking(name, allocation, entry.uid, entry.turn) for allocation in entry.allocations]
        others = bookings_of((other for other in change.live if other is not entry), entry.parent)
        bounds = _bounds(entry, change.live, gpus)
        measure = functools.partial(OutsideMeter(host).measure, change.live, policy)
        allocations = resize_memory(memory, own, others, policy, bounds=bounds, measure_outside=measure)
        if content.overdraft_bytes is not None:
            content = content._replace(overdraft_bytes=policy.overdraft_bytes(allocations))
        return change.resize(entry, content._replace(allocations=tuple(allocations)))


def _bounds(entry: Entry, live: Sequence[Entry], gpus: Sequence[Gpu]) -> dict[str, Bound]:
    """What confined the slice's maker, whoever resizes it."""
    parent = next((other for other in live if other.id == entry.parent), None)
    if parent is not None and parent.grant is not None:
        return slice_bounds(parent.grant, gpus)
    return {
        one.gpu.id: Bound(
            "the cap that it was started under", one.cap_bytes, is_slice=entry.parent is not None
        )
        for one in entry.allocations
        if one.cap_bytes is not None
    }
