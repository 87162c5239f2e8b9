"""From a claim's results and parameters to a slice's allocations. `vgpu plan` does the same on paper."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence

from vgpu.errors import VgpuError
from vgpu.hardware.topology import Gpu
from vgpu.kubernetes.dra.claim import Result
from vgpu.kubernetes.dra.devices import CUS, Amounts, least, whole
from vgpu.kubernetes.elastic import Bounds, Terms, read_terms
from vgpu.placement.allocation import Allocation, Booking
from vgpu.placement.place import place
from vgpu.placement.policy import Policy
from vgpu.request.parse import Request
from vgpu.request.values import RequestError, bad_value

# Other drivers' parameters start with these, and AMD's have nothing else.
_TYPE_KEYS = ("apiVersion", "kind")


def terms_of(parameters: Iterable[object], bounds: Bounds, card_bytes: int) -> Terms:
    """A later entry overrides an earlier one, key by key. `maxMemory` is as good as `max-memory`."""
    asked: dict[str, object] = {}
    try:
        for entry in parameters:
            if not isinstance(entry, dict):
                raise bad_value("value", entry, "it must be a mapping", "write {max-cores: 100}, say")
            asked |= {_with_hyphens(str(key)): value for key, value in entry.items() if key not in _TYPE_KEYS}
        return read_terms(asked, bounds, card_bytes)
    except RequestError as error:
        raise RequestError(f"in its parameters: {error.problem}", error.hint) from error


def _with_hyphens(key: str) -> str:
    return re.sub(r"_|(?<=[a-z])(?=[A-Z])", "-", key).lower()


def totals(results: Iterable[Result], gpus: Mapping[str, Gpu], policy: Policy) -> dict[str, Amounts]:
    """By device. Several shares of one GPU merge."""
    found: dict[str, Amounts] = {}
    for result in results:
        consumed = result.consumed or whole(gpus[result.device], policy)
        found[result.device] = found.get(result.device, Amounts()).plus(consumed)
    return found


def place_results(
    results: Sequence[Result],
    terms: Terms,
    gpus: Mapping[str, Gpu],
    bookings: Sequence[Booking],
    policy: Policy,
) -> list[Allocation]:
    """The scheduler chose the GPUs and the amounts, and this chooses the CUs. `gpus` are by device name."""
    if any(result.is_admin for result in results):
        raise VgpuError("it mixes requests with and without adminAccess", "put them in two claims")
    allocations = []
    for device, amounts in totals(results, gpus, policy).items():
        gpu = gpus[device]
        if terms.best_effort and amounts.cus > least(gpu).cus * sum(r.device == device for r in results):
            problem = f"it is best effort, so it would own none of the {amounts.cus} CUs that it takes"
            raise VgpuError(problem, f'request {CUS}: "0"')
        request = Request(gpu_selectors=(gpu.id,), memory=amounts.memory_bytes, cus=amounts.cus)
        allocations += place(terms.on_request(request), [gpu], bookings, policy)
    return allocations
