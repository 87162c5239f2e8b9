"""Runs one command as if it had no supervisor: same signals, terminal, descriptors and status.

The command stays in the supervisor's process group. It therefore shares the terminal with the rest
of a pipeline, and job control reaches it directly.
"""

from __future__ import annotations

import contextlib
import errno
import os
import signal
import time
from collections.abc import Callable, Mapping, Sequence

from vgpu.preflight.command import CommandError
from vgpu.supervisor.witness import POLL_SECONDS, STOPS, Witnesses
from vgpu_shim.process import adopt_orphans
from vgpu_shim.tuples import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from typing import NoReturn

_SI_KERNEL = 0x80
_SI_TIMER = -2
_FROM_TERMINAL = STOPS | {signal.SIGINT, signal.SIGQUIT, signal.SIGWINCH}
# A real fault is delivered even while blocked, so SIGSEGV and its kin are safe to wait for.
_WAITED = signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}


class Outcome(NamedTuple):
    status: int
    """As a shell gives it: the exit code, or 128 plus the signal."""
    interrupted: bool
    """A SIGINT to the whole job, such as Ctrl-C, killed the command."""
    descendants_remain: bool
    fatal_signal: int | None = None


class Pace(NamedTuple):
    """When to scan the descendants again: at the latest, or sooner on a SIGIO from the kernel."""

    soonest_seconds: float
    latest_seconds: float


def inherited_environment() -> dict[str, str]:
    """The environment that this process was given. Python rewrites LC_CTYPE at start in a C locale."""
    environment = {name: value for name, value in os.environ.items() if name}
    if "LC_CTYPE" in environment:
        with contextlib.suppress(OSError), open("/proc/self/environ", "rb") as file:
            given = [entry for entry in file.read().split(b"\0") if entry.startswith(b"LC_CTYPE=")]
            if given:
                environment["LC_CTYPE"] = os.fsdecode(given[0].partition(b"=")[2])
            else:
                del environment["LC_CTYPE"]
    return environment


def _inherited_descriptors() -> list[int]:
    """The descriptors that a command would inherit."""
    found = []
    with contextlib.suppress(OSError):
        for name in os.listdir("/proc/self/fd"):
            with contextlib.suppress(OSError):
                if os.get_inheritable(int(name)):
                    found.append(int(name))
    return found


def obey_sigterm_as_init() -> None:
    """The kernel shields PID 1 from signals that it does not handle, also while it queues for room."""
    if os.getpid() == 1 and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
        signal.signal(signal.SIGTERM, lambda number, frame: os._exit(128 + number))


def die_of_interrupt() -> None:
    """A shell abandons a loop on Ctrl-C only if its child died of SIGINT; exit code 130 is not enough."""
    if os.getsid(0) != os.getpid():
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGINT})
        os.kill(os.getpid(), signal.SIGINT)


