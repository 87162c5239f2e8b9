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
from vgpu.kubernetes.deviceplugin.pod_terms import PodTerms
from vgpu.kubernetes.events import SLICE_REFUSED, Events, Subject, labelled_subjects
from vgpu.kubernetes.pods import Container, Pod
from vgpu.placement.place import on_present_gpus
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


class Keeper:
    """For one thread at a time."""

    def __init__(self, terms: PodTerms, events: Events) -> None:
        self._terms = terms
        self._events = events
        self._failures: set[str] = set()

    def settle(self, host: Host, pods: Sequence[Pod], deliveries: Sequence[Delivery] | None) -> list[Record]:
        """Name the slices whose container is now known, and end those that are over. Returns the others."""
        by_uid = {pod.uid: pod for pod in pods}
        kept = []
        with host.transaction() as change:
            for entry, before in of_pods(change.live):
                content, is_over = self._settled(entry, before, by_uid, deliveries)
                # A slice of a layout learns its pod only now, and with it the pod's terms.
                pod = by_uid.get(owner_of(content)[0] or "") if content != before and not is_over else None
                if pod and (on_terms := self._terms.apply(host, content, pod)) != content:
                    change.resize(entry, content := on_terms)
                elif content != before:
                    change.update(entry, content)
                if is_over:
                    self._events.note_slice(host, entry, content)
                    change.end(entry)
                    _log.info("released %s", content.name)
                else:
                    kept.append(content)
        return kept

    def revive(
        self, host: Host, pods: Sequence[Pod], deliveries: Sequence[Delivery], kept: Sequence[Record]
    ) -> list[Record]:
        """Returns the slices that it added to `kept`. A lasting failure is logged once."""
        names = {content.name for content in kept}
        earlier, self._failures = self._failures, set()
        revived = []
        for slice_id, delivered, pod, container in _needed(pods, deliveries):
            if delivered.name in names:
                continue
            content = owned_by(delivered._replace(created_at=time.time()), pod, container)
            try:
                if owner_of(delivered)[0] is None:
                    present = on_present_gpus(content.allocations, host.gpus(), content.name)
                    content = self._terms.apply(host, content._replace(allocations=tuple(present)), pod)
                if restore(host, slice_id, content):
                    revived.append(content)
                    _log.info("made %s again", content.name)
            except (VgpuError, OSError) as error:
                self._failures.add(slice_id)
                if slice_id not in earlier:
                    subject = Subject(pod.namespace, pod.name, pod.uid, container.name)
                    self._refuse(subject, f"cannot make {content.name} again: {error}")
        return revived

    def _settled(
        self, entry: Entry, content: Record, pods: Mapping[str, Pod], deliveries: Sequence[Delivery] | None
    ) -> tuple[Record, bool]:
        """The record with its owner, if that is known by now, and whether the slice is over."""
        own = (found for found in deliveries or () if found.annotations.get(ID_ANNOTATION) == entry.id)
        delivery, booked_for = next(own, None), owner_of(content)
        uid, name = (delivery.pod_uid, delivery.container) if delivery else booked_for
        pod = pods.get(uid or "")
        container = pod.find_container(name or "") if pod else None
        if booked_for[0] is None:
            if pod is None or container is None:
                return (
                    content,
                    deliveries is not None and time.time() - content.created_at > UNCLAIMED_SECONDS,
                )
            content = owned_by(content, pod, container)
        elif (uid, name) != booked_for:
            receiver = [Subject(pod.namespace, pod.name, pod.uid, name)] if pod else []
            for subject in (*labelled_subjects(content), *receiver):
                self._refuse(subject, "the kubelet gave one pod's slice to another (create the pod again)")
            return content, True
        return content, pod is None or pod.has_ended or container is None or container.is_finished

    def _refuse(self, subject: Subject, reason: str) -> None:
        _log.warning("pod %s/%s is refused its GPU: %s", subject.namespace, subject.pod, reason)
        self._events.warn(subject, SLICE_REFUSED, f"refused its GPU: {reason}")


def _needed(
    pods: Sequence[Pod], deliveries: Sequence[Delivery]
) -> Iterator[tuple[str, Record, Pod, Container]]:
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
            yield slice_id, content, pod, container
