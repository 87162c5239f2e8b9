"""Tells a signal that was sent to the supervisor alone from one that the command got too.

The kernel does not say whether a signal went to one process or to many. So an idle process, the witness,
runs beside the command. Nobody addresses it by its number or name: what it gets went to the whole process
group, or to every process of the job. The supervisor holds each signal for a moment, and forwards it only
if the witness has not seen it.
"""

from __future__ import annotations

import contextlib
import os
import signal
import time
from collections.abc import Iterator, Set

from vgpu_shim.process import die_with_parent, set_title
from vgpu_shim.tuples import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from typing import NoReturn

# Time for a sender that signals one process after another, as Slurm and systemd do.
_HOLD_SECONDS = 0.1
# On a busy machine it may lose its processor halfway. So may the witness.
_LONGEST_HOLD_SECONDS = 0.5
# timeout(1) signals its child and at once its group, which a program takes for one signal.
_MERGE_SECONDS = 0.01
POLL_SECONDS = 0.01
STOPS = frozenset({signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU})


class _Seen(NamedTuple):
    number: int
    at: float
    sender_pid: int = 0


class Witness:
    """The caller has blocked `signals`. Each report of the witness wakes it with a SIGCHLD."""

    def __init__(self, command_pid: int, signals: Set[int]) -> None:
        self.held: list[_Seen] = []
        self._reports: list[_Seen] = []
        self._command_pid = command_pid
        self._has_left_group = False
        self._pipe, writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        parent_pid = os.getpid()
        self.pid: int | None = None
        with contextlib.suppress(OSError):  # at the limit on processes, all signals are forwarded
            self.pid = os.fork()
        if self.pid == 0:
            _report_signals(parent_pid, writer, signals)
        os.close(writer)

    def hold(self, number: int, sender_pid: int) -> None:
        now = time.monotonic()
        # As in the kernel. A stop that came late would leave the command stopped.
        cancelled = STOPS if number == signal.SIGCONT else {signal.SIGCONT} if number in STOPS else set()
        self.held = [seen for seen in self.held if seen.number not in cancelled]
        if number >= signal.SIGRTMIN or not any(
            (seen.number, seen.sender_pid) == (number, sender_pid) and now - seen.at < _MERGE_SECONDS
            for seen in self.held
        ):
            self.held.append(_Seen(number, now, sender_pid))

    def verdicts(self) -> Iterator[tuple[int, bool]]:
        """Each held signal whose case is clear by now, and whether the command got it too."""
        now = time.monotonic()
        self._reports = [seen for seen in self._reports if now - seen.at < _LONGEST_HOLD_SECONDS]
        # Then its reports may be of signals to a group that the command was no longer in.
        has_just_left = self._follow_command()
        with contextlib.suppress(BlockingIOError):
            numbers = os.read(self._pipe, 1 << 16)
            self._reports += (_Seen(number, now) for number in numbers if not has_just_left)
        for seen in list(self.held):
            if report := next((report for report in self._reports if report.number == seen.number), None):
                self._reports.remove(report)
                self.held.remove(seen)
                yield seen.number, True
        while self.held and self._is_due(self.held[0], now):
            number = self.held.pop(0).number
            if number == signal.SIGCONT and self.pid:
                os.kill(self.pid, number)  # a SIGSTOP to the group may have stopped it
            yield number, False

    def end(self) -> None:
        if self.pid:
            os.kill(self.pid, signal.SIGKILL)
            os.waitpid(self.pid, 0)
            self.pid = None

    def _is_due(self, seen: _Seen, now: float) -> bool:
        is_busy = now - seen.at < _LONGEST_HOLD_SECONDS and any(map(_is_running, (seen.sender_pid, self.pid)))
        return now - seen.at >= _HOLD_SECONDS and not is_busy

    def _follow_command(self) -> bool:
        """If the command has left our process group, the witness does too. Returns whether it just did."""
        with contextlib.suppress(OSError):
            if self.pid and not self._has_left_group and os.getpgid(self._command_pid) != os.getpgrp():
                os.setpgid(self.pid, self.pid)
                self._has_left_group = True
                return True
        return False


def _report_signals(parent_pid: int, pipe: int, signals: Set[int]) -> NoReturn:
    try:
        die_with_parent()
        # With no "vgpu" in it, or `pkill vgpu-run` would look like a signal to the whole job.
        set_title("signal-witness")
        os.dup2(pipe, 0)
        os.closerange(1, os.sysconf("SC_OPEN_MAX"))
        while os.getppid() == parent_pid:
            received = signal.sigwaitinfo(signals)
            # A positive code marks the terminal's signals, which the supervisor can tell by itself.
            if received.si_code <= 0 and received.si_pid != parent_pid:
                with contextlib.suppress(BlockingIOError):
                    os.write(0, bytes([received.si_signo]))
                os.kill(parent_pid, signal.SIGCHLD)
    finally:
        os._exit(0)


def _is_running(pid: int | None) -> bool:
    with contextlib.suppress(OSError), open(f"/proc/{pid}/stat", "rb") as file:
        return file.read().rpartition(b") ")[2][:1] in (b"R", b"D")
    return False
