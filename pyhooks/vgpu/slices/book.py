"""From a request to a booked slice."""

from __future__ import annotations

import functools
import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import MappingProxyType

import vgpu_shim
from vgpu.base.options import option
from vgpu.base.units import format_size
from vgpu.base.users import user_name
from vgpu.errors import NoRoomError, VgpuError
from vgpu.hardware.readings import SILENCE, is_silent
from vgpu.hardware.topology import Gpu
from vgpu.placement.allocation import Allocation, Booking
from vgpu.placement.fit import check_ceilings, takes_what_is_left
from vgpu.placement.outside import MeasureOutside
from vgpu.placement.place import place
from vgpu.placement.policy import Policy
from vgpu.placement.room import bookings_by_gpu, crowding_warning, find_room, has_cus_to_lend
from vgpu.registry import queue, record
from vgpu.registry.entry import Entry, bookings_of
from vgpu.registry.record import Record
from vgpu.registry.transaction import Transaction
from vgpu.request.parse import Request
from vgpu.slices import elastic, environment, settle, slurm, time_limits
from vgpu.slices.host import Host
from vgpu.slices.lease import Lease
from vgpu.slices.outside import OutsideMeter
from vgpu.slices.time_limits import TimeLimits
from vgpu.slices.waiting import when_there_is_room
from vgpu_shim.tuples import NamedTuple

REPORTED_CUS = ("slice", "card")


class Description(NamedTuple):
    """What a user says of a slice besides its size."""

    name: str | None = None
    labels: Mapping[str, str] = MappingProxyType({})
    priority: str | None = None
    """One of record.PRIORITIES. None leaves it to AMD_TASK_PRIORITY."""
    command: str = "slice"
    """A slice with no name is named after it."""
    report_cus: str | None = None
    time_limits: TimeLimits = TimeLimits()
    is_locked: bool = False


class Offer(NamedTuple):
    """What a request would get now."""

    record: Record
    warnings: list[str]


def describe(
    name: str | None,
    labels: Sequence[str] | Mapping[str, str],
    priority: str | None,
    command: str = "slice",
    report_cus: str | None = None,
    time: object = None,
    idle_timeout: object = None,
) -> Description:
    if report_cus not in (None, *REPORTED_CUS):
        raise VgpuError(f"cannot report the CUs of {str(report_cus)[:80]!r}", "use slice or card")
    checked = None if name is None else record.check_name(name)
    limits = time_limits.parse_time_limits(time, idle_timeout)
    record.parse_priority(priority)
    return Description(checked, record.parse_labels(labels), priority, command, report_cus, limits)


def _priority(description: Description, host: Host) -> vgpu_shim.Priority | None:
    return record.parse_priority(description.priority or environment.inherited_priority(host.environ))


def preview(host: Host, request: Request, description: Description) -> Offer:
    """Books nothing."""
    request, live = _sized_for_job(request, host), list(host.registry.live_entries())
    if environment.is_login(host.environ):
        from vgpu.slices import login_room

        live = login_room.as_if_taken(host, request, live)
    claims = queue.read_claims(host.registry.folder, host.require_gpus())
    return make_offer(host, [*live, *claims], request, description, os.geteuid())


def book(
    host: Host,
    request: Request,
    description: Description,
    wait_seconds: float = 0,
    on_wait: Callable[[NoRoomError], None] | None = None,
) -> Lease:
    """A slice that lives as long as the lease or any process started in it."""
    if not environment.is_login(host.environ):
        return _book(host, request, description, wait_seconds, on_wait)
    from vgpu.slices import login_room

    if taken := login_room.take(host, request):
        description = description._replace(labels={**description.labels, record.TAKEN_LABEL: taken})
    try:
        return _book(host, request, description, wait_seconds, on_wait)
    except BaseException:
        if taken:
            login_room.give_back(host, taken)
        raise


def _book(
    host: Host,
    request: Request,
    description: Description,
    wait_seconds: float,
    on_wait: Callable[[NoRoomError], None] | None,
) -> Lease:
    if len(environment.slice_links(host.environ)) >= vgpu_shim.MAX_NESTING:
        raise VgpuError(f"slices nest at most {vgpu_shim.MAX_NESTING} deep", "start from an outer one")
    request = _sized_for_job(request, host)

    meter = OutsideMeter(host)
    holders: list[Entry] = []

    def offer(live: Sequence[Entry], claims: Sequence[Entry]) -> Offer:
        return make_offer(host, [*live, *claims], request, description, os.geteuid(), meter)

    def take(change: Transaction, offered: Offer) -> Lease:
        nonlocal holders
        slice_id, holders = add(change, offered.record, os.geteuid())
        return Lease(host, change, slice_id, *offered)

    host.require_gpus()
    deadline = time.monotonic() + wait_seconds
    priority = _priority(description, host)
    wish = queue.Wish(_free_name(description, (), os.geteuid()), request.summary, priority)
    while True:
        lease = when_there_is_room(host, offer, take, wait_seconds, on_wait, wish)
        try:
            await_cus(host, Entry(lease.id, os.geteuid(), lease.record), holders)
            return lease
        except BaseException as error:
            lease.release(processes_may_remain=False)
            if not isinstance(error, NoRoomError) or (wait_seconds := deadline - time.monotonic()) <= 0:
                raise


