"""From a request to a booked slice, under the registry's lock."""

import os
import time
from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import NamedTuple, TypeVar

import vgpu_shim
from vgpu.base import files as folders
from vgpu.base.users import user_name
from vgpu.errors import NoRoomError, VgpuError
from vgpu.placement.place import GpuGrant, place
from vgpu.registry import folder as entries
from vgpu.registry import record
from vgpu.registry.folder import Entry
from vgpu.registry.queue import POLL_SECONDS, Ticket
from vgpu.registry.record import Record, RecordGpu
from vgpu.request.parse import Request
from vgpu.slices.environment import exported_variables, placement_warnings
from vgpu.slices.lease import QUEUES_VARIABLE, Lease
from vgpu.slices.outer_limits import Enclosure, ignored_limit, slice_links
from vgpu.slices.site import Site

_T = TypeVar("_T")


class Description(NamedTuple):
    """What a user says of a slice besides its size."""

    name: str | None = None
    labels: Mapping[str, str] = MappingProxyType({})
    priority: vgpu_shim.Priority | None = None
    command: str = "slice"
    """A slice with no name is named after it."""


class Offer(NamedTuple):
    """What a request would get now."""

    record: Record
    grants: list[GpuGrant]
    warnings: list[str]


def describe(
    name: str | None, labels: Sequence[str] | Mapping[str, str], priority: str | None, command: str = "slice"
) -> Description:
    checked = None if name is None else record.check_name(name)
    return Description(checked, record.parse_labels(labels), record.parse_priority(priority), command)


def preview(site: Site, request: Request, description: Description) -> Offer:
    """Books nothing, and writes nothing."""
    return make_offer(
        site, site.enclosure(), site.registry.live_entries(), request, description, os.geteuid()
    )


def book(
    site: Site,
    request: Request,
    description: Description,
    wait_seconds: float = 0,
    on_wait: Callable[[NoRoomError], None] | None = None,
) -> Lease:
    """A slice that lives as long as the lease or any process started in it."""
    if len(slice_links(site.environ)) >= vgpu_shim.MAX_NESTING:
        raise VgpuError(f"slices nest at most {vgpu_shim.MAX_NESTING} deep", "start from an outer one")

    def offer(live: Sequence[Entry]) -> Offer:
        return make_offer(site, site.enclosure(), live, request, description, os.geteuid())

    def take(offered: Offer) -> Lease:
        slice_id = entries.new_id(offered.record.name)
        try:
            write_folder(site, slice_id, offered.record, os.geteuid())
            lease = Lease(site.registry, slice_id, offered.record, offered.grants)
        except BaseException:
            folders.remove_tree(str(site.registry.folder / slice_id))
            raise
        lease.warnings = offered.warnings
        return lease

    site.require_gpus()
    return when_there_is_room(site, offer, take, wait_seconds, on_wait)


def when_there_is_room(
    site: Site,
    offer: Callable[[Sequence[Entry]], _T],
    take: Callable[[_T], Lease],
    wait_seconds: float,
    on_wait: Callable[[NoRoomError], None] | None,
) -> Lease:
    """`offer` raises NoRoomError or returns what to `take`. Both run under one hold of the lock."""
    deadline = time.monotonic() + wait_seconds
    ticket, refusal, has_waited = None, None, False
    try:
        while True:
            with site.registry.locked() as live:
                is_last_try = time.monotonic() >= deadline
                # Also where there is room at once, since an earlier waiter may not have seen it yet.
                ticket = ticket or (Ticket(site.registry.folder) if wait_seconds else None)
                try:
                    offered = offer(live)
                except NoRoomError as error:
                    if not error.waiting_helps or ticket is None:
                        raise
                    if is_last_try:
                        problem = f"after {wait_seconds:g} s, still {error.problem}"
                        raise NoRoomError(problem, error.hint, waiting_helps=True) from None
                    refusal, has_waited = None if has_waited else error, True
                    ticket.found_no_room()
                else:
                    if ticket is None or is_last_try or ticket.is_next():
                        return take(offered)
            if refusal is not None and on_wait is not None:
                on_wait(refusal)
            refusal = None
            time.sleep(max(0, min(POLL_SECONDS, deadline - time.monotonic())))
    finally:
        if ticket is not None:
            ticket.discard()


