"""A kubelet's side of the device plugin API, over real sockets."""

from __future__ import annotations

import base64
import contextlib
import json
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc

from support import DEADLINE_SECONDS
from vgpu.kubernetes.deviceplugin import api_pb2


class Kubelet:
    def __init__(self, folder):
        self.folder = folder
        self.devices = {}
        """By resource, the health of each id."""
        self.pod_resources = folder / "pods.sock"
        self.taken_up = []
        """The pods that it has begun to admit. With None, it has no PodResources service."""
        self._channels = {}
        self._deliveries = []
        self._checkpoint = folder / "kubelet_internal_checkpoint"
        if not self._checkpoint.exists():
            self._write_checkpoint()
        self.start()

    def start(self):
        register = grpc.unary_unary_rpc_method_handler(self._register, api_pb2.RegisterRequest.FromString)
        service = grpc.method_handlers_generic_handler("v1beta1.Registration", {"Register": register})
        lister = grpc.method_handlers_generic_handler(
            "v1.PodResourcesLister", {"List": grpc.unary_unary_rpc_method_handler(self._list)}
        )
        self._server = grpc.server(ThreadPoolExecutor(2), [service, lister])
        self._server.add_insecure_port(f"unix:{self.pod_resources}")
        self._server.add_insecure_port(f"unix:{self.folder}/kubelet.sock")
        self._server.start()

    def stop(self):
        self._server.stop(None).wait()
        self.hang_up()
        for path in self.folder.glob("*.sock"):
            path.unlink(missing_ok=True)

    def hang_up(self):
        self.devices = {}
        for channel in list(self._channels.values()):
            channel.close()

    def healthy(self, resource):
        return [name for name, health in self.devices.get(resource, {}).items() if health == "Healthy"]

    def prefer(self, resource, available, count, required=()):
        choice = {"available": available, "required": required, "size": count}
        request = api_pb2.ChoiceList(containers=[choice])
        return list(self._call(resource, "GetPreferredAllocation", request, api_pb2.DeviceIdsList).ids)

    def allocate(self, resource, ids, pod, container):
        if self.taken_up is not None:
            self.taken_up.append(pod)
        request = api_pb2.DeviceIdsList(containers=[{"ids": ids}])
        answer = self._call(resource, "Allocate", request, api_pb2.AnswerList)
        self.record(resource, ids, pod, container, answer.SerializeToString())
        return answer

    def record(self, resource, ids, pod, container, answer=b""):
        self._deliveries.append(
            {
                "PodUID": pod["metadata"]["uid"],
                "ContainerName": container,
                "ResourceName": resource,
                "DeviceIDs": {"-1": ids},
                "AllocResp": base64.b64encode(answer).decode(),
            }
        )
        self._write_checkpoint()

    def _write_checkpoint(self):
        draft = self.folder / "draft"
        draft.write_text(json.dumps({"Data": {"PodDeviceEntries": self._deliveries}}))
        draft.rename(self._checkpoint)

    def _call(self, resource, method, request, reply):
        path = f"/v1beta1.DevicePlugin/{method}"
        call = self._channels[resource].unary_unary(path, type(request).SerializeToString, reply.FromString)
        (answer,) = call(request, timeout=DEADLINE_SECONDS).containers
        return answer

    def _list(self, _, context):
        if self.taken_up is None:
            context.abort(grpc.StatusCode.UNIMPLEMENTED, "no such service")
        pods = [{key: pod["metadata"][key] for key in ("name", "namespace")} for pod in self.taken_up]
        return api_pb2.PodList(pods=pods).SerializeToString()

    def _register(self, request, _):
        own_connection = [("grpc.use_local_subchannel_pool", 1)]
        channel = grpc.insecure_channel(f"unix:{self.folder}/{request.endpoint}", own_connection)
        self._channels[request.resource_name] = channel
        arguments = (self.devices, request.resource_name, channel)
        threading.Thread(target=_watch, args=arguments, daemon=True).start()
        return b""


def _watch(devices, resource, channel):
    path = "/v1beta1.DevicePlugin/ListAndWatch"
    with contextlib.suppress(grpc.RpcError, ValueError):
        for update in channel.unary_stream(path, None, api_pb2.DeviceList.FromString)(b""):
            devices[resource] = {device.id: device.health for device in update.devices}
