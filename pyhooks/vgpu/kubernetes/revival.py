"""Makes a container's slice again: after a reboot, or when a finished init container runs once more.

The kubelet asks for a container only once, and repeats that answer at every start. So each answer carries
its slice's record, which the kubelet's checkpoint keeps for as long as it is needed.
"""

from __future__ import annotations

import logging
import os
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from vgpu.base import files as folders
from vgpu.containers import install, selinux
from vgpu.errors import VgpuError
from vgpu.hardware.topology import find_gpu
from vgpu.host import Host
from vgpu.kubernetes import pod_slices
from vgpu.kubernetes.checkpoint import Delivery
from vgpu.kubernetes.pods import Pod
from vgpu.placement.place import GpuGrant
from vgpu.placement.room import find_room
from vgpu.registry import folder as entries
from vgpu.registry import record
from vgpu.registry.folder import Entry
from vgpu.registry.record import Record
from vgpu.registry.store import turn_of
from vgpu.slices import book as admission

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
            content = record.decode(delivery.annotations[pod_slices.RECORD_ANNOTATION].encode())
        except (KeyError, record.RecordError):
            continue  # another plugin's answer
        if content.gpus and pod_slices.owner_of(content) in ((None, None), (pod.uid, container.name)):
            yield slice_id, pod_slices.owned_by(content._replace(created_at=time.time()), pod, container)


def _write_again(host: Host, slice_id: str, content: Record) -> bool:
    """False while a process keeps the old one alive."""
    with host.registry.locked() as live:
        if any(entry.id == slice_id for entry in live):
            return False
        grants = _regain(host, Entry(slice_id, os.geteuid(), content), live)
        # A reboot may change the driver's gpu_id.
        content = content._replace(gpus=tuple(map(admission.share_of, grants)))
        path = str(host.registry.folder / slice_id)
        # A runtime that was asked to mount it meanwhile has made empty folders in its place.
        folders.remove_tree(path)
        try:
            admission.write_folder(host, slice_id, content, os.geteuid())
            with host.registry.opened(slice_id) as folder:
                slice_files = Path(path, entries.open_to_containers(folder))
            selinux.share_with_containers(*install.own_libraries(install.default_parent(host)), slice_files)
        except BaseException:
            folders.remove_tree(path)
            raise
    return True


def _regain(host: Host, entry: Entry, live: Sequence[Entry]) -> list[GpuGrant]:
    """Only the same CUs will do, since the container's variables name them."""
    bookings = host.registry.bookings(live, host.gpus())
    grants = []
    for share in entry.shares(()):
        gpu = find_gpu(host.gpus(), share.id)
        if gpu is None:
            raise VgpuError(f"{share.id} is not here")
        grant = GpuGrant(gpu, share.memory_bytes, share.cu_mask, not share.shared)
        room = find_room(gpu, bookings, host.policy(), turn=turn_of(entry))
        if grant.memory_bytes > room.free_bytes or not pod_slices.has_cus_for(room, grant):
            raise VgpuError(f"others have taken its room on {gpu.id}", "create the pod again")
        grants.append(grant)
    return grants
