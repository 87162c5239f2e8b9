"""What a booked slice becomes when it is resized."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from vgpu.base.options import option
from vgpu.errors import NoRoomError
from vgpu.placement.allocation import Allocation, Booking
from vgpu.placement.fit import Shortage, check_ceilings, fit_count, fit_memory, wanted_bytes, with_ceilings
from vgpu.placement.outside import MeasureOutside
from vgpu.placement.place import inside_slice
from vgpu.placement.policy import Policy
from vgpu.placement.quotas import check_cores_cap, check_memory_cap
from vgpu.placement.room import Bound, find_room
from vgpu.request.parse import Request


def resized(
    request: Request,
    own: Sequence[Booking],
    others: Sequence[Booking],
    policy: Policy,
    *,
    bounds: Mapping[str, Bound] | None = None,
    measure_outside: MeasureOutside | None = None,
) -> list[Allocation]:
    """What the request leaves out stays as it is. Lowering always succeeds."""
    new = [
        booking._replace(allocation=_resized(request, booking, others, policy, bounds or {}, measure_outside))
        for booking in own
    ]
    if (uid := own[0].uid) is not None and not inside_slice(bounds):
        held = [booking for booking in others if booking.uid == uid]
        pairs = [(before.allocation, after.allocation) for before, after in zip(own, new, strict=True)]
        if any(after.memory_bytes > before.memory_bytes for before, after in pairs):
            check_memory_cap(uid, held, new, policy)
        if any(after.exclusive * after.cus > before.exclusive * before.cus for before, after in pairs):
            check_cores_cap(uid, held, new, policy)
    return [booking.allocation for booking in new]


def _resized(
    request: Request,
    booking: Booking,
    others: Sequence[Booking],
    policy: Policy,
    bounds: Mapping[str, Bound],
    measure_outside: MeasureOutside | None,
) -> Allocation:
    old = booking.allocation
    bound = bounds.get(old.gpu.id)
    room = find_room(old.gpu, others, policy, bound, booking.turn)
    new = old._replace(max_memory_bytes=0, max_cus=0) if request.drops_ceilings else old
    new = with_ceilings(new, request, room)._replace(awaited_cu_mask=0)
    if request.memory is not None:
        new = new._replace(memory_bytes=wanted_bytes(request.memory, room))
    if old.borrowed_bytes:  # the loan is whatever it holds above the new guarantee
        new = new._replace(borrowed_bytes=max(0, old.memory_bytes + old.borrowed_bytes - new.memory_bytes))
    if new.memory_bytes > old.memory_bytes:
        if measure_outside and (outside := measure_outside([old.gpu]).get(old.gpu.id)):
            room = find_room(old.gpu, others, policy, bound, booking.turn, outside)
        if isinstance(shortage := fit_memory(new.memory_bytes, room), Shortage):
            raise NoRoomError(f"cannot reserve {shortage}", shortage.fix, new.memory_bytes <= room.card_bytes)
    if request.names_cus:
        # As many of its present CUs as can be, since each that moves needs its programs to follow.
        kept_mask = old.awaited_cu_mask or (old.cu_mask if old.exclusive else 0)
        cu_mask = fit_count(request, room._replace(reusable_cu_mask=kept_mask), policy)
        if isinstance(cu_mask, Shortage):
            raise NoRoomError(f"cannot reserve {cu_mask}", f"lower {option('cores')}", waiting_helps=True)
        new = new._replace(cu_mask=cu_mask, exclusive=True)
    check_ceilings(request, new)
    return new
