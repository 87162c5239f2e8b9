"""What one container of a manifest asks for, or what is wrong with it."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

from vgpu.base.text import did_you_mean
from vgpu.kubernetes.plan.kinds import is_placeholder, table_at
from vgpu.kubernetes.pods import Slots
from vgpu.request.parse import Request, parse_request
from vgpu.request.resources import RESOURCES, is_amd_resource, is_gpu_resource, parse_quantity, read_resources
from vgpu.request.values import RequestError, bad_value, show

NOT_AMD = "is not an AMD resource"

_OTHER_DEVICES = ("amd.com/nic", "amd.com/vnic")


class Reader(NamedTuple):
    sizes: Collection[str]  # the resources that are fixed slices
    is_stock: bool = False  # nothing else is offered
    policy: str | None = None
    align: str | None = None

    def read(self, container: dict[str, Any]) -> Request | Slots | None:
        """None if it asks for no GPU."""
        limits = self._limits(container)
        # Charts often write 0 for the sizes that are not wanted.
        limits = {name: n for name, n in limits.items() if name not in self.sizes or parse_quantity(n) != 0}
        if any(map(is_placeholder, limits.values())):
            return None
        if self.is_stock or limits.keys() & self.sizes:
            return self._slots(limits)
        for name in limits:
            if name not in RESOURCES:
                meant = did_you_mean(name, [*RESOURCES, *self.sizes], 0.87)
                fix = meant or f"choose from {', '.join(RESOURCES)}, or give the --layouts that have it"
                raise RequestError(f"unknown resource {show(name)}", fix)
        if limits and read_resources(limits).gpu_count != 0:
            return parse_request(limits=limits, policy=self.policy, align=self.align)
        return None

    def why_passed_over(self, container: dict[str, Any]) -> str | None:
        """For a container that `read` found to ask for nothing, but that seems to want a GPU."""
        for key, value in table_at(container, "resources", "limits").items():
            name = str(key)
            if self._is_ours(name):
                if is_placeholder(value):
                    return f"its {name} is filled in only when it runs"
            elif is_amd_resource(name):
                if name not in _OTHER_DEVICES:
                    return f"{name} is no GPU resource that vgpu knows (for a size of yours, give --layouts)"
            elif "gpu" in name.lower():
                return f"{name} {NOT_AMD}"
        return None

    def _slots(self, limits: dict[str, object]) -> Slots | None:
        counts = {}
        for name, value in limits.items():
            if (count := parse_quantity(value)) is None or not 0 <= count < 1 << 31:
                raise bad_value(name, value, "it counts whole slices", "write 1")
            if count:
                counts[name] = count
        if len(counts) > 1:
            raise RequestError(f"it asks for both {' and '.join(list(counts)[:2])}", "keep one of them")
        for name, count in counts.items():
            if name in self.sizes:
                return Slots(name, count)
            raise RequestError(f"the layouts have no {show(name)}", f"choose from {', '.join(self.sizes)}")
        return None

    def _is_ours(self, name: object) -> bool:
        return isinstance(name, str) and (name in self.sizes or is_gpu_resource(name))

    def _ours(self, table: dict[Any, Any]) -> dict[str, object]:
        return {name: value for name, value in table.items() if self._is_ours(name)}

    def _limits(self, container: dict[str, Any]) -> dict[str, object]:
        """Kubernetes takes such resources from limits, and refuses requests that differ."""
        limits = self._ours(table_at(container, "resources", "limits"))
        for name, value in self._ours(table_at(container, "resources", "requests")).items():
            if name not in limits:
                raise RequestError(
                    f"{name} is in requests but not in limits", "put it under resources.limits"
                )
            if parse_quantity(value) != parse_quantity(limits[name]):
                problem = f"{name} is {show(value)} in requests but {show(limits[name])} in limits"
                raise RequestError(problem, "Kubernetes wants them equal: keep only the limit")
        # A wrong indent or a misspelt key would otherwise read as a container that wants no GPU.
        for name in self._names_within(container, depth=3):
            if name not in limits:
                raise RequestError(f"{name} is in the wrong place", "put it under resources.limits")
        return limits

    def _names_within(self, table: object, depth: int) -> Iterator[str]:
        if isinstance(table, dict) and depth:
            yield from self._ours(table)
            for child in table.values():
                yield from self._names_within(child, depth - 1)
