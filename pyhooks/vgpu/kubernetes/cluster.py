"""This node and its pods, as the API server has them."""

from __future__ import annotations

import contextlib
import json
import os
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from http import HTTPStatus
from typing import Any, NamedTuple

import urllib3
import yaml
from kubernetes import client, config

from vgpu.errors import VgpuError
from vgpu.kubernetes.pods import Pod, read_pod

_REQUEST_SECONDS = 10
_WATCH_SECONDS = 300
_FIRST_PAUSE_SECONDS = 0.05
_LONGEST_PAUSE_SECONDS = 5.0
_CONFLICT_TRIES = 10

Changes = Mapping[str, str | None]
"""Annotations to set. None removes one."""


class ApiError(VgpuError):
    """`status` is None where no answer came."""

    def __init__(self, problem: str, status: int | None) -> None:
        hint = "see the RBAC rules in docs/kubernetes.md" if status == HTTPStatus.FORBIDDEN else None
        super().__init__(problem, hint)
        self.status = status

    @property
    def may_pass(self) -> bool:
        return self.status is None or self.status >= 500 or self.status == HTTPStatus.TOO_MANY_REQUESTS


class Cluster(NamedTuple):
    api: Any
    node: str
    patience_seconds: float = 0
    """How long a call goes on trying through an outage."""

    def node_annotations(self) -> Mapping[str, str]:
        return self._node_metadata().get("annotations") or {}

    def edit_node(self, edit: Callable[[Mapping[str, str]], Changes]) -> None:
        """Apply changes only to the annotations that they were worked out from."""

        def attempt() -> None:
            metadata = self._node_metadata()
            if changes := edit(metadata.get("annotations") or {}):
                body = {"annotations": dict(changes), "resourceVersion": metadata["resourceVersion"]}
                self._call(f"change node {self.node}", self.api.patch_node, self.node, {"metadata": body})

        _despite_conflicts(attempt)

    def pods(self) -> list[Pod]:
        """A fresh list, not a cached one: a pod that it lacks is gone."""
        listing = self._call("list pods", self.api.list_pod_for_all_namespaces, field_selector=self._here)
        return [read_pod(document) for document in listing.get("items") or ()]

    def annotate(self, pod: Pod, changes: Changes) -> None:
        # The uid keeps the change from a successor of the same name.
        body = {"metadata": {"uid": pod.uid, "annotations": dict(changes)}}
        patch = self.api.patch_namespaced_pod
        _despite_conflicts(lambda: self._call(f"change pod {pod}", patch, pod.name, pod.namespace, body))

    def record_event(self, event: Mapping[str, Any]) -> None:
        """Creates it, or updates the one of its name."""
        name, namespace = event["metadata"]["name"], event["metadata"]["namespace"]
        try:
            self._call("create an event", self.api.create_namespaced_event, namespace, event)
        except ApiError as error:
            if error.status != HTTPStatus.CONFLICT:
                raise
            news = {key: event[key] for key in ("message", "count", "lastTimestamp")}
            self._call("change an event", self.api.patch_namespaced_event, name, namespace, news)

    def watch_pods(self, on_change: Callable[[], None], stopping: threading.Event) -> None:
        pauses = _pauses()
        while not stopping.is_set():
            # Whoever lists the pods reports what is wrong.
            with contextlib.suppress(ApiError), _translated("watch pods"):
                response = self.api.list_pod_for_all_namespaces(
                    field_selector=self._here,
                    watch=True,
                    timeout_seconds=_WATCH_SECONDS,
                    _preload_content=False,
                    _request_timeout=(_REQUEST_SECONDS, _WATCH_SECONDS + _REQUEST_SECONDS),
                )
                on_change()
                for _ in response.stream():
                    on_change()
            stopping.wait(next(pauses))

    @property
    def _here(self) -> str:
        return f"spec.nodeName={self.node}"

    def _node_metadata(self) -> dict[str, Any]:
        return dict(self._call(f"read node {self.node}", self.api.read_node, self.node)["metadata"])

    def _call(self, action: str, method: Any, *arguments: object, **options: object) -> Any:
        deadline, pauses = time.monotonic() + self.patience_seconds, _pauses()
        while True:
            try:
                with _translated(action):
                    # Plain JSON: the client's models are slow, and refuse values newer than they are.
                    response = method(
                        *arguments, **options, _preload_content=False, _request_timeout=_REQUEST_SECONDS
                    )
                    return json.loads(response.data)
            except ApiError as error:
                if not error.may_pass or time.monotonic() >= deadline:
                    raise
            time.sleep(next(pauses))


def connect(node: str, kubeconfig: str | None) -> Cluster:
    """Through a kubeconfig, else as the service account of the pod that we run in."""
    configuration = client.Configuration()
    loaders: Any = config
    kubeconfig = kubeconfig or os.environ.get("KUBECONFIG")
    try:
        if kubeconfig:
            loaders.load_kube_config(kubeconfig, client_configuration=configuration, persist_config=False)
        else:
            loaders.load_incluster_config(configuration)
    except (config.ConfigException, yaml.YAMLError, TypeError, AttributeError, ValueError) as error:
        source = f"the kubeconfig {kubeconfig}" if kubeconfig else "a pod's service account"
        reason = " ".join(str(error).split())
        raise VgpuError(f"cannot use {source}: {reason:.200}", "give --kubeconfig") from error
    configuration.retries = False
    return Cluster(client.CoreV1Api(client.ApiClient(configuration)), node)


def _pauses() -> Iterator[float]:
    seconds = _FIRST_PAUSE_SECONDS
    while True:
        yield seconds
        seconds = min(2 * seconds, _LONGEST_PAUSE_SECONDS)


def _despite_conflicts(attempt: Callable[[], object]) -> None:
    for tries_left in reversed(range(_CONFLICT_TRIES)):
        try:
            attempt()
            return
        except ApiError as error:
            if error.status != HTTPStatus.CONFLICT or not tries_left:
                raise
        time.sleep(_FIRST_PAUSE_SECONDS)


@contextlib.contextmanager
def _translated(action: str) -> Iterator[None]:
    try:
        yield
    except client.ApiException as error:
        answer = f"the API server answered {error.status} {error.reason}" if error.status else error.reason
        raise ApiError(f"cannot {action}: {answer}", error.status or None) from error
    except (urllib3.exceptions.HTTPError, OSError, json.JSONDecodeError) as error:
        raise ApiError(f"cannot {action}: the API server is out of reach: {error}", None) from error
