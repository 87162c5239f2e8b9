"""The little that we need to know of a pod."""

from __future__ import annotations

import os
import socket
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from vgpu.placement.allocation import Turn
from vgpu.request.parse import Request
from vgpu.request.resources import parse_quantity
from vgpu.request.values import whole_number

GPU_RESOURCE = "amd.com/gpu"


class Slots(NamedTuple):
    """A request for fixed slices, under the stock scheduler."""

    resource: str
    number: int


class Container(NamedTuple):
    name: str
    role: str  # "app", "init", or "sidecar" for an init container that keeps running
    limits: tuple[tuple[str, str], ...] = ()
    is_finished: bool = False  # an init container that has succeeded, and is not about to run again
    # In a manifest that is only planned, one of these two says what its limits mean.
    request: Request | Slots | None = None
    mistake: str | None = None
    claims: tuple[str, ...] = ()  # the names of its ResourceClaims, in the pod's namespace

    @property
    def gpu_count(self) -> int:
        return parse_quantity(dict(self.limits).get(GPU_RESOURCE, 0)) or 0

    @property
    def is_booked_last(self) -> bool:
        """An init container is, so that it can reuse the CUs of the containers that run after it."""
        return self.role == "init"

    def turn(self, pod_uid: str) -> Turn | None:
        """Each init container runs alone, then the app containers together. A sidecar runs beside all."""
        if self.role == "sidecar":
            return None
        return Turn(pod_uid, "app" if self.role == "app" else f"init {self.name}")


class Pod(NamedTuple):
    namespace: str
    name: str
    uid: str
    """As the kubelet knows it."""
    phase: str
    is_admitted: bool
    annotations: Mapping[str, str]
    containers: tuple[Container, ...]
    """Init containers first, which is the order of the kubelet's calls."""
    version: int = 0
    """Of two pods, the one that changed last has the higher."""

    def __str__(self) -> str:
        return f"{self.namespace}/{self.name}"

    @property
    def has_ended(self) -> bool:
        return self.phase in ("Succeeded", "Failed")

    @property
    def gpu_containers(self) -> list[Container]:
        return [container for container in self.containers if container.gpu_count > 0]

    def find_container(self, name: str) -> Container | None:
        return next((container for container in self.containers if container.name == name), None)


def own_node_name() -> str:
    return os.environ.get("NODE_NAME") or socket.gethostname().lower()


def container_entries(spec: Mapping[str, Any]) -> Iterator[tuple[str, dict[str, Any]]]:
    """The containers of a pod's spec with their roles, init containers first."""
    for key, role in (("initContainers", "init"), ("containers", "app")):
        for entry in spec.get(key) or ():
            yield "sidecar" if role == "init" and entry.get("restartPolicy") == "Always" else role, entry


def read_pod(document: Mapping[str, Any]) -> Pod:
    metadata, spec, status = document["metadata"], document["spec"], document.get("status", {})
    annotations = metadata.get("annotations") or {}
    # The API server has only a mirror of a static pod. The true uid is a hash, so never another pod's UUID.
    static_uid = annotations.get("kubernetes.io/config.mirror", "")
    # A pod that has lost its sandbox gets a new one, in which its init containers run again.
    starts_over = "deletionTimestamp" not in metadata and any(
        (condition.get("type"), condition.get("status")) == ("PodReadyToStartContainers", "False")
        for condition in status.get("conditions") or ()
    )
    succeeded = {
        entry["name"]
        for entry in status.get("initContainerStatuses") or ()
        if entry.get("state", {}).get("terminated", {}).get("exitCode") == 0 and not starts_over
    }
    # A claim that is made from a template has its name in the status.
    claim_names = {
        entry["name"]: entry["resourceClaimName"]
        for entry in (*(spec.get("resourceClaims") or ()), *(status.get("resourceClaimStatuses") or ()))
        if entry.get("resourceClaimName")
    }

    def container(role: str, entry: Mapping[str, Any]) -> Container:
        limits = tuple((entry.get("resources", {}).get("limits") or {}).items())
        named = (claim_names.get(claim["name"]) for claim in entry.get("resources", {}).get("claims") or ())
        is_finished = role == "init" and entry["name"] in succeeded
        return Container(
            entry["name"], role, limits, is_finished, claims=tuple(dict.fromkeys(filter(None, named)))
        )

    return Pod(
        namespace=metadata["namespace"],
        name=metadata["name"],
        uid=static_uid if static_uid.isalnum() else metadata["uid"],
        phase=status.get("phase", "Pending"),
        is_admitted="startTime" in status,
        annotations=annotations,
        containers=tuple(container(role, entry) for role, entry in container_entries(spec)),
        version=whole_number(metadata.get("resourceVersion")) or 0,
    )
