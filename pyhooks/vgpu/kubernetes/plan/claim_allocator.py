"""Allocate claims on paper, as kube-scheduler and the DRA driver would."""

from __future__ import annotations

import itertools
import os
from collections.abc import Hashable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from vgpu.base.units import format_count, format_size
from vgpu.errors import NoRoomError
from vgpu.hardware.topology import Gpu
from vgpu.kubernetes.dra import devices
from vgpu.kubernetes.dra.claim import Result, parameters_for
from vgpu.kubernetes.dra.devices import CUS, MEMORY, Amounts
from vgpu.kubernetes.dra.placing import place_results, terms_of, totals
from vgpu.kubernetes.elastic import Bounds
from vgpu.kubernetes.plan.claim_specs import ClaimSpec, DeviceRequest
from vgpu.placement.allocation import Allocation, Booking
from vgpu.placement.policy import Policy
from vgpu.placement.room import find_room

_MOST_TRIES = 20_000
_DEVICES_SHOWN = 3

_Picks = tuple[tuple[DeviceRequest, Result], ...]


class Granted(NamedTuple):
    first_user: str
    results: Sequence[Result]
    allocations: Sequence[Allocation]

    def seen_through(self, requests: frozenset[str]) -> list[Allocation]:
        """What a container gets that names these requests. None of them is all."""
        seen = {result.device for result in self.results if not requests or result.request in requests}
        return [one for one in self.allocations if devices.device_name(one.gpu) in seen]


Grants = dict[Hashable, Granted]


class Allocator:
    def __init__(self, gpus: Sequence[Gpu], policy: Policy, sysroot: Path = Path(os.devnull)) -> None:
        self._gpus = {devices.device_name(gpu): gpu for gpu in gpus if not policy.excludes(gpu)}
        self._policy = policy
        self._sysroot = sysroot

    def allocate(self, spec: ClaimSpec, user: str, bookings: Sequence[Booking], grants: Grants) -> Granted:
        """Raises NoRoomError where the scheduler would wait, and VgpuError where the driver would refuse."""
        free = self._free(bookings, grants)
        attributes = {
            name: devices.attributes(gpu, self._sysroot)
            for name, gpu in self._gpus.items()
            if spec.constraints
        }
        search = _Search(spec, self._gpus, self._policy, free, attributes)
        picks = next(search.complete(()), None)
        if picks is None:
            raise NoRoomError(search.explain())
        config = [*(entry for request, _ in picks for entry in request.class_config), *spec.config]
        results = [result for _, result in picks]
        card_bytes = max(self._policy.bookable_bytes(self._gpus[result.device]) for result in results)
        parameters = parameters_for([request.name for request, _ in picks], config)
        terms = terms_of(parameters, Bounds(max_priority="high"), card_bytes)
        return Granted(user, results, place_results(results, terms, self._gpus, bookings, self._policy))

    def _free(self, bookings: Sequence[Booking], grants: Grants) -> dict[str, Amounts]:
        free = {
            name: devices.obtainable(find_room(gpu, bookings, self._policy), self._policy)
            for name, gpu in self._gpus.items()
        }
        # The scheduler counts the CUs of a best-effort claim, although its slice has none.
        for granted in (one for one in grants.values() if one.allocations[0].is_best_effort):
            for name, amounts in totals(granted.results, self._gpus, self._policy).items():
                free[name] = free[name].plus(Amounts(0, -amounts.cus))
        return free


class _Search:
    """As the scheduler's: requests, alternatives and devices in their order, and back where one fails."""

    def __init__(
        self,
        spec: ClaimSpec,
        gpus: dict[str, Gpu],
        policy: Policy,
        free: dict[str, Amounts],
        attributes: dict[str, dict[str, str | int]],
    ) -> None:
        self._spec, self._gpus, self._policy = spec, gpus, policy
        self._free, self._attributes = free, attributes
        self._tries = itertools.count()

    def complete(self, picks: _Picks, position: int = 0) -> Iterator[_Picks]:
        """The ways to serve the requests from `position` on."""
        if position == len(self._spec.requests):
            yield picks
            return
        for request in self._spec.requests[position]:
            for more in self._serve(
                request, picks, list(self._gpus), request.devices or len(self._gpus) or 1
            ):
                yield from self.complete(more, position + 1)

    def explain(self) -> str:
        wanted = " and ".join(_describe(choices[-1]) for choices in self._spec.requests)
        closest = sorted(self._free, key=lambda name: self._free[name], reverse=True)[:_DEVICES_SHOWN]
        has = "; ".join(
            f"GPU {self._gpus[name].index} has {format_size(memory_bytes)} and {max(0, cus)} CUs free"
            for name in closest
            for memory_bytes, cus in [self._free[name]]
        )
        bound = ", within its constraints" if self._spec.constraints else ""
        return f"{self._spec.name} asks for {wanted}{bound}: {has or 'no GPU is offered'}"

    def _serve(self, request: DeviceRequest, picks: _Picks, names: list[str], left: int) -> Iterator[_Picks]:
        if not left:
            yield picks
            return
        is_all = request.devices is None
        for at, name in enumerate(names[:1] if is_all else names):
            if next(self._tries) > _MOST_TRIES:
                raise NoRoomError(f"gave up after {_MOST_TRIES:,} tries: {self.explain()}")
            consumed = devices.consumed_by(request.memory_bytes, request.cus, self._gpus[name], self._policy)
            more = (*picks, (request, Result(request.name.partition("/")[0], name, consumed)))
            if self._allows(more):
                # One GPU may serve several shares of a request.
                yield from self._serve(request, more, names[at + is_all :], left - 1)

    def _allows(self, picks: _Picks) -> bool:
        request, last = picks[-1]
        same = [result for _, result in picks if result.device == last.device]
        if not totals(same, self._gpus, self._policy)[last.device].fits_in(self._free[last.device]):
            return False
        for rule in (rule for rule in self._spec.constraints if rule.binds(request)):
            values = [self._attributes[one.device].get(rule.attribute) for r, one in picks if rule.binds(r)]
            if None in values or len(set(values)) != (len(values) if rule.is_distinct else 1):
                return False
        return True


def _describe(request: DeviceRequest) -> str:
    memory = f"all the {MEMORY}" if request.memory_bytes is None else format_size(request.memory_bytes)
    cus = f"all the {CUS}" if request.cus is None else format_count(request.cus, "CU")
    times = {None: " of every GPU", 1: ""}.get(request.devices, f", {request.devices} times")
    return f"{memory} with {cus}{times}"
