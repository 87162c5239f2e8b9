"""Finds the pod that an Allocate call is for, since the call does not say.

HAMi's lock on the node is meant to leave only one pod waiting. But HAMi 2.10 takes no lock for a pod in which
only init containers want a GPU, and after five minutes it hands the lock to the next pod.
"""

from __future__ import annotations

import logging
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import grpc

from vgpu.base.units import format_count
from vgpu.kubernetes.deviceplugin import api_pb2
from vgpu.kubernetes.deviceplugin.endpoint import channel_to
from vgpu.kubernetes.deviceplugin.hami import annotations as protocol
from vgpu.kubernetes.deviceplugin.hami.annotations import AnnotationError
from vgpu.kubernetes.pods import Pod
from vgpu.request.values import whole_number

_log = logging.getLogger(__name__)

_LIST_SECONDS = 5


def pods_taken_up(socket: Path) -> set[str]:
    """As `namespace/name`, or none if the kubelet does not tell.

    The kubelet takes up new pods one at a time. So during a call it lists the caller, and no pod behind it.
    """
    try:
        with channel_to(socket) as channel:
            call: Any = channel.unary_unary("/v1.PodResourcesLister/List", None, api_pb2.PodList.FromString)
            return {f"{pod.namespace}/{pod.name}" for pod in call(b"", timeout=_LIST_SECONDS).pods}
    except grpc.RpcError as error:
        _log.warning(
            "several pods wait, and %s does not say which comes first (%s); going by when they were bound",
            socket,
            error.code().name.lower(),
        )
        return set()


def find_caller(lock: str | None, pods: Sequence[Pod], node_name: str, gpu_count: int, socket: Path) -> Pod:
    """`socket` is that of the kubelet's PodResources service."""
    unserved = [pod for pod in pods if pod.phase == "Pending" and not protocol.is_served(pod)]
    waiting = [
        pod
        for pod in unserved
        if not pod.is_admitted and any(container.gpu_count == gpu_count for container in pod.containers)
    ]
    if len(waiting) > 1:
        return _choose(waiting, pods_taken_up(socket), node_name)
    if caller := waiting[0] if waiting else protocol.holder_among(unserved, lock):
        return caller
    raise AnnotationError(
        f"no pod that HAMi's scheduler sent to {node_name} waits for {format_count(gpu_count, 'GPU')}",
        "schedule the pod with HAMi 2.10 or later",
    )


def _choose(waiting: Sequence[Pod], taken_up: Collection[str], node_name: str) -> Pod:
    reached = [pod for pod in waiting if str(pod) in taken_up]
    possible = reached or waiting
    in_order = sorted(
        [pod for pod in possible if protocol.is_allocating(pod, node_name)] or possible, key=_bound
    )
    if begun := [pod for pod in in_order if protocol.is_partly_served(pod)]:
        return begun[0]
    # Of those that it has reached, the kubelet has turned down all but the last without asking us.
    return in_order[-1] if reached else in_order[0]


def _bound(pod: Pod) -> tuple[int, int]:
    """HAMi's time is in whole seconds. Binding is usually the last change to a pod that waits."""
    return whole_number(pod.annotations.get(protocol.BIND_TIME)) or 0, pod.version