def add(change: Transaction, content: Record, uid: int) -> tuple[str, list[Entry]]:
    """Returns the slice's id, and the slices of a shared pool that have yet to let go of its CUs."""
    entry = Entry(change.add(content, uid), uid, content, content.allocations)
    if any(one.borrowed_bytes for other in change.live for one in other.allocations):
        entry = change.reread(entry)  # with what borrowers hold of it
    settle.settle(change, [entry])
    return entry.id, settle.holders_of(change.live, entry, content.allocations)


def await_cus(host: Host, entry: Entry, holders: Sequence[Entry]) -> None:
    """Raises NoRoomError if the holders keep the new slice's CUs."""
    allocations = entry.record.allocations if entry.record else ()
    if left := settle.wait_until_none(
        host, holders, lambda some: settle.holders_of(some, entry, allocations)
    ):
        raise settle.still_held(left)


def make_offer(
    host: Host,
    live: Sequence[Entry],
    request: Request,
    description: Description,
    uid: int,
    meter: OutsideMeter | None = None,
    is_standing: bool = False,
    instead_of: Entry | None = None,
) -> Offer:
    """`instead_of` is one of `live`, whose name and room count as free."""
    outer, policy = host.outer_limits(), host.policy()
    measure = functools.partial((meter or OutsideMeter(host)).measure, live, policy)
    live = [entry for entry in live if entry is not instead_of]
    name = _free_name(description, live, uid)
    parent = outer.parent(live)
    bookings = bookings_of(live, parent)
    choice = host.choice()
    if outer.is_slice and request.is_elastic:
        raise elastic.nested_error()
    asked, limits = request, description.time_limits
    if not outer.is_slice:
        request = elastic.with_admins_defaults(request, uid, policy)
    # The admin's rules on time are not meant for the standing slices that the admin makes.
    if not outer.is_slice and not (is_standing and os.geteuid() == 0):
        limits = time_limits.with_defaults(limits, caps := policy.caps_for(uid))
        time_limits.check_maxima(limits, caps, uid)
    request, bounds = choice.narrow(request, host.gpus(), outer.bounds)

    def place_on(gpus: Sequence[Gpu]) -> list[Allocation]:
        def place_beside(others: Sequence[Booking]) -> list[Allocation]:
            return place(request, gpus, others, policy, uid=uid, bounds=bounds, measure_outside=measure)

        return _place_gently(host, live, parent, place_beside)

    reachable = [gpu for gpu in host.gpus() if not policy.excludes(gpu) and (not bounds or gpu.id in bounds)]
    allocations, silence_warnings = _avoiding_silent_gpus(host, request, reachable, place_on)
    allocations = choice.in_order(request, allocations)
    for position, one in enumerate(allocations):
        check_ceilings(asked, one)
        if bound := (outer.bounds or {}).get(one.gpu.id):
            allocations[position] = one._replace(cap_bytes=bound.memory_bytes, cap_cu_mask=bound.cu_mask)
    content = elastic.with_lending(
        new_record(name, record.RUN, uid, allocations, policy), request.lend
    )._replace(
        labels=description.labels,
        priority=_priority(description, host),
        oversubscribe=environment.inherited_oversubscribe(host.environ),
        parent=parent,
        report_cus=description.report_cus,
        is_locked=description.is_locked,
    )
    content = time_limits.with_time_limits(content, limits)
    warnings = [
        *request.notes,
        *choice.warnings,
        *silence_warnings,
        *placement_warnings(allocations, bookings),
    ]
    warnings += elastic.pool_warnings(asked, allocations[0], policy)
    warnings += elastic.warnings(host, content, uid, policy)
    if not outer.is_slice:
        warnings += elastic.recall_warnings(allocations, bookings, policy)
    if takes_what_is_left(request) and not outer.is_slice:
        warnings += outside_warnings(allocations, bookings, policy, measure)
    if request.names_cus and (pooled := _pooled_ancestor(live, parent, allocations)):
        warnings.append(
            f"its CUs are not its own: slice {pooled.name!r} shares them (give that one {option('cores')})"
        )
    if request.memory is None:
        warnings += environment.ignored_limit_warnings(host.environ)
    warnings += [
        f"cannot read what slice {entry.name!r} books (ask {user_name(entry.uid)} to make it readable)"
        for entry in live
        if entry.is_held and entry.grant_inode is None and entry.record is None
    ]
    return Offer(content, warnings)


def new_record(name: str, kind: str, uid: int, allocations: Sequence[Allocation], policy: Policy) -> Record:
    return with_allocations(Record(name, kind, user_name(uid), time.time(), ()), allocations, policy)


