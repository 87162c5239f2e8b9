"""Ends a slice or signals a process for `vgpu top`, in a thread, so that the screen stays alive."""

from __future__ import annotations

import contextlib
import os
import queue
import signal
import threading
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import psutil

from vgpu.cli.frame import say
from vgpu.cli.kill import describe_result
from vgpu.errors import VgpuError
from vgpu.host import open_host
from vgpu.slices.ending import GRACE_SECONDS
from vgpu.slices.kill import kill
from vgpu.slices.members import send_signals
from vgpu.usage.snapshot import Slice
from vgpu.views.processes import ProcessRow


class Plan(NamedTuple):
    """Its target is fixed when the question is asked, whatever the lists show by the time of the answer."""

    question: str
    subject: str
    action: Callable[[], str]


class Killer:
    def __init__(self, simulate: str | None) -> None:
        self._simulate = simulate
        self._threads: list[threading.Thread] = []
        self._results: queue.SimpleQueue[str] = queue.SimpleQueue()
        self.finished = os.eventfd(0, os.EFD_SEMAPHORE | os.EFD_CLOEXEC)
        """Readable while there is a result to take."""

    def plan(self, item: Slice | ProcessRow, number: signal.Signals) -> Plan:
        if isinstance(item, ProcessRow):
            pid, started_at = item.process.pid, item.process.started_at
            if pid is None or started_at is None:
                raise VgpuError("that process cannot be seen from here", "run this as root, on the host")
            question = f"send {number.name} to PID {pid} of {item.process.user} ({item.command})?"
            return Plan(question, f"PID {pid}", partial(_signal, pid, started_at, number))
        if item.id is None:
            raise VgpuError("a bare environment is in no registry", "select its processes")
        if number == signal.SIGINT:
            raise VgpuError("I is for a process", "T ends a slice")
        grace_seconds = GRACE_SECONDS if number == signal.SIGTERM else 0
        when = f"within {grace_seconds:g} s" if grace_seconds else "at once"
        question = f"end all processes of slice {item.name} of {item.owner}, {when}?"
        return Plan(question, item.name, partial(self._end_slice, item.id, grace_seconds))

    def start(self, plan: Plan) -> str:
        """Returns what to show meanwhile."""
        self._threads.append(threading.Thread(target=self._run, args=(plan,), daemon=True))
        self._threads[-1].start()
        return f"{plan.subject}: ending..."

    def take_result(self) -> str:
        os.eventfd_read(self.finished)
        return self._results.get()

    def close(self) -> None:
        """Waits, or a program that ignores SIGTERM would never get its SIGKILL."""
        if any(thread.is_alive() for thread in self._threads):
            say("vgpu", "waiting for a slice to end")
        for thread in self._threads:
            thread.join()
        while not self._results.empty():
            say("vgpu", self.take_result())
        os.close(self.finished)

    def _run(self, plan: Plan) -> None:
        try:
            result = plan.action()
        except PermissionError:
            result = "you may not signal it (ask its owner or root)"
        except (VgpuError, OSError) as error:
            result = str(error)
        self._results.put(f"{plan.subject}: {result}")
        os.eventfd_write(self.finished, 1)

    def _end_slice(self, slice_id: str, grace_seconds: float) -> str:
        """By its id, since a new slice may have taken its name."""
        return describe_result(kill(open_host(self._simulate), slice_id, grace_seconds))


def _signal(pid: int, started_at: float, number: signal.Signals) -> str:
    with contextlib.suppress(psutil.Error):
        process = psutil.Process(pid)
        if process.create_time() == started_at and send_signals(process, number):
            return f"sent {number.name}"
    return "it has already ended"
