"""Whether a request fits one GPU: the allocation that it would get there, or why it gets none."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

import vgpu_shim
from vgpu.base.options import option
from vgpu.base.units import MIB, WHOLE, Share, cus_of, format_count, format_cu_list, format_size
from vgpu.base.users import user_name
from vgpu.errors import NoRoomError
from vgpu.hardware.geometry import aligned_count, geometry_of, valid_count
from vgpu.hardware.topology import Gpu
from vgpu.placement.allocation import Allocation, Booking
from vgpu.placement.cus import choose_cus
from vgpu.placement.outside import Outside
from vgpu.placement.policy import Policy
from vgpu.placement.room import Room
from vgpu.request.parse import Request
from vgpu_shim import MIN_LIMIT_BYTES
from vgpu_shim.tuples import NamedTuple

_HOLDERS_NAMED = 6


class Shortage(NamedTuple):
    gpu: Gpu
    wanted: str
    reason: str
    fix: str
    # Worded only for the few GPUs that a refusal shows.
    memory_holders: Sequence[Booking] = ()
    cu_holders: Sequence[Booking] = ()
    outside: Outside | None = None

    def __str__(self) -> str:
        memory = _name_holders(
            self.memory_holders, lambda booking: booking.allocation.held_bytes, _describe_memory
        )
        cus = _name_holders(filter(_count_cus, self.cu_holders), _count_cus, _describe_cus)
        outside = f"; {self.outside}" if self.outside else ""
        return f"{self.wanted} on GPU {self.gpu.index}: {self.reason}{memory}{cus}{outside}"


def fit(request: Request, position: int, room: Room, policy: Policy) -> Allocation | Shortage:
    """Fit the slice's `position`-th GPU into `room`."""
    is_unsized = request.memory is None
    if is_unsized and not request.names_cus and not _uses_shared_pool(request, room):
        request = _from_allowance(request, room, policy)
    share, card_cus = request.cores or WHOLE, room.card_cu_mask.bit_count()
    exclusive = not _uses_shared_pool(request, room)
    cu_mask: int | Shortage = 0
    if request.cu_masks:
        cu_mask = _fit_mask(request.cu_masks[position], room, policy)
        share = Share(request.cu_masks[position].bit_count(), card_cus)
    elif not exclusive:
        cu_mask = fit_pool(room, policy)
    elif not request.best_effort:
        cu_mask = fit_count(request, room, policy)
        share = Share(_real_count(request, room), card_cus) if request.cus else share
    # A count beyond the card is the mistake to report, not the memory that would go with it.
    if isinstance(cu_mask, Shortage) and request.memory is None:
        return cu_mask
    memory = request.memory or share
    if (
        is_unsized
        and (allowed_bytes := room.allowance.memory_bytes)
        and allowed_bytes < wanted_bytes(memory, room)
    ):
        memory = allowed_bytes
    if takes_what_is_left(request):
        # Slurm's shards add up to the whole card, so the last job to start lacks what is held back.
        is_shard = request.memory is None and not exclusive
        excused_bytes = room.lost_bytes + is_shard * policy.held_back_bytes(room.gpu)
        full_bytes = wanted_bytes(memory, room)
        if 0 < full_bytes - room.free_bytes <= min(excused_bytes, full_bytes // 2):
            memory = room.free_bytes
    memory_bytes = fit_memory(memory, room)
    if isinstance(memory_bytes, Shortage):
        if is_unsized and room.outside and room.free_bytes >= MIN_LIMIT_BYTES:
            return memory_bytes._replace(fix=f"give {option('memory', f'{room.free_bytes // MIB}M')}")
        return memory_bytes
    if isinstance(cu_mask, Shortage):
        return cu_mask
    return with_ceilings(Allocation(room.gpu, memory_bytes, cu_mask, exclusive), request, room)


def with_ceilings(allocation: Allocation, request: Request, room: Room) -> Allocation:
    """Those that the request names. One above the card stands for the card."""
    if request.max_memory is not None:
        most_bytes = min(wanted_bytes(request.max_memory, room), room.card_bytes)
        allocation = allocation._replace(max_memory_bytes=most_bytes)
    if request.max_cores is not None:
        count = valid_count(room.gpu, request.max_cores.of(room.card_cu_mask.bit_count()))
        allocation = allocation._replace(max_cus=count)
    return allocation


def check_ceilings(request: Request, allocation: Allocation) -> None:
    """A ceiling that the request names must not lie below the guarantee."""
    if request.max_memory is not None and allocation.max_memory_bytes < allocation.memory_bytes:
        name, most, own = "max_memory", allocation.max_memory_bytes, allocation.memory_bytes
        amounts = f"{format_size(most)}, below the slice's own {format_size(own)}"
    elif request.max_cores is not None and allocation.exclusive and allocation.max_cus < allocation.cus:
        name, amounts = "max_cores", f"{allocation.max_cus} CUs, below the slice's own {allocation.cus}"
    else:
        return
    guarantee = option(name.removeprefix("max_"))
    raise NoRoomError(f"{option(name)} is {amounts}", f"raise it, or book less with {guarantee}")


def takes_what_is_left(request: Request) -> bool:
    """It names no amount of memory, so it does with less where programs outside any slice hold some."""
    return request.memory in (None, WHOLE)


def find_shortage(allocation: Allocation, room: Room) -> Shortage | None:
    """Why `room` cannot take exactly this memory and these CUs, if it cannot."""
    if isinstance(shortage := fit_memory(allocation.memory_bytes, room), Shortage):
        return shortage
    if room.has_cus_for(allocation):
        return None
    holders = [rival for rival in room.rivals if rival.allocation.held_cu_mask & allocation.cu_mask]
    wanted = f"CUs {format_cu_list(allocation.cu_mask)}"
    return Shortage(room.gpu, wanted, "they are taken", "end a slice that has them", cu_holders=holders)


def wanted_bytes(memory: int | Share, room: Room) -> int:
    """Whole MiB, because that is how the limit is exported."""
    memory_bytes = memory.of(room.card_bytes) if isinstance(memory, Share) else memory
    return max(MIN_LIMIT_BYTES, memory_bytes // MIB * MIB)


def fit_memory(memory: int | Share, room: Room) -> int | Shortage:
    gpu = room.gpu
    if gpu.memory_bytes is None:
        return Shortage(gpu, "memory", "the topology does not give its size", "see vgpu devices")
    memory_bytes = wanted_bytes(memory, room)
    if memory_bytes <= room.free_bytes:
        return memory_bytes
    if memory_bytes <= room.card_bytes:
        reason = f"{format_size(room.free_bytes)} is free"
        fix = f"lower {option('memory')}"
        return Shortage(gpu, format_size(memory_bytes), reason, fix, room.rivals, outside=room.outside)
    if room.bound and room.bound.memory_bytes is not None and room.bound.memory_bytes < room.card_bytes + MIB:
        reason = f"{room.bound.source} allows {format_size(room.card_bytes)}"
    else:
        reason = (
            f"it has {format_size(gpu.memory_bytes)}, of which {format_size(room.card_bytes)} can be booked"
        )
    return Shortage(gpu, format_size(memory_bytes), reason, f"lower {option('memory')}")


def _from_allowance(request: Request, room: Room, policy: Policy) -> Request:
    """What a request for no size means under the user's caps. `fit` lowers its memory to the allowance."""
    memory_bytes, percent = room.allowance
    caps_memory = memory_bytes is not None and memory_bytes < room.card_bytes
    memory = WHOLE if caps_memory else None
    if percent is not None and percent < 100:
        cus = Share(percent).of(room.card_cu_mask.bit_count())
        if cus > 0 and valid_count(room.gpu, cus) <= cus:
            return request._replace(cores=Share(percent), memory=memory)
    if caps_memory and policy.shared_cores_percent == 0:
        return request._replace(cores=Share(memory_bytes or 0, room.card_bytes), memory=memory)
    # With memory alone it gets the shared pool, and so leaves the GPU's CUs to others too.
    return request._replace(memory=memory)


def _uses_shared_pool(request: Request, room: Room) -> bool:
    if request.names_cus or request.best_effort:
        return False
    # A cap from outside, such as a Slurm shard, stands for --memory: its neighbours need CUs too.
    is_capped = room.bound is not None and not room.bound.is_slice and room.bound.memory_bytes is not None
    return request.memory is not None or is_capped


def _real_count(request: Request, room: Room) -> int:
    card_cus = room.card_cu_mask.bit_count()
    wanted_cus = request.cus or (request.cores or WHOLE).of(card_cus)
    if wanted_cus >= card_cus:
        return wanted_cus
    count = valid_count(room.gpu, wanted_cus)
    return aligned_count(room.gpu, count) if request.align_stripes else count


def fit_count(request: Request, room: Room, policy: Policy) -> int | Shortage:
    """CUs of its own: free ones if they will do, else with some from the shared pool."""
    gpu, free_mask, count = room.gpu, room.free_cu_mask, _real_count(request, room)
    if free_mask == room.card_cu_mask and free_mask.bit_count() == count:
        return free_mask
    prefer_mask, aligned = room.reusable_cu_mask, request.align_stripes
    if cu_mask := choose_cus(gpu, free_mask, count, prefer_mask=prefer_mask, aligned=aligned):
        return cu_mask
    if room.yielding_cu_mask:
        open_mask = (free_mask | room.yielding_cu_mask) & room.card_cu_mask
        cu_mask = choose_cus(gpu, open_mask, count, prefer_mask=prefer_mask or free_mask, aligned=aligned)
        if cu_mask and _leaves_a_pool(cu_mask, room, policy):
            return cu_mask
    wanted = format_count(count, "CU")
    if count > room.card_cu_mask.bit_count():
        return Shortage(gpu, wanted, _describe_card_cus(room), f"lower {option('cus')}")
    free = f"{free_mask.bit_count()} are free"
    if free_mask.bit_count() >= count:
        free += ", but not on every XCD"
    fix = f"lower {option('cores')}" if free_mask else "choose another GPU"
    if room.yielding_cu_mask:
        free += f", and the shared pool keeps at least {_least_pool_cus(room, policy)}"
        fix = f"lower {option('cores')}, or leave it out to share CUs too"
    elif room.shared_cu_mask:
        fix = f"leave out {option('cores')} to share CUs too, or give {option('cores')} to every slice"
    if not request.names_cus and request.memory is None and (free_mask or room.shared_cu_mask):
        fix = f"no size means the whole GPU, so give {option('memory')}"
    return Shortage(gpu, wanted, free, fix, cu_holders=room.rivals)


def _least_pool_cus(room: Room, policy: Policy) -> int:
    least_cus = Share(policy.least_shared_cores_percent).of(room.card_cu_mask.bit_count())
    return min(valid_count(room.gpu, least_cus), room.shared_cu_mask.bit_count())


def _leaves_a_pool(cu_mask: int, room: Room, policy: Policy) -> bool:
    """For each slice in it, within the CUs that that one may have."""
    open_mask = room.card_cu_mask & ~room.exclusive_cu_mask & ~cu_mask
    least_cus = _least_pool_cus(room, policy)
    caps = {one.allocation.cap_cu_mask or -1 for one in room.rivals if one.can_shrink}
    return all(choose_cus(room.gpu, open_mask & cap, least_cus) for cap in caps)


def _fit_mask(cu_mask: int, room: Room, policy: Policy) -> int | Shortage:
    wanted = f"CUs {format_cu_list(cu_mask)}"
    if cu_mask & ~room.card_cu_mask:
        return Shortage(room.gpu, wanted, _describe_card_cus(room), f"change {option('cu_mask')}")
    if fault := explain_mask_fault(cu_mask, room.gpu):
        return Shortage(room.gpu, wanted, *fault)
    taken_mask = cu_mask & ~room.free_cu_mask
    if taken_mask and (taken_mask & ~room.yielding_cu_mask or not _leaves_a_pool(cu_mask, room, policy)):
        holders = [rival for rival in room.rivals if rival.allocation.held_cu_mask & cu_mask]
        reason = f"free CUs: {format_cu_list(room.free_cu_mask) or 'none'}"
        return Shortage(
            room.gpu,
            wanted,
            reason,
            f"change {option('cu_mask')}, or let {option('cus')} choose",
            cu_holders=holders,
        )
    return cu_mask


def fit_pool(room: Room, policy: Policy) -> int | Shortage:
    gpu = room.gpu
    percent = 100 if room.bound and room.bound.is_slice else policy.shared_cores_percent
    if percent == 0:
        return Shortage(gpu, "shared CUs", "the admin file allows none", f"add {option('cores')}")
    open_mask = room.card_cu_mask & ~room.exclusive_cu_mask
    pool_cus = min(open_mask.bit_count(), Share(percent).of(gpu.cus))
    prefer_mask = room.shared_cu_mask or room.reusable_cu_mask
    if cu_mask := choose_cus(gpu, open_mask, valid_count(gpu, pool_cus), prefer_mask=prefer_mask):
        return cu_mask
    holders = [rival for rival in room.rivals if rival.allocation.exclusive]
    reason = "an XCD has none left" if open_mask else "none are free"
    return Shortage(gpu, "shared CUs", reason, "choose another GPU", cu_holders=holders)


def _describe_card_cus(room: Room) -> str:
    has = f"{format_count(room.card_cu_mask.bit_count(), 'CU')}, {format_cu_list(room.card_cu_mask)}"
    return f"{room.bound.source} has {has}" if room.bound and room.bound.cu_mask else f"it has {has}"


def _name_holders(
    bookings: Iterable[Booking], size: Callable[[Booking], int], describe: Callable[[Booking], str]
) -> str:
    largest = sorted(bookings, key=size, reverse=True)
    named = [
        f"{booking.slice_name} ({_owner(booking)}{describe(booking)})" for booking in largest[:_HOLDERS_NAMED]
    ]
    others = f" and {len(largest) - len(named)} more" if len(largest) > len(named) else ""
    return f"; held by {', '.join(named)}{others}" if named else ""


def _owner(booking: Booking) -> str:
    return "" if booking.uid is None else f"{user_name(booking.uid)}, "


def _describe_memory(booking: Booking) -> str:
    over = " still in use" if booking.allocation.held_bytes > booking.allocation.memory_bytes else ""
    return format_size(booking.allocation.held_bytes) + over


def _count_cus(booking: Booking) -> int:
    return booking.allocation.held_cu_mask.bit_count()


def _describe_cus(booking: Booking) -> str:
    over = " still in use" if booking.allocation.still_used_cu_mask else ""
    return format_count(_count_cus(booking), "CU" if booking.allocation.exclusive else "shared CU") + over


def explain_mask_fault(cu_mask: int, gpu: Gpu) -> tuple[str, str] | None:
    """Why `gpu` would not honour a CU set, and a fix. None if it would."""
    cus, geometry = cus_of(cu_mask), geometry_of(gpu)
    problem = vgpu_shim.cu_set_problem(cus, geometry)
    if problem is None:
        return None
    nearest = vgpu_shim.format_cu_list(vgpu_shim.repair_cu_set(cus, geometry))
    return (
        f"the mask {problem}",
        f"use CUs {nearest}, or let {option('cus')} {valid_count(gpu, len(cus))} choose",
    )
