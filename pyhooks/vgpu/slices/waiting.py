"""Booking as soon as there is room. docs/registry.md gives the rules, and registry/queue.py the tickets."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Sequence

from vgpu.errors import NoRoomError, VgpuError
from vgpu.placement.admin_file import AdminFileError
from vgpu.placement.quotas import OverCapError
from vgpu.registry import queue
from vgpu.registry.entry import Entry
from vgpu.registry.locations import LockedError, StateError, state_errors
from vgpu.registry.record import Record
from vgpu.registry.transaction import Transaction
from vgpu.slices.host import Host
from vgpu_shim.tuples import TYPE_CHECKING

if TYPE_CHECKING:
    from typing import TypeVar

    from vgpu.slices.book import Offer

    _T = TypeVar("_T")

# Short, so that a waiter shows that it is alive between its tries for the lock.
_LOCK_TRY_SECONDS = queue.SILENCE_SECONDS / 4


def when_there_is_room(
    host: Host,
    offer: Callable[[Sequence[Entry], Sequence[Entry]], Offer],
    take: Callable[[Transaction, Offer], _T],
    wait_seconds: float = 0,
    on_wait: Callable[[NoRoomError], None] | None = None,
    wish: queue.Wish | None = None,
) -> _T:
    """`offer` gets the live slices and the waiters' claims, and raises NoRoomError or says what to `take`."""
    registry = host.registry
    if not wait_seconds:
        with host.transaction() as change:
            return take(change, offer(change.live, queue.read_claims(registry.folder, host.gpus())))

    arrived_at, before, claimed_beside = time.monotonic(), None, None
    deadline = arrived_at + wait_seconds
    with state_errors(registry.folder), contextlib.closing(queue.Ticket(registry.state, wish)) as ticket:
        while True:
            is_last_try, is_woken = time.monotonic() >= deadline, ticket.begin_try()
            if ticket.is_cancelled:
                raise VgpuError("vgpu kill cancelled the request while it waited")
            try:
                # Without the lock, so that a waiter for which there is no room can hold up nobody.
                live, policy = registry.live_entries(), host.policy()
                claims = queue.read_claims(registry.folder, host.gpus(), before=ticket.name)
                offer(live, claims)
                ticket.wait_for_turn(deadline)
                with host.transaction(_LOCK_TRY_SECONDS) as change:
                    if ticket.is_cancelled or (time.monotonic() < deadline and not ticket.has_turn()):
                        continue
                    claims = queue.read_claims(registry.folder, host.gpus(), before=ticket.name)
                    taken = take(change, offered := offer(change.live, claims))
                ticket.note_booked(offered.record)
                if before is not None and not is_woken:
                    queue.wake_all(registry.folder)  # room came free unannounced, and some may be left
                return taken
            except LockedError as error:
                if is_last_try:
                    raise LockedError(
                        f"after {wait_seconds:g} s, {registry.folder} is locked", error.hint
                    ) from None
                continue
            except (AdminFileError, StateError):
                # A file that is being edited, or a full disk, must not cost a waiter its place.
                if is_last_try or before is None:
                    raise
                time.sleep(_LOCK_TRY_SECONDS)
                continue
            except NoRoomError as error:
                refusal = error
            if not refusal.waiting_helps:
                raise refusal
            if is_last_try:
                problem = f"after {wait_seconds:g} s, still {refusal.problem}"
                raise NoRoomError(problem, refusal.hint, waiting_helps=True)

            booked = [(entry.id, entry.allocations) for entry in [*live, *claims]]
            if before is None:
                if on_wait is not None:
                    on_wait(refusal)
            elif not is_woken and (policy != before[0] or any(one not in booked for one in before[1])):
                queue.wake_all(registry.folder)  # room came free unannounced, and may suit another waiter
            before = policy, booked

            claim_in_seconds = arrived_at + policy.overtake_seconds - time.monotonic()
            # Only these can keep a claimed room from ever coming free.
            lasting = policy, [(entry.id, entry.allocations) for entry in live if entry.is_standing]
            if isinstance(refusal, OverCapError):
                ticket.set_claim(None)  # keeping room from others would not help
            elif claim_in_seconds <= 0 and not (ticket.claimed and lasting == claimed_beside):
                with contextlib.suppress(AdminFileError):
                    ticket.set_claim(_room_to_claim(offer, live, claims))
                    claimed_beside = lasting
            ticket.sleep(is_woken, deadline - time.monotonic(), claim_in_seconds)


def _room_to_claim(
    offer: Callable[[Sequence[Entry], Sequence[Entry]], Offer], live: Sequence[Entry], claims: Sequence[Entry]
) -> Record | None:
    """The room that comes free when the fewest of the youngest slices end, which have passed this waiter.

    None if standing slices leave no such room, or if earlier waiters have a claim on each GPU that would do.
    """
    whole_gpus = [
        claim._replace(
            allocations=tuple(
                one._replace(memory_bytes=one.gpu.memory_bytes or 0) for one in claim.allocations
            )
        )
        for claim in claims
    ]
    running = [entry for entry in live if entry.record and not entry.is_standing]
    running.sort(key=lambda entry: entry.record.created_at if entry.record else 0, reverse=True)

    def room_after(count: int) -> Record | None:
        ended = {entry.id for entry in running[:count]}
        left = [entry._replace(allocations=()) if entry.id in ended else entry for entry in live]
        with contextlib.suppress(NoRoomError):
            return offer(left, whole_gpus).record
        return None

    if room_after(len(running)) is None:
        return None
    return next(filter(None, map(room_after, range(len(running) + 1))))
