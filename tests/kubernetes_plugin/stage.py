"""The plugin in this process, on a simulated machine, between a stand-in API server and kubelet."""

from __future__ import annotations

import json
import shutil
import threading
import uuid
from pathlib import Path
from typing import NamedTuple

import grpc
import pytest

import vgpu_shim
from kubernetes_plugin import hami_model
from kubernetes_plugin.api_server import NODE_NAME, ApiServer
from kubernetes_plugin.kubelet import Kubelet
from support import wait_for
from vgpu.host import open_host
from vgpu.kubernetes.cluster import connect
from vgpu.kubernetes.deviceplugin.hami.mode import HamiMode
from vgpu.kubernetes.deviceplugin.layouts import read_layouts
from vgpu.kubernetes.deviceplugin.loop import Plugin
from vgpu.kubernetes.deviceplugin.node import Node
from vgpu.kubernetes.deviceplugin.stock import StockMode
from vgpu.kubernetes.elastic import Bounds

GPU = "amd.com/gpu"


class Given(NamedTuple):
    """What a container would find."""

    variables: dict[str, str]
    devices: list[str]
    grant_path: Path
    shares: list[tuple[int, int, str]]
    """From its grant: the GPU's index on the node, MiB, and CUs."""


class Stage:
    def __init__(self, folder: Path, spec: str):
        self.folder = folder
        self.spec = spec
        self.environ = {
            "VGPU_STATE_DIR": str(folder / "state"),
            "VGPU_ADMIN_FILE": str(folder / "admin.toml"),
        }
        (folder / "admin.toml").touch()
        self.host = open_host(spec, self.environ)
        self.gpus = self.host.gpus()
        self.api = ApiServer()
        self.kubeconfig = self.api.write_kubeconfig(folder / "kubeconfig")
        self.kubelet = Kubelet(folder)
        self.plugin = None

    def start(self, layouts=None, **bounds):
        self.stop()
        cluster = connect(NODE_NAME, str(self.kubeconfig))
        node = Node(lambda: open_host(self.spec, self.environ), cluster, self.folder, Bounds(**bounds))
        if layouts:
            (self.folder / "layouts.yaml").write_text(layouts)
            mode = StockMode(node, read_layouts(str(self.folder / "layouts.yaml")))
        else:
            mode = HamiMode(node, self.kubelet.pod_resources)
        self.kubelet.devices = {}
        self.plugin = Plugin(node, mode, self.folder)
        self._thread = threading.Thread(target=self.plugin.run)
        self._thread.start()
        wait_for(lambda: len(self.kubelet.devices) == len(mode.endpoints), "the plugin to register")
        return self

    def stop(self):
        if self.plugin:
            self.plugin.stopping.set()
            self._thread.join()

    def close(self):
        self.stop()
        self.kubelet.stop()
        self.api.close()

    @property
    def lock(self):
        return self.api.node["metadata"]["annotations"].get(hami_model.LOCK)

    def registered(self):
        return json.loads(self.api.node["metadata"]["annotations"].get(hami_model.REGISTER, "[]"))

    def add_pod(self, name, *containers, init=(), annotations=None, phase="Pending"):
        metadata = {
            "name": name,
            "namespace": "team",
            "uid": str(uuid.uuid4()),
            "annotations": annotations or {},
        }
        spec = {"initContainers": list(init), "containers": list(containers)}
        with self.api.changing():
            self.api.pods[name] = {"metadata": metadata, "spec": spec, "status": {"phase": phase}}
        return self.api.pods[name]

    def schedule(self, name, *containers, init=(), gpus=(), is_padded=False, terms=None):
        chosen = {hami_model.USE_GPUS: ",".join(self.gpus[index].id for index in gpus)}
        with self.api.changed:
            pod = self.add_pod(name, *containers, init=init, annotations={**chosen, **(terms or {})})
            self.api.annotate(pod, hami_model.assign(pod, self.api.node, is_padded))
            if hami_model.takes_lock(pod):
                self.api.annotate(self.api.node, {hami_model.LOCK: hami_model.lock_for(pod)})
        return pod

    def allocate(self, pod, container="app", count=1, resource=GPU, ids=None):
        answer = self.kubelet.allocate(
            resource, ids or list(self.kubelet.devices[resource])[:count], pod, container
        )
        (folder,) = [mount for mount in answer.mounts if mount.container_path == "/.vgpu/slice"]
        assert folder.read_only
        grant_path = Path(folder.host_path, "grant")
        return Given(
            dict(answer.variables),
            [device.container_path for device in answer.devices],
            grant_path,
            self.shares(grant_path),
        )

    def shares(self, grant_path):
        with grant_path.open("rb") as file:
            grant = vgpu_shim.read_grant(file.fileno())
        indices = {gpu.gpu_id: gpu.index for gpu in self.gpus}
        return [
            (indices[g.gpu_id], g.limit_bytes >> 20, vgpu_shim.format_cu_list(g.cus or ()))
            for g in grant.gpus
        ]

    def reboot(self):
        """The registry is in memory, and the kubelet's checkpoint is on disk."""
        self.stop()
        shutil.rmtree(self.host.registry.folder)

    def admit(self, pod):
        counts = {entry["name"]: hami_model.limit(entry, GPU) for entry in hami_model.all_containers(pod)}
        given = {name: self.allocate(pod, name, count) for name, count in counts.items() if count}
        self.set_status(pod, startTime="2026-01-01T00:00:00Z")
        return given

    def run(self, name, container, **options):
        return self.admit(self.schedule(name, container, **options))["app"]

    def refusal(self, pod, **options):
        with pytest.raises(grpc.RpcError) as caught:
            self.allocate(pod, **options)
        assert caught.value.code() == grpc.StatusCode.FAILED_PRECONDITION, caught.value.details()
        self.set_status(pod, phase="Failed")
        return caught.value.details()

    def set_status(self, pod, **status):
        with self.api.changing():
            pod["status"].update(status)

    def finish_init(self, pod, name):
        self.set_status(pod, initContainerStatuses=[{"name": name, "state": {"terminated": {"exitCode": 0}}}])

    def delete(self, name):
        with self.api.changing():
            del self.api.pods[name]

    def slice_of(self, pod):
        entries = (entry for entry in self.host.registry.live_entries() if entry.record)
        return next((entry for entry in entries if entry.record.labels.get("pod") == pod), None)

    def wait_for_event(self, pod, reason):
        def find():
            wanted = (pod["metadata"]["uid"], reason)
            events = list(self.api.events.values())
            return next((e for e in events if (e["involvedObject"]["uid"], e["reason"]) == wanted), None)

        return wait_for(find, f"the event {reason}")

    def owners(self):
        records = [entry.record for entry in self.host.registry.live_entries() if entry.record]
        return sorted(
            "/".join(r.labels.get(key, "?") for key in ("namespace", "pod", "container")) for r in records
        )

    def wait_for_owners(self, *owners):
        wait_for(lambda: self.owners() == sorted(owners), f"the slices to be those of {owners}")
