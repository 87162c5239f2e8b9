"""The registry's slices of pods: one for each container, booked whether or not a process runs."""

from __future__ import annotations

import logging
import os
import time
from collections.abc import Mapping, Sequence

from vgpu.base import files as folders
from vgpu.base.users import user_name
from vgpu.containers.edits import container_edits
from vgpu.host import Host
from vgpu.kubernetes.checkpoint import Delivery
from vgpu.kubernetes.endpoint import Answer
from vgpu.kubernetes.pods import Container, Pod
from vgpu.placement.place import GpuGrant
from vgpu.placement.room import Room
from vgpu.registry import folder as entries
from vgpu.registry import record
from vgpu.registry.folder import Entry
from vgpu.registry.record import Record
from vgpu.slices import book as admission
from vgpu.slices import standing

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


def new_record(stem: str, grants: Sequence[GpuGrant], labels: Mapping[str, str]) -> Record:
    return Record(
        name=f"{record.name_like(stem)[:_LONGEST_STEM]}-{os.urandom(2).hex()}",
        kind=record.POD,
        owner=user_name(os.geteuid()),
        created_at=time.time(),
        gpus=tuple(map(admission.share_of, grants)),
        labels=labels,
        variables=admission.grant_variables(grants),
    )


def owned_by(content: Record, pod: Pod, container: Container) -> Record:
    labels = {"namespace": pod.namespace, "pod": pod.name, CONTAINER: container.name, POD_UID: pod.uid}
    group, turn = pod.turn_of(container) or (None, None)
    return content._replace(labels={**content.labels, **labels}, group=group, turn=turn)


def owner_of(content: Record) -> tuple[str | None, str | None]:
    """The pod's uid and the container's name. With layouts, a new slice has neither."""
    return content.labels.get(POD_UID), content.labels.get(CONTAINER)


def has_cus_for(room: Room, grant: GpuGrant) -> bool:
    return not grant.cu_mask & (room.exclusive_cu_mask | (room.shared_cu_mask if grant.exclusive else 0))


def write_all(host: Host, contents: Sequence[Record]) -> list[str]:
    """All or none, under the registry's lock. Returns their ids."""
    slice_ids = [entries.new_id(content.name) for content in contents]
    try:
        for slice_id, content in zip(slice_ids, contents, strict=True):
            admission.write_folder(host, slice_id, content, os.geteuid())
    except BaseException:
        for slice_id in slice_ids:
            folders.remove_tree(str(host.registry.folder / slice_id))
        raise
    return slice_ids


def answer(host: Host, slice_id: str, content: Record, grants: Sequence[GpuGrant]) -> Answer:
    edits = container_edits(host, slice_id, content, grants)
    # Ray refuses to start where only ROCR_VISIBLE_DEVICES is set.
    visible = ",".join(map(str, range(len(grants))))
    return Answer(
        edits._replace(variables={**edits.variables, "HIP_VISIBLE_DEVICES": visible}),
        {ID_ANNOTATION: slice_id, RECORD_ANNOTATION: content.encode().decode().strip()},
    )


def settle(host: Host, pods: Sequence[Pod], deliveries: Sequence[Delivery] | None) -> list[Record]:
    """Name the slices whose container is now known, and end those that are over. Returns the others."""
    by_uid = {pod.uid: pod for pod in pods}
    kept, has_ended_any = [], False
    with host.registry.locked() as live:
        for entry, before in of_pods(live):
            after = _settled(entry, before, by_uid, deliveries)
            if after != before:
                standing.save(host, entry, after)
            if after.kind == record.POD:
                kept.append(after)
            else:
                has_ended_any = True
                _log.info("released %s", after.name)
    if has_ended_any:
        with host.registry.locked():
            pass  # which clears them, unless a process still holds one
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
