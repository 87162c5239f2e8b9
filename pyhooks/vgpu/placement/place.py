"""What booking asks: where does a request go, and is this exact room free?"""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence

from vgpu.base.options import option
from vgpu.base.units import format_count
from vgpu.errors import NoRoomError
from vgpu.hardware.topology import FORMER, Gpu, find_gpu
from vgpu.placement.allocation import Allocation, Booking, Turn
from vgpu.placement.fit import Shortage, find_shortage, fit
from vgpu.placement.outside import MeasureOutside, Outside
from vgpu.placement.policy import Policy
from vgpu.placement.quotas import check_caps, find_allowance
from vgpu.placement.room import Bound, Room, bookings_by_gpu, find_room, has_cus_to_lend
from vgpu.request.parse import Request

_SHORTAGES_SHOWN = 3
_DISPLAY_ADAPTER_CUS = 16
# What the GPUs of one slice should have in common, most wanted first.
_AFFINITIES: tuple[Callable[[Gpu], Hashable], ...] = (
    lambda gpu: (gpu.device_id, gpu.cus, gpu.hive_id, gpu.numa_node) if gpu.hive_id else gpu.id,
    lambda gpu: gpu.hive_id or gpu.id,
    lambda gpu: (gpu.device_id, gpu.cus, gpu.numa_node),
    lambda gpu: (gpu.device_id, gpu.cus),
    lambda gpu: gpu.numa_node,
)


def place(
    request: Request,
    gpus: Sequence[Gpu],
    bookings: Sequence[Booking],
    policy: Policy,
    *,
    uid: int | None = None,
    bounds: Mapping[str, Bound] | None = None,
    turn: Turn | None = None,
    measure_outside: MeasureOutside | None = None,
) -> list[Allocation]:
    """One allocation for each GPU of the new slice, in the slice's order.

    `bounds`, by GPU id, lists the only GPUs in reach, in the order that the caller sees them.
    `uid` is the owner, whose caps apply. Without `measure_outside`, only bookings count.
    """
    bounds_by_id = bounds or {}
    candidates = _candidates(request, gpus, policy, bounds)

    if inside_slice(bounds):
        uid = measure_outside = None

    def attempt(existing: Sequence[Booking], outside: Mapping[str, Outside]) -> list[Allocation]:
        by_gpu = bookings_by_gpu(existing)
        rooms = [
            find_room(gpu, by_gpu[gpu.id], policy, bounds_by_id.get(gpu.id), turn, outside.get(gpu.id))
            for gpu in candidates
        ]
        if uid is None:
            return _choose(request, rooms, policy)
        held = [booking for booking in existing if booking.uid == uid]
        allowance = find_allowance(uid, held, request, policy)
        allocations = _choose(request, [room._replace(allowance=allowance) for room in rooms], policy)
        check_caps(uid, held, [Booking("", allocation, uid, turn) for allocation in allocations], policy)
        return allocations

    # Outside use only makes a GPU a worse choice, so the others need no measuring if the chosen have none.
    if measure_outside is not None:
        with contextlib.suppress(NoRoomError):
            allocations = attempt(bookings, {})
            if not measure_outside([allocation.gpu for allocation in allocations]):
                return allocations
    try:
        return attempt(bookings, measure_outside(candidates) if measure_outside else {})
    except NoRoomError as error:
        refusal = error
    attempt([], {})  # if even an idle machine refuses it, that is the reason to give
    refusal.waiting_helps = True
    raise refusal


def verify(
    allocations: Sequence[Allocation], bookings: Sequence[Booking], policy: Policy, turn: Turn | None = None
) -> None:
    """Raises NoRoomError unless exactly these allocations fit beside `bookings`."""
    for allocation in allocations:
        room = find_room(allocation.gpu, bookings, policy, turn=turn)
        if shortage := find_shortage(allocation, room):
            waiting_helps = allocation.memory_bytes <= room.card_bytes
            raise NoRoomError(f"cannot reserve {shortage}", shortage.fix, waiting_helps)


def on_present_gpus(allocations: Sequence[Allocation], gpus: Sequence[Gpu], name: str) -> list[Allocation]:
    """Stored allocations of the slice `name`, on the GPUs as they are now: a reboot may renumber them."""
    present = []
    for allocation in allocations:
        if (gpu := next((gpu for gpu in gpus if gpu.is_same_as(allocation.gpu)), None)) is None:
            raise _gone(allocation.gpu, gpus, name)
        present.append(allocation._replace(gpu=gpu))
    return present


def _gone(stored: Gpu, gpus: Sequence[Gpu], name: str) -> NoRoomError:
    place = f"slice {name!r} is on {stored.id.removesuffix(FORMER)}"
    card = frozenset({stored.id.lower().partition("-p")[0]})
    if any(gpu.is_among(card) and gpu.xcds != stored.xcds for gpu in gpus):
        fix = "make the slice again, or switch back with vgpu partition"
        return NoRoomError(f"{place}, whose card is now in another partition mode", fix)
    return NoRoomError(f"{place}, which is not here", "see vgpu devices")


def inside_slice(bounds: Mapping[str, Bound] | None) -> bool:
    """The admin's rules were applied to the outer slice, and must not count it twice."""
    return any(bound.is_slice for bound in (bounds or {}).values())


