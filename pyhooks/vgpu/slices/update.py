"""Changing a slice while it runs."""

from __future__ import annotations

import functools
import os
import time
from collections.abc import Iterator, Mapping, Sequence

from vgpu.base.options import option
from vgpu.base.text import list_names
from vgpu.base.units import format_duration
from vgpu.errors import NoRoomError, VgpuError
from vgpu.hardware.topology import Gpu
from vgpu.placement.allocation import Allocation, Booking
from vgpu.placement.place import on_present_gpus
from vgpu.placement.policy import Policy
from vgpu.placement.resize import resized
from vgpu.placement.room import Bound
from vgpu.registry.entry import Entry, bookings_of
from vgpu.registry.record import KUBERNETES_KINDS, Record, parse_priority
from vgpu.registry.transaction import Transaction
from vgpu.request.parse import Request
from vgpu.slices import elastic, locking, settle, time_limits
from vgpu.slices.host import Host
from vgpu.slices.outer_limits import slice_bounds
from vgpu.slices.outside import OutsideMeter
from vgpu.slices.time_limits import TimeLimits
from vgpu_shim.tuples import NamedTuple


class Resized(NamedTuple):
    allocations: tuple[Allocation, ...]
    """With what the programs still hold beyond them."""
    warnings: list[str]


class Terms(NamedTuple):
    """What can change besides a slice's size. None leaves it as it is."""

    priority: str | None = None
    time_limits: TimeLimits = TimeLimits()
    is_locked: bool | None = None
    labels: Mapping[str, str] | None = None


def resize(host: Host, name: str, request: Request, terms: Terms | None = None) -> Resized:
    """Changes what is named. It returns once the programs have left the CUs that the slice lost."""
    terms = terms or Terms()
    priority = terms.priority
    has_size = request.memory or request.names_cus or request.is_elastic or request.lend is not None
    if not has_size and terms == Terms():
        choices = ", ".join(
            map(option, ("memory", "cores", "cus", "max_memory", "max_cores", "lend", "time"))
        )
        raise VgpuError(
            f"there is nothing to change in slice {name[:80]!r}", f"give {choices} or {option('priority')}"
        )
    parse_priority(priority)  # to refuse a wrong one before anything changes
    if terms.is_locked is not None:
        locking.require_root()
    host.require_gpus()
    with host.transaction() as change:
        entry, holders = _resize_or_await(host, change, name, request, terms)
    if holders:
        wanted = [one._replace(cu_mask=one.awaited_cu_mask, exclusive=True) for one in entry.allocations]
        settle.wait_until_none(host, holders, lambda others: settle.holders_of(others, entry, wanted))
        entry = _resize_or_give_up(host, name, request, terms)
    if _still_leaving([entry]):
        settle.wait_until_none(host, [entry], _still_leaving)
        with host.transaction() as change:  # its sweep publishes the CUs that came free
            settle.settle(change)
            entry = change.reread(entry)
    return Resized(entry.allocations, list(_warnings(host, entry, request, priority)))


def _resize_or_await(
    host: Host, change: Transaction, name: str, request: Request, terms: Terms
) -> tuple[Entry, list[Entry]]:
    """If a shared pool has some of the new CUs, it only tells the pool to shrink, and returns its slices."""
    entry = change.find_own(name, "resize")
    content = _resized_record(host, change.live, entry, request, terms)
    if holders := settle.holders_of(change.live, entry, content.allocations if request.names_cus else ()):
        pairs = zip(entry.allocations, content.allocations, strict=True)
        awaiting = tuple(old._replace(awaited_cu_mask=new.cu_mask) for old, new in pairs)
        change.update(
            entry, entry.writable_record("resize")._replace(allocations=awaiting, awaited_at=time.time())
        )
    else:
        change.resize(entry, content)
    change.reread(entry)
    settle.settle(change)
    return change.reread(entry), holders


def _resize_or_give_up(host: Host, name: str, request: Request, terms: Terms) -> Entry:
    refusal: VgpuError
    with host.transaction() as change:
        try:
            entry, holders = _resize_or_await(host, change, name, request, terms)
            if not holders:
                return entry
            refusal = settle.still_held(holders)
        except NoRoomError as error:
            refusal = error
        entry = change.find_own(name, "resize")
        kept = tuple(one._replace(awaited_cu_mask=0) for one in entry.allocations)
        change.update(entry, entry.writable_record("resize")._replace(allocations=kept, awaited_at=None))
        change.reread(entry)
        settle.settle(change)
    raise refusal


