"""The mode in which HAMi's scheduler picks the GPUs and the amounts, and we pick the CUs."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Mapping, Sequence

from vgpu.base.units import format_count
from vgpu.hardware.geometry import atom_cus
from vgpu.hardware.topology import Gpu
from vgpu.kubernetes import claims
from vgpu.kubernetes.cluster import ApiError, Changes, Cluster
from vgpu.kubernetes.deviceplugin.deliveries import answer_for
from vgpu.kubernetes.deviceplugin.endpoint import Answer, Device, Endpoint
from vgpu.kubernetes.deviceplugin.hami import annotations as protocol
from vgpu.kubernetes.deviceplugin.hami.annotations import LOCK, PHASE, AnnotationError
from vgpu.kubernetes.deviceplugin.hami.booking import Booked, book_pod
from vgpu.kubernetes.deviceplugin.node import Node
from vgpu.kubernetes.pods import GPU_RESOURCE, Container, Pod
from vgpu.kubernetes.retries import retry_while_room_is_held

_log = logging.getLogger(__name__)

# A failed Allocate is final for the pod. HAMi takes its lock away after five minutes.
PATIENCE_SECONDS = 60.0


class HamiMode:
    def __init__(self, node: Node, slices_per_gpu: int | None = None) -> None:
        self._node = node
        self._slices_per_gpu = slices_per_gpu
        self.endpoints = [Endpoint(node.kubelet_folder, GPU_RESOURCE, self.allocate)]

    def publish(self) -> None:
        """Only the number of these matters: the annotations say which GPU a container gets."""
        devices = [
            Device(f"{_replica_stem(gpu)}#{number}", is_healthy)
            for gpu, is_healthy in self._health()
            for number in range(self._slices(gpu))
        ]
        self.endpoints[0].publish(devices)

    def reconcile(self) -> None:
        node, cluster = self._node, self._node.cluster
        # Read first, so that the pods are no older than the lock.
        seen = cluster.node_annotations()
        pods = node.sync(cluster)
        holder = _holder(seen.get(LOCK), pods)
        if holder and (holder.has_ended or _phase(holder) in (protocol.SUCCESS, protocol.FAILED)):
            # The kubelet can refuse a pod without asking us.
            cluster.edit_node(lambda now: {LOCK: None} if now.get(LOCK) == seen[LOCK] else {})
        for pod, changes in node.legacy.renamed if node.legacy else ():
            cluster.annotate(pod, changes)
            _log.info("took over pod %s", pod)
        # The scheduler deletes this annotation while the node has no healthy GPU.
        if self._register(seen):
            cluster.edit_node(self._register)
        self._correct_cu_lists(pods)

    def allocate(self, device_ids: Sequence[str]) -> Answer:
        node = self._node
        cluster = node.cluster._replace(patience_seconds=PATIENCE_SECONDS)
        with node.lock:
            lock = cluster.node_annotations().get(LOCK)
            pod = _find_caller(lock, node.sync(cluster), cluster.node, len(device_ids))
            try:
                return self._serve(cluster, pod, len(device_ids))
            except Exception:
                with contextlib.suppress(ApiError):
                    node.cluster.annotate(pod, {PHASE: protocol.FAILED})
                _unlock(node.cluster, pod)
                raise

    def _serve(self, cluster: Cluster, pod: Pod, gpu_count: int) -> Answer:
        assigned = protocol.assignments_by_container(pod)
        if not _is_allocating(pod, cluster.node):
            raise AnnotationError(f"pod {pod} lacks {PHASE}=allocating or {protocol.NODE}={cluster.node}")
        waiting = protocol.parse_assignments(pod, protocol.TO_ALLOCATE)
        if not waiting or waiting != list(assigned.values())[-len(waiting) :]:
            raise AnnotationError(
                f"{protocol.TO_ALLOCATE} of pod {pod} is not the rest of {protocol.ALLOCATED}"
            )
        container, *later = list(assigned)[-len(waiting) :]
        if gpu_count != len(waiting[0]):
            raise AnnotationError(
                f"the kubelet asks for {format_count(gpu_count, 'GPU')},"
                f" but {protocol.TO_ALLOCATE} gives container {container.name} {len(waiting[0])}"
            )

        def attempt() -> dict[Container, Booked]:
            self._node.sync(cluster)
            return book_pod(self._node, pod)

        booked = retry_while_room_is_held(attempt)
        answer = answer_for(self._node.host, *booked[container])
        rest = protocol.format_assignments(pod, {other: assigned[other] for other in later})
        masks = ((one.gpu.id, one.cu_mask) for each in booked.values() for one in each.record.allocations)
        changes = {protocol.TO_ALLOCATE: rest, protocol.CUS: protocol.format_cu_masks(masks)}
        if not later:
            changes |= {PHASE: protocol.SUCCESS, protocol.ALLOCATED: _true_booking(pod, booked)}
        cluster.annotate(pod, changes)
        if not later:
            _unlock(self._node.cluster, pod)
        _log.info("gave %s to container %s of pod %s", booked[container].record.name, container.name, pod)
        return answer

    def _health(self) -> list[tuple[Gpu, bool]]:
        return [(gpu, self._node.trouble(gpu) is None) for gpu in self._node.gpus.values()]

    def _slices(self, gpu: Gpu) -> int:
        return min(self._slices_per_gpu or gpu.process_slots, gpu.cus // atom_cus(gpu))

    def _register(self, now: Mapping[str, str]) -> Changes:
        gpus, policy = list(self._node.gpus.values()), self._node.host.policy()
        entries = [
            protocol.register_entry(gpu, gpus, self._slices(gpu), policy.bookable_bytes(gpu), is_healthy)
            for gpu, is_healthy in self._health()
        ]
        # Given an empty list, HAMi keeps the GPUs that it knew.
        known = protocol.parse_register(now.get(protocol.REGISTER))
        entries = entries or [{**entry, "health": False} for entry in known]
        return {} if entries == known else {protocol.REGISTER: protocol.compact_json(entries)}

    def _correct_cu_lists(self, pods: Sequence[Pod]) -> None:
        """A finished init container may have given CUs back."""
        contents = [content for _, content in claims.of_pods(self._node.host.registry.live_entries())]
        for pod in pods:
            own = [content for content in contents if content.labels.get(claims.POD_UID) == pod.uid]
            text = protocol.format_cu_masks(
                (one.gpu.id, one.cu_mask) for each in own for one in each.allocations
            )
            if own and _phase(pod) == protocol.SUCCESS and pod.annotations.get(protocol.CUS) != text:
                self._node.cluster.annotate(pod, {protocol.CUS: text})


def _replica_stem(gpu: Gpu) -> str:
    """As HAMi's own plugin has it, so that the kubelet goes on counting that one's pods."""
    return gpu.pci_address if gpu.pci_address and gpu.partition is None else gpu.id


def _phase(pod: Pod) -> str | None:
    return pod.annotations.get(PHASE)


def _is_allocating(pod: Pod, node_name: str) -> bool:
    return _phase(pod) == protocol.ALLOCATING and pod.annotations.get(protocol.NODE) == node_name


def _holder(lock: str | None, pods: Sequence[Pod]) -> Pod | None:
    return next((pod for pod in pods if str(pod) == protocol.lock_holder(lock)), None)


def _find_caller(lock: str | None, pods: Sequence[Pod], node_name: str, gpu_count: int) -> Pod:
    """The kubelet does not say which pod it asks for."""
    unserved = [
        pod
        for pod in pods
        if pod.phase == "Pending" and _phase(pod) not in (protocol.SUCCESS, protocol.FAILED)
    ]
    possible = [
        pod
        for pod in unserved
        if not pod.is_admitted and any(container.gpu_count == gpu_count for container in pod.containers)
    ]
    holder = _holder(lock, unserved)
    if holder is not None and (holder in possible or not possible):
        return holder
    # HAMi 2.10 takes no lock for a pod in which only init containers want a GPU.
    candidates = [pod for pod in possible if _is_allocating(pod, node_name)] or possible
    if len(candidates) == 1:
        return candidates[0]
    if not candidates:
        raise AnnotationError(
            f"no pod that HAMi's scheduler sent to {node_name} waits for {format_count(gpu_count, 'GPU')}",
            "schedule the pod with HAMi 2.10 or later",
        )
    raise AnnotationError(
        f"{LOCK} does not say which of {', '.join(map(str, candidates[:5]))} this is",
        "create the pod again, through HAMi's scheduler",
    )


def _true_booking(pod: Pod, booked: Mapping[Container, Booked]) -> str:
    """The scheduler keeps its books by this, so it must show a count that the hardware's minimum raised."""
    corrected = {
        container: [
            assignment._replace(id=one.gpu.id, cus=max(assignment.cus, one.cus))
            for assignment, one in zip(assignments, booked[container].record.allocations, strict=True)
        ]
        for container, assignments in protocol.assignments_by_container(pod).items()
    }
    return protocol.format_assignments(pod, corrected)


def _unlock(cluster: Cluster, pod: Pod) -> None:
    """Where this fails, `reconcile` does it later."""
    with contextlib.suppress(ApiError):
        cluster.edit_node(lambda now: {LOCK: None} if protocol.lock_holder(now.get(LOCK)) == str(pod) else {})
