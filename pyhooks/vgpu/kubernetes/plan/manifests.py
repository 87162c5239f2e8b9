"""Find the containers that ask for a GPU in Kubernetes manifests."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from vgpu.hardware.topology import Gpu
from vgpu.kubernetes.documents import ManifestError, read_documents
from vgpu.kubernetes.pods import Container, container_entries
from vgpu.request.parse import parse_request
from vgpu.request.resources import is_gpu_resource, parse_quantity, read_resources
from vgpu.request.values import RequestError, show, whole_number

# Where each kind keeps its pod, and its count of pods.
_TEMPLATE = ("spec", "template")
_KINDS: dict[str, tuple[tuple[str, ...], str | None]] = {
    "Pod": ((), None),
    "Deployment": (_TEMPLATE, "replicas"),
    "StatefulSet": (_TEMPLATE, "replicas"),
    "ReplicaSet": (_TEMPLATE, "replicas"),
    "ReplicationController": (_TEMPLATE, "replicas"),
    "DaemonSet": (_TEMPLATE, None),
    "Job": (_TEMPLATE, "parallelism"),
    "CronJob": (("spec", "jobTemplate", *_TEMPLATE), "parallelism"),
}


class Workload(NamedTuple):
    name: str  # "Deployment/web", or "Deployment/prod/web" with a namespace
    replicas: int
    containers: list[Container]  # those that ask for a GPU, init containers first
    annotations: Mapping[str, str]

    def accepts(self, gpu: Gpu) -> bool:
        """Apply HAMi's selectors: types match in part and in any case, ids exactly."""
        product = gpu.model.product.lower() if gpu.model else "amd"
        for subject in ("gputype", "gpu-uuid"):
            for prefix, wanted in (("use", True), ("nouse", False)):
                items = self.annotations.get(f"amd.com/{prefix}-{subject}", "").split(",")
                names = [item.strip() for item in items if item.strip()]
                matches = (
                    any(name.lower() in product for name in names)
                    if subject == "gputype"
                    else gpu.id in names
                )
                if names and matches != wanted:
                    return False
        return True


class Manifest(NamedTuple):
    workloads: list[Workload]
    notes: list[str]  # what was passed over and might be missed


def read_manifest(file: str, policy: str | None = None, align: str | None = None) -> Manifest:
    """`policy` and `align` apply to every container, unless its pod names HAMi's policy."""
    manifest = Manifest([], [])
    objects = list(_objects(read_documents(file), file))
    if not objects:
        raise ManifestError(f"{file} holds no Kubernetes object", "give Pod, Deployment or Job manifests")
    for document in objects:
        kind, name = document["kind"], _name(document)
        if kind not in _KINDS:
            if meant := [known for known in _KINDS if known.lower() == kind.lower().strip(" .")]:
                raise ManifestError(f"{file}: there is no kind {show(kind)}", f"write {meant[0]}")
            if _has_template(document):
                manifest.notes.append(f"{name} is passed over: the kinds read are {', '.join(_KINDS)}")
            continue
        try:
            workload = _read_workload(document, name, policy, align, manifest.notes)
        except ManifestError as error:
            raise ManifestError(f"{file}: {name}: {error.problem}", error.hint) from error
        if workload.containers:
            manifest.workloads.append(workload)
    return manifest


def _objects(documents: list[Any], file: str) -> Iterator[dict[str, Any]]:
    """Unwrap arrays and kubectl's `List`. Their items may leave the kind to the list."""
    for number, document in enumerate(documents, 1):
        items, item_kind = [document], None
        if isinstance(document, list):
            items = document
        elif isinstance(document, dict) and str(document.get("kind")).endswith("List"):
            items, item_kind = document.get("items") or [], document["kind"].removesuffix("List")
        for item in items if isinstance(items, list) else [items]:
            if item is None:
                continue
            kind = item.get("kind") or item_kind if isinstance(item, dict) else None
            if not kind or not isinstance(kind, str):
                raise ManifestError(
                    f"{file}: document {number} has no kind", "give Pod, Deployment or Job manifests"
                )
            yield item | {"kind": kind}


def _text(value: object) -> str:
    return str(value) if isinstance(value, (str, int, float)) else ""


