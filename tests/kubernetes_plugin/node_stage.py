"""What the stages of the device plugin and the DRA driver share: a simulated machine and an API server."""

from __future__ import annotations

import tempfile
import threading
from pathlib import Path

import vgpu_shim
from kubernetes_plugin.api_server import NODE_NAME, ApiServer
from support import wait_for
from vgpu.host import open_host
from vgpu.kubernetes import events, retries
from vgpu.kubernetes.cluster import connect


class NodeStage:
    """A subclass has `gpus`, by which `shares_in` numbers them."""

    def __init__(self, folder: Path, spec: str):
        self.folder = folder
        self.spec = spec
        self.environ = {
            "VGPU_STATE_DIR": str(folder / "state"),
            "VGPU_ADMIN_FILE": str(folder / "admin.toml"),
        }
        (folder / "admin.toml").touch()
        self.api = ApiServer()
        self.kubeconfig = self.api.write_kubeconfig(folder / "kubeconfig")
        self._loop = None

    @property
    def host(self):
        return open_host(self.spec, self.environ)

    def connect(self):
        return connect(NODE_NAME, str(self.kubeconfig))

    def run_in_thread(self, loop):
        self._loop, self._thread = loop, threading.Thread(target=loop.run)
        self._thread.start()
        return loop

    def stop(self):
        if self._loop:
            self._loop.stopping.set()
            self._thread.join()

    def close(self):
        self.stop()
        self.api.close()

    def records(self):
        return [entry.record for entry in self.host.registry.live_entries() if entry.record]

    def shares_in(self, grant_path):
        """Each GPU's index on the node, MiB, and CUs."""
        with open(grant_path, "rb") as file:
            grant = vgpu_shim.read_grant(file.fileno())
        indices = {gpu.gpu_id: gpu.index for gpu in self.gpus}
        return [
            (indices.get(one.gpu_id), one.limit_bytes >> 20, vgpu_shim.format_cu_list(one.cus or ()))
            for one in grant.gpus
        ]

    def wait_for_event(self, pod, reason):
        def find():
            wanted = (pod["metadata"]["uid"], reason)
            events = list(self.api.events.values())
            return next((e for e in events if (e["involvedObject"]["uid"], e["reason"]) == wanted), None)

        return wait_for(find, f"the event {reason}")


def stage_maker(monkeypatch, kind, loop, **seconds):
    """The body of a `make_stage` fixture. `seconds` speed up the clocks of the module `loop`."""
    for name, value in seconds.items():
        monkeypatch.setattr(loop, f"{name}_SECONDS", value)
    monkeypatch.setattr(events, "CHECK_SECONDS", 0.2)
    monkeypatch.setattr(retries, "ROOM_WAIT_SECONDS", 0)
    stages = []
    # Not in tmp_path, which is too long for a socket.
    with tempfile.TemporaryDirectory(prefix="vgpu-test-") as folder:

        def make(spec="mi300x:2"):
            stages.append(kind(Path(folder), spec))
            return stages[-1]

        yield make
        for stage in stages:
            stage.close()
