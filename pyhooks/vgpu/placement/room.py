"""What is booked on a GPU, and what that leaves for one more slice."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from vgpu.base.units import MIB
from vgpu.hardware.geometry import atom_cus
from vgpu.hardware.topology import Gpu
from vgpu.placement.allocation import Allocation, Booking, Turn
from vgpu.placement.outside import Outside
from vgpu.placement.policy import Policy
from vgpu_shim.tuples import NamedTuple


class Bound(NamedTuple):
    """The part of a GPU that the caller is itself confined to. It stands in for the card."""

    source: str  # named in refusals: "slice 'outer'", "dmem.max"
    memory_bytes: int | None = None
    cu_mask: int | None = None
    is_slice: bool = False  # already booked: only the slices inside it compete for it


class Allowance(NamedTuple):
    """What a user's caps leave for each GPU of one more slice. None is no cap."""

    memory_bytes: int | None = None
    cores_percent: int | None = None


class Room(NamedTuple):
    """One GPU, as a new slice finds it."""

    gpu: Gpu
    bound: Bound | None
    card_bytes: int  # what 100 % means
    card_cu_mask: int
    free_bytes: int
    exclusive_cu_mask: int  # held by one slice each
    shared_cu_mask: int
    reusable_cu_mask: int  # held by the new slice's own group, in other turns
    rivals: Sequence[Booking]
    outside: Outside | None = None  # None unless it is more than is held back
    lost_bytes: int = 0  # how much more would be free without `outside`
    allowance: Allowance = Allowance()
    yielding_cu_mask: int = 0  # the part of the shared pool that would be given up

    @property
    def free_cu_mask(self) -> int:
        return self.card_cu_mask & ~self.exclusive_cu_mask & ~self.shared_cu_mask

    def has_cus_for(self, allocation: Allocation) -> bool:
        taken_mask = self.exclusive_cu_mask | (self.shared_cu_mask if allocation.exclusive else 0)
        return not allocation.cu_mask & (taken_mask | ~self.card_cu_mask)


def bookings_by_gpu(bookings: Iterable[Booking]) -> defaultdict[str, list[Booking]]:
    by_gpu = defaultdict(list)
    for booking in bookings:
        by_gpu[booking.allocation.gpu.id].append(booking)
    return by_gpu


def rivals_of(turn: Turn | None, bookings: Iterable[Booking]) -> list[Booking]:
    """The bookings that can be in use during `turn`."""
    return [booking for booking in bookings if not _alternates(booking.turn, turn)]


def peak_total(amounts: Iterable[tuple[Turn | None, int]]) -> int:
    """The most that can be in use at once: each group counts for its largest turn."""
    by_turn: Counter[Turn | None] = Counter()
    for turn, amount in amounts:
        by_turn[turn] += amount
    by_group: dict[str | None, int] = {}
    for turn, amount in by_turn.items():
        group = turn.group if turn else None
        by_group[group] = max(by_group.get(group, 0), amount)
    return sum(by_group.values())


