"""The DRA driver in this process, on a simulated machine, between a stand-in API server and kubelet."""

from __future__ import annotations

import contextlib
import json
import uuid
from pathlib import Path
from urllib.parse import urlsplit

import grpc

from dra.manifests import DRIVER
from kubernetes_plugin.api_server import NODE_NAME, _Handler
from kubernetes_plugin.node_stage import NodeStage
from support import DEADLINE_SECONDS, wait_for
from vgpu.kubernetes.dra import api_pb2
from vgpu.kubernetes.dra.loop import Driver
from vgpu.kubernetes.dra.node import Node
from vgpu.kubernetes.elastic import Bounds
from vgpu.request.resources import parse_quantity

_PLUGIN = "k8s.io.kubelet.pkg.apis.dra.v1.DRAPlugin"


class RefusedError(Exception):
    pass


class _ResourceHandler(_Handler):
    def do_GET(self):
        url = urlsplit(self.path)
        if url.path.startswith("/version"):
            self._reply(200, {"gitVersion": self.server.release})
        elif "resource.k8s.io" not in url.path or "watch=" in url.query:
            super().do_GET()
        elif self._is_faulty():
            pass
        elif url.path.endswith("/resourceslices"):
            self._reply(200, {"items": list(self.server.slices.values())})
        else:
            found = self.server.claims.get(url.path.rpartition("/")[2])
            self._reply(200 if found else 404, found)

    def do_POST(self):
        self.do_PUT() if "resource.k8s.io" in self.path else super().do_POST()

    def do_PUT(self):
        content = self._body()
        metadata = content["metadata"]
        metadata.setdefault("name", f"{metadata.get('generateName')}{self.server.version}")
        if not self.server.has_gate:
            for device in content["spec"]["devices"]:
                del device["allowMultipleAllocations"]
                for capacity in device["capacity"].values():
                    del capacity["requestPolicy"]
        if content != self.server.slices.get(metadata["name"]):
            with self.server.changing():
                metadata["resourceVersion"] = str(self.server.version)
                self.server.slices[metadata["name"]] = content
        self._reply(200, content)

    def do_DELETE(self):
        with self.server.changing():
            self._reply(200, self.server.slices.pop(self.path.rpartition("/")[2]))