def _name(document: dict[str, Any]) -> str:
    metadata = document["metadata"] if isinstance(document.get("metadata"), dict) else {}
    name = _text(metadata.get("name") or metadata.get("generateName")) or "unnamed"
    return "/".join(filter(None, (document["kind"], _text(metadata.get("namespace")), name)))


def _has_template(document: dict[str, Any]) -> bool:
    spec = document.get("spec")
    return isinstance(spec, dict) and any(key in spec for key in ("template", "containers", "items"))


def _table(parent: dict[str, Any], *path: str) -> dict[str, Any]:
    for depth, key in enumerate(path, 1):
        child = parent.get(key) or {}
        if not isinstance(child, dict):
            raise ManifestError(
                f"{'.'.join(path[:depth])} must be a mapping, not {show(child)}", "check its indentation"
            )
        parent = child
    return parent


def _read_workload(
    document: dict[str, Any], name: str, policy: str | None, align: str | None, notes: list[str]
) -> Workload:
    path, count_key = _KINDS[document["kind"]]
    spec = _table(document, *path, "spec")
    if not spec.get("containers"):
        raise ManifestError(f"{'.'.join((*path, 'spec'))}.containers is missing", "check its indentation")
    annotations = {
        str(key): _text(value) for key, value in _table(document, *path, "metadata", "annotations").items()
    }
    policy = {"binpack": "pack", "spread": "spread"}.get(
        annotations.get("hami.io/gpu-scheduler-policy", ""), policy
    )
    for key in ("initContainers", "containers"):
        entries = spec.get(key) or []
        if not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
            raise ManifestError(f"{key} must be a list of containers", "start each with '- name:'")
    containers = []
    for role, entry in container_entries(spec):
        container_name = _text(entry.get("name")) or "unnamed"
        try:
            limits = _gpu_limits(entry)
            if limits and read_resources(limits).gpu_count != 0:
                request = parse_request(limits=limits, policy=policy, align=align)
                containers.append(Container(container_name, role, request=request))
            elif other := _other_gpu_resource(entry):
                notes.append(f"{name}/{container_name} is passed over: {other} is not an AMD resource")
        except (RequestError, ManifestError) as error:
            containers.append(Container(container_name, role, mistake=str(error)))
    return Workload(name, _count_pods(_table(document, *path[:-1]), count_key), containers, annotations)


def _count_pods(spec: dict[str, Any], count_key: str | None) -> int:
    def count(key: str, default: int) -> int:
        number = default if spec.get(key) is None else whole_number(spec[key])
        if number is None or not 0 <= number < 1 << 31:
            raise ManifestError(f"{key} is {show(spec[key])}", "write a whole number")
        return number

    pods = count(count_key, 1) if count_key else 1
    return min(pods, count("completions", pods))


def _gpu_resources(table: object) -> dict[str, object]:
    items = table.items() if isinstance(table, dict) else ()
    return {name: value for name, value in items if isinstance(name, str) and is_gpu_resource(name)}


def _gpu_limits(container: dict[str, Any]) -> dict[str, object]:
    """Kubernetes takes such resources from limits, and refuses requests that differ."""
    limits = _gpu_resources(_table(container, "resources", "limits"))
    for name, value in _gpu_resources(_table(container, "resources", "requests")).items():
        if name not in limits:
            raise RequestError(f"{name} is in requests but not in limits", "put it under resources.limits")
        if parse_quantity(value) != parse_quantity(limits[name]):
            problem = f"{name} is {show(value)} in requests but {show(limits[name])} in limits"
            raise RequestError(problem, "Kubernetes wants them equal: keep only the limit")
    # A wrong indent or a misspelt key would otherwise read as a container that wants no GPU.
    for name in _resources_within(container, depth=3):
        if name not in limits:
            raise RequestError(f"{name} is in the wrong place", "put it under resources.limits")
    return limits


def _resources_within(table: object, depth: int) -> Iterator[str]:
    yield from _gpu_resources(table)
    if isinstance(table, dict) and depth > 1:
        for child in table.values():
            yield from _resources_within(child, depth - 1)


def _other_gpu_resource(container: dict[str, Any]) -> str | None:
    names = map(str, _table(container, "resources", "limits"))
    return next((name for name in names if "gpu" in name.lower() and not is_gpu_resource(name)), None)
