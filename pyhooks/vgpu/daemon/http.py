"""vgpud's paths, and the view that each one serves."""

from __future__ import annotations

import asyncio
import json
import time
from http import HTTPStatus

from vgpu.daemon.sampler import Sampler, View
from vgpu.daemon.server import Response, failure
from vgpu.errors import VgpuError
from vgpu.usage.snapshot import JSON_VERSION, Snapshot, as_json
from vgpu.views import metrics, page

_HEALTH = "/healthz"
_JSON, _HTML = "application/json", "text/html; charset=utf-8"
_STUCK_SECONDS = 30.0
_STUCK = "the kernel is not answering a read; a GPU may have hung"


class Routes:
    def __init__(self, sampler: Sampler, settings: metrics.Settings) -> None:
        self._sampler = sampler
        self._settings = settings
        self._paths = {
            "/metrics": (metrics.CONTENT_TYPE, View(self._metrics, needs_processes=False)),
            "/api/v1/timeline": (_JSON, View(self._timeline_json, needs_processes=False)),
            "/api/v1/snapshot": (_JSON, View(lambda snapshot: _json(snapshot.to_json()))),
            "/api/v1/gpus": (_JSON, View(lambda snapshot: _json(as_json(snapshot.gpus)))),
            "/api/v1/slices": (_JSON, View(lambda snapshot: _json(as_json(snapshot.slices)))),
            "/": (_HTML, View(self._page)),
        }

    async def respond(self, path: str) -> Response:
        path = path.rstrip("/") or "/"
        if path == _HEALTH:
            return self._health()
        if path not in self._paths:
            return failure(HTTPStatus.NOT_FOUND, f"no such path; try {' '.join([*self._paths, _HEALTH])}")
        content_type, view = self._paths[path]
        try:
            body = await asyncio.wait_for(asyncio.wrap_future(self._sampler.request(view)), _STUCK_SECONDS)
        except asyncio.TimeoutError:
            return _unavailable(_STUCK)
        except VgpuError as error:
            return _unavailable(str(error))
        return Response(body, content_type)

    def _health(self) -> Response:
        busy_since, problem = self._sampler.busy_since, self._sampler.problem
        if busy_since is not None and time.monotonic() - busy_since > _STUCK_SECONDS:
            problem = _STUCK
        return _unavailable(problem) if problem else Response(b"ok\n")

    def _metrics(self, snapshot: Snapshot) -> bytes:
        return metrics.render(snapshot, self._settings, is_listening=self._sampler.uevents.problem is None)

    def _timeline_json(self, _: Snapshot) -> bytes:
        gpus = {gpu: as_json(tuple(points)) for gpu, points in self._sampler.timeline.points.items()}
        return _json({"version": JSON_VERSION, "gpus": gpus})

    def _page(self, snapshot: Snapshot) -> bytes:
        return page.render(snapshot, self._sampler.timeline.points, self._settings.node).encode()


def _json(value: object) -> bytes:
    return json.dumps(value).encode() + b"\n"


def _unavailable(problem: str) -> Response:
    return failure(HTTPStatus.SERVICE_UNAVAILABLE, problem)