def make_offer(
    site: Site,
    enclosure: Enclosure,
    live: Sequence[Entry],
    request: Request,
    description: Description,
    uid: int,
) -> Offer:
    name = _free_name(description, live)
    parent = enclosure.parent(live)
    bookings = site.registry.bookings(live, site.gpus(), parent)
    grants = place(request, site.gpus(), bookings, site.policy(), uid=uid, bounds=enclosure.bounds)
    caps = {gpu: bound.memory_bytes for gpu, bound in (enclosure.bounds or {}).items()}
    content = Record(
        name=name,
        kind=record.RUN,
        owner=user_name(uid),
        created_at=time.time(),
        gpus=tuple(share_of(grant)._replace(cap_bytes=caps.get(grant.gpu.id)) for grant in grants),
        labels=description.labels,
        variables=grant_variables(grants),
        priority=description.priority or _inherited_priority(site.environ),
        oversubscribe=site.environ.get("HIP_OVERSUBSCRIBE", "").strip().lower() in ("1", "true", "yes", "on"),
        parent=parent,
    )
    warnings = [*request.notes, *placement_warnings(grants, bookings, site.environ)]
    if request.names_cus and (outer := _pooled_ancestor(live, parent, grants)):
        warnings.append(f"its CUs are not its own: slice {outer.name!r} shares them (give that one --cores)")
    if request.memory is None and (limit := ignored_limit(site.environ)):
        warnings.append(f"ignoring {limit} (set the limit with --memory)")
    return Offer(content, grants, warnings)


def _pooled_ancestor(live: Sequence[Entry], parent: str | None, grants: Sequence[GpuGrant]) -> Entry | None:
    """The enclosing slice, if any, that took these grants' CUs from a shared pool."""
    by_id, gpus = {entry.id: entry for entry in live}, {grant.gpu.id for grant in grants}
    while (outer := by_id.pop(parent or "", None)) and outer.record:
        if any(share.shared and share.id in gpus for share in outer.record.gpus):
            return outer
        parent = outer.parent
    return None


def share_of(grant: GpuGrant) -> RecordGpu:
    size_bytes = grant.memory_bytes
    return RecordGpu(
        grant.gpu.id, grant.gpu.gpu_id or 0, size_bytes, grant.cu_mask, not grant.exclusive, size_bytes
    )


def grant_variables(grants: Sequence[GpuGrant]) -> dict[str, str]:
    """The variables that spell the grant. The queue count is only a default, and each caller's own."""
    variables = exported_variables(grants, {})
    variables.pop(QUEUES_VARIABLE, None)
    return variables


def write_folder(site: Site, slice_id: str, content: Record, uid: int) -> None:
    if not all(share.gpu_id for share in content.gpus):
        raise VgpuError(
            f"the topology under {site.sysroot} has no gpu_id files", "use --dry-run or --simulate"
        )
    with (
        folders.closing(folders.open_folder(site.registry.folder)) as registry,
        folders.closing(entries.make_folder(slice_id, registry, uid)) as folder,
    ):
        entries.write_record(folder, content)
        entries.write_grant(folder, content, site.gpus())
        entries.link_shim(folder)


def find_entry(live: Sequence[Entry], name: str) -> Entry:
    """Where stores that could not see each other have the same name, the caller's own slice is meant."""
    named = sorted(
        (entry for entry in live if entry.name == name), key=lambda entry: entry.uid != os.geteuid()
    )
    if named:
        return named[0]
    names = sorted(entry.name for entry in live)
    there = f"there are: {', '.join(names[:10])}{', ...' * (len(names) > 10)}" if names else "there are none"
    raise VgpuError(f"there is no slice named {name[:80]!r}", there)


def check_ours(entry: Entry, action: str) -> None:
    if not entry.is_ours_to_change:
        owner = user_name(entry.uid)
        raise VgpuError(
            f"cannot {action} slice {entry.name!r}: it belongs to {owner}", f"ask {owner} or root"
        )


def current_record(entry: Entry, action: str) -> Record:
    """The record, where this version may rewrite it."""
    if entry.record is None:
        raise VgpuError(
            f"cannot {action} slice {entry.name!r}: its record is damaged", "make the slice again"
        )
    if entry.record.version != record.VERSION:
        raise VgpuError(f"cannot {action} slice {entry.name!r}: a newer vgpu made it", "use that version")
    return entry.record


def _inherited_priority(environ: Mapping[str, str]) -> vgpu_shim.Priority | None:
    """Inside a slice only the grant counts, so HAMi's variable is carried into it."""
    number = environ.get("AMD_TASK_PRIORITY", "").strip()
    if not (number.isascii() and number.isdigit()):
        return None
    return "low" if number.strip("0") else "high"


def _free_name(description: Description, live: Sequence[Entry]) -> str:
    taken = {entry.name: entry for entry in live}
    if description.name in taken:
        owner = user_name(taken[description.name].uid)
        raise VgpuError(f"{owner} already has a slice named {description.name!r}", "choose another name")
    if description.name is not None:
        return description.name
    stem = f"{record.name_like(os.path.basename(description.command))[:24]}-{os.getpid()}"
    candidates = (stem if count == 1 else f"{stem}-{count}" for count in range(1, len(taken) + 2))
    return next(name for name in candidates if name not in taken)
