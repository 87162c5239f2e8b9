"""The one thread that takes snapshots, for requests and for the timeline."""

from __future__ import annotations

import threading
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future
from typing import NamedTuple

from vgpu.daemon.timeline import STEP_SECONDS, Timeline
from vgpu.errors import VgpuError
from vgpu.hardware.uevents import GpuEvent, Listener
from vgpu.usage.observer import Observer
from vgpu.usage.snapshot import Snapshot

# With no requests, snapshots take at most this share of a core.
_IDLE_LOAD = 0.0025


class View(NamedTuple):
    render: Callable[[Snapshot], bytes]
    needs_processes: bool = True


class Sampler:
    """A request gets a snapshot that began after it arrived. Requests that arrive together share one.

    So no figure is stale, and a scrape waits for at most one other snapshot, however many clients there are.
    """

    def __init__(self, observer: Observer, report: Callable[[str], None]) -> None:
        self.timeline = Timeline()
        self.problem: str | None = None
        """Why the latest snapshot failed."""
        self.busy_since: float | None = None
        self.uevents = Listener(self._on_event)
        self._observer = observer
        self._report = report
        self._resets: Counter[str] = Counter()
        self._changed = threading.Condition()
        self._requests: dict[View, Future[bytes]] = {}

    def start(self) -> None:
        if not self.uevents.start():
            self._report(f"cannot listen for uevents, so GPU resets go uncounted: {self.uevents.problem}")
        threading.Thread(target=self._run, name="snapshots", daemon=True).start()

    def request(self, view: View) -> Future[bytes]:
        """The view of the next snapshot, or a VgpuError if that fails."""
        with self._changed:
            if view not in self._requests:
                self._requests[view] = Future()
                # Marked as running, it cannot be cancelled by one of the clients that share it.
                self._requests[view].set_running_or_notify_cancel()
                self._changed.notify()
            return self._requests[view]

    def _on_event(self, event: GpuEvent) -> None:
        if event.is_reset and event.pci_address:
            with self._changed:
                self._resets[event.pci_address] += 1
            self._report(
                f"the kernel reports a reset of the GPU at {event.pci_address} (WEDGED={event.wedged})"
            )
        self._observer.rescan()

    def _run(self) -> None:
        pause_seconds = 0.0
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._requests, pause_seconds)
                requests, self._requests = self._requests, {}
                resets = None if self.uevents.problem else dict(self._resets)
            self.busy_since, started = time.monotonic(), time.thread_time()
            self._sample(requests, resets)
            self.busy_since = None
            cost_seconds = 0 if requests else time.thread_time() - started
            pause_seconds = max(STEP_SECONDS, cost_seconds / _IDLE_LOAD)

    def _sample(self, requests: dict[View, Future[bytes]], resets: dict[str, int] | None) -> None:
        reported = self.problem
        try:
            snapshot = self._observer.take(any(view.needs_processes for view in requests), resets)
            self.problem = None
            self.timeline.add(snapshot)
            # The cheap views go first, so that a scrape does not wait for the page.
            for view in sorted(requests, key=lambda view: view.needs_processes):
                requests[view].set_result(view.render(snapshot))
        except Exception as error:  # the thread must live on: the next snapshot may succeed
            problem = f"cannot read the machine: {str(error) or type(error).__name__}"
            if problem != reported:
                self._report(problem)
            self.problem = problem
            for answer in requests.values():
                if not answer.done():
                    answer.set_exception(VgpuError(problem))