class Child:
    """A started command. From here on this process takes signals only through `wait`."""

    def __init__(self, path: str, argv: Sequence[str], environment: Mapping[str, str]) -> None:
        self._code: int | None = None
        self._asked_to_stop = False
        self._is_job_interrupted = False
        adopt_orphans()
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, _WAITED)
        # With SIGCHLD ignored the kernel would discard the command's status.
        on_child = signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        reader, writer = os.pipe()
        gate, gate_opener = os.pipe()
        self.pid = os.fork()
        if self.pid == 0:
            try:
                os.close(gate_opener)
                os.read(gate, 1)  # until the witnesses are there
                signal.signal(signal.SIGCHLD, on_child)
                _restore_signals(mask)
                _execute(path, argv, environment)
            except OSError as error:
                os.write(writer, str(error.errno).encode())
            finally:
                os._exit(127)
        os.close(writer)
        self._witnesses = Witnesses(self.pid, _WAITED - {signal.SIGCHLD})
        os.write(gate_opener, b"!")
        os.close(gate_opener)
        os.close(gate)
        failure = os.read(reader, 16)
        os.close(reader)
        if failure:
            os.waitpid(self.pid, 0)
            self._witnesses.end()
            raise CommandError.from_errno(argv[0], int(failure))
        _let_go_of_descriptors()

    def wait(self, scan: Callable[[], Pace], first_scan_seconds: float) -> Outcome:
        """Forward signals and reap until the command ends. Call `scan` at the pace that it gives."""
        soonest = next_scan = time.monotonic() + first_scan_seconds
        # Whether a fatal SIGINT went to the whole job can come out after the command's end.
        while (code := self._code) is None or (code == -signal.SIGINT and self._witnesses.held):
            pause_seconds = POLL_SECONDS if self._witnesses.held else max(next_scan - time.monotonic(), 0)
            received = signal.sigtimedwait(_WAITED, pause_seconds)
            if received is None and not self._witnesses.held:
                pace, now = scan(), time.monotonic()
                soonest, next_scan = now + pace.soonest_seconds, now + pace.latest_seconds
            # All of them before any verdict. Some Pythons return junk when a stop outlasts the timeout.
            while received is not None and received.si_signo in _WAITED:
                if received.si_signo == signal.SIGIO and received.si_code == _SI_KERNEL:
                    next_scan = soonest
                elif received.si_signo == signal.SIGCONT and received.si_code == _SI_TIMER:
                    scan()  # alarm.py has woken us for a time limit
                    self._stop_again()
                elif received.si_signo != signal.SIGCHLD:
                    self._take(received)
                else:
                    self._reap()
                received = signal.sigtimedwait(_WAITED, 0)
            for number, got_it_too in self._witnesses.verdicts():
                self._pass_on(number, got_it_too)
        self._witnesses.end()
        interrupted = self._is_job_interrupted and code == -signal.SIGINT
        status, fatal_signal = (code, None) if code >= 0 else (128 - code, -code)
        return Outcome(status, interrupted, _has_living_children(), fatal_signal)

    def _take(self, received: signal.struct_siginfo) -> None:
        number = received.si_signo
        if number in STOPS or number == signal.SIGCONT:
            self._asked_to_stop = number in STOPS
        if received.si_pid == os.getpid():
            return  # our own SIGPIPE, from a closed stderr
        if received.si_code > 0:
            self._pass_on(number, self._got_it_from_terminal(number))
        else:
            self._witnesses.hold(number, received.si_pid)

    def _pass_on(self, number: int, got_it_too: bool) -> None:
        self._is_job_interrupted |= got_it_too and number == signal.SIGINT
        if not got_it_too and self._code is None:
            # A command that changed its user may be beyond our signals.
            with contextlib.suppress(PermissionError):
                os.kill(self.pid, number)

    def _got_it_from_terminal(self, number: int) -> bool:
        if self._code is None and os.getpgid(self.pid) != os.getpgrp():
            return False
        if number == signal.SIGHUP:
            # A hang-up goes to the session's leader alone, and to the group when that one exits.
            return os.getsid(0) != os.getpid()
        return number in _FROM_TERMINAL

    def _reap(self) -> None:
        with contextlib.suppress(ChildProcessError):
            while (changed := os.waitpid(-1, os.WNOHANG | os.WUNTRACED))[0]:
                pid, status = changed
                if os.WIFSTOPPED(status):
                    if pid == self.pid:
                        self._stop_too(os.WSTOPSIG(status))
                elif pid == self.pid:
                    self._code = os.waitstatus_to_exitcode(status)
                else:
                    self._witnesses.forget(pid)

    def _stop_too(self, cause: int) -> None:
        """Show a shell that the job has stopped.

        Whoever stopped only the command will continue only the command, so that is not mirrored.
        """
        pending = signal.sigpending()
        if signal.SIGCONT in pending or not (self._asked_to_stop or pending & STOPS or _in_foreground()):
            return
        self._asked_to_stop = False
        number = cause if cause in STOPS else signal.SIGTSTP
        signal.signal(number, signal.SIG_DFL)
        os.kill(os.getpid(), number)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {number})
        signal.pthread_sigmask(signal.SIG_BLOCK, {number})

    def _stop_again(self) -> None:
        """A shell continues only a job that it sees as stopped."""
        import psutil

        with contextlib.suppress(psutil.Error, OSError):
            if self._code is None and psutil.Process(self.pid).status() == psutil.STATUS_STOPPED:
                os.kill(os.getpid(), signal.SIGSTOP)


def _has_living_children() -> bool:
    with contextlib.suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
        return True
    return False


def _in_foreground() -> bool:
    try:
        terminal = os.open("/dev/tty", os.O_RDONLY | os.O_NONBLOCK)
    except OSError:
        return False
    try:
        return os.tcgetpgrp(terminal) == os.getpgrp()
    except OSError:
        return False
    finally:
        os.close(terminal)


def _restore_signals(mask: set[int | signal.Signals]) -> None:
    # Python ignores these two at start and keeps no note of what they were.
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    for number in (signal.SIGINT, signal.SIGTERM):
        if callable(signal.getsignal(number)):
            signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _execute(path: str, argv: Sequence[str], environment: Mapping[str, str]) -> NoReturn:
    try:
        os.execve(path, list(argv), environment)
    except OSError as error:
        if error.errno != errno.ENOEXEC:
            raise
        with open(path, "rb") as file:
            if b"\0" in file.readline(80):
                raise
    # Like a shell, take a text file with no #! line for a shell script.
    os.execve("/bin/sh", ["sh", path, *argv[1:]], environment)


def _let_go_of_descriptors() -> None:
    """When the command closes a pipe, the other end must see it. Only stderr is still needed here."""
    for descriptor in _inherited_descriptors():
        if descriptor > 2:
            os.close(descriptor)
        elif descriptor < 2:
            null = os.open(os.devnull, os.O_RDWR)
            os.dup2(null, descriptor)
            os.close(null)
