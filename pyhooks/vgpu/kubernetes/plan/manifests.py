"""Find the containers that ask for a GPU in Kubernetes manifests."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from types import MappingProxyType
from typing import Any, NamedTuple
from unicodedata import normalize

from vgpu.base.units import format_count
from vgpu.hardware.topology import Gpu
from vgpu.kubernetes.deviceplugin.layouts import CHART_SIZES, Layouts
from vgpu.kubernetes.documents import ManifestError, read_documents
from vgpu.kubernetes.dra.devices import DRIVER
from vgpu.kubernetes.plan.claim_specs import CLAIM_KINDS, ClaimSpec, gpu_classes, read_claim_spec
from vgpu.kubernetes.plan.claim_uses import PodClaims, Use
from vgpu.kubernetes.plan.kinds import (
    CORE_KINDS,
    KINDS,
    TEMPLATE_KINDS,
    Part,
    count_pods,
    read_count,
    table_at,
    tables_in,
    within,
)
from vgpu.kubernetes.plan.limits import NOT_AMD, Reader
from vgpu.kubernetes.plan.search import FoundPod, Mention, is_container_list, search
from vgpu.kubernetes.pods import Container
from vgpu.request.values import RequestError, show

MAX_CONTAINERS = 2000

_KINDS_BY_LOWER_CASE = {kind.lower(): kind for kind in (*KINDS, *CLAIM_KINDS)}


class Workload(NamedTuple):
    name: str  # "Deployment/web", or "Deployment/prod/web" with a namespace, or "RayJob/tune/workers"
    replicas: int
    containers: list[Container]  # those that ask for a GPU, init containers first
    annotations: Mapping[str, str]
    uses: Mapping[str, Use] = MappingProxyType({})  # by name, the containers that have a claim for a request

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
    notes: list[str]  # what was passed over and might be missed, and which counts are in doubt

    @property
    def may_want_gpu(self) -> bool:
        return bool(self.workloads) or any(not note.endswith(NOT_AMD) for note in self.notes)


def read_manifest(
    *files: str, policy: str | None = None, align: str | None = None, layouts: Layouts | None = None
) -> Manifest:
    """A pod's claim may be in any of the files.

    `policy` and `align` apply to every container without a claim, unless its pod names HAMi's policy.
    """
    reader = Reader(layouts.sizes if layouts else CHART_SIZES, layouts is not None, policy, align)
    contents = [(file, list(_objects(read_documents(file), file))) for file in files]
    everything = [one for _, objects in contents for one in objects]
    classes = gpu_classes(everything)
    claims = {
        _name(one): read_claim_spec(one, _name(one), classes)
        for one in everything
        # A pod's own claim, as `kubectl get` lists it, is planned from its template.
        if one["kind"] in CLAIM_KINDS and not any(name.startswith("Pod/") for name in _owner_names(one))
    }
    parts = [part for file, objects in contents for part in _read_file(file, objects, reader, claims)]
    workloads = [one for part in parts for one in part.workloads]
    notes = [one for part in parts for one in part.notes]
    used = {use.spec.name for workload in workloads for use in workload.uses.values()}
    mistakes = {container.mistake for workload in workloads for container in workload.containers}
    for name, spec in claims.items():
        notes += [] if spec.mistake else spec.notes
        if spec.mistake and spec.mistake not in mistakes:
            notes.append(spec.mistake)
        elif spec.requests and not spec.mistake and name not in used:
            notes.append(f"{name} is passed over: it asks for the class {DRIVER}, but no planned pod uses it")
    return Manifest(workloads, notes)


def _read_file(
    file: str, objects: Sequence[dict[str, Any]], reader: Reader, claims: Mapping[str, ClaimSpec]
) -> list[Manifest]:
    if not objects:
        raise ManifestError(f"{file} holds no Kubernetes object", "give Pod, Deployment or Job manifests")
    scalers = {target: one["spec"] for one in objects if (target := _scaled_name(one))}
    found = [
        (one, _read_object(one, scalers.get(_name(one)), reader, claims, file))
        for one in objects
        if one["kind"] not in CLAIM_KINDS
    ]
    # `kubectl get all` lists a Deployment, its ReplicaSet and its Pods.
    counted = {_name(one) for one, own in found if own.workloads}
    return [own for one, own in found if counted.isdisjoint(_owner_names(one))]


def _read_object(
    document: dict[str, Any],
    scaler: dict[str, Any] | None,
    reader: Reader,
    claims: Mapping[str, ClaimSpec],
    file: str,
) -> Manifest:
    manifest, kind, name = Manifest([], []), document["kind"], _name(document)
    meant = _KINDS_BY_LOWER_CASE.get(normalize("NFKC", kind).lower().strip(" ."), kind)
    if meant != kind:
        raise ManifestError(f"{file}: there is no kind {show(kind)}", f"write {meant}")
    namespace = _text(within(document, "metadata").get("namespace"))
    try:
        _check_core_kind(document)
        for found in search(Part(_scaled(document, scaler), kind)):
            if isinstance(found, Mention):
                why = f"it asks for {found.what} at {found.path}, which is no container's limit"
                manifest.notes.append(f"{name} is passed over: {why}")
            else:
                _add_pod(manifest, found, name, reader, PodClaims(found.part.table, namespace, claims))
    except ManifestError as error:
        raise ManifestError(f"{file}: {name}: {error.problem}", error.hint) from error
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
    metadata = within(document, "metadata")
    name = _text(metadata.get("name") or metadata.get("generateName")) or "unnamed"
    return "/".join(filter(None, (document["kind"], _text(metadata.get("namespace")), name)))


def _referent(document: dict[str, Any], reference: dict[str, Any]) -> str:
    """The name of an object that this one refers to, in its own namespace."""
    metadata = within(document, "metadata") | {"name": reference.get("name")}
    return _name({"kind": _text(reference.get("kind")), "metadata": metadata})


def _owner_names(document: dict[str, Any]) -> list[str]:
    references = tables_in(within(document, "metadata").get("ownerReferences"))
    return [_referent(document, reference) for reference in references]


def _scaled_name(document: dict[str, Any]) -> str | None:
    """What a HorizontalPodAutoscaler scales."""
    target = within(document, "spec", "scaleTargetRef")
    return _referent(document, target) if target and document["kind"] == "HorizontalPodAutoscaler" else None


def _scaled(document: dict[str, Any], scaler: dict[str, Any] | None) -> dict[str, Any]:
    """The object as its autoscaler would leave it. One with 0 replicas is left alone."""
    if scaler is None or not (replicas := read_count(table_at(document, "spec"), "replicas")):
        return document
    replicas = max(replicas, read_count(scaler, "minReplicas"))
    most = read_count(scaler, "maxReplicas", replicas)
    return document | {
        "spec": table_at(document, "spec") | {"replicas": min(replicas, most), "maxReplicas": most}
    }


def _check_core_kind(document: dict[str, Any]) -> None:
    """A wrong indent would hide the pod. Other API groups, such as Volcano's, reuse these kinds' names."""
    if document["kind"] not in CORE_KINDS or "." in _text(document.get("apiVersion")):
        return
    path = CORE_KINDS[document["kind"]]
    spec = table_at(document, *path.split("."))
    if not spec.get("containers"):
        raise ManifestError(f"{path}.containers is missing", "check its indentation")
    for key in ("initContainers", "containers"):
        if not is_container_list(spec.get(key)):
            raise ManifestError(f"{key} must be a list of containers", "start each with '- name:'")


def _add_pod(manifest: Manifest, pod: FoundPod, owner: str, reader: Reader, claims: PodClaims) -> None:
    name = "/".join((owner, *pod.labels))
    annotations = {str(key): _text(value) for key, value in pod.annotations.items()}
    if policy := {"binpack": "pack", "spread": "spread"}.get(
        annotations.get("hami.io/gpu-scheduler-policy", "")
    ):
        reader = reader._replace(policy=policy)
    containers, uses = [], {}
    manifest.notes.extend(f"{name}: {one} is passed over: it is not in these files" for one in claims.missing)
    for role, entry in pod.entries:
        container_name = _text(entry.get("name")) or "unnamed"
        try:
            request, use = reader.read(entry), claims.use_of(entry)
            if request and use:
                raise ManifestError(
                    "it asks for a GPU both in its limits and with a claim", "keep one of them"
                )
            if use:
                uses[container_name] = use
            if request or use:
                containers.append(Container(container_name, role, request=request))
            elif why := reader.why_passed_over(entry):
                manifest.notes.append(f"{name}/{container_name} is passed over: {why}")
        except (RequestError, ManifestError) as error:
            containers.append(Container(container_name, role, mistake=str(error)))
        if len(manifest.workloads) + len(containers) > MAX_CONTAINERS:
            raise ManifestError(f"the plan has more than {MAX_CONTAINERS} containers", "plan fewer at a time")
    if not any(container.mistake for container in containers):
        named = {use.alias for use in uses.values()}
        # The scheduler allocates these all the same.
        for alias, spec in claims.specs.items():
            if spec and spec.wants_gpu and alias not in named:
                manifest.notes.append(f"{name}: no container names the claim {alias} in resources.claims")
                uses[f"({alias})"] = Use(alias, spec)
                containers.append(Container(f"({alias})", "app", mistake=spec.mistake))
    if not containers:
        return
    if any(fnmatchcase(pod.part.lineage()[0].kind, kind) for kind in TEMPLATE_KINDS):
        manifest.notes.append(f"{name} is passed over: it asks for a GPU, but starts no pod by itself")
        return
    count = count_pods(pod.part)
    if count.doubts or not count.pods:
        planned = f"{name} is planned as {format_count(count.pods, 'pod')}"
        manifest.notes.append(f"{planned}: {'; '.join(count.doubts) or 'it is scaled to none'}")
    manifest.workloads.append(Workload(name, count.pods, containers, annotations, uses))
