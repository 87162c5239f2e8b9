"""Answers every path from snapshots, which one thread takes while the server goes on serving."""

from __future__ import annotations

import asyncio
import json
import threading
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future
from http import HTTPStatus

from vgpu.daemon.server import Response, failure
from vgpu.daemon.timeline import STEP_SECONDS, Timeline
from vgpu.hardware.uevents import GpuEvent, Listener
from vgpu.slices.site import Site
from vgpu.usage.observer import Observer
from vgpu.usage.snapshot import JSON_VERSION, Snapshot, as_json
from vgpu.views import metrics, page

METRICS = "/metrics"
HEALTH = "/healthz"
_TIMELINE = "/api/v1/timeline"

_ANSWER_SECONDS = 30.0
# With no clients, snapshots for the timeline take at most this share of a core.
_IDLE_LOAD = 0.0025


class Service:
    """A request is answered from a snapshot begun after it came, which all that came meanwhile share.

    So no figure is stale, and a scrape waits for at most one other snapshot, however many clients there are.
    """

    def __init__(self, site: Site, settings: metrics.Settings, report: Callable[[str], None]) -> None:
        self._observer = Observer(site)
        self._settings = settings
        self._report = report
        self._timeline = Timeline()
        self._listener = Listener(self._on_event)
        self._resets: Counter[str] = Counter()
        self._changed = threading.Condition()
        self._wanted: dict[str, Future[Response]] = {}
        self._busy_since: float | None = None
        self._problem: str | None = None
        # In the order in which they are answered. The first two need no list of processes.
        self._views: dict[str, Callable[[Snapshot], Response]] = {
            METRICS: self._metrics,
            _TIMELINE: self._timeline_json,
            "/api/v1/snapshot": lambda snapshot: _json(snapshot.to_json()),
            "/api/v1/gpus": lambda snapshot: _json(as_json(snapshot.gpus)),
            "/api/v1/slices": lambda snapshot: _json(as_json(snapshot.slices)),
            "/": self._page,
        }

    def start(self) -> None:
        if not self._listener.start():
            self._report(f"cannot listen for uevents, so GPU resets go uncounted: {self._listener.problem}")
        threading.Thread(target=self._work, name="snapshots", daemon=True).start()

    async def respond(self, path: str) -> Response:
        path = path.rstrip("/") or "/"
        if path == HEALTH:
            return self._health()
        if path not in self._views:
            return failure(HTTPStatus.NOT_FOUND, f"there are: {' '.join([*self._views, HEALTH])}")
        with self._changed:
            if path not in self._wanted:
                self._wanted[path] = Future()
                # A running future cannot be cancelled by one of the clients that share it.
                self._wanted[path].set_running_or_notify_cancel()
                self._changed.notify()
            answer = self._wanted[path]
        try:
            return await asyncio.wait_for(asyncio.wrap_future(answer), _ANSWER_SECONDS)
        except asyncio.TimeoutError:
            return _stuck()

    def _health(self) -> Response:
        busy_since, problem = self._busy_since, self._problem
        if busy_since is not None and time.monotonic() - busy_since > _ANSWER_SECONDS:
            return _stuck()
        return failure(HTTPStatus.SERVICE_UNAVAILABLE, problem) if problem else Response(b"ok\n")

    def _on_event(self, event: GpuEvent) -> None:
        if event.is_reset and event.pci_address:
            with self._changed:
                self._resets[event.pci_address] += 1
            self._report(
                f"the kernel reports a reset of the GPU at {event.pci_address} (WEDGED={event.wedged})"
            )
        self._observer.rescan()

    def _work(self) -> None:
        pause_seconds = 0.0
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._wanted, pause_seconds)
                wanted, self._wanted = self._wanted, {}
                resets = None if self._listener.problem else dict(self._resets)
            self._busy_since, started = time.monotonic(), time.thread_time()
            self._answer(wanted, resets)
            self._busy_since = None
            cost_seconds = 0 if wanted else time.thread_time() - started
            pause_seconds = max(STEP_SECONDS, cost_seconds / _IDLE_LOAD)

    def _answer(self, wanted: dict[str, Future[Response]], resets: dict[str, int] | None) -> None:
        try:
            snapshot = self._observer.take(not wanted.keys() <= {METRICS, _TIMELINE}, resets)
            self._timeline.add(snapshot)
            for path, view in self._views.items():
                if path in wanted:
                    wanted[path].set_result(view(snapshot))
            self._problem = None
        except Exception as error:  # the next snapshot may succeed, and /healthz tells meanwhile
            problem = f"cannot read the machine: {str(error) or type(error).__name__}"
            if problem != self._problem:
                self._report(problem)
            self._problem = problem
            for answer in wanted.values():
                if not answer.done():
                    answer.set_result(failure(HTTPStatus.SERVICE_UNAVAILABLE, problem))

    def _metrics(self, snapshot: Snapshot) -> Response:
        body = metrics.render(snapshot, self._settings, is_listening=self._listener.problem is None)
        return Response(body, metrics.CONTENT_TYPE)

    def _timeline_json(self, _: Snapshot) -> Response:
        gpus = {gpu: as_json(tuple(points)) for gpu, points in self._timeline.points.items()}
        return _json({"version": JSON_VERSION, "gpus": gpus})

    def _page(self, snapshot: Snapshot) -> Response:
        text = page.render(snapshot, self._timeline.points, self._settings.node)
        return Response(text.encode(), "text/html; charset=utf-8")


def _json(value: object) -> Response:
    return Response(json.dumps(value).encode() + b"\n", "application/json")


def _stuck() -> Response:
    return failure(HTTPStatus.SERVICE_UNAVAILABLE, "the kernel is not answering a read; a GPU may have hung")
