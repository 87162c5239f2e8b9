"""Making a standing slice in a way that can be repeated, as configuration tools need."""

from __future__ import annotations

import math
import os
from typing import NamedTuple

from vgpu.base.units import Share
from vgpu.errors import VgpuError
from vgpu.placement.allocation import Allocation
from vgpu.placement.place import on_present_gpus
from vgpu.registry.entry import Entry
from vgpu.registry.record import Record
from vgpu.request.parse import Request
from vgpu.slices import standing, update
from vgpu.slices.book import Description, Offer, make_offer
from vgpu.slices.host import Host
from vgpu.slices.locking import check_unlocked
from vgpu.slices.time_limits import TimeLimits


class Ensured(NamedTuple):
    offer: Offer
    is_changed: bool


def ensure(host: Host, request: Request, description: Description, user: str | int | None = None) -> Ensured:
    """Makes the slice, or changes the one of that name until it is what `standing.create` would make."""
    uid = standing.owner_of_new(host, description, user)
    live = host.registry.live_entries()
    entry = next((one for one in live if one.name == description.name and one.uid == uid), None)
    if entry is None:
        return Ensured(standing.create(host, request, description, user), is_changed=True)
    if not entry.is_standing:
        raise VgpuError(f"slice {entry.name!r} is not a standing slice", "choose another name")
    present = entry.writable_record("change")._replace(allocations=entry.allocations)
    if not request.gpu_selectors and request.gpu_count == len(entry.allocations):
        allocated = on_present_gpus(entry.allocations, host.gpus(), entry.name)
        request = request._replace(gpu_selectors=tuple(one.gpu.id for one in allocated))
    wanted = make_offer(host, live, request, description, uid, is_standing=True, instead_of=entry).record
    if os.geteuid() != 0:
        wanted = wanted._replace(is_locked=present.is_locked)
    if _comparable(wanted, request) == _comparable(present, request):
        return Ensured(Offer(present, []), is_changed=False)
    check_unlocked(entry, "change")
    _check_can_become(present, wanted, request)
    terms = update.Terms(
        wanted.priority or "normal",
        TimeLimits(*(_changed(*pair) for pair in zip(_limits(present), _limits(wanted), strict=True))),
        None if wanted.is_locked == present.is_locked else wanted.is_locked,
        wanted.labels,
    )
    allocations, warnings = update.resize(host, entry.id, _resize_request(entry, wanted, request), terms)
    return Ensured(Offer(wanted._replace(allocations=allocations), warnings), is_changed=True)


def _comparable(content: Record, request: Request) -> tuple[object, ...]:
    """Which CUs it has matters only if the request names them."""
    sizes = [
        (one.gpu.id, one.memory_bytes, _own_cus(one), *_ceilings(one), request.cu_masks and one.cu_mask)
        for one in content.allocations
    ]
    terms = content.priority, content.lends_cores, content.lends_memory, content.is_locked, content.report_cus
    return sizes, terms, _limits(content), dict(content.labels)


def _own_cus(allocation: Allocation) -> int | None:
    """None in the shared pool, and 0 for best effort."""
    return allocation.cus if allocation.exclusive else None


def _ceilings(one: Allocation) -> tuple[int, int]:
    """0 where there is nothing to borrow."""
    return one.max_memory_bytes * (one.max_memory_bytes > one.memory_bytes), one.max_cus * (
        one.max_cus > one.cus
    )


def _limits(content: Record) -> tuple[float, float]:
    return content.time_limit_seconds or math.inf, content.idle_timeout_seconds or math.inf


def _changed(present_seconds: float, wanted_seconds: float) -> float | None:
    return None if present_seconds == wanted_seconds else wanted_seconds


def _check_can_become(present: Record, wanted: Record, request: Request) -> None:
    old, new = present.allocations, wanted.allocations
    if [one.gpu.id for one in old] != [one.gpu.id for one in new]:
        what = "move to other GPUs"
    elif not _own_cus(new[0]) and _own_cus(new[0]) != _own_cus(old[0]):
        what = "become best effort" if new[0].is_best_effort else "move to the shared pool"
    elif request.cu_masks and [one.cu_mask for one in old] != [one.cu_mask for one in new]:
        what = "take another mask"
    elif present.report_cus != wanted.report_cus:
        what = "report another count of CUs"
    else:
        return
    raise VgpuError(f"slice {present.name!r} exists, and cannot {what}", "remove it first")


def _resize_request(entry: Entry, wanted: Record, request: Request) -> Request:
    """It names everything, so that what the caller left out goes back to its default."""
    old, new = entry.allocations[0], wanted.allocations[0]
    has_new_cus = _own_cus(old) != _own_cus(new)
    lend = {"cores": wanted.lends_cores, "memory": wanted.lends_memory}
    return Request(
        memory=request.memory or new.memory_bytes,
        cores=request.cores if has_new_cus else None,
        cus=new.cus if has_new_cus and not request.cores else None,
        align_stripes=request.align_stripes,
        lend=frozenset(word for word, is_lent in lend.items() if is_lent),
        max_memory=new.max_memory_bytes or None,
        max_cores=Share(new.max_cus, new.gpu.cus) if new.max_cus else None,
        drops_ceilings=True,
    )
