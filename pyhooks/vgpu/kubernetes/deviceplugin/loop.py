"""The device plugin's main loop, which keeps the kubelet, the API server and the registry in step."""

from __future__ import annotations

import logging
import threading
import time
from pathlib import Path
from typing import Protocol

from vgpu.hardware.uevents import GpuEvent
from vgpu.kubernetes.deviceplugin.endpoint import Endpoint
from vgpu.kubernetes.deviceplugin.node import Node
from vgpu.kubernetes.probes import note_progress
from vgpu.kubernetes.retries import Attempts

_log = logging.getLogger(__name__)

TICK_SECONDS = 0.5
RESCAN_SECONDS = 5.0
RESYNC_SECONDS = 30.0
RETRY_SECONDS = 2.0
_FINISH_SECONDS = 20.0


class Mode(Protocol):
    endpoints: list[Endpoint]

    def publish(self) -> None:
        """Tell the endpoints what there is to offer."""

    def reconcile(self) -> None:
        """Catch up with the API server, under the node's lock."""


class Plugin:
    def __init__(self, node: Node, mode: Mode, probe_folder: Path | None = None) -> None:
        self.node = node
        self.mode = mode
        self.stopping = threading.Event()
        self._probe_folder = probe_folder
        self._rescan_at = 0.0
        self._resync_at = 0.0
        self._pods_changed = False
        self._attempts = Attempts()

    def run(self) -> None:
        """Until `stopping` is set. The slices stay booked."""
        watch = self.node.cluster.watch_pods
        threading.Thread(target=watch, args=(self._note_pod_change, self.stopping), daemon=True).start()
        report = self.node.events.run
        reporter = threading.Thread(target=report, args=(lambda: self.node.host, self.stopping), daemon=True)
        reporter.start()
        if not self.node.gpus:
            _log.warning("found no AMD GPU, and will wait for one")
        try:
            while not self.stopping.is_set():
                self._tick()
                self.stopping.wait(TICK_SECONDS)
        finally:
            for endpoint in self.mode.endpoints:
                endpoint.stop(_FINISH_SECONDS)
        reporter.join(_FINISH_SECONDS)

    def note_gpu_event(self, event: GpuEvent) -> None:
        self.node.health.note_event(event)
        self._rescan_at = 0

    def _note_pod_change(self) -> None:
        self._pods_changed = True

    def _tick(self) -> None:
        now = time.monotonic()
        if now >= self._rescan_at:
            self._rescan_at = now + RESCAN_SECONDS
            self._attempts.run("GPUs", self._rescan)
        has_news = self._pods_changed or self.node.has_unclaimed_slices
        is_hurried = has_news and not self._attempts.is_failing("pods")
        # A call of the kubelet's may hold the lock through an outage.
        if (is_hurried or now >= self._resync_at) and self.node.lock.acquire(blocking=False):
            try:
                self._pods_changed = False
                is_done = self._attempts.run("pods", self._reconcile)
            finally:
                self.node.lock.release()
            self._resync_at = now + (RESYNC_SECONDS if is_done else RETRY_SECONDS)
        # Nothing is offered until it is known what the running pods hold.
        is_ready = self.node.legacy is not None and self._attempts.run("kubelet", self._keep_registered)
        self._attempts.run("probes", lambda: note_progress(self._probe_folder, is_ready))

    def _rescan(self) -> None:
        if self.node.rescan():
            self._resync_at = 0
        self.mode.publish()

    def _reconcile(self) -> None:
        try:
            self.mode.reconcile()
        finally:
            self.mode.publish()

    def _keep_registered(self) -> None:
        for endpoint in self.mode.endpoints:
            endpoint.keep_registered()
