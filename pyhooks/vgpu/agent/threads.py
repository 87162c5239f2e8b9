"""Threads for work that may block, and the way by which their results reach the main loop."""

from __future__ import annotations

import os
import queue
import threading
from collections.abc import Callable
from functools import partial
from typing import Protocol, TypeVar

_JOIN_SECONDS = 1.0

_Result = TypeVar("_Result")
_Reported = TypeVar("_Reported", covariant=True)


class Worker(Protocol[_Reported]):
    def run(self, report: Callable[[_Reported], None]) -> None:
        """Returns soon after `stop`."""

    def stop(self) -> None: ...


class Threads:
    """`descriptor` can be read while results are waiting for `deliver`."""

    def __init__(self) -> None:
        self.descriptor = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        self._calls: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._stoppers: dict[threading.Thread, Callable[[], None]] = {}

    def start(self, worker: Worker[_Result], *receivers: Callable[[_Result], None]) -> None:
        """If the worker fails, so does `deliver`: half an agent would renew loans that nobody can recall."""

        def receive(result: _Result) -> None:
            for receiver in receivers:
                receiver(result)

        def run() -> None:
            try:
                worker.run(lambda result: self._post(partial(receive, result)))
            except BaseException as error:
                self._post(partial(_throw, error))

        thread = threading.Thread(target=run, daemon=True)
        thread.start()
        self._stoppers[thread] = worker.stop

    def deliver(self) -> None:
        os.eventfd_read(self.descriptor)
        for _ in range(self._calls.qsize()):
            self._calls.get()()

    def close(self) -> None:
        for thread, stop in self._stoppers.items():
            stop()
            thread.join(_JOIN_SECONDS)
        if not any(thread.is_alive() for thread in self._stoppers):
            os.close(self.descriptor)

    def _post(self, call: Callable[[], None]) -> None:
        self._calls.put(call)
        os.eventfd_write(self.descriptor, 1)


def _throw(error: BaseException) -> None:
    raise error
