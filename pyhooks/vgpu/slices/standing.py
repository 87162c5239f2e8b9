"""Standing slices: booked until they are removed, and restored from a store after a reboot."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Callable, Sequence

from vgpu.base.options import option
from vgpu.base.units import format_size
from vgpu.base.users import find_uid, user_name
from vgpu.errors import NoRoomError, VgpuError
from vgpu.placement.allocation import Allocation, Booking
from vgpu.placement.place import on_present_gpus, place, verify
from vgpu.registry import agents, queue, record
from vgpu.registry.entry import Entry, bookings_of, find_entry
from vgpu.registry.transaction import Transaction
from vgpu.request.parse import Request
from vgpu.slices import elastic, settle
from vgpu.slices.book import (
    Description,
    Offer,
    add,
    await_cus,
    make_offer,
    outside_warnings,
    placement_warnings,
    with_allocations,
)
from vgpu.slices.environment import LIMIT, MASK
from vgpu.slices.host import Host
from vgpu.slices.lease import Lease
from vgpu.slices.locking import check_unlocked, require_root
from vgpu.slices.outside import OutsideMeter
from vgpu.slices.waiting import when_there_is_room


def owner_of_new(host: Host, description: Description, user: str | int | None) -> int:
    """The uid. Raises VgpuError unless the caller may make such a standing slice."""
    uid = os.geteuid() if user is None else find_uid(str(user))
    if uid is None:
        raise VgpuError(f"there is no user {str(user)[:80]!r}", "give a user name or a numeric uid")
    if os.geteuid() not in (0, uid):
        raise VgpuError(f"only root can make a slice for {user_name(uid)}", f"leave out {option('user')}")
    if description.is_locked:
        require_root()
    if host.outer_limits().is_slice:
        raise VgpuError("cannot make a standing slice inside another slice", "use vgpu-run here")
    return uid


def create(host: Host, request: Request, description: Description, user: str | int | None = None) -> Offer:
    uid = owner_of_new(host, description, user)

    def offer_beside(live: Sequence[Entry], claims: Sequence[Entry]) -> Offer:
        return make_offer(host, [*live, *claims], request, description, uid, is_standing=True)

    def take(change: Transaction, offer: Offer) -> tuple[Offer, str, list[Entry]]:
        slice_id, holders = add(change, offer.record._replace(kind=record.STANDING), uid)
        change.link_shim(slice_id)  # while there is space for it
        return offer, slice_id, holders

    offer, slice_id, holders = when_there_is_room(host, offer_beside, take)
    try:
        await_cus(host, Entry(slice_id, uid, offer.record), holders)
    except BaseException:
        remove(host, slice_id)
        raise
    if offer.record.has_time_limits and not agents.has_agent(host.registry.folder, uid):
        offer.warnings.append(
            "no agent is running, so its time limits stop processes only while a vgpu-run is in it"
            " (start vgpu agent)"
        )
    return offer


def remove(host: Host, name: str) -> bool:
    """True if the slice is gone. One that is in use now ends with its processes."""
    with host.transaction() as change:
        entry = change.find_own(name, "remove")
        if not entry.is_standing:
            raise VgpuError(f"slice {name!r} is not a standing slice", "end its processes with vgpu kill")
        if entry.record is not None:
            entry.writable_record("remove")
        check_unlocked(entry, "remove")
        change.end(entry)
    settle.settle_if_needed(host)
    return all(other.id != entry.id for other in host.registry.live_entries())


def preview_join(host: Host, name: str) -> Offer:
    return _offer(host, host.registry.live_entries(), name)


def join(
    host: Host, name: str, wait_seconds: float = 0, on_wait: Callable[[NoRoomError], None] | None = None
) -> Lease:
    def take(change: Transaction, offer: Offer) -> Lease:
        entry = find_entry(change.live, name)
        # The mounts of a slice's containers would lose their files.
        is_in_use = entry.is_held or offer.record.has_containers
        is_outdated = entry.record is None or _terms(offer.record) != _terms(entry.record)
        is_useless = entry.grant is None or _has_old_gpu_ids(entry, offer.record.allocations)
        if is_useless or (is_outdated and not is_in_use):
            change.renew(entry, offer.record)
        elif entry.record and entry.record.end_reason != offer.record.end_reason:
            change.update(entry, entry.record._replace(end_reason=None, end_reason_at=None))
        return Lease(host, change, entry.id, *offer)

    host.require_gpus()
    wish = queue.Wish(name, "its standing slice's room, after a reboot")
    return when_there_is_room(
        host, lambda live, _: _offer(host, live, name), take, wait_seconds, on_wait, wish
    )


def _has_old_gpu_ids(entry: Entry, present: Sequence[Allocation]) -> bool:
    """A GPU that KFD has removed and added again, as in a switch and back, may have another."""
    return [one.gpu.gpu_id for one in entry.allocations] != [one.gpu.gpu_id for one in present]


def _terms(content: record.Record) -> bytes:
    return content._replace(end_reason=None, end_reason_at=None).encode()


def _offer(host: Host, live: Sequence[Entry], name: str) -> Offer:
    entry = find_entry(live, name)
    if entry.uid != os.geteuid():
        # Root too: the folder's owner chooses what its link loads.
        owner = user_name(entry.uid)
        raise VgpuError(f"cannot join slice {name!r}: it belongs to {owner}", f"run the command as {owner}")
    if not entry.is_standing:
        raise VgpuError(f"slice {name!r} is not a standing slice", "make one with vgpu create")
    content = entry.writable_record("join")
    if entry.has_expired:
        raise VgpuError(f"cannot join slice {name!r}: it has reached its time limit", "make it again")
    if content.end_reason == record.KILLED and not entry.is_held:
        content = content._replace(end_reason=None, end_reason_at=None)  # it has outlived that
    if entry.is_held and entry.grant is None:
        raise VgpuError(
            f"cannot join slice {name!r}: its grant is damaged", "end its processes, and try again"
        )
    policy, others = host.policy(), bookings_of(other for other in live if other.id != entry.id)
    allocations = on_present_gpus(entry.allocations, host.gpus(), name)
    if entry.grant_inode is None:
        allocations = [_after_reboot(host, allocation, others) for allocation in allocations]
    _check_within_reach(host, entry, allocations)
    has_old_gpu_ids = _has_old_gpu_ids(entry, allocations)
    if entry.is_held and has_old_gpu_ids:
        raise VgpuError(
            f"cannot join slice {name!r}: the driver has renumbered its GPU",
            "end its processes, and try again",
        )
    if entry.is_held or (content.has_containers and entry.grant and not has_old_gpu_ids):
        content = content._replace(allocations=tuple(allocations))
    else:
        # An idle slice gets a fresh grant if a resize or a reboot has outdated its variables.
        old_limits = {key: value for key, value in content.variables.items() if key.startswith((LIMIT, MASK))}
        has_first_shim = content.overdraft_bytes is None
        content = with_allocations(content, allocations, policy)
        if content.has_containers:
            # Unless it is the recorded one, a container's old limit would count as its own, lower one.
            content = content._replace(variables={**content.variables, **old_limits})
            if has_first_shim:  # containers keep theirs, which needs the whole overdraft
                content = content._replace(overdraft_bytes=None)
    measure = functools.partial(OutsideMeter(host).measure, live, policy)
    taken = outside_warnings(allocations, others, policy, measure)
    warnings = [*placement_warnings(allocations, others), *taken, *host.choice().warnings]
    return Offer(content, [*warnings, *elastic.warnings(host, content, entry.uid, policy)])


def _after_reboot(host: Host, stored: Allocation, others: Sequence[Booking]) -> Allocation:
    """Other users cannot see a store in a home folder, and may have booked this room since."""
    if stored.exclusive and not host.policy().excludes(stored.gpu):
        with contextlib.suppress(NoRoomError):
            verify([stored], others, host.policy())
            return stored
    cus = stored.cus if stored.exclusive else None
    request = Request(
        gpu_selectors=(stored.gpu.id,), memory=stored.memory_bytes, cus=cus, best_effort=cus == 0
    )
    (placed,) = place(request, host.gpus(), others, host.policy())
    return stored._replace(cu_mask=placed.cu_mask, still_used_bytes=0)


def _check_within_reach(host: Host, entry: Entry, allocations: Sequence[Allocation]) -> None:
    outer = host.outer_limits()
    if outer.bounds is None or (outer.is_slice and outer.grant_inode == entry.grant_inode):
        return
    for allocation in allocations:
        bound = outer.bounds.get(allocation.gpu.id)
        if outer.is_slice:
            reason = "this process is in another slice"
        elif bound is None:
            reason = f"ROCR_VISIBLE_DEVICES hides its GPU {allocation.gpu.index}"
        elif bound.memory_bytes is not None and bound.memory_bytes < allocation.memory_bytes:
            reason = f"{bound.source} allows {format_size(bound.memory_bytes)}"
        elif bound.cu_mask is not None and allocation.cu_mask & ~bound.cu_mask:
            reason = "HSA_CU_MASK leaves out some of its CUs"
        else:
            continue
        raise VgpuError(
            f"cannot join slice {entry.name!r}: {reason}", "start from a shell outside that limit"
        )
