"""What the ResourceClaims and ResourceClaimTemplates of manifests ask of the DRA driver."""

from __future__ import annotations

import json
from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple

from vgpu.base.text import closest
from vgpu.kubernetes.documents import ManifestError
from vgpu.kubernetes.dra.devices import CUS, DRIVER, MEMORY, SIMDS
from vgpu.kubernetes.plan.kinds import read_count, table_at, tables_in, within
from vgpu.request.resources import parse_quantity
from vgpu.request.values import RequestError, bad_value, show
from vgpu_shim import MIN_LIMIT_BYTES

CLAIM_KINDS = {"ResourceClaim": ("spec",), "ResourceClaimTemplate": ("spec", "spec")}

_MOST_RESULTS = 32  # Kubernetes allows no more in one claim
_REQUEST_KEYS = (
    *("name", "deviceClassName", "selectors", "allocationMode"),
    *("count", "adminAccess", "tolerations", "capacity"),
)
_CONSTRAINT_KEYS = ("matchAttribute", "distinctAttribute")


class DeviceRequest(NamedTuple):
    """Amounts are for each device, and None is all of it."""

    name: str  # REQUEST, or REQUEST/ALTERNATIVE
    devices: int | None  # None is every device of the node
    memory_bytes: int | None
    cus: int | None
    class_config: tuple[dict[str, Any], ...]


class Constraint(NamedTuple):
    attribute: str
    is_distinct: bool  # else the devices must have the same value
    requests: frozenset[str]  # none is all

    def binds(self, request: DeviceRequest) -> bool:
        return not self.requests or not self.requests.isdisjoint(
            (request.name, request.name.partition("/")[0])
        )


class ClaimSpec(NamedTuple):
    name: str  # "ResourceClaimTemplate/quarter", with its namespace if it has one
    is_template: bool  # then each pod gets a claim of its own
    requests: list[list[DeviceRequest]]  # for GPUs only, each with its alternatives, the best first
    constraints: list[Constraint]
    config: list[dict[str, Any]]
    notes: list[str]
    request_names: list[str]  # also of those for other devices
    mistake: str | None = None

    @property
    def wants_gpu(self) -> bool:
        return bool(self.requests or self.mistake)


def gpu_classes(objects: Iterable[dict[str, Any]]) -> dict[str, dict[str, Any]]:
    """The specs of the DeviceClasses that select the driver, by name. The chart's is taken for granted."""
    classes: dict[str, dict[str, Any]] = {DRIVER: {}}
    for one in objects:
        if one["kind"] == "DeviceClass" and DRIVER in json.dumps(within(one, "spec").get("selectors")):
            classes[str(within(one, "metadata").get("name"))] = within(one, "spec")
    return classes


def read_claim_spec(document: dict[str, Any], name: str, classes: Mapping[str, dict[str, Any]]) -> ClaimSpec:
    """A mistake is kept for the containers that use the claim."""
    spec = ClaimSpec(name, document["kind"] != "ResourceClaim", [], [], [], [], [])
    path = (*CLAIM_KINDS[document["kind"]], "devices")
    try:
        devices = table_at(document, *path)
        if not isinstance(devices.get("requests"), list):
            raise ManifestError(f"{'.'.join(path)}.requests is no list", "check its indentation")
        _check_keys(devices, ("requests", "constraints", "config"), "devices")
        for entry in tables_in(devices["requests"]):
            spec.request_names.append(str(entry.get("name")))
            found = _alternatives(entry, is_v1=document.get("apiVersion") == "resource.k8s.io/v1")
            if ours := [one for key, table in found if (one := _read_request(key, table, classes, spec))]:
                spec.requests.append(ours)
        spec.constraints.extend(map(_read_constraint, tables_in(devices.get("constraints"))))
        spec.config.extend(_read_config(devices))
        if sum(choices[0].devices or 1 for choices in spec.requests) > _MOST_RESULTS:
            raise ManifestError(f"it asks for more than {_MOST_RESULTS} devices", "Kubernetes allows no more")
    except (ManifestError, RequestError) as error:
        return spec._replace(mistake=f"{name}: {error}")
    return spec


def _alternatives(request: dict[str, Any], is_v1: bool) -> list[tuple[str, dict[str, Any]]]:
    name = str(request.get("name", "unnamed"))
    if "exactly" not in request and "firstAvailable" not in request:
        if is_v1:
            raise ManifestError(f"request {name} has no exactly", "put its deviceClassName under exactly")
        return [(name, request)]  # as v1beta1 has it
    _check_keys(request, ("name", "exactly", "firstAvailable"), f"request {name}")
    if "exactly" in request:
        return [(name, table_at(request, "exactly"))]
    return [(f"{name}/{one.get('name')}", one) for one in tables_in(request["firstAvailable"])]