def _name_reach(bounds: Mapping[str, Bound] | None) -> str:
    """What decides which GPUs are in reach. A cap on memory or CUs does not."""
    if bounds is None:
        return "this machine"
    deciding = (bound.source for bound in bounds.values() if bound.is_slice or bound == Bound(bound.source))
    return next(deciding, "this environment")


def _candidates(
    request: Request, gpus: Sequence[Gpu], policy: Policy, bounds: Mapping[str, Bound] | None
) -> list[Gpu]:
    by_id = {gpu.id: gpu for gpu in gpus}
    reachable = list(gpus) if bounds is None else [by_id[name] for name in bounds if name in by_id]
    allowed = [gpu for gpu in reachable if inside_slice(bounds) or not policy.excludes(gpu)]
    has = f"{_name_reach(bounds)} has {format_count(len(reachable), 'GPU')}"
    if not request.gpu_selectors:
        # A refusal, or a wait, serves better than landing on a processor's display adapter.
        capable = [gpu for gpu in allowed if not gpu.is_apu or gpu.cus > _DISPLAY_ADAPTER_CUS]
        if len(allowed) >= request.gpu_count:
            return capable if len(capable) >= request.gpu_count else allowed
        if len(allowed) < len(reachable):
            has += f", of which the admin file excludes {len(reachable) - len(allowed)}"
        fix = f"lower {option('gpus')}" if allowed else "see vgpu devices"
        raise NoRoomError(f"cannot reserve {format_count(request.gpu_count, 'GPU')}: {has}", fix)
    chosen: list[Gpu] = []
    for selector in request.gpu_selectors:
        gpu = find_gpu(reachable, selector)
        if gpu is None:
            raise NoRoomError(
                f"there is no GPU {selector!r}: {has}", "give an index from 0, or an id from vgpu devices"
            )
        if gpu not in allowed:
            raise NoRoomError(
                f"GPU {gpu.index} is excluded by the admin file", f"choose another with {option('gpu')}"
            )
        if gpu in chosen:
            raise NoRoomError(f"GPU {gpu.index} is named twice", "name each GPU once")
        chosen.append(gpu)
    return chosen


def _choose(request: Request, rooms: list[Room], policy: Policy) -> list[Allocation]:
    if request.gpu_selectors:
        return [_first_fit(request, position, [room], policy) for position, room in enumerate(rooms)]
    rooms = sorted(rooms, key=lambda room: _preference(room, request))
    if request.gpu_count > 1 and len(set(request.cu_masks)) <= 1:
        return _choose_neighbours(request, rooms, policy)
    allocations: list[Allocation] = []
    for position in range(request.gpu_count):
        allocations.append(_first_fit(request, position, rooms, policy))
        rooms = [room for room in rooms if room.gpu is not allocations[-1].gpu]
    return allocations


def _preference(room: Room, request: Request) -> tuple[bool, bool, bool, int, bool, float, int]:
    memory_load = 1 - room.free_bytes / (room.card_bytes or 1)
    cu_load = room.exclusive_cu_mask.bit_count() / room.gpu.cus
    load = memory_load + cu_load
    return (
        request.best_effort and not has_cus_to_lend(room.gpu, room.rivals),  # it would stay paused there
        room.gpu.is_apu,  # the last resort
        room.outside is not None,  # a program in no slice can grow, and runs on every CU
        -room.free_bytes if room.outside else 0,
        not room.reusable_cu_mask,  # a group does best to overlap itself
        load if request.spread else -load,
        len(room.rivals) * request.spread,
    )


def _first_fit(request: Request, position: int, rooms: list[Room], policy: Policy) -> Allocation:
    shortages = []
    for room in rooms:
        outcome = fit(request, position, room, policy)
        if isinstance(outcome, Allocation):
            return outcome
        shortages.append(outcome)
    raise _refusal("cannot reserve ", shortages, rooms)


def _choose_neighbours(request: Request, rooms: list[Room], policy: Policy) -> list[Allocation]:
    count = request.gpu_count
    outcomes = [fit(request, 0, room, policy) for room in rooms]
    fitting = [outcome for outcome in outcomes if isinstance(outcome, Allocation)]
    if len(fitting) < count:
        opening = f"cannot reserve {count} GPUs, as there is room on {len(fitting)}: no "
        raise _refusal(opening, [outcome for outcome in outcomes if isinstance(outcome, Shortage)], rooms)
    chosen = fitting[:count]
    for affinity in _AFFINITIES:
        ranks = defaultdict(list)
        for rank, allocation in enumerate(fitting):
            ranks[affinity(allocation.gpu)].append(rank)
        if groups := [group[:count] for group in ranks.values() if len(group) >= count]:
            chosen = [fitting[rank] for rank in min(groups, key=sum)]
            break
    return sorted(chosen, key=lambda allocation: allocation.gpu.index)


def _refusal(opening: str, shortages: list[Shortage], rooms: list[Room]) -> NoRoomError:
    """Describe the GPUs that come closest."""
    free_bytes = {room.gpu.id: room.free_bytes for room in rooms}
    closest = sorted(shortages, key=lambda shortage: (-free_bytes[shortage.gpu.id], shortage.gpu.index))
    text = opening + "; nor ".join(map(str, closest[:_SHORTAGES_SHOWN]))
    if len(closest) > _SHORTAGES_SHOWN:
        text += f"; nor on {format_count(len(closest) - _SHORTAGES_SHOWN, 'other GPU')}"
    return NoRoomError(text, closest[0].fix)
