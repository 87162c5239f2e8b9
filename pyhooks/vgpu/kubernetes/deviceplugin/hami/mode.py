"""The mode in which HAMi's scheduler picks the GPUs and the amounts, and we pick the CUs."""

from __future__ import annotations

import contextlib
import logging
import math
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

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
from vgpu.kubernetes.deviceplugin.hami.caller import find_caller
from vgpu.kubernetes.deviceplugin.node import Node
from vgpu.kubernetes.pods import GPU_RESOURCE, Container, Pod
from vgpu.kubernetes.retries import retry_while_room_is_held

_log = logging.getLogger(__name__)

# A failed Allocate is final for the pod. HAMi takes its lock away after five minutes.
PATIENCE_SECONDS = 60.0
# The kubelet reports capacity within 10 s, and HAMi reads the nodes every 15 s.
REMINDER_SECONDS = 25.0


class HamiMode:
    def __init__(self, node: Node, pod_resources: Path, slices_per_gpu: int | None = None) -> None:
        self._node = node
        self._pod_resources = pod_resources
        self._slices_per_gpu = slices_per_gpu
        self._remind_at = math.inf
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
        holder = protocol.holder_among(pods, seen.get(LOCK))
        if holder and (holder.has_ended or protocol.is_served(holder)):
            # The kubelet can refuse a pod without asking us.
            cluster.edit_node(lambda now: {LOCK: None} if now.get(LOCK) == seen[LOCK] else {})
        for pod, changes in node.legacy.renamed if node.legacy else ():
            cluster.annotate(pod, changes)
            _log.info("took over pod %s; HAMi's scheduler counts it once that has been restarted", pod)
        # The scheduler deletes this annotation while the node has no capacity, as when the kubelet restarts.
        if self._register(seen):
            cluster.edit_node(self._register)
            self._remind_at = time.monotonic() + REMINDER_SECONDS
        elif time.monotonic() >= self._remind_at:
            # A change to the node makes kube-scheduler try again the pods that HAMi had no GPU for.
            cluster.edit_node(lambda _: {protocol.REMINDER: str(int(time.time()))})
            self._remind_at = math.inf
        self._correct_cu_lists(pods)

    def allocate(self, device_ids: Sequence[str]) -> Answer:
        node = self._node
        cluster = node.cluster._replace(patience_seconds=PATIENCE_SECONDS)
        with node.lock:
            lock = cluster.node_annotations().get(LOCK)
            pod = find_caller(lock, node.sync(cluster), cluster.node, len(device_ids), self._pod_resources)
            try:
                return self._serve(cluster, pod, len(device_ids))
            except Exception:
                with contextlib.suppress(ApiError):
                    node.cluster.annotate(pod, {PHASE: protocol.FAILED})
                _unlock(node.cluster, pod)
                raise

    def _serve(self, cluster: Cluster, pod: Pod, gpu_count: int) -> Answer:
        assigned = protocol.assignments_by_container(pod)
        if not protocol.is_allocating(pod, cluster.node):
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
            is_running = own and pod.annotations.get(PHASE) == protocol.SUCCESS
            if is_running and pod.annotations.get(protocol.CUS) != text:
                self._node.cluster.annotate(pod, {protocol.CUS: text})


def _replica_stem(gpu: Gpu) -> str:
    """As HAMi's own plugin has it, so that the kubelet goes on counting that one's pods."""
    return gpu.pci_address if gpu.pci_address and gpu.partition is None else gpu.id


def _true_booking(pod: Pod, booked: Mapping[Container, Booked]) -> str:
    """With any count that the hardware's minimum raised. HAMi rereads it after init, and when it restarts."""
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
