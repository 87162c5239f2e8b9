"""The supervisor of a container that outlives its client. It holds the slice, and keeps its time limits.

The shim's own hold is not enough: a container may for a while have no process that has loaded it.
"""

from __future__ import annotations

import contextlib
import os
import select
import signal
import time
from collections.abc import Callable

from vgpu.base import files
from vgpu.base.signals import signal_descriptor
from vgpu.containers.engine import Engine
from vgpu.errors import VgpuError
from vgpu.registry import record
from vgpu.slices.countdown import TimeKeeper
from vgpu.slices.lease import Lease
from vgpu.supervisor.late_modules import load_late_modules
from vgpu_shim import ShimError

# A container that is being restarted counts as stopped for a moment.
_RESTART_SECONDS = 3.0
_RETRY_SECONDS = 5.0


def supervise_rest(
    lease: Lease, engine: Engine, container: str, pid: int, report: Callable[[str], None]
) -> None:
    """Call it when the client has ended and the container has not."""
    if _is_ended(lease):  # only its client could be ended, or it has restarted
        engine.stop(container, at_once=True)
    elif not _fork_supervisor(lease, engine, container, pid) and engine.running_pid(container) is not None:
        report(
            "the engine does not answer without a terminal, so only root's agent can keep the time limits"
            " (run sudo vgpu-run instead)"
        )


def _is_ended(lease: Lease) -> bool:
    """A recall does not count: the container may start again, within its guarantee."""
    lease.refresh()
    return lease.end_reason not in (None, record.RECALLED)


def _fork_supervisor(lease: Lease, engine: Engine, container: str, pid: int) -> bool:
    """Returns once that holds the slice. False if it has time limits but cannot see the container."""
    load_late_modules()
    reader, writer = os.pipe()
    if os.fork() == 0:
        try:
            own_lease = lease.held_again()
            lease.release(processes_may_remain=False)
            _detach()
            with signal_descriptor(signal.SIGCONT) as wake_up:
                # With no terminal, a sudo that needs a password fails.
                if lease.record.has_time_limits and engine.running_pid(container) is None:
                    os.write(writer, b"!")
                os.close(writer)
                _supervise(own_lease, engine, container, pid, wake_up)
            own_lease.release(processes_may_remain=False)
        finally:
            os._exit(0)
    os.close(writer)
    with files.closing(reader):
        return not os.read(reader, 1)


def _detach() -> None:
    os.setsid()
    null = os.open(os.devnull, os.O_RDWR)
    for descriptor in (0, 1, 2):
        os.dup2(null, descriptor)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())


def _supervise(lease: Lease, engine: Engine, container: str, pid: int | None, wake_up: int) -> None:
    """Whoever ends the slice sends SIGCONT, once it has ended the processes that it may signal."""
    keeper = TimeKeeper(lease.host, lease.id, warn=None)
    while pid is not None:
        with contextlib.suppress(OSError), files.closing(os.pidfd_open(pid)) as process:
            ready: list[int] = []
            is_woken, has_asked = True, False  # a SIGCONT may have come before the fork
            while process not in ready:
                seconds = _keep_time(keeper)
                if (is_woken or (keeper.was_first and not has_asked)) and _is_ended(lease):
                    # An ordinary user may not signal Docker's processes, but may ask the engine.
                    engine.stop(container, at_once=False)
                    has_asked = True
                ready = select.select([process, wake_up], [], [], seconds)[0]
                is_woken = wake_up in ready and bool(os.read(wake_up, select.PIPE_BUF))
        _keep_time(keeper)  # a container that keeps crashing is seldom seen running
        if _is_ended(lease):
            engine.stop(container, at_once=True)  # or a restart policy would bring it back
        time.sleep(_RESTART_SECONDS)
        pid = engine.running_pid(container)


def _keep_time(keeper: TimeKeeper) -> float:
    with contextlib.suppress(OSError, VgpuError, ShimError):
        return keeper.keep() or _RETRY_SECONDS
    return _RETRY_SECONDS