def find_room(
    gpu: Gpu,
    bookings: Iterable[Booking],
    policy: Policy,
    bound: Bound | None = None,
    turn: Turn | None = None,
    outside: Outside | None = None,
) -> Room:
    """Survey `gpu`. Bookings on other GPUs are ignored."""
    here = [booking for booking in bookings if booking.allocation.gpu.id == gpu.id]
    rivals = rivals_of(turn, here)
    bookable_bytes = card_bytes = policy.bookable_bytes(gpu)
    if bound and bound.memory_bytes is not None:
        bound_bytes = bound.memory_bytes // MIB * MIB
        card_bytes = bound_bytes if bound.is_slice else min(bound_bytes, bookable_bytes)
    capacity_bytes = card_bytes if bound and bound.is_slice else bookable_bytes
    held_bytes = peak_total((booking.turn, booking.allocation.held_bytes) for booking in rivals)
    unbooked_bytes = free_bytes = max(0, min(card_bytes, capacity_bytes - held_bytes)) // MIB * MIB
    # What is held back is there for a desktop, and an enclosing slice has its memory booked already.
    if outside is None or outside.memory_bytes <= policy.held_back_bytes(gpu) or (bound and bound.is_slice):
        outside = None
    elif total_bytes := gpu.memory_bytes:
        # Of the rest, hold back only the overdrafts of the slices that fit in it.
        left_bytes = (total_bytes - outside.memory_bytes) * bookable_bytes // total_bytes
        free_bytes = max(0, min(unbooked_bytes, left_bytes - held_bytes)) // MIB * MIB
    exclusive_cu_mask, shared_cu_mask, yielding_cu_mask = _divide_cus(rivals)
    return Room(
        gpu=gpu,
        bound=bound,
        card_bytes=card_bytes,
        card_cu_mask=gpu.all_cus_mask & (bound.cu_mask if bound and bound.cu_mask else -1),
        free_bytes=free_bytes,
        exclusive_cu_mask=exclusive_cu_mask,
        shared_cu_mask=shared_cu_mask,
        reusable_cu_mask=_union(booking for booking in here if _alternates(booking.turn, turn)),
        rivals=rivals,
        outside=outside,
        lost_bytes=unbooked_bytes - free_bytes,
        yielding_cu_mask=yielding_cu_mask,
    )


def shortfall_bytes(
    allocation: Allocation, bookings: Iterable[Booking], policy: Policy, turn: Turn | None = None
) -> int:
    """How much of this guarantee the other slices hold on loan."""
    rivals = rivals_of(turn, (one for one in bookings if one.allocation.gpu.id == allocation.gpu.id))
    reach_bytes = peak_total((one.turn, one.allocation.reach_bytes) for one in rivals)
    wanted_bytes = allocation._replace(lent_bytes=0).reach_bytes
    borrowed_bytes = sum(one.allocation.borrowed_bytes for one in rivals)
    short_bytes = reach_bytes + wanted_bytes - policy.bookable_bytes(allocation.gpu)
    return max(0, min(short_bytes, borrowed_bytes, allocation.memory_bytes))


def crowding_warning(gpu: Gpu, bookings: Sequence[Booking]) -> str | None:
    """A warning if the bookings of one GPU outnumber the processes that it runs at once."""
    tenants = peak_total((booking.turn, 1) for booking in bookings)
    if tenants <= gpu.process_slots:
        return None
    return (
        f"GPU {gpu.index} has {tenants} slices but runs {gpu.process_slots} processes at once,"
        " so they will take turns whatever their CUs"
    )


def has_cus_to_lend(gpu: Gpu, bookings: Iterable[Booking]) -> bool:
    """Whether a best-effort slice could run beside the bookings of one GPU, if they were all idle."""
    kept_mask = _union(booking for booking in bookings if not booking.lends_cores)
    return (gpu.all_cus_mask & ~kept_mask).bit_count() >= atom_cus(gpu)


def _divide_cus(bookings: Iterable[Booking]) -> tuple[int, int, int]:
    """Those that slices own, those of the shared pool, and those that the pool would give up."""
    owned = shared = leaving = fixed = 0
    for booking in bookings:
        one = booking.allocation
        owned |= one.awaited_cu_mask
        if one.exclusive:
            owned |= one.cu_mask
            leaving |= one.still_used_cu_mask
        else:
            shared |= one.cu_mask | one.still_used_cu_mask
            fixed |= 0 if booking.can_shrink else one.cu_mask | one.still_used_cu_mask
    # A slice that is leaving the pool for CUs of its own does not drive the others out of it.
    return owned | leaving & ~shared, shared, shared & ~(fixed | leaving | owned)


def _alternates(one: Turn | None, other: Turn | None) -> bool:
    return one is not None and other is not None and one.group == other.group and one.name != other.name


def _union(bookings: Iterable[Booking]) -> int:
    cu_mask = 0
    for booking in bookings:
        cu_mask |= booking.allocation.cu_mask
    return cu_mask
