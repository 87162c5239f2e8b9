"""The registry's slices of pods: one for each container, booked whether or not a process runs."""

from __future__ import annotations

import logging
import os
import time
from collections.abc import Mapping, Sequence

from vgpu.containers.edits import container_edits
from vgpu.kubernetes.checkpoint import Delivery
from vgpu.kubernetes.endpoint import Answer
from vgpu.kubernetes.pods import Container, Pod
from vgpu.placement.allocation import Allocation
from vgpu.placement.policy import Policy
from vgpu.registry import record
from vgpu.registry.entry import Entry
from vgpu.registry.record import Record
from vgpu.slices import book
from vgpu.slices.host import Host

_log = logging.getLogger(__name__)

POD_UID = "pod_uid"
CONTAINER = "container"
ID_ANNOTATION = "vgpu/slice"
RECORD_ANNOTATION = "vgpu/record"
# The kubelet records an answer at once, but a static pod reaches the API server later.
UNCLAIMED_SECONDS = 60.0
_LONGEST_STEM = record.LONGEST_NAME - 5


def of_pods(live: Sequence[Entry]) -> list[tuple[Entry, Record]]:
    """Other users can write to the registry, and do not speak for the kubelet."""
    return [
        (entry, entry.record)
        for entry in live
        if entry.uid == os.geteuid() and entry.record and entry.record.kind == record.POD
    ]


def new_record(stem: str, allocations: Sequence[Allocation], policy: Policy) -> Record:
    name = f"{record.name_like(stem)[:_LONGEST_STEM]}-{os.urandom(2).hex()}"
    return book.new_record(name, record.POD, os.geteuid(), allocations, policy)


def owned_by(content: Record, pod: Pod, container: Container) -> Record:
    labels = {"namespace": pod.namespace, "pod": pod.name, CONTAINER: container.name, POD_UID: pod.uid}
    group, turn = pod.turn_of(container) or (None, None)
    return content._replace(labels={**content.labels, **labels}, group=group, turn=turn)


def owner_of(content: Record) -> tuple[str | None, str | None]:
    """The pod's uid and the container's name. With layouts, a new slice has neither."""
    return content.labels.get(POD_UID), content.labels.get(CONTAINER)


def answer(host: Host, slice_id: str, content: Record) -> Answer:
    edits = container_edits(host, slice_id, content)
    # Ray refuses to start where only ROCR_VISIBLE_DEVICES is set.
    visible = ",".join(map(str, range(len(content.allocations))))
    return Answer(
        edits._replace(variables={**edits.variables, "HIP_VISIBLE_DEVICES": visible}),
        {ID_ANNOTATION: slice_id, RECORD_ANNOTATION: content.encode().decode().strip()},
    )


def settle(host: Host, pods: Sequence[Pod], deliveries: Sequence[Delivery] | None) -> list[Record]:
    """Name the slices whose container is now known, and end those that are over. Returns the others."""
    by_uid = {pod.uid: pod for pod in pods}
    kept = []
    with host.transaction() as change:
        for entry, before in of_pods(change.live):
            after = _settled(entry, before, by_uid, deliveries)
            if (named := after._replace(kind=record.POD)) != before:
                change.update(entry, named)
            if after.kind == record.POD:
                kept.append(after)
            else:
                change.end(entry)
                _log.info("released %s", after.name)
    return kept


def _settled(
    entry: Entry, content: Record, pods: Mapping[str, Pod], deliveries: Sequence[Delivery] | None
) -> Record:
    """A slice that is over becomes an ordinary one, so that it stays booked while it has a process."""
    own = (found for found in deliveries or () if found.annotations.get(ID_ANNOTATION) == entry.id)
    delivery, booked_for = next(own, None), owner_of(content)
    uid, name = (delivery.pod_uid, delivery.container) if delivery else booked_for
    pod = pods.get(uid or "")
    container = pod.find_container(name or "") if pod else None
    if booked_for[0] is None:
        if pod is None or container is None:
            is_abandoned = deliveries is not None and time.time() - content.created_at > UNCLAIMED_SECONDS
            return content._replace(kind=record.RUN) if is_abandoned else content
        content = owned_by(content, pod, container)
    elif (uid, name) != booked_for:
        _log.warning("the kubelet gave %s to pod %s, which it was not booked for", content.name, pod or uid)
        return content._replace(kind=record.RUN)
    is_over = pod is None or pod.has_ended or container is None or container.is_finished
    return content._replace(kind=record.RUN) if is_over else content
