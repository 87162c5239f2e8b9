"""The plugin in this process, on a simulated machine, between a stand-in API server and kubelet."""

from __future__ import annotations

import json
import shutil
import uuid
from pathlib import Path
from typing import NamedTuple

import grpc
import pytest

from kubernetes_plugin import hami_model
from kubernetes_plugin.kubelet import Kubelet
from kubernetes_plugin.node_stage import NodeStage
from support import wait_for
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


class Stage(NodeStage):
    def __init__(self, folder: Path, spec: str):
        super().__init__(folder, spec)
        self.gpus = self.host.gpus()
        self.kubelet = Kubelet(folder)
        self.plugin = None

    def start(self, layouts=None, **bounds):
        self.stop()
        node = Node(lambda: self.host, self.connect(), self.folder, Bounds(**bounds))
        if layouts:
            (self.folder / "layouts.yaml").write_text(layouts)
            mode = StockMode(node, read_layouts(str(self.folder / "layouts.yaml")))
        else:
            mode = HamiMode(node, self.kubelet.pod_resources)
        self.kubelet.devices = {}
        self.plugin = self.run_in_thread(Plugin(node, mode, self.folder))
        wait_for(lambda: len(self.kubelet.devices) == len(mode.endpoints), "the plugin to register")
        return self

    def close(self):
        super().close()
        self.kubelet.stop()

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
            self.shares_in(grant_path),
        )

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

    def owners(self):
        keys = ("namespace", "pod", "container")
        return sorted("/".join(record.labels.get(key, "?") for key in keys) for record in self.records())

    def wait_for_owners(self, *owners):
        wait_for(lambda: self.owners() == sorted(owners), f"the slices to be those of {owners}")