def with_allocations(content: Record, allocations: Sequence[Allocation], policy: Policy) -> Record:
    """The record for a new grant: the variables and the overdraft follow from the allocations."""
    return content._replace(
        allocations=tuple(allocations),
        variables=environment.grant_variables(allocations),
        overdraft_bytes=policy.overdraft_bytes(allocations),
    )


def placement_warnings(allocations: Sequence[Allocation], bookings: Sequence[Booking]) -> list[str]:
    """One line for each surprise in store for a new slice. `bookings` are the other slices'."""
    by_gpu = bookings_by_gpu(bookings)
    crowds = (crowding_warning(one.gpu, [*by_gpu[one.gpu.id], Booking("", one)]) for one in allocations)
    pauses = (
        f"the slices on GPU {one.gpu.index} have all its CUs and do not lend them, so best-effort work waits"
        " there (run vgpu resize NAME --lend cores for them)"
        for one in allocations
        if one.is_best_effort and not has_cus_to_lend(one.gpu, by_gpu[one.gpu.id])
    )
    return [*filter(None, crowds), *pauses]


def outside_warnings(
    allocations: Sequence[Allocation], bookings: Sequence[Booking], policy: Policy, measure: MeasureOutside
) -> Iterator[str]:
    """For each GPU on which programs outside any slice leave no more than the allocation."""
    measured = measure([one.gpu for one in allocations])
    for one in (one for one in allocations if one.gpu.id in measured):
        room = find_room(one.gpu, bookings, policy, outside=measured[one.gpu.id])
        if room.lost_bytes and one.memory_bytes >= room.free_bytes:
            yield f"the slice gets only {format_size(room.free_bytes)} of GPU {one.gpu.index}: {room.outside}"


def _avoiding_silent_gpus(
    host: Host,
    request: Request,
    reachable: Sequence[Gpu],
    place_on: Callable[[Sequence[Gpu]], list[Allocation]],
) -> tuple[list[Allocation], list[str]]:
    """Only the chosen cards are asked at first. One that is named, or is needed, is used with a warning."""
    allocations = place_on(host.gpus())
    silent = [one.gpu for one in allocations if is_silent(host.sysroot, one.gpu)]
    if silent and not request.gpu_selectors:
        answering = [gpu for gpu in reachable if not is_silent(host.sysroot, gpu)]
        if len(answering) >= request.gpu_count:
            return place_on(answering), []
    return allocations, [f"GPU {gpu.index} {SILENCE} (see vgpu doctor)" for gpu in silent]


def _place_gently(
    host: Host,
    live: Sequence[Entry],
    parent: str | None,
    place_beside: Callable[[Sequence[Booking]], list[Allocation]],
) -> list[Allocation]:
    """Where it disturbs nobody; else where a shared pool shrinks; else where borrowers are ended."""
    unrecalled = [entry._replace(can_be_recalled=False) if entry.can_be_recalled else entry for entry in live]
    tried = bookings_of(unrecalled, parent)
    try:
        return place_beside(tried)
    except NoRoomError as error:
        refusal = error
    for entries in (unrecalled, live):
        if refusal.waiting_helps and (bookings := settle.yielding_bookings(host, entries, parent)) != tried:
            try:
                return place_beside(tried := bookings)
            except NoRoomError as error:
                refusal = error
    raise refusal


def _sized_for_job(request: Request, host: Host) -> Request:
    """It may ask Slurm's controller, so it must run outside the registry's lock."""
    if not slurm.has_shards_of_unknown_size(host.environ):
        return request
    from vgpu.slices.slurm_shards import sized_by_shards

    return sized_by_shards(request, host)


def _pooled_ancestor(
    live: Sequence[Entry], parent: str | None, allocations: Sequence[Allocation]
) -> Entry | None:
    """The enclosing slice, if any, that has these allocations' CUs from a shared pool, or only on loan."""
    by_id, gpus = {entry.id: entry for entry in live}, {allocation.gpu.id for allocation in allocations}
    while (outer := by_id.pop(parent or "", None)) and outer.record:
        here = [one for one in outer.record.allocations if one.gpu.id in gpus]
        if any(one.is_best_effort or not one.exclusive for one in here):
            return outer
        parent = outer.parent
    return None


def _free_name(description: Description, live: Sequence[Entry], uid: int) -> str:
    if any(entry.name == description.name and entry.uid == uid for entry in live):
        problem = f"{user_name(uid)} already has a slice named {description.name!r}"
        raise VgpuError(problem, "choose another name")
    if description.name is not None:
        return description.name
    taken = {entry.name for entry in live}
    stem = f"{record.name_like(os.path.basename(description.command))[:24]}-{os.getpid()}"
    candidates = (stem if count == 1 else f"{stem}-{count}" for count in range(1, len(taken) + 2))
    return next(name for name in candidates if name not in taken)
