"""One resource's gRPC server, and its registration with the kubelet."""

from __future__ import annotations

import logging
import threading
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import grpc

from vgpu.containers.edits import Edits
from vgpu.errors import VgpuError
from vgpu.kubernetes import sockets
from vgpu.kubernetes.deviceplugin import api_pb2

_log = logging.getLogger(__name__)
_API_VERSION = "v1beta1"
_REGISTER_SECONDS = 10


class Device(NamedTuple):
    """What the kubelet counts."""

    id: str
    is_healthy: bool
    numa_node: int | None = None


class Answer(NamedTuple):
    edits: Edits
    annotations: Mapping[str, str]


Allocator = Callable[[Sequence[str]], Answer]
Chooser = Callable[[Sequence[str], Sequence[str], int], list[str]]
"""Given the available ids, the required ones and a count."""


class Endpoint:
    def __init__(
        self, folder: Path, resource: str, allocate: Allocator, choose: Chooser | None = None
    ) -> None:
        self.resource = resource
        self._folder = folder
        # A socket's path has 107 bytes, which a resource's name could exceed.
        self._socket = folder / f"vgpu-{zlib.crc32(resource.encode()):08x}.sock"
        self._allocate = allocate
        self._choose = choose
        self._devices: list[Device] = []
        self._changed = threading.Condition()
        self._server: grpc.Server | None = None
        self._registered: object = None
        self._watches: set[object] = set()
        self._was_watched = False

    def publish(self, devices: list[Device]) -> None:
        with self._changed:
            self._devices = devices
            self._changed.notify_all()

    def keep_registered(self) -> None:
        """A restarted kubelet has a new socket, and has deleted ours. One that hung up never calls again."""
        kubelet = self._folder / "kubelet.sock"
        kubelet_identity = sockets.identity(kubelet)
        if kubelet_identity is None:
            raise VgpuError(f"there is no kubelet at {kubelet}", "start it, or give --kubelet-dir")
        is_dropped = self._was_watched and not self._watches
        if self._registered == (kubelet_identity, sockets.identity(self._socket)) and not is_dropped:
            return
        self.stop()
        self._watches, self._was_watched = set(), False
        self._serve()
        own_identity = sockets.identity(self._socket)
        request = api_pb2.RegisterRequest(
            version=_API_VERSION,
            endpoint=self._socket.name,
            resource_name=self.resource,
            options=self._options(),
        )
        try:
            with channel_to(kubelet) as channel:
                register: Any = channel.unary_unary(f"/{_API_VERSION}.Registration/Register")
                register(request.SerializeToString(), timeout=_REGISTER_SECONDS)
        except grpc.RpcError as error:
            raise VgpuError(f"the kubelet did not register {self.resource}: {error.details()}") from error
        self._registered = (kubelet_identity, own_identity)
        _log.info("registered %s with the kubelet", self.resource)

    def stop(self, grace_seconds: float | None = None) -> None:
        server, self._server, self._registered = self._server, None, None
        self.publish(self._devices)
        if server is not None:
            server.stop(grace_seconds).wait()

    def _serve(self) -> None:
        methods = {
            "GetDevicePluginOptions": sockets.unary(self._options, api_pb2.Empty),
            "GetPreferredAllocation": sockets.unary(self._prefer, api_pb2.ChoiceList),
            "Allocate": sockets.unary(self._answer, api_pb2.DeviceIdsList),
            "ListAndWatch": sockets.stream(self._watch),
        }
        self._server = sockets.make_server([self._socket], {f"{_API_VERSION}.DevicePlugin": methods})
        self._server.start()

    def _options(self, *_: object) -> api_pb2.Options:
        return api_pb2.Options(get_preferred_allocation_available=self._choose is not None)

    def _prefer(self, request: api_pb2.ChoiceList, _: object) -> api_pb2.DeviceIdsList:
        reply = api_pb2.DeviceIdsList()
        for choice in request.containers:
            ids = self._choose(choice.available, choice.required, choice.size) if self._choose else []
            reply.containers.add(ids=ids)
        return reply

    def _answer(self, request: api_pb2.DeviceIdsList, context: grpc.ServicerContext) -> api_pb2.AnswerList:
        try:
            answers = [_to_answer(self._allocate(list(container.ids))) for container in request.containers]
        except (VgpuError, OSError) as error:
            _log.warning("refused a container: %s", error)
            context.abort(grpc.StatusCode.FAILED_PRECONDITION, f"vgpu: {error}")
        return api_pb2.AnswerList(containers=answers)

    def _watch(self, _: object, context: grpc.ServicerContext) -> Iterator[api_pb2.DeviceList]:
        def on_end() -> None:
            self._watches.discard(context)
            self.publish(self._devices)

        sent = None
        self._watches.add(context)
        self._was_watched = True
        context.add_callback(on_end)
        while True:
            with self._changed:
                while self._devices == sent and self._server and context.is_active():
                    self._changed.wait()
                if self._devices == sent:
                    return
                sent = self._devices
            yield api_pb2.DeviceList(devices=[_to_device(device) for device in sent])


def channel_to(socket: Path) -> grpc.Channel:
    return grpc.insecure_channel(f"unix:{socket}", [("grpc.default_authority", "localhost")])


def _to_device(device: Device) -> dict[str, object]:
    return {
        "id": device.id,
        "health": "Healthy" if device.is_healthy else "Unhealthy",
        "topology": None if device.numa_node is None else {"nodes": [{"id": device.numa_node}]},
    }


def _to_answer(answer: Answer) -> dict[str, object]:
    edits = answer.edits
    return {
        "variables": edits.variables,
        "mounts": [mount._asdict() for mount in edits.mounts],
        "devices": [{**node._asdict(), "permissions": "rw"} for node in edits.devices],
        "annotations": answer.annotations,
    }
