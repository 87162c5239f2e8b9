"""What both modes know of the node: its GPUs, their health, and its pods."""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable
from pathlib import Path

from vgpu.hardware.topology import Gpu, is_repartitioned
from vgpu.kubernetes import claims
from vgpu.kubernetes.cluster import Cluster
from vgpu.kubernetes.deviceplugin import checkpoint
from vgpu.kubernetes.deviceplugin.deliveries import ID_ANNOTATION, Keeper
from vgpu.kubernetes.deviceplugin.hami import annotations as protocol
from vgpu.kubernetes.deviceplugin.hami import takeover
from vgpu.kubernetes.deviceplugin.pod_terms import PodTerms
from vgpu.kubernetes.elastic import Bounds
from vgpu.kubernetes.events import Events
from vgpu.kubernetes.health import Health
from vgpu.kubernetes.pods import Pod
from vgpu.slices.host import Host

_log = logging.getLogger(__name__)


class Node:
    def __init__(
        self, open_host: Callable[[], Host], cluster: Cluster, kubelet_folder: Path, bounds: Bounds
    ) -> None:
        self.cluster = cluster
        self.events = Events(cluster)
        self.terms = PodTerms(bounds, self.events)
        self.kubelet_folder = kubelet_folder
        self.host = open_host()
        self.gpus: dict[str, Gpu] = {}
        """By id: all that were offered, also the lost ones, but not those of an earlier partition mode."""
        self.health = Health()
        self.names = takeover.GpuNames()
        self.legacy: takeover.Legacy | None = None
        """None until the API server has answered once."""
        self.has_unclaimed_slices = False
        """A slice of a layout has yet to learn its pod, and with it the pod's terms."""
        self.lock = threading.Lock()
        """Held from a listing of the pods to the last decision that rests on it."""
        self._open_host = open_host
        self._keeper = Keeper(self.terms, self.events)
        self._troubles: dict[str, str | None] = {}
        self.rescan()

    def rescan(self) -> bool:
        """True if a GPU came, or changed its health or its partition mode."""
        host = self._open_host()
        policy = host.policy()
        kept = {name: gpu for name, gpu in self.gpus.items() if not is_repartitioned(gpu, host.gpus())}
        has_switched = len(kept) < len(self.gpus)
        self.gpus = kept | {gpu.id: gpu for gpu in host.gpus() if not policy.excludes(gpu)}
        self.host = host
        before, self._troubles = self._troubles, {name: self.trouble(gpu) for name, gpu in self.gpus.items()}
        for name, trouble in self._troubles.items():
            if trouble != before.get(name):
                _log.warning("%s %s", name, trouble or "is healthy again")
        return has_switched or self._troubles != before

    def trouble(self, gpu: Gpu) -> str | None:
        """Why no new container may have this GPU, worded to follow its name."""
        if trouble := self.health.trouble(self.host, gpu):
            return trouble
        if self.legacy and gpu.id in self.legacy.withheld:
            return f"may be in use by pod {self.legacy.withheld[gpu.id]}, which another plugin started"
        return None

    def sync(self, cluster: Cluster) -> list[Pod]:
        """Bring the registry in line with the pods, and return them. The caller holds `lock`."""
        self.has_unclaimed_slices = False  # first, since a slice may be made meanwhile
        if self.legacy is None:
            self.names.learn(cluster.node_annotations().get(protocol.REGISTER))
        pods = cluster.pods()
        deliveries = checkpoint.read_deliveries(self.kubelet_folder)
        kept = self._keeper.settle(self.host, pods, deliveries)
        kept += self._keeper.revive(self.host, pods, deliveries or (), kept)
        owners = {content.labels.get(claims.POD_UID) for content in kept}
        if deliveries is not None and None in owners:
            self.has_unclaimed_slices = True
        # A pod that has our answer but no slice is refused the GPU, so it holds nothing.
        owners |= {found.pod_uid for found in deliveries or () if ID_ANNOTATION in found.annotations}
        strangers = [pod for pod in pods if not pod.has_ended and pod.uid not in owners]
        self.legacy = takeover.survey(strangers, deliveries or (), self.names, list(self.gpus.values()))
        return pods