def _resized_record(
    host: Host, live: Sequence[Entry], entry: Entry, request: Request, terms: Terms
) -> Record:
    content, gpus, policy = entry.writable_record("resize"), host.gpus(), host.policy()
    if entry.grant_inode is not None and entry.grant is None:
        raise VgpuError(f"cannot resize slice {entry.name!r}: its grant is damaged", "make the slice again")
    if request.names_cus or request.is_elastic:
        _check_can_follow(entry, content, request)
    on_present_gpus(entry.allocations, gpus, entry.name)  # raises if a GPU has gone
    own = [Booking(entry.name, allocation, entry.uid, entry.turn) for allocation in entry.allocations]
    others = [other for other in live if other.id != entry.id]
    allocations = resized(
        request,
        own,
        settle.yielding_bookings(host, others, entry.parent)
        if request.names_cus
        else bookings_of(others, entry.parent),
        policy,
        bounds=_bounds(entry, live, gpus),
        measure_outside=functools.partial(OutsideMeter(host).measure, live, policy),
    )
    if content.overdraft_bytes is not None:
        content = content._replace(overdraft_bytes=policy.overdraft_bytes(allocations))
    content = _with_terms(elastic.with_lending(content, request.lend), entry, terms, policy)
    content = content._replace(allocations=tuple(allocations), awaited_at=None)
    if locking.is_raised(entry, content):
        locking.check_unlocked(entry, "raise")
    return content


def _with_terms(content: Record, entry: Entry, terms: Terms, policy: Policy) -> Record:
    if terms.priority is not None:
        content = content._replace(priority=parse_priority(terms.priority))
    if terms.is_locked is not None:
        content = content._replace(is_locked=terms.is_locked)
    if terms.labels is not None:
        content = content._replace(labels=terms.labels)
    if terms.time_limits == TimeLimits():
        return content
    if content.kind in KUBERNETES_KINDS:
        raise VgpuError(
            f"slice {entry.name!r} is a pod's, and Kubernetes ends it", "set activeDeadlineSeconds"
        )
    if entry.is_standing:  # a shorter limit would remove it
        locking.check_unlocked(entry, "change the time limits of")
    if os.geteuid() != 0 and entry.parent is None:
        time_limits.check_maxima(terms.time_limits, policy.caps_for(entry.uid), entry.uid)
    content = time_limits.with_time_limits(content, terms.time_limits)
    if terms.time_limits.time_seconds and content.expires_at <= time.time():
        age = format_duration(time.time() - content.created_at)
        raise VgpuError(
            f"slice {entry.name!r} is {age} old already, and {option('time')} counts from its start",
            "give more, or use vgpu kill",
        )
    return content


def _check_can_follow(entry: Entry, content: Record, request: Request) -> None:
    if entry.parent is not None and request.is_elastic:
        raise elastic.nested_error()
    if content.overdraft_bytes is None and request.is_elastic:
        raise VgpuError(
            f"slice {entry.name!r} cannot lend or borrow: it has the shim of an earlier vgpu", "make it again"
        )
    if content.kind in KUBERNETES_KINDS and request.names_cus:
        raise VgpuError(
            f"cannot change the CUs of slice {entry.name!r}: Kubernetes counts them",
            "change the pod's request",
        )


def _still_leaving(entries: Sequence[Entry]) -> list[Entry]:
    return [entry for entry in entries if any(one.still_used_cu_mask for one in entry.allocations)]


def _warnings(host: Host, entry: Entry, request: Request, priority: str | None) -> Iterator[str]:
    if (request.names_cus or priority) and (pids := settle.processes_without_ticks(host, entry)):
        yield (
            f"the change has not reached PID {list_names(pids)}: a process that is stopped, has an older"
            " shim or sets HSA_ENABLE_INTERRUPT=0 keeps its CUs and priority"
        )
    if request.names_cus and (displaced := _displaced_inside(host, entry)):
        yield (
            f"it no longer has the CUs of {list_names(displaced)} inside it, so its nested slices may share"
            " CUs (resize them too)"
        )
    may_recall = request.memory or (request.lend is not None and "memory" not in request.lend)
    if may_recall and any(one.lent_bytes for one in entry.allocations):
        others = bookings_of(other for other in host.registry.live_entries() if other.id != entry.id)
        yield from elastic.recall_warnings(entry.allocations, others, host.policy())
    if entry.record and request.is_elastic:
        yield from elastic.pool_warnings(request, entry.allocations[0], host.policy())
        yield from elastic.warnings(host, entry.record, entry.uid, host.policy())


def _displaced_inside(host: Host, outer: Entry) -> list[str]:
    """The shim moves such a slice onto the CUs that are left. That matters only if it has a neighbour."""
    inside = [entry for entry in host.registry.live_entries() if entry.parent == outer.id]
    kept = {one.gpu.id: one.cu_mask for one in outer.allocations}
    return [
        entry.name
        for entry in inside
        if len(inside) > 1
        and any(one.exclusive and one.cu_mask & ~kept.get(one.gpu.id, 0) for one in entry.allocations)
    ]


def _bounds(entry: Entry, live: Sequence[Entry], gpus: Sequence[Gpu]) -> dict[str, Bound]:
    """What confined the slice's maker, whoever resizes it."""
    parent = next((other for other in live if other.id == entry.parent), None)
    if parent is not None and parent.grant is not None:
        return slice_bounds(parent.grant, gpus)
    return {
        one.gpu.id: Bound(
            "the cap that it was started under",
            one.cap_bytes,
            one.cap_cu_mask,
            is_slice=entry.parent is not None,
        )
        for one in entry.allocations
        if one.cap_bytes is not None or one.cap_cu_mask is not None
    }
