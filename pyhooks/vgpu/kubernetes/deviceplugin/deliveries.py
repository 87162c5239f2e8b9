"""Keeps the slices of pods in step with the answers that the kubelet has delivered.

The kubelet asks for a container only once, and repeats that answer at every start. So each answer carries its
slice's record. With it the slice is made again after a reboot, or when an init container runs once more.
"""

from __future__ import annotations

import logging
import time
from collections.abc import Iterator, Mapping, Sequence

from vgpu.containers.edits import container_edits
from vgpu.errors import VgpuError
from vgpu.kubernetes.claims import of_pods, owned_by, owner_of, restore
from vgpu.kubernetes.deviceplugin.checkpoint import Delivery
from vgpu.kubernetes.deviceplugin.endpoint import Answer
from vgpu.kubernetes.pods import Pod
from vgpu.registry import record
from vgpu.registry.entry import Entry
from vgpu.registry.record import Record
from vgpu.slices.host import Host

_log = logging.getLogger(__name__)

ID_ANNOTATION = "vgpu/slice"
RECORD_ANNOTATION = "vgpu/record"
# The kubelet records an answer at once, but a static pod reaches the API server later.
UNCLAIMED_SECONDS = 60.0


def answer_for(host: Host, slice_id: str, content: Record) -> Answer:
    return Answer(
        container_edits(host, slice_id, content),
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
    """The record with its owner, if that is known by now. Its kind is RUN if the slice is over."""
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


class Reviver:
    def __init__(self) -> None:
        self._failures: set[str] = set()

    def revive(
        self, host: Host, pods: Sequence[Pod], deliveries: Sequence[Delivery], kept: Sequence[Record]
    ) -> list[Record]:
        """Returns the slices that it added to `kept`. A lasting failure is logged once."""
        names = {content.name for content in kept}
        earlier, self._failures = self._failures, set()
        revived = []
        for slice_id, content in _needed(pods, deliveries):
            if content.name in names:
                continue
            try:
                if restore(host, slice_id, content):
                    revived.append(content)
                    _log.info("made %s again", content.name)
            except (VgpuError, OSError) as error:
                self._failures.add(slice_id)
                if slice_id not in earlier:
                    pod = f"{content.labels['namespace']}/{content.labels['pod']}"
                    _log.warning(
                        "pod %s is refused its GPU: cannot make %s again: %s", pod, content.name, error
                    )
        return revived


def _needed(pods: Sequence[Pod], deliveries: Sequence[Delivery]) -> Iterator[tuple[str, Record]]:
    """The slices that the kubelet would mount if it started their containers now."""
    by_uid = {pod.uid: pod for pod in pods if not pod.has_ended}
    for delivery in deliveries:
        pod = by_uid.get(delivery.pod_uid)
        container = pod.find_container(delivery.container) if pod else None
        if pod is None or container is None or container.is_finished:
            continue
        try:
            slice_id = delivery.annotations[ID_ANNOTATION]
            content = record.decode(delivery.annotations[RECORD_ANNOTATION].encode(), ())
        except (KeyError, record.RecordError):
            continue  # another plugin's answer
        if content.allocations and owner_of(content) in ((None, None), (pod.uid, container.name)):
            yield slice_id, owned_by(content._replace(created_at=time.time()), pod, container)
