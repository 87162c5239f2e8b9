"""The DRA driver's main loop, which keeps the ResourceSlice, the claims' slices and the kubelet in step."""

from __future__ import annotations

import logging
import threading
import time
from pathlib import Path

from vgpu.hardware.uevents import GpuEvent
from vgpu.kubernetes.dra.devices import DRIVER, device_name
from vgpu.kubernetes.dra.endpoint import Endpoint
from vgpu.kubernetes.dra.node import Node
from vgpu.kubernetes.dra.offers import Offer, make_offers
from vgpu.kubernetes.dra.publisher import Publisher
from vgpu.kubernetes.probes import note_progress
from vgpu.kubernetes.retries import Attempts

_log = logging.getLogger(__name__)

TICK_SECONDS = 0.25
RESCAN_SECONDS = 2.0
RESYNC_SECONDS = 30.0
RETRY_SECONDS = 2.0
_FINISH_SECONDS = 20.0


class Driver:
    def __init__(self, node: Node, probe_folder: Path | None = None) -> None:
        self.node = node
        self.stopping = threading.Event()
        self._probe_folder = probe_folder
        self._endpoint = Endpoint(node, lambda: self._hurry("GPUs"))
        self._publisher = Publisher(node.cluster)
        self._attempts = Attempts()
        self._offers: list[Offer] | None = None
        self._troubles: dict[str, str | None] = {}
        self._jobs = {
            "GPUs": (self._rescan, RESCAN_SECONDS),
            "ResourceSlice": (self._publish, RESYNC_SECONDS),
            "pods": (node.follow_pods, RESYNC_SECONDS),
            "claims": (node.follow_claims, RESYNC_SECONDS),
        }
        self._due_at = dict.fromkeys(self._jobs, 0.0)

    def run(self) -> None:
        """Until `stopping` is set. The slices stay booked."""
        cluster, stopping = self.node.cluster, self.stopping
        for work in (
            lambda: cluster.watch_pods(lambda: self._hurry("pods"), stopping),
            lambda: cluster.watch_resource_slices(DRIVER, lambda: self._hurry("ResourceSlice"), stopping),
            lambda: self.node.events.run(self.node.open_host, stopping),
        ):
            threading.Thread(target=work, daemon=True).start()
        if not self.node.open_host().gpus():
            _log.warning("found no AMD GPU, and will wait for one")
        try:
            while not stopping.is_set():
                self._tick()
                stopping.wait(TICK_SECONDS)
        finally:
            self._endpoint.stop(_FINISH_SECONDS)

    def note_gpu_event(self, event: GpuEvent) -> None:
        self.node.health.note_event(event)
        self._hurry("GPUs")

    def _hurry(self, subject: str) -> None:
        if not self._attempts.is_failing(subject):
            self._due_at[subject] = 0

    def _tick(self) -> None:
        is_serving = self._attempts.run("kubelet", self._endpoint.keep_serving)
        for subject, (job, period_seconds) in self._jobs.items():
            if time.monotonic() >= self._due_at[subject]:
                self._due_at[subject] = time.monotonic() + period_seconds  # first, so that no hurry is lost
                if not self._attempts.run(subject, job):
                    self._due_at[subject] = time.monotonic() + RETRY_SECONDS
        is_ready = is_serving and self._endpoint.is_registered
        is_ready = is_ready and not any(map(self._attempts.is_failing, ("GPUs", "ResourceSlice")))
        self._attempts.run("probes", lambda: note_progress(self._probe_folder, is_ready))

    def _rescan(self) -> None:
        node = self.node
        node.repair()
        host = node.open_host()
        gpus = {device_name(gpu): gpu for gpu in host.gpus()}
        troubles = {device: node.health.trouble(host, gpu) for device, gpu in gpus.items()}
        with node.lock:
            claims = [claim for claim, _ in node.store.by_uid.values()]
            offers = make_offers(host, [gpu for device, gpu in gpus.items() if not troubles[device]], claims)
        claimed = {device for claim in claims for device in claim.devices}
        troubles |= dict.fromkeys((claimed | self._troubles.keys()) - troubles.keys(), "is gone")
        for device, trouble in troubles.items():
            if trouble != self._troubles.get(device):
                _log.warning("%s %s", device, trouble or "is healthy again")
        if troubles != self._troubles:
            self._troubles = troubles
            self._endpoint.report_health(troubles)
        if offers != self._offers:
            self._offers = offers
            self._hurry("ResourceSlice")

    def _publish(self) -> None:
        if self._offers is not None:
            self._publisher.publish(self._offers)
