"""The gRPC server that the kubelet calls. The kubelet finds its socket, and registers it unasked."""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Callable, Iterator, Mapping

import grpc

from vgpu.errors import VgpuError
from vgpu.kubernetes import sockets
from vgpu.kubernetes.dra import api_pb2
from vgpu.kubernetes.dra.devices import DRIVER
from vgpu.kubernetes.dra.node import Node
from vgpu.kubernetes.dra.specs import cdi_id

_log = logging.getLogger(__name__)

_SERVICES = ("v1.DRAPlugin", "v1alpha1.DRAResourceHealth")
# After 30 s with no word, the kubelet takes a device's health for unknown.
_HEALTH_SECONDS = 10.0
_REFUSED_SECONDS = 30.0


class Endpoint:
    def __init__(self, node: Node, on_change: Callable[[], None]) -> None:
        """`on_change` is called when a claim was prepared or unprepared, or a kubelet has registered us."""
        self.is_registered = False
        self._node = node
        self._on_change = on_change
        # In this order, since the kubelet calls the first as soon as it has seen the second.
        self._sockets = node.own_folder / "dra.sock", node.registration_folder / f"{DRIVER}-reg.sock"
        self._identities: object = None
        self._server: grpc.Server | None = None
        self._refused_at: float | None = None
        self._troubles: Mapping[str, str | None] = {}
        self._changed = threading.Condition()

    def report_health(self, troubles: Mapping[str, str | None]) -> None:
        """By device name. None is healthy."""
        with self._changed:
            self._troubles = troubles
            self._changed.notify_all()

    def keep_serving(self) -> None:
        """New sockets also make a kubelet that refused the old ones try again."""
        is_due = self._refused_at is not None and time.monotonic() > self._refused_at + _REFUSED_SECONDS
        if self._identities == list(map(sockets.identity, self._sockets)) and not is_due:
            return
        self.stop()
        services = {
            "pluginregistration.Registration": {
                "GetInfo": sockets.unary(self._describe, api_pb2.Empty),
                "NotifyRegistrationStatus": sockets.unary(self._note_status, api_pb2.RegistrationStatus),
            },
            "k8s.io.kubelet.pkg.apis.dra.v1.DRAPlugin": {
                "NodePrepareResources": sockets.unary(self._prepare, api_pb2.ClaimList),
                "NodeUnprepareResources": sockets.unary(self._unprepare, api_pb2.ClaimList),
            },
            "v1alpha1.DRAResourceHealth": {"NodeWatchResources": sockets.stream(self._watch_health)},
        }
        self._server = sockets.make_server(self._sockets, services)
        self._server.start()
        self._identities = list(map(sockets.identity, self._sockets))

    def stop(self, grace_seconds: float | None = None) -> None:
        server, self._server = self._server, None
        self._identities, self._refused_at, self.is_registered = None, None, False
        self.report_health(self._troubles)
        if server is not None:
            server.stop(grace_seconds).wait()

    def _describe(self, *_: object) -> api_pb2.PluginInfo:
        endpoint = str(self._sockets[0])
        return api_pb2.PluginInfo(type="DRAPlugin", name=DRIVER, endpoint=endpoint, services=_SERVICES)

    def _note_status(self, status: api_pb2.RegistrationStatus, _: object) -> api_pb2.Empty:
        self.is_registered = status.is_registered
        self._refused_at = None if status.is_registered else time.monotonic()
        if status.is_registered:
            _log.info("registered %s with the kubelet", DRIVER)
        else:
            _log.warning("the kubelet did not register %s: %s; will try again", DRIVER, status.error)
        self._on_change()
        return api_pb2.Empty()

    def _prepare(self, request: api_pb2.ClaimList, _: object) -> api_pb2.PreparedClaims:
        reply = api_pb2.PreparedClaims()
        for asked in request.claims:
            answer = reply.by_uid[asked.uid]
            try:
                claim = self._node.prepare(asked.namespace, asked.name, asked.uid)
            except (VgpuError, OSError) as error:
                _log.warning("refused claim %s/%s: %s", asked.namespace, asked.name, error)
                answer.error = f"vgpu: {error}"
                continue
            for position, result in enumerate(claim.results):
                answer.devices.add(
                    requests=[result.request],
                    pool=self._node.cluster.node,
                    name=result.device,
                    cdi_ids=[cdi_id(claim, position)],
                    share_id=result.share_id,
                )
        self._on_change()
        return reply

    def _unprepare(self, request: api_pb2.ClaimList, _: object) -> api_pb2.UnpreparedClaims:
        reply = api_pb2.UnpreparedClaims()
        for asked in request.claims:
            answer = reply.by_uid[asked.uid]
            try:
                self._node.unprepare(asked.uid)
            except (VgpuError, OSError) as error:
                _log.warning("cannot release claim %s/%s: %s", asked.namespace, asked.name, error)
                answer.error = f"vgpu: {error}"
        self._on_change()
        return reply

    def _watch_health(self, _: object, context: grpc.ServicerContext) -> Iterator[api_pb2.HealthList]:
        context.add_callback(lambda: self.report_health(self._troubles))
        while self._server and context.is_active():
            sent, reply = self._troubles, api_pb2.HealthList()
            for device, trouble in sent.items():
                reply.devices.add(
                    device={"pool": self._node.cluster.node, "name": device},
                    health=api_pb2.UNHEALTHY if trouble else api_pb2.HEALTHY,
                    checked_at=int(time.time()),
                    message=f"the GPU {trouble}" if trouble else "",
                )
            yield reply
            with self._changed:
                if self._troubles is sent and self._server and context.is_active():
                    self._changed.wait(_HEALTH_SECONDS)
