"""Runs the agent until it is told to stop, or another one serves its slices.

The main loop reads one slice at a time, and checks for events between any two. It waits for no lock and not
for the driver, so that a recall of CUs is never late. Work that may block belongs in a thread.
"""

from __future__ import annotations

import os
import select
import signal
import sys
import time
from contextlib import ExitStack, closing

from vgpu.agent.agent_file import AgentFile
from vgpu.agent.cu_loans import CuLoans
from vgpu.agent.host import AgentHost, serves_everyone
from vgpu.agent.log import Log
from vgpu.agent.logins import LoginWorker
from vgpu.agent.monitor import Monitor
from vgpu.agent.occupancy import OccupancyReader
from vgpu.agent.pace import shared_wake_up
from vgpu.agent.registry_worker import RegistryWorker
from vgpu.agent.scanner import Scanner
from vgpu.agent.slice_files import SliceFiles
from vgpu.agent.slice_state import SliceState
from vgpu.agent.threads import Threads
from vgpu.agent.time_limits import TimeLimitWorker
from vgpu.agent.watches import Watches
from vgpu.base.users import owner_name
from vgpu.registry import agents
from vgpu.registry.locations import ADMIN_REGISTRY

_TOUCH_SECONDS = 0.5
# An agent that has just been told to stop may hold the file for so long.
_HANDOVER_SECONDS = 1.0
_RETRY_SECONDS = 0.05
# Long enough for systemd to restart the other agent, which would otherwise step aside for good.
_VACANCY_SECONDS = 3.0
# The longest that another thread may keep Python's lock from a recall.
_SWITCH_SECONDS = 0.001
# While an allocation waits, routine work may be this late, and leave Python's lock to the loan.
_GIVE_WAY_SECONDS = 0.2


def serve(host: AgentHost, log: Log, grace_seconds: float, stands_by: bool = False) -> None:
    """Call it from the main thread. One that `stands_by` outwaits another agent, instead of returning."""
    stop, file = _stop_descriptor(), AgentFile(host.registry.state)
    sys.setswitchinterval(_SWITCH_SECONDS)
    deadline = time.monotonic() + _HANDOVER_SECONDS
    while not select.select([stop], [], [], 0)[0]:
        if file.take():
            try:
                _run(host, log, file, grace_seconds, stop)
            finally:
                file.release()
        elif time.monotonic() < deadline:
            time.sleep(_RETRY_SECONDS)
        else:
            other = "root's agent" if file.is_outranked() else "another agent"
            log.say(f"{other} serves these slices, so this one {'stands by' if stands_by else 'steps aside'}")
            if not agents.has_agent(host.registry.folder, os.geteuid()):
                log.say("that agent is stopped or stuck, and makes no loans (continue it, or end it)")
            if not stands_by:
                return
            _wait_for_vacancy(host, stop)


def _wait_for_vacancy(host: AgentHost, stop: int) -> None:
    seen_at = time.monotonic()
    while time.monotonic() < seen_at + _VACANCY_SECONDS:
        if select.select([stop], [], [], _TOUCH_SECONDS)[0]:
            return
        if agents.has_agent(host.registry.folder, os.geteuid()):
            seen_at = time.monotonic()


def _run(host: AgentHost, log: Log, file: AgentFile, grace_seconds: float, stop: int) -> None:
    """Returns when `stop` can be read, or the file is no longer this agent's."""
    slices: dict[str, SliceState] = {}
    worker, scanner = RegistryWorker(host, log, file, slices, grace_seconds), Scanner(host, log, slices)
    with ExitStack() as cleanup:
        watches = cleanup.enter_context(closing(Watches(host.registry.folder, log)))
        slice_files = cleanup.enter_context(closing(SliceFiles(host.registry)))
        cu_loans, occupancy = CuLoans(host, log, slice_files), OccupancyReader(host)
        monitor = Monitor(host, log, slices, watches, slice_files, cu_loans, worker, occupancy, scanner)
        cleanup.callback(lambda: None if file.is_outranked() else monitor.end_loans())
        threads = cleanup.enter_context(closing(Threads()))
        monitor.read_all()
        time_limits = TimeLimitWorker(host, log)
        threads.start(time_limits)
        threads.start(worker)
        threads.start(scanner, monitor.note_scan, worker.note_scan, time_limits.note_scan)
        threads.start(occupancy, monitor.note_occupancy)
        if serves_everyone() and host.registry.folder == ADMIN_REGISTRY:
            threads.start(LoginWorker(host, log))
        whose = "every user's" if serves_everyone() else f"{owner_name(os.geteuid())}'s"
        log.say(f"serving {whose} slices in {host.registry.folder}")
        if not host.gpus():
            log.warn("found no AMD GPU, so nothing is lent until one appears (run vgpu doctor)")

        poller, touch_at = select.poll(), 0.0
        for descriptor in (stop, watches.descriptor, threads.descriptor):
            poller.register(descriptor, select.POLLIN)
        while True:
            due_at = min(
                touch_at, min(monitor.due_at, cu_loans.due_at) + _GIVE_WAY_SECONDS * worker.is_lending
            )
            ready = dict(poller.poll(max(0.0, due_at - time.monotonic()) * 1000))
            if stop in ready:
                return
            if time.monotonic() >= touch_at:
                if not file.touch():
                    return
                touch_at = shared_wake_up(time.monotonic() + _TOUCH_SECONDS)
            if watches.descriptor in ready:
                monitor.handle_events()
            if threads.descriptor in ready:
                threads.deliver()
            due_by = time.monotonic() - _GIVE_WAY_SECONDS * worker.is_lending
            monitor.check_next(due_by)
            cu_loans.recall()
            if cu_loans.due_at <= due_by and not monitor.has_urgent_checks:
                cu_loans.lend_next()


def _stop_descriptor() -> int:
    """It can be read from the first signal that ends the agent."""
    reader, writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        if number == signal.SIGTERM or signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            signal.signal(number, lambda *_: None)
    return reader
