"""What each GPU has for claims, beside the slices that were made on the node itself."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from vgpu.hardware.topology import Gpu
from vgpu.kubernetes.dra import booking, devices
from vgpu.kubernetes.dra.claim import Claim
from vgpu.kubernetes.dra.devices import Amounts
from vgpu.kubernetes.dra.placing import totals
from vgpu.placement.room import find_room
from vgpu.registry import record
from vgpu.registry.entry import Entry
from vgpu.slices import settle
from vgpu.slices.host import Host


class Offer(NamedTuple):
    device: dict[str, Any]
    free: Amounts
    is_idle: bool
    is_whole: bool
    """Nothing but claims is booked on it."""

    def has_as_much_as(self, other: Offer) -> bool:
        return other.free.fits_in(self.free) and self.is_idle >= other.is_idle


def make_offers(host: Host, gpus: Iterable[Gpu], claims: Iterable[Claim]) -> list[Offer]:
    """The scheduler subtracts the claims itself, so a capacity is what is free and what they consume."""
    live, policy = host.registry.live_entries(), host.policy()
    bookings, consumed = settle.yielding_bookings(host, live, None), _consumed(host, live, claims)
    offers = []
    for gpu in gpus:
        free, whole = devices.obtainable(find_room(gpu, bookings, policy), policy), devices.whole(gpu, policy)
        capacity = Amounts._make(map(min, whole, free.plus(consumed[devices.device_name(gpu)])))
        if devices.least(gpu).fits_in(capacity):
            device = devices.describe(gpu, capacity, policy, host.sysroot)
            offers.append(Offer(device, free, is_idle=free == whole, is_whole=capacity == whole))
    return offers


def emptiest_first(offers: Sequence[Offer], turn: int) -> list[Offer]:
    """The order for Kubernetes 1.34, whose scheduler wants a request to fit the first device of the list too.

    Where one GPU has the most memory free and another the most CUs, they take turns at the front.
    """
    ranked = sorted(offers, key=lambda offer: (offer.is_idle, offer.free), reverse=True)
    best = [one for at, one in enumerate(ranked) if not any(o.has_as_much_as(one) for o in ranked[:at])]
    return sorted(ranked, key=lambda offer: offer is not best[turn % len(best)])


def _consumed(host: Host, live: Sequence[Entry], claims: Iterable[Claim]) -> defaultdict[str, Amounts]:
    """By device: what the claims that have a slice were allocated, whatever their size is now."""
    consumed: defaultdict[str, Amounts] = defaultdict(Amounts)
    for claim in claims:
        if (found := booking.current_slice(claim, host, live)) and found[1].kind == record.DRA:
            amounts = totals(claim.results, booking.gpus_of(claim, host), host.policy())
            for (device, own), allocation in zip(amounts.items(), found[1].allocations, strict=True):
                # A best-effort claim leaves its CUs free, where they are counted already.
                consumed[device] = consumed[device].plus(own._replace(cus=allocation.cus))
    return consumed
