"""Room under a user's cap for a slice that they book from a login.

The login's slice may have all of the cap. It then gives up unused memory for as long as the new slice lasts.
"""

from __future__ import annotations

import contextlib
import os

from vgpu.base import files
from vgpu.base.units import MIB, Share
from vgpu.errors import VgpuError
from vgpu.placement.quotas import find_allowance
from vgpu.registry import logins
from vgpu.registry.entry import Entry, bookings_of
from vgpu.request.parse import Request
from vgpu.slices import update
from vgpu.slices.host import Host

_LEAST_BYTES = 256 * MIB


def take(host: Host, request: Request) -> str | None:
    """Lowers the login's guarantee if the request needs that. Returns what `give_back` needs to undo it."""
    if needed := _needed(host, request):
        entry, taken_mib = needed
        first = entry.allocations[0]
        kept_bytes = first.memory_bytes - taken_mib * MIB
        ceiling_bytes = max(first.max_memory_bytes, first.memory_bytes)
        with contextlib.suppress(VgpuError):  # it may have ended meanwhile
            update.resize(host, entry.id, Request(memory=kept_bytes, max_memory=ceiling_bytes))
            return f"{taken_mib}M of {entry.id}"
    return None


def as_if_taken(host: Host, request: Request, live: list[Entry]) -> list[Entry]:
    """For a dry run."""
    if (needed := _needed(host, request)) is None:
        return live
    entry, taken_mib = needed
    lowered = tuple(
        one._replace(memory_bytes=one.memory_bytes - taken_mib * MIB) for one in entry.allocations
    )
    return [entry._replace(allocations=lowered) if one.id == entry.id else one for one in live]


def _needed(host: Host, request: Request) -> tuple[Entry, int] | None:
    """The login's slice and the MiB that it must give up on each GPU, if it can."""
    if request.memory is None or (entry := _own_login(host)) is None:
        return None
    if entry.record is None or entry.record.is_locked:  # only root could raise it again
        return None
    policy = host.policy()
    held = [booking for booking in bookings_of(host.registry.live_entries()) if booking.uid == entry.uid]
    if (left_bytes := find_allowance(entry.uid, held, request, policy).memory_bytes) is None:
        return None
    first, memory = entry.allocations[0], request.memory
    wanted_bytes = memory.of(policy.bookable_bytes(first.gpu)) if isinstance(memory, Share) else memory
    short_bytes = (wanted_bytes - left_bytes) * request.gpu_count
    taken_mib = -(-short_bytes // (len(entry.allocations) * MIB))  # on each of the login's GPUs, rounded up
    kept_bytes = first.memory_bytes - taken_mib * MIB
    usage = host.registry.usage(entry.id)
    used_bytes = [gpu.use.used_bytes for gpu in usage.gpus.values()] if usage else [first.memory_bytes]
    return (entry, taken_mib) if taken_mib > 0 and kept_bytes >= max([_LEAST_BYTES, *used_bytes]) else None


def give_back(host: Host, taken: str) -> None:
    """If another user has booked that room meanwhile, the login's slice stays as it is."""
    taken_mib, _, slice_id = taken.partition("M of ")
    with contextlib.suppress(VgpuError):
        if (entry := _own_login(host)) and entry.id == slice_id and taken_mib.isdecimal():
            memory_bytes = entry.allocations[0].memory_bytes + int(taken_mib) * MIB
            update.resize(host, entry.id, Request(memory=memory_bytes))


def _own_login(host: Host) -> Entry | None:
    with files.unless_absent(or_denied=True), files.closing(files.open_folder(logins.FOLDER)) as links:
        slice_id = logins.slice_ids(links).get(os.geteuid())
        entry = host.registry.entry(slice_id) if slice_id else None
        return entry if entry and entry.is_held and entry.allocations else None
    return None
