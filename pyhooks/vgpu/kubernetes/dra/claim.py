"""What the scheduler gave a ResourceClaim on this node."""

from __future__ import annotations

import json
import zlib
from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple

from vgpu.errors import VgpuError
from vgpu.kubernetes.dra.devices import CUS, DRIVER, MEMORY, Amounts
from vgpu.request.resources import parse_quantity


class Result(NamedTuple):
    """One device for one request."""

    request: str
    device: str
    consumed: Amounts | None
    """None where the cluster does not share devices, so that the claim has all of this one."""
    share_id: str | None = None
    is_admin: bool = False


class Claim(NamedTuple):
    namespace: str
    name: str
    uid: str
    results: tuple[Result, ...]
    parameters: tuple[object, ...]
    """Unchecked. The class's come first, so that the claim's override them."""
    document: Mapping[str, Any]
    """As much of the object as it takes to read all this again."""

    def __str__(self) -> str:
        return f"{self.namespace}/{self.name}"

    @property
    def devices(self) -> list[str]:
        return list(dict.fromkeys(result.device for result in self.results))

    @property
    def is_admin(self) -> bool:
        """Such a claim is for monitoring: it reaches its GPUs with no limit, and books nothing."""
        return all(result.is_admin for result in self.results)

    @property
    def fingerprint(self) -> str:
        """A claim that is allocated a second time keeps its uid."""
        return f"{zlib.crc32(json.dumps([self.results, self.parameters], sort_keys=True).encode()):08x}"


def read_claim(document: Mapping[str, Any], node: str) -> Claim:
    metadata = {key: document["metadata"][key] for key in ("namespace", "name", "uid")}
    devices = (document.get("status") or {}).get("allocation", {}).get("devices", {})
    ours = [one for one in devices.get("results") or () if (one["driver"], one["pool"]) == (DRIVER, node)]
    return Claim(
        **metadata,
        results=tuple(map(_read_result, ours)),
        parameters=parameters_for([one["request"] for one in ours], devices.get("config") or ()),
        document={"metadata": metadata, "status": {"allocation": {"devices": devices}}},
    )


def parameters_for(requests: Collection[str], config: Iterable[Mapping[str, Any]]) -> tuple[object, ...]:
    """Ours, of a `config` list. An entry may name requests, or alternatives as REQUEST/ALTERNATIVE."""
    names = {*requests, *(request.partition("/")[0] for request in requests)}
    return tuple(
        entry["opaque"].get("parameters")
        for entry in config
        if entry.get("opaque", {}).get("driver") == DRIVER
        and (not entry.get("requests") or names.intersection(entry["requests"]))
    )


def _read_result(result: Mapping[str, Any]) -> Result:
    consumed = None
    if stated := result.get("consumedCapacity"):
        memory_bytes, cus = parse_quantity(stated.get(MEMORY)), parse_quantity(stated.get(CUS))
        if not memory_bytes or not cus:
            problem = f"request {result['request']} was allocated {json.dumps(stated)}, which is no slice"
            raise VgpuError(problem, "make the claim again")
        consumed = Amounts(memory_bytes, cus)
    request = result["request"].partition("/")[0]  # a container cannot name an alternative
    return Result(request, result["device"], consumed, result.get("shareID"), bool(result.get("adminAccess")))
