"""Makes a container's slice again: after a reboot, or when a finished init container runs once more.

The kubelet asks for a container only once, and repeats that answer at every start. So each answer carries
its slice's record, which the kubelet's checkpoint keeps for as long as it is needed.
"""

from __future__ import annotations

import logging
import os
import time
from collections.abc import Iterator, Sequence

from vgpu.containers import install, selinux
from vgpu.errors import VgpuError
from vgpu.kubernetes import pod_slices
from vgpu.kubernetes.checkpoint import Delivery
from vgpu.kubernetes.pods import Pod
from vgpu.placement.place import on_present_gpus, verify
from vgpu.registry import folder as slice_folder
from vgpu.registry import record
from vgpu.registry.entry import Entry, bookings_of
from vgpu.registry.record import Record
from vgpu.slices.host import Host

_log = logging.getLogger(__name__)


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
                if _write_again(host, slice_id, content):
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
            slice_id = delivery.annotations[pod_slices.ID_ANNOTATION]
            content = record.decode(delivery.annotations[pod_slices.RECORD_ANNOTATION].encode(), ())
        except (KeyError, record.RecordError):
            continue  # another plugin's answer
        if content.allocations and pod_slices.owner_of(content) in ((None, None), (pod.uid, container.name)):
            yield slice_id, pod_slices.owned_by(content._replace(created_at=time.time()), pod, container)


def _write_again(host: Host, slice_id: str, content: Record) -> bool:
    """False while a process keeps the old one alive."""
    with host.transaction() as change:
        if any(entry.id == slice_id for entry in change.live):
            return False
        # Only the same CUs will do, since the container's variables name them.
        allocations = on_present_gpus(content.allocations, host.gpus(), content.name)
        verify(
            allocations, bookings_of(change.live), host.policy(), Entry(slice_id, os.geteuid(), content).turn
        )
        change.add(content._replace(allocations=tuple(allocations)), slice_id=slice_id)
        with host.registry.opened(slice_id) as folder:
            slice_files = host.registry.folder / slice_id / slice_folder.open_to_containers(folder)
        selinux.share_with_containers(*install.own_libraries(install.default_parent(host)), slice_files)
    return True
