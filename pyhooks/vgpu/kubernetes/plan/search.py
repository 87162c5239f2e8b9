"""Find the pods in an object of any kind, by their shape."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from vgpu.kubernetes.plan.kinds import Part, tables_in, within
from vgpu.kubernetes.pods import container_entries
from vgpu.request.resources import is_amd_resource

# Besides `containers` and `initContainers`: Argo's names for the containers of a pod, and KServe's.
_OTHER_CONTAINERS = ("container", "script", "sidecars", "model")
_RESOURCE_KEYS = ("resources", "resourcesPerNode", "computeResources")
# Labels and selectors look like resources: amd.com/gpu.product-name.
_NO_REQUESTS = ("metadata", "status", "labels", "annotations", "nodeSelector", "matchLabels", "nodeLabels")
_LABEL_KEYS = ("groupName", "name")
# Keys that lead to a pod without telling it from the object's other pods.
_PLAIN_KEYS = r"(?i).*(spec|specs|config|template|templates)|values|containerSet"
_ROLES = {
    "headGroupSpec": "head",
    "leaderTemplate": "leader",
    "workerTemplate": "worker",
    "workerSpec": "worker",
}
_PODLESS_KINDS = r".*(Quota|Queue|Definition|Policy|Flavor)|LimitRange|Node|PodGroup|DeviceClass|DeviceConfig"


class FoundPod(NamedTuple):
    part: Part
    entries: list[tuple[str, dict[str, Any]]]  # each container's role and fields

    @property
    def labels(self) -> list[str]:
        return [part.label for part in self.part.lineage() if part.label]

    @property
    def annotations(self) -> dict[Any, Any]:
        """A pod's spec has them beside it, but KServe and Argo keep them in it."""
        beside = within(self.part.up.table, "metadata", "annotations")
        return (
            beside
            | within(self.part.table, "metadata", "annotations")
            | within(self.part.table, "annotations")
        )


class Mention(NamedTuple):
    """A GPU is asked for, but not by a container's limits."""

    what: str
    path: str


def search(part: Part) -> Iterator[FoundPod | Mention]:
    if re.fullmatch(_PODLESS_KINDS, part.kind):
        return
    entries, taken_keys = _containers(part)
    if entries:
        yield FoundPod(part, entries)
    for key, value in part.table.items():
        if key in taken_keys or key in _NO_REQUESTS:
            continue
        path = (*part.path, str(key))
        if what := _mention(str(key), value):
            yield Mention(what, ".".join(path))
        for table in tables_in(value):
            kind = table.get("kind")
            if isinstance(kind, str) and "apiVersion" in table:
                yield from search(Part(table, kind, (), part, _label(table.get("metadata")) or kind))
            else:
                label = _label(table) if isinstance(value, list) else ""
                label = label or _ROLES.get(key) or ("" if re.fullmatch(_PLAIN_KEYS, path[-1]) else path[-1])
                yield from search(Part(table, part.kind, path, part, label))


def is_container_list(value: object) -> bool:
    return not value or (isinstance(value, list) and all(isinstance(entry, dict) for entry in value))


def _label(table: object) -> str:
    names = (table.get(key) for key in _LABEL_KEYS) if isinstance(table, dict) else ()
    return next((name for name in names if isinstance(name, str)), "")


def _containers(part: Part) -> tuple[list[tuple[str, dict[str, Any]]], list[str]]:
    """The containers, if this is a pod or a container with no pod around it, and the keys that hold them."""
    table = part.table
    keys = [key for key in ("initContainers", "containers") if key in table]
    if not all(is_container_list(table[key]) for key in keys):
        return [], []  # such as a chart's values. What they ask for is found further down
    entries = list(container_entries(table))
    for key in _OTHER_CONTAINERS:
        if found := [
            entry for entry in tables_in(table.get(key)) if isinstance(entry.get("resources"), dict)
        ]:
            entries += [("app", {"name": key} | entry) for entry in found]
            keys.append(key)
    if not entries and (own := _own_resources(table)):
        return [("app", {"name": "main", "resources": own[1]})], [own[0]]
    return entries, keys


def _own_resources(table: dict[Any, Any]) -> tuple[str, dict[Any, Any]] | None:
    for key in _RESOURCE_KEYS:
        if within(table, key, "limits") or within(table, key, "requests"):
            return key, within(table, key)
    gpu = within(table, "gpu")  # Spark's way
    if isinstance(gpu.get("name"), str) and "quantity" in gpu:
        return "gpu", {"limits": {gpu["name"]: gpu["quantity"]}}
    return None


def _mention(key: str, value: object) -> str | None:
    if is_amd_resource(key) and "gpu" in key and value not in (0, "0"):
        return key
    if isinstance(value, str):
        if key == "deviceClassName" and "amd.com" in value:
            return f"a device of the class {value}"
        # YAML or JSON within a string, such as Argo's podSpecPatch.
        if found := re.search(r"""\b(amd\.com/gpu[\w-]{0,60})["']?:""", value):
            return found[1]
    return None