class Stage(NodeStage):
    def __init__(self, folder: Path, spec: str):
        super().__init__(folder, spec)
        (folder / "plugins_registry").mkdir()
        self.api.RequestHandlerClass = _ResourceHandler
        self.api.slices, self.api.claims, self.api.has_gate = {}, {}, True
        self.api.release = "v1.36.0"
        self.api.node["metadata"]["uid"] = "the-node"
        self.driver = self._channel = None

    @property
    def gpus(self):
        return self.host.gpus()

    def start(self, **bounds):
        self.stop()
        node = Node(lambda: self.host, self.connect(), self.folder, self.folder / "cdi", Bounds(**bounds))
        self.driver = self.run_in_thread(Driver(node, self.folder))
        self.register()
        return self

    def register(self):
        """As a kubelet does."""
        socket = self.folder / f"plugins_registry/{DRIVER}-reg.sock"
        wait_for(socket.exists, "the driver's socket")
        own_connection = [("grpc.use_local_subchannel_pool", 1)]
        with grpc.insecure_channel(f"unix:{socket}", own_connection) as self._channel:
            info = self._call("pluginregistration.Registration/GetInfo", api_pb2.Empty(), api_pb2.PluginInfo)
            status = api_pb2.RegistrationStatus(is_registered=True)
            self._call("pluginregistration.Registration/NotifyRegistrationStatus", status, api_pb2.Empty)
        self._channel = grpc.insecure_channel(f"unix:{info.endpoint}", own_connection)

    def stop(self):
        if self._channel:
            self._channel.close()
        super().stop()

    def devices(self):
        slices = list(self.api.slices.values())
        return {device["name"]: device for one in slices for device in one["spec"]["devices"]}

    def capacities(self):
        """MiB and CUs."""
        found = [device["capacity"] for device in self.devices().values()]
        return [
            (parse_quantity(one["memory"]["value"]) >> 20, int(one["computeUnits"]["value"])) for one in found
        ]

    def wait_for_capacities(self, *expected):
        with contextlib.suppress(AssertionError):
            wait_for(lambda: self.capacities() == list(expected))
        assert self.capacities() == list(expected)

    def allocate(self, name, *results, config=(), pod=True):
        """As the scheduler would. A result is a device's name or position, memory, CUs and more fields."""

        def result(device, memory=None, cus=None, fields=None):
            if isinstance(device, int):
                device = list(wait_for(self.devices, "the devices"))[device]
            consumed = {"consumedCapacity": {"memory": memory, "computeUnits": str(cus)}} if memory else {}
            place = {"request": "gpu", "driver": DRIVER, "pool": NODE_NAME, "device": device}
            return place | consumed | (fields or {})

        devices = {"results": [result(*one) for one in results], "config": list(config)}
        uid = self.api.claims[name]["metadata"]["uid"] if name in self.api.claims else str(uuid.uuid4())
        metadata = {"namespace": "team", "name": name, "uid": uid}
        self.api.claims[name] = {"metadata": metadata, "status": {"allocation": {"devices": devices}}}
        if pod:
            self.add_pod(name, name)
        return metadata

    def add_pod(self, name, *claims):
        spec = {
            "containers": [{"name": "app", "resources": {"claims": [{"name": one} for one in claims]}}],
            "resourceClaims": [{"name": one, "resourceClaimName": one} for one in claims],
        }
        with self.api.changing():
            self.api.pods[name] = {"metadata": {"name": name, "namespace": "team", "uid": name}, "spec": spec}

    def prepare(self, claim):
        asked = api_pb2.ClaimList(claims=[claim])
        answer = self._call(f"{_PLUGIN}/NodePrepareResources", asked, api_pb2.PreparedClaims).by_uid[
            claim["uid"]
        ]
        if answer.error:
            raise RefusedError(answer.error)
        return list(answer.devices)

    def unprepare(self, claim):
        asked = api_pb2.ClaimList(claims=[claim])
        answers = self._call(f"{_PLUGIN}/NodeUnprepareResources", asked, api_pb2.UnpreparedClaims).by_uid
        assert {uid: answer.error for uid, answer in answers.items()} == {claim["uid"]: ""}

    def run(self, name, *results, **options):
        claim = self.allocate(name, *results, **options)
        self.prepare(claim)
        return claim

    def health(self):
        path = "/v1alpha1.DRAResourceHealth/NodeWatchResources"
        stream = self._channel.unary_stream(path, None, api_pb2.HealthList.FromString)(b"")
        first = next(stream)
        stream.cancel()
        return {one.device.name: one.health == api_pb2.HEALTHY for one in first.devices}

    def cdi_spec(self, claim):
        with contextlib.suppress(FileNotFoundError):
            return json.loads((self.folder / f"cdi/{DRIVER}-vgpu-{claim['uid']}.json").read_text())
        return None

    def grant_path(self, claim):
        """The one that its containers would mount now."""
        mounts = (self.cdi_spec(claim) or {}).get("containerEdits", {}).get("mounts", ())
        paths = [Path(one["hostPath"], "grant") for one in mounts if one["containerPath"] == "/.vgpu/slice"]
        return next(filter(Path.exists, paths), None)

    def shares(self, claim):
        with contextlib.suppress(FileNotFoundError):
            return self.shares_in(self.grant_path(claim) or "")
        return None

    def event_message(self, pod_name, reason):
        return self.wait_for_event({"metadata": {"uid": pod_name}}, reason)["message"]

    def _call(self, method, request, reply):
        call = self._channel.unary_unary(f"/{method}", type(request).SerializeToString, reply.FromString)
        return call(request, timeout=DEADLINE_SECONDS, wait_for_ready=True)
