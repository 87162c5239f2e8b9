"""This node, its pods and their claims, as the API server has them."""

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
        hint = "see the RBAC rules in the chart's README" if status == HTTPStatus.FORBIDDEN else None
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
        self._watch(self.api.list_pod_for_all_namespaces, self._here, on_change, stopping)

    def version(self) -> str:
        """The API server's, such as `v1.34.3`."""
        return str(
            self._call("read the version", client.VersionApi(self.api.api_client).get_code)["gitVersion"]
        )

    def node_uid(self) -> str:
        return str(self._node_metadata()["uid"])

    def resource_claim(self, namespace: str, name: str) -> dict[str, Any] | None:
        read = self._resources.read_namespaced_resource_claim
        try:
            return dict(self._call(f"read claim {namespace}/{name}", read, name, namespace))
        except ApiError as error:
            if error.status != HTTPStatus.NOT_FOUND:
                raise
        return None

    def resource_slices(self, driver: str) -> list[dict[str, Any]]:
        method, selector = self._resources.list_resource_slice, f"{self._here},spec.driver={driver}"
        return list(self._call("list ResourceSlices", method, field_selector=selector).get("items") or ())

    def write_resource_slice(self, content: Mapping[str, Any]) -> dict[str, Any]:
        """Creates it, unless it has a name. Returns what the API server kept."""
        if name := content["metadata"].get("name"):
            return dict(self._call(f"change {name}", self._resources.replace_resource_slice, name, content))
        return dict(self._call("create a ResourceSlice", self._resources.create_resource_slice, content))

    def delete_resource_slice(self, name: str) -> None:
        self._call(f"delete {name}", self._resources.delete_resource_slice, name)

    def watch_resource_slices(
        self, driver: str, on_change: Callable[[], None], stopping: threading.Event
    ) -> None:
        self._watch(
            self._resources.list_resource_slice, f"{self._here},spec.driver={driver}", on_change, stopping
        )

    @property
    def _resources(self) -> Any:
        return client.ResourceV1Api(self.api.api_client)

    def _watch(
        self, method: Any, selector: str, on_change: Callable[[], None], stopping: threading.Event
    ) -> None:
        pauses = _pauses()
        while not stopping.is_set():
            # Whoever lists the objects reports what is wrong.
            with contextlib.suppress(ApiError), _translated("watch"):
                response = method(
                    field_selector=selector,
                    watch=True,
                    # Any state will do to start from. Waiting for the latest times out on an older etcd.
                    resource_version="0",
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
        if error.status == HTTPStatus.UNPROCESSABLE_ENTITY:  # only the body says what is wrong
            with contextlib.suppress(ValueError, TypeError, KeyError):
                answer = f"{answer}: {json.loads(error.body or '')['message']:.500}"
        raise ApiError(f"cannot {action}: {answer}", error.status or None) from error
    except (urllib3.exceptions.HTTPError, OSError, json.JSONDecodeError) as error:
        raise ApiError(f"cannot {action}: the API server is out of reach: {error}", None) from error
