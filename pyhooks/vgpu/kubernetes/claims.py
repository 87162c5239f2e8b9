"""The slices of pods: one for each container, booked whether or not a process runs.

Nothing here knows how the kubelet asks, so that a driver of another kind can use it.
"""

from __future__ import annotations

import os
from collections.abc import Sequence

from vgpu.containers import install
from vgpu.containers.edits import open_to_containers
from vgpu.kubernetes.pods import Container, Pod
from vgpu.placement.allocation import Allocation
from vgpu.placement.place import on_present_gpus, verify
from vgpu.placement.policy import Policy
from vgpu.registry import record
from vgpu.registry.entry import Entry, bookings_of
from vgpu.registry.record import Record
from vgpu.slices import book
from vgpu.slices.host import Host

POD_UID = "pod_uid"
CONTAINER = "container"
_LONGEST_STEM = record.LONGEST_NAME - 5


def of_pods(live: Sequence[Entry], kinds: Sequence[str] = (record.POD,)) -> list[tuple[Entry, Record]]:
    """Other users can write to the registry, and do not speak for the kubelet."""
    return [
        (entry, entry.record)
        for entry in live
        if entry.uid == os.geteuid() and entry.record and entry.record.kind in kinds
    ]


def new_pod_record(stem: str, allocations: Sequence[Allocation], policy: Policy) -> Record:
    name = f"{record.name_like(stem)[:_LONGEST_STEM]}-{os.urandom(2).hex()}"
    return book.new_record(name, record.POD, os.geteuid(), allocations, policy)


def owned_by(content: Record, pod: Pod, container: Container) -> Record:
    labels = {"namespace": pod.namespace, "pod": pod.name, CONTAINER: container.name, POD_UID: pod.uid}
    group, turn = container.turn(pod.uid) or (None, None)
    return content._replace(labels={**content.labels, **labels}, group=group, turn=turn)


def owner_of(content: Record) -> tuple[str | None, str | None]:
    """The pod's uid and the container's name. With layouts, a new slice has neither."""
    return content.labels.get(POD_UID), content.labels.get(CONTAINER)


def restore(host: Host, slice_id: str, content: Record) -> bool:
    """Makes a slice again under the id that its container mounts. False while the old one is alive."""
    with host.transaction() as change:
        if any(entry.id == slice_id for entry in change.live):
            return False
        # Only the same CUs will do, since the container's variables name them.
        allocations = on_present_gpus(content.allocations, host.gpus(), content.name)
        verify(
            allocations, bookings_of(change.live), host.policy(), Entry(slice_id, os.geteuid(), content).turn
        )
        change.add(content._replace(allocations=tuple(allocations)), slice_id=slice_id)
        open_to_containers(host, slice_id, install.default_parent(host))
    return True
