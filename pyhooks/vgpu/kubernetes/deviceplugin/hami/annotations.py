"""The annotations that HAMi's scheduler and a device plugin exchange."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import vgpu_shim
from vgpu.base.units import MIB, format_count, format_cu_list, mask_of
from vgpu.errors import VgpuError
from vgpu.hardware.topology import Gpu
from vgpu.kubernetes.pods import GPU_RESOURCE, Container, Pod
from vgpu.request.values import show

# On a node.
REGISTER = "hami.io/node-amd-register"
LOCK = "hami.io/mutex.lock"
REMINDER = "vgpu/registered-at"

# On a pod.
NODE = "hami.io/vgpu-node"
PHASE = "hami.io/bind-phase"
BIND_TIME = "hami.io/bind-time"
ALLOCATED = "hami.io/amd-devices-allocated"
TO_ALLOCATE = "hami.io/amd-devices-to-allocate"
CUS = "hami.io/amd-cu-allocated"

ALLOCATING, SUCCESS, FAILED = "allocating", "success", "failed"


class AnnotationError(VgpuError):
    """A pod's annotations are missing or malformed, or do not match the pod."""


class Assignment(NamedTuple):
    """What the scheduler booked for one container on one GPU."""

    id: str
    type: str
    memory_mib: int
    cus: int


def is_allocating(pod: Pod, node_name: str) -> bool:
    return pod.annotations.get(PHASE) == ALLOCATING and pod.annotations.get(NODE) == node_name


def is_served(pod: Pod) -> bool:
    """Whether a plugin is done with it, for better or worse."""
    return pod.annotations.get(PHASE) in (SUCCESS, FAILED)


def is_partly_served(pod: Pod) -> bool:
    return not is_served(pod) and CUS in pod.annotations


def parse_assignments(pod: Pod, key: str) -> list[list[Assignment]]:
    """One list for each container that has any. HAMi may or may not leave a blank for the others."""
    if key not in pod.annotations:
        raise AnnotationError(f"pod {pod} has no {key}", "schedule it with HAMi 2.10 or later")
    pieces = (piece.split(":") for piece in pod.annotations[key].split(";"))
    parsed = ([_parse_assignment(text, key) for text in piece if text.strip()] for piece in pieces)
    return [assignments for assignments in parsed if assignments]


def _parse_assignment(text: str, key: str) -> Assignment:
    match = re.fullmatch(r"([^,]+),([^,]*),([0-9]{1,10}),([0-9]{1,10})(,.*)?", text.strip())
    if not match:
        raise AnnotationError(f"{key} holds {show(text)}, which is not ID,TYPE,MIB,CUS")
    return Assignment(match[1], match[2], int(match[3]), int(match[4]))


def assignments_by_container(pod: Pod) -> dict[Container, list[Assignment]]:
    listed, containers = parse_assignments(pod, ALLOCATED), pod.gpu_containers
    if len(listed) != len(containers):
        raise AnnotationError(
            f"{ALLOCATED} of pod {pod} lists {format_count(len(listed), 'container')},"
            f" but {GPU_RESOURCE} is in the limits of {len(containers)}"
        )
    return dict(zip(containers, listed, strict=True))


def format_assignments(pod: Pod, assignments: Mapping[Container, Sequence[Assignment]]) -> str:
    """With a blank for each other container. Without, HAMi 2.10 may take an app's entry for an init's."""
    return "".join(
        "".join(",".join(map(str, assignment)) + ":" for assignment in assignments.get(container, ())) + ";"
        for container in pod.containers
    )


def parse_cu_masks(pod: Pod) -> dict[str, int]:
    """By device id."""
    try:
        lists = json.loads(pod.annotations.get(CUS) or "{}")
        return {name: mask_of(vgpu_shim.parse_cu_list(text)) for name, text in lists.items()}
    except (ValueError, TypeError, AttributeError, RecursionError, vgpu_shim.ShimError) as error:
        raise AnnotationError(f"{CUS} of pod {pod} is not a JSON object of CU lists") from error


def format_cu_masks(masks: Iterable[tuple[str, int]]) -> str:
    """The union for each device id."""
    merged: dict[str, int] = {}
    for name, cu_mask in masks:
        merged[name] = merged.get(name, 0) | cu_mask
    return compact_json({name: format_cu_list(merged[name]) for name in sorted(merged)})


def lock_holder(lock: str | None) -> str | None:
    """`namespace/name`. An old scheduler's lock is a bare time, and names nobody."""
    _, *names = (lock or "").split(",")
    return "/".join(names) if len(names) == 2 else None


def holder_among(pods: Iterable[Pod], lock: str | None) -> Pod | None:
    return next((pod for pod in pods if str(pod) == lock_holder(lock)), None)


def register_entry(
    gpu: Gpu, gpus: Sequence[Gpu], slices: int, bookable_bytes: int, is_healthy: bool
) -> dict[str, Any]:
    product = gpu.model.product if gpu.model else f"AMD {gpu.gfx or 'GPU'}"
    details: dict[str, object] = {"pciBDF": gpu.pci_address, "cuPerWGP": gpu.cus_per_wgp}
    hive = {other.pci_address for other in gpus if gpu.hive_id and other.hive_id == gpu.hive_id}
    if peers := sorted(address for address in hive if address and address != gpu.pci_address):
        details["xgmiPeers"] = peers
    return {
        "id": gpu.id,
        "index": gpu.index,
        "count": slices,
        "devmem": bookable_bytes // MIB,
        "devcore": gpu.cus,
        "type": re.sub("[,:;]", " ", product),
        "numa": -1 if gpu.numa_node is None else gpu.numa_node,
        "health": is_healthy,
        "devicevendor": "amd",
        "custominfo": details,
    }


def parse_register(text: str | None) -> list[dict[str, Any]]:
    """What can be read of it: another plugin may have written it."""
    try:
        entries = list(json.loads(text or "[]"))
    except (ValueError, TypeError):
        return []
    return [entry for entry in entries if isinstance(entry, dict) and isinstance(entry.get("id"), str)]


def compact_json(value: object) -> str:
    return json.dumps(value, separators=(",", ":"))
