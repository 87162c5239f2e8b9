"""From what HAMi's scheduler assigned a pod to the slices of its containers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from vgpu.base.units import MIB, Share, format_count
from vgpu.errors import VgpuError
from vgpu.hardware.topology import Gpu
from vgpu.kubernetes import claims
from vgpu.kubernetes.deviceplugin.hami import annotations as protocol
from vgpu.kubernetes.deviceplugin.hami.annotations import AnnotationError, Assignment
from vgpu.kubernetes.deviceplugin.node import Node
from vgpu.kubernetes.pods import GPU_RESOURCE, Container, Pod
from vgpu.placement.allocation import Allocation, Booking
from vgpu.placement.place import place
from vgpu.registry.entry import bookings_of
from vgpu.registry.record import Record
from vgpu.request.parse import Request
from vgpu.request.resources import RESOURCES, read_resources
from vgpu.request.values import show


class Booked(NamedTuple):
    slice_id: str
    record: Record


def book_pod(node: Node, pod: Pod) -> dict[Container, Booked]:
    """Books all its containers at the kubelet's first call, and finds them again at the others."""
    requests = {
        container: _requests(node, pod, container, assignments)
        for container, assignments in protocol.assignments_by_container(pod).items()
    }
    host = node.host
    with host.transaction() as change:
        found = {
            content.labels.get(claims.CONTAINER): Booked(entry.id, content)
            for entry, content in claims.of_pods(change.live)
            if content.labels.get(claims.POD_UID) == pod.uid
        }
        bookings = bookings_of(change.live)
        bookings += node.legacy.bookings if node.legacy else []
        placed = {}
        for container in sorted(requests, key=lambda container: container.is_booked_last):
            if container.name not in found:
                placed[container] = _place(node, pod, container, requests[container], bookings)
        for owner, allocations in placed.items():
            content = claims.new_pod_record(f"{pod.name}.{owner.name}", allocations, host.policy())
            content = node.terms.apply(host, claims.owned_by(content, pod, owner), pod)
            found[owner.name] = Booked(change.add(content), content)
    return {container: found[container.name] for container in requests}


def _place(
    node: Node, pod: Pod, container: Container, requests: Sequence[Request], bookings: list[Booking]
) -> list[Allocation]:
    """Adds the result to `bookings`."""
    host, turn = node.host, container.turn(pod.uid)
    allocations = [place(request, host.gpus(), bookings, host.policy(), turn=turn)[0] for request in requests]
    bookings += [Booking(f"{pod}/{container.name}", allocation, turn=turn) for allocation in allocations]
    return allocations


def _requests(node: Node, pod: Pod, container: Container, assignments: Sequence[Assignment]) -> list[Request]:
    """One for each GPU, since GPUs of different types get different amounts."""
    gpus = [_healthy_gpu(node, assignment.id) for assignment in assignments]
    if not len(assignments) == len({gpu.id for gpu in gpus}) == container.gpu_count:
        raise AnnotationError(
            f"container {container.name} has {GPU_RESOURCE}={container.gpu_count},"
            f" but {protocol.ALLOCATED} gives it {', '.join(gpu.id for gpu in gpus)}"
        )
    policy, requests = node.host.policy(), []
    for gpu, assignment in zip(gpus, assignments, strict=True):
        _check_amounts(container, assignment, gpu, policy.bookable_bytes(gpu))
        request = Request(gpu_selectors=(gpu.id,), memory=assignment.memory_mib * MIB, cus=assignment.cus)
        requests.append(node.terms.read(pod, gpu, policy).on_request(request))
    return requests


def _healthy_gpu(node: Node, name: str) -> Gpu:
    gpu = node.names.find(name, list(node.gpus.values()))
    if gpu is None:
        raise AnnotationError(f"{protocol.ALLOCATED} names {show(name)}, which is no GPU of this node")
    if trouble := node.trouble(gpu):
        raise VgpuError(f"{gpu.id} {trouble}", "create the pod again")
    return gpu


def _check_amounts(container: Container, assignment: Assignment, gpu: Gpu, card_bytes: int) -> None:
    """A pod's author can write the annotation too, whereas quotas apply to the limits."""
    stated = read_resources({name: value for name, value in container.limits if name in RESOURCES})
    # Where a limit is absent, the scheduler may have a default of its own.
    memory_mib, cus = range(1, card_bytes // MIB + 1), range(1, gpu.cus + 1)
    if stated.memory is not None:
        wanted_bytes = stated.memory.of(card_bytes) if isinstance(stated.memory, Share) else stated.memory
        memory_mib = range(wanted_bytes // MIB, wanted_bytes // MIB + 1)
    if stated.cores is not None:
        # After 2.10, HAMi rounds up to whole pairs.
        least = max(1, stated.cores.of(gpu.cus))
        cus = range(least, least + -least % gpu.cus_per_wgp + 1)
    if assignment.memory_mib not in memory_mib or assignment.cus not in cus:
        raise AnnotationError(
            f"{protocol.ALLOCATED} gives container {container.name} {assignment.memory_mib} MiB and"
            f" {format_count(assignment.cus, 'CU')} of {gpu.id}, but its limits mean"
            f" {_describe(memory_mib)} MiB and {_describe(cus)}"
        )


def _describe(allowed: range) -> str:
    return str(allowed[0]) if len(allowed) == 1 else f"{allowed.start} to {allowed.stop - 1}"
