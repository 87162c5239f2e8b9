"""What a script's process becomes in vgpu.enter: vgpu-run, for a slice that is booked already."""

from __future__ import annotations

import contextlib
import os
import resource
import signal

from vgpu.cli import run
from vgpu.cli.frame import guarded
from vgpu.host import open_host
from vgpu.scripts.handover import Handover, lease_of, read_handover
from vgpu.supervisor.supervise import supervise
from vgpu_shim.process import die_with_parent, set_title


def main(descriptor: int) -> int:
    handover = read_handover(descriptor)
    set_title(run._PROGRAM, "(vgpu.enter)")
    return guarded(run._PROGRAM, lambda: _supervise(handover), run._OWN_FAILURE, run._OWN_FAILURE)


def _supervise(handover: Handover) -> int:
    lease = lease_of(open_host(environ=handover.host_environment), handover.slice_id)
    os.close(handover.grant)
    os.chdir(handover.folder)
    # Whoever started the script knows only this PID, and expects a SIGKILL to it to end the script.
    os.register_at_fork(after_in_child=die_with_parent)
    command = handover.command
    outcome, _ = supervise(
        lease, command[0], command, handover.environment, kill_escapes=False, report=run._warn
    )
    run.announce_end(lease)
    if outcome.fatal_signal is not None:
        _die_of(outcome.fatal_signal)
    return outcome.status


def _die_of(number: int) -> None:
    """As the script did: to systemd or multiprocessing, 128 plus the signal is not the same."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # ours would replace the script's core file
    with contextlib.suppress(OSError):  # SIGKILL has no handler to reset
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, {number})
    os.kill(os.getpid(), number)
