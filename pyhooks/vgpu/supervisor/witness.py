"""Tells a signal that was sent to the supervisor alone from one that the command got too.

The kernel does not say whether a signal went to one process or to many. So two idle processes run beside the
command, and nobody addresses them by number or name. One is in our process group, and gets what is sent to
the group or to every process of the job. The other has a group of its own, for a command that has left ours.
The supervisor holds each signal for a moment, and forwards it only if the right witness has not seen it.
"""

from __future__ import annotations

import contextlib
import os
import signal
import time
from collections.abc import Iterator, Set

from vgpu_shim.process import WITNESS_NAME, die_with_parent, set_title
from vgpu_shim.tuples import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from typing import NoReturn

# Time for a sender that signals one process after another, as Slurm and systemd do.
_HOLD_SECONDS = 0.1
# On a busy machine it may lose its processor halfway. So may a witness.
_LONGEST_HOLD_SECONDS = 0.5
# timeout(1) signals its child and at once its group, which a program takes for one signal.
_MERGE_SECONDS = 0.01
POLL_SECONDS = 0.01
STOPS = frozenset({signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU})


class _Seen(NamedTuple):
    number: int
    at: float
    sender_pid: int = 0


class _Witness:
    """Each of its reports wakes the supervisor with a SIGCHLD."""

    def __init__(self, signals: Set[int], has_own_group: bool) -> None:
        self._pipe, writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        parent_pid = os.getpid()
        self.pid: int | None = None
        with contextlib.suppress(OSError):  # at the limit on processes, all signals are forwarded
            self.pid = os.fork()
            if self.pid == 0:
                _report_signals(parent_pid, writer, signals)
            if has_own_group:
                os.setpgid(self.pid, self.pid)
        os.close(writer)

    def read_signals(self) -> bytes:
        with contextlib.suppress(BlockingIOError):
            return os.read(self._pipe, 1 << 16)
        return b""


class Witnesses:
    """The caller has blocked `signals`."""

    def __init__(self, command_pid: int, signals: Set[int]) -> None:
        self.held: list[_Seen] = []
        self._reports: list[_Seen] = []
        self._command_pid = command_pid
        self._is_command_in_group = True
        self._in_group, self._apart = (_Witness(signals, has_own_group) for has_own_group in (False, True))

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
        with contextlib.suppress(ProcessLookupError):
            self._is_command_in_group = os.getpgid(self._command_pid) == os.getpgrp()
        in_group, apart = self._in_group.read_signals(), self._apart.read_signals()
        self._reports += (_Seen(number, now) for number in (in_group if self._is_command_in_group else apart))
        for seen in list(self.held):
            if report := next((report for report in self._reports if report.number == seen.number), None):
                self._reports.remove(report)
                self.held.remove(seen)
                yield seen.number, True
        while self.held and self._is_due(self.held[0], now):
            number = self.held.pop(0).number
            if number == signal.SIGCONT:
                self._send(number)  # a SIGSTOP to the whole job may have stopped them
            yield number, False

    def forget(self, ended_pid: int) -> None:
        for witness in (self._in_group, self._apart):
            witness.pid = None if witness.pid == ended_pid else witness.pid

    def end(self) -> None:
        self._send(signal.SIGKILL)
        for pid in self._pids():
            os.waitpid(pid, 0)

    def _pids(self) -> list[int]:
        return [witness.pid for witness in (self._in_group, self._apart) if witness.pid]

    def _send(self, number: int) -> None:
        for pid in self._pids():
            os.kill(pid, number)

    def _is_due(self, seen: _Seen, now: float) -> bool:
        if _HOLD_SECONDS <= now - seen.at < _LONGEST_HOLD_SECONDS:
            return not any(map(_is_running, (seen.sender_pid, *self._pids())))
        return now - seen.at >= _LONGEST_HOLD_SECONDS


def _report_signals(parent_pid: int, pipe: int, signals: Set[int]) -> NoReturn:
    try:
        die_with_parent()
        set_title(WITNESS_NAME)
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


def _is_running(pid: int) -> bool:
    with contextlib.suppress(OSError), open(f"/proc/{pid}/stat", "rb") as file:
        return file.read().rpartition(b") ")[2][:1] in (b"R", b"D")
    return False
