"""The annotations with which a pod borrows and lends. They hold for each of its GPU containers."""

from __future__ import annotations

import os
from collections.abc import Iterable

from vgpu.hardware.topology import Gpu
from vgpu.kubernetes.elastic import Bounds, Terms, read_terms
from vgpu.kubernetes.events import TERMS_NOT_MET, Events, Subject
from vgpu.kubernetes.pods import Pod
from vgpu.placement.allocation import Allocation
from vgpu.placement.fit import with_ceilings
from vgpu.placement.policy import Policy
from vgpu.placement.room import find_room
from vgpu.registry.record import Record
from vgpu.request.parse import Request, RequestError
from vgpu.slices import elastic
from vgpu.slices.host import Host

PREFIX = "vgpu/"


class PodTerms:
    def __init__(self, bounds: Bounds, events: Events) -> None:
        self._bounds = bounds
        self._events = events

    def read(self, pod: Pod, gpu: Gpu, policy: Policy) -> Terms:
        """A mistaken annotation is left out, with a note. With layouts it is too late to refuse the pod."""
        card_bytes, valid, mistakes = policy.bookable_bytes(gpu), {}, []
        for key, value in _asked(pod).items():
            try:
                read_terms({key: value}, self._bounds, card_bytes, PREFIX)
                valid[key] = value
            except RequestError as error:
                mistakes.append(f"ignoring an annotation: {error}")
        terms = read_terms(valid, self._bounds, card_bytes, PREFIX)
        return terms._replace(notes=(*mistakes, *terms.notes))

    def apply(self, host: Host, content: Record, pod: Pod) -> Record:
        """The slice on the pod's terms. An event tells the pod what it does not get."""
        if not _asked(pod):
            return content
        if content.overdraft_bytes is None:
            self._warn(pod, ["it has the shim of an earlier vgpu, which takes no loans (create it again)"])
            return content
        policy = host.policy()
        by_gpu = [(one, self.read(pod, one.gpu, policy)) for one in content.allocations]
        allocations = tuple(_with_terms(one, terms, policy) for one, terms in by_gpu)
        content = by_gpu[0][1].on_record(content._replace(allocations=allocations))
        notes = [note for _, terms in by_gpu for note in terms.notes]
        notes += [
            f"{PREFIX}max-cores bounds only loans, and this resource runs on {one.cus} shared CUs"
            for one, (_, terms) in zip(allocations, by_gpu, strict=True)
            if terms.max_cores and not one.exclusive and one.max_cus < one.cus
        ]
        self._warn(pod, [*notes, *elastic.warnings(host, content, os.geteuid(), policy)])
        return content

    def _warn(self, pod: Pod, notes: Iterable[str]) -> None:
        if message := "; ".join(dict.fromkeys(notes)):
            self._events.warn(Subject(pod.namespace, pod.name, pod.uid), TERMS_NOT_MET, message)


def _asked(pod: Pod) -> dict[str, str]:
    return {key: value for key, value in pod.annotations.items() if key.startswith(PREFIX)}


def _with_terms(allocation: Allocation, terms: Terms, policy: Policy) -> Allocation:
    if terms.best_effort:
        allocation = allocation._replace(cu_mask=0, exclusive=True)
    return with_ceilings(allocation, terms.on_request(Request()), find_room(allocation.gpu, (), policy))
