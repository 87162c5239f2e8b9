"""The slice that all of a user's logins share, sized by the admin file. Root's agent books it."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

import vgpu_shim
from vgpu.base import files
from vgpu.base.units import MIB, WHOLE, Share
from vgpu.placement.quotas import LOGIN_NAME, find_allowance
from vgpu.registry import folder as slice_folder
from vgpu.registry import logins
from vgpu.registry.entry import Entry, bookings_of
from vgpu.request.parse import Request
from vgpu.slices import book
from vgpu.slices.host import Host

_UNCAPPED_MEMORY = Share(1, 16)
# The shim waits for 10 seconds in all.
_LOCK_SECONDS = 3.0


@contextlib.contextmanager
def held_login_slice(host: Host, uid: int, links: int) -> Iterator[str]:
    """Gives the id of the user's slice, which it books if need be. `links` is the open folder of logins."""
    with contextlib.ExitStack() as hold:
        with host.transaction(_LOCK_SECONDS) as change:
            slice_id, holders = logins.slice_ids(links).get(uid), list[Entry]()
            entry = next((one for one in change.live if one.id == slice_id and one.uid == uid), None)
            if entry is None:
                request, description = _request(host, change.live, uid), _description(change.live, uid)
                content = book.make_offer(host, change.live, request, description, uid).record
                slice_id, holders = book.add(change, content, uid)
                entry = Entry(slice_id, uid, content)
            # Within the transaction, so that no sweep sees the slice before it is held.
            with host.registry.opened(entry.id) as folder:
                vgpu_shim.hold(hold.enter_context(files.closing(slice_folder.open_grant(folder))))
        book.await_cus(host, entry, holders)
        files.replace_link(str(uid), links, logins.path_of(entry.id))
        yield entry.id


def _description(live: Sequence[Entry], uid: int) -> book.Description:
    is_taken = any(entry.name == LOGIN_NAME and entry.uid == uid for entry in live)
    return book.Description(None if is_taken else LOGIN_NAME, command=LOGIN_NAME)


def _request(host: Host, live: Sequence[Entry], uid: int) -> Request:
    """It names its memory, or it would take whatever is left of a card in place of its guarantee."""
    policy = host.policy()
    caps = policy.caps_for(uid)
    request = Request(gpu_count=caps.login_gpus, spread=True)
    held = [booking for booking in bookings_of(live) if booking.uid == uid]
    allowance = find_allowance(uid, held, request, policy)
    card_bytes = max(map(policy.bookable_bytes, host.require_gpus()))
    memory = _guarantee(caps.login_memory, allowance.memory_bytes, card_bytes)
    percent = caps.login_cores_percent
    if percent is None and not caps.best_effort:
        percent = min(allowance.cores_percent or 0, 100)
    return request._replace(
        memory=memory,
        cores=Share(percent) if percent and percent > 0 else None,
        # With no `max_memory` in the admin file, it may borrow up to the user's cap.
        max_memory=None if caps.max_memory else caps.memory_bytes or WHOLE,
    )


def _guarantee(named: int | Share | None, left_bytes: int | None, card_bytes: int) -> int | Share:
    """`left_bytes` is what the user's other slices leave of the cap."""
    if left_bytes is None:
        return named or _UNCAPPED_MEMORY
    named_bytes = named.of(card_bytes) if isinstance(named, Share) else named or card_bytes
    return (named or WHOLE) if named_bytes <= left_bytes else left_bytes // MIB * MIB
