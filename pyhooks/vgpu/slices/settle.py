"""After a change of bookings: shared pools take the CUs that are left, and lenders get freed memory back.

Any command settles the slices that its user may change. The agent settles the rest.
"""

from __future__ import annotations

import contextlib
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

from vgpu.errors import NoRoomError, VgpuError
from vgpu.placement.allocation import Allocation, Booking
from vgpu.placement.fit import fit_pool
from vgpu.placement.policy import Policy
from vgpu.placement.room import Bound, find_room, rivals_of, shortfall_bytes
from vgpu.registry import agents, record
from vgpu.registry.entry import Entry, bookings_of
from vgpu.registry.transaction import Transaction
from vgpu.slices.host import Host
from vgpu_shim import MAX_NESTING, RegionError

# Programs follow a change within a quarter of a second. The rest is for a loaded machine.
LET_GO_SECONDS = 2.0
_POLL_SECONDS = 0.01
_LOCK_SECONDS = 2.0


def settle(change: Transaction, added: Sequence[Entry] = ()) -> None:
    """`added` are the slices that this transaction has booked."""
    live = [*change.live, *added]
    if not any(map(_may_change, live)):
        return
    policy = change.registry.policy()
    # Once for each depth, since a pool inside a slice follows that slice's CUs. Wrong records may loop.
    for _ in range(MAX_NESTING):
        moved = []
        for entry, allocations in list(_pools_to_move(change.live, added, policy)):
            with contextlib.suppress(RegionError):  # a damaged slice stays as it is, and holds up no other
                moved.append(_resize(change, entry, allocations))
        if not any(entry.parent in moved for entry in change.live):
            break
    for entry in filter(_has_lent, change.live):
        with contextlib.suppress(RegionError):
            _repay(change, entry, added, policy)


def settle_if_needed(host: Host) -> None:
    """It takes the lock only where there is something to do. What fails is left to the next booking."""
    with contextlib.suppress(VgpuError, OSError):
        live = [entry for entry in host.registry.all_entries() if entry.is_held or entry.is_standing]
        if any(map(_may_change, live)) and (
            any(map(_has_lent, live)) or any(_pools_to_move(live, (), host.policy()))
        ):
            with host.transaction(_LOCK_SECONDS) as change:
                settle(change)


def yielding_bookings(host: Host, live: Sequence[Entry], parent: str | None) -> list[Booking]:
    """As `bookings_of`, but marks the slices of shared pools that would give up CUs for the caller."""
    bookings = []
    for entry in (entry for entry in live if entry.parent == parent):
        can_shrink = (
            _follows_pool(entry)
            and agents.can_change(host.registry.folder, entry.uid)
            and not processes_without_ticks(host, entry)
        )
        bookings += [one._replace(can_shrink=can_shrink) for one in bookings_of([entry], parent)]
    return bookings


def processes_without_ticks(host: Host, entry: Entry) -> list[int]:
    """The PIDs of those that keep their CUs whatever the grant says, as far as the caller may see."""
    usage = host.registry.usage(entry.id) if entry.is_held else None
    return [
        process.pid
        for process in (usage.processes if usage else ())
        if not all(use.tick and use.tick.is_fresh for use in process.gpus.values())
    ]


def holders_of(live: Sequence[Entry], entry: Entry, allocations: Sequence[Allocation]) -> list[Entry]:
    """The other slices that still hold CUs which `allocations` give to `entry` alone."""
    own_masks = {one.gpu.id: one.cu_mask for one in allocations if one.exclusive}
    return [
        other
        for other in live
        if other.id != entry.id
        and any(
            booking.allocation.held_cu_mask & own_masks.get(booking.allocation.gpu.id, 0)
            for booking in rivals_of(entry.turn, bookings_of([other], entry.parent))
        )
    ]


def wait_until_none(
    host: Host, entries: Sequence[Entry], remaining: Callable[[Sequence[Entry]], list[Entry]]
) -> list[Entry]:
    """Reads the slices again until `remaining` picks none of them, for LET_GO_SECONDS at most."""
    deadline = time.monotonic() + LET_GO_SECONDS
    while (entries := remaining(entries)) and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
        found = (host.registry.entry(entry.id) for entry in entries)
        entries = [entry for entry in found if entry and (entry.is_held or entry.is_standing)]
    return list(entries)


def still_held(holders: Sequence[Entry]) -> NoRoomError:
    names = ", ".join(entry.name for entry in holders[:10])
    return NoRoomError(
        f"the shared pool did not give up the CUs within {LET_GO_SECONDS:g} s: {names} still runs on them",
        "continue or end its stopped processes",
        waiting_helps=True,
    )


def _follows_pool(entry: Entry) -> bool:
    """Not a pod's, whose CUs its scheduler chose, nor the first release's, which an upgrade leaves alone."""
    content = entry.record
    return (
        content is not None
        and content.kind in (record.RUN, record.STANDING)
        and content.overdraft_bytes is not None
        and (entry.grant is not None or (entry.grant_inode is None and entry.store is not None))
        and any(not one.exclusive for one in entry.allocations)
    )


def _has_lent(entry: Entry) -> bool:
    return any(one.lent_bytes for one in entry.allocations) and entry.is_ours_to_change


def _may_change(entry: Entry) -> bool:
    return (_follows_pool(entry) and entry.is_ours_to_change) or _has_lent(entry)


def _pools_to_move(
    live: Sequence[Entry], added: Sequence[Entry], policy: Policy
) -> Iterator[tuple[Entry, tuple[Allocation, ...]]]:
    by_id = {entry.id: entry for entry in live}
    bookings: defaultdict[str | None, list[Booking]] = defaultdict(list)
    for entry in (*live, *added):
        bookings[entry.parent] += bookings_of([entry], entry.parent)
    pool_masks: dict[tuple[str | None, str, int | None], int] = {}

    def pool_mask(parent: str | None, one: Allocation) -> int:
        outer = by_id[parent].allocations if parent in by_id else ()
        within_mask = next((own.cu_mask for own in outer if own.gpu.id == one.gpu.id), one.cap_cu_mask)
        key = parent, one.gpu.id, within_mask
        if key not in pool_masks:
            bound = Bound("", cu_mask=within_mask, is_slice=parent is not None)
            fitted = fit_pool(find_room(one.gpu, bookings[parent], policy, bound), policy)
            pool_masks[key] = fitted if isinstance(fitted, int) else 0
        return pool_masks[key] or one.cu_mask

    for entry in live:
        if _follows_pool(entry) and entry.is_ours_to_change and all(one.gpu.cus for one in entry.allocations):
            masks = [
                one.cu_mask if one.exclusive else pool_mask(entry.parent, one) for one in entry.allocations
            ]
            if masks != [one.cu_mask for one in entry.allocations]:
                pairs = zip(entry.allocations, masks, strict=True)
                yield entry, tuple(one._replace(cu_mask=mask) for one, mask in pairs)


def _resize(change: Transaction, entry: Entry, allocations: tuple[Allocation, ...]) -> str:
    change.resize(entry, entry.writable_record("resize")._replace(allocations=allocations), only_cus=True)
    return entry.id


def _repay(change: Transaction, entry: Entry, added: Sequence[Entry], policy: Policy) -> None:
    from vgpu.registry.loans import set_lent

    others = bookings_of(other for other in (*change.live, *added) if other.id != entry.id)
    for one in entry.allocations:
        if (short_bytes := shortfall_bytes(one, others, policy, entry.turn)) < one.lent_bytes:
            entry = set_lent(change, entry, one.gpu.gpu_id or 0, short_bytes)