def _read_request(
    name: str, table: dict[str, Any], classes: Mapping[str, dict[str, Any]], spec: ClaimSpec
) -> DeviceRequest | None:
    """None if it takes nothing of an AMD GPU. It adds to the notes of `spec`."""
    if not table.get("deviceClassName"):
        raise ManifestError(f"request {name} has no deviceClassName", f"write {DRIVER} for an AMD GPU")
    class_name, where = str(table["deviceClassName"]), f"{spec.name}: request {name}"
    if class_name not in classes:
        if "gpu" in class_name.lower() or "amd" in class_name.lower():
            spec.notes.append(
                f"{where} is passed over: no DeviceClass here says that {class_name} is {DRIVER}"
            )
        return None
    if table.get("adminAccess") is True:
        spec.notes.append(f"{where} is passed over: with adminAccess it books nothing")
        return None
    # A wrong indent would otherwise read as a request for all of a GPU.
    _check_keys(table, _REQUEST_KEYS, f"request {name}")
    _check_keys(table_at(table, "capacity"), ("requests",), "capacity")
    _check_keys(amounts := table_at(table, "capacity", "requests"), (MEMORY, CUS, SIMDS), "capacity.requests")
    if table.get("selectors") or "attributes" in json.dumps(classes[class_name].get("selectors")):
        spec.notes.append(f"{where} is planned on any GPU: vgpu does not evaluate selectors")
    memory_bytes = _amount(amounts, MEMORY, "16Gi")
    if memory_bytes is not None and memory_bytes < MIN_LIMIT_BYTES:
        spec.notes.append(f"{where}: {MEMORY} counts bytes, so it gets the least, 16 MiB (write 16Gi, say)")
    mode, count = table.get("allocationMode", "ExactCount"), read_count(table, "count")
    if mode not in ("ExactCount", "All"):
        raise bad_value("allocationMode", mode, "there is no such mode", "write ExactCount or All")
    if not 1 <= count <= _MOST_RESULTS:
        raise bad_value("count", count, f"Kubernetes allows 1 to {_MOST_RESULTS}", "write 1")
    config = tuple(_read_config(classes[class_name]))
    return DeviceRequest(
        name, None if mode == "All" else count, memory_bytes, _amount(amounts, CUS, "76"), config
    )


def _amount(amounts: Mapping[str, object], key: str, example: str) -> int | None:
    if key not in amounts:
        return None
    if (number := parse_quantity(amounts[key], rounds_up=True)) is None or not 0 <= number < 1 << 63:
        raise bad_value(key, amounts[key], "it is not a Kubernetes quantity", f"write it like {example}")
    return number


def _read_constraint(table: dict[str, Any]) -> Constraint:
    _check_keys(table, ("requests", *_CONSTRAINT_KEYS), "a constraint")
    if len(keys := [key for key in _CONSTRAINT_KEYS if key in table]) != 1:
        raise ManifestError(f"a constraint needs either {' or '.join(_CONSTRAINT_KEYS)}", "give one")
    attribute = str(table[keys[0]])
    if "/" not in attribute:
        raise bad_value(keys[0], attribute, "it needs its domain", f"write {DRIVER}/{attribute:.40}")
    return Constraint(
        attribute.removeprefix(f"{DRIVER}/"), keys[0] != "matchAttribute", frozenset(_names(table))
    )


def _read_config(parent: dict[str, Any]) -> list[dict[str, Any]]:
    entries = tables_in(parent.get("config"))
    return [{"requests": _names(entry), "opaque": table_at(entry, "opaque")} for entry in entries]


def _names(table: dict[str, Any]) -> list[str]:
    names = table.get("requests") or []
    if not isinstance(names, list):
        raise bad_value("requests", names, "it must be a list of names", "put it in [ ]")
    return [str(name) for name in names]


def _check_keys(table: Mapping[Any, Any], known: Collection[str], where: str) -> None:
    for key in table:
        if key not in known:
            meant = {name.lower(): name for name in known}.get(
                closest(str(key), map(str.lower, known), 0.7) or ""
            )
            hint = f"did you mean {meant}?" if meant else f"it takes {', '.join(known)}"
            raise ManifestError(f"unknown key {show(key)} in {where}", hint)
