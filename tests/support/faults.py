"""Runs a function in a forked process, and makes one of its system calls fail, or kills it there."""

from __future__ import annotations

import ctypes
import errno
import os
import signal
import traceback
from collections.abc import Callable
from typing import Literal

from vgpu.errors import VgpuError

KILL = 0
Outcome = Literal["done", "refused", "killed", "crashed"]

# By their numbers on x86-64.
_OPENING = {2: "open", 257: "openat"}
_GROWING = {
    1: "write", 18: "pwrite", 74: "fsync", 82: "rename", 83: "mkdir", 258: "mkdirat", 259: "mknodat",
    264: "renameat", 265: "linkat", 266: "symlinkat", 285: "fallocate",
}  # fmt: skip
_CHANGING = {84: "rmdir", 87: "unlink", 91: "fchmod", 93: "fchown", 263: "unlinkat", 280: "utimensat"}
_READING = {
    0: "read", 4: "stat", 5: "fstat", 6: "lstat", 17: "pread", 21: "access", 72: "fcntl", 73: "flock",
    137: "statfs", 217: "getdents", 262: "fstatat", 267: "readlinkat",
}  # fmt: skip
# The calls that each fault can strike. A kill at any other call leaves what a kill at the next of these does.
CALLS = {
    errno.EMFILE: _OPENING,
    errno.ENOSPC: _OPENING | _GROWING,
    errno.EIO: _OPENING | _GROWING | _CHANGING | _READING,
    KILL: _OPENING | _GROWING | _CHANGING | {11: "munmap"},  # a limit is stored through a mapping
}

_TRACEME, _PEEKUSER, _POKEUSER, _DETACH, _SYSCALL = 0, 3, 6, 17, 24
_RESULT_AT, _NUMBER_AT = 80, 120  # rax and orig_rax in the saved registers
_OUTCOMES: dict[int, Outcome] = {0: "done", 1: "refused", -signal.SIGKILL: "killed"}

_ptrace = ctypes.CDLL(None).ptrace
_ptrace.argtypes, _ptrace.restype = [ctypes.c_long] * 4, ctypes.c_long


def run_with_fault(operation: Callable[[], object], fault: int, position: int) -> tuple[Outcome, str | None]:
    """Strikes the call at `position` among CALLS[fault]. Also returns its name: None if there are fewer."""
    pid = os.fork()
    if pid == 0:
        _run_traced(operation)
    os.waitpid(pid, 0)
    struck, is_entry = None, False
    while struck is None:
        _ptrace(_SYSCALL, pid, 0, 0)
        status, is_entry = os.waitpid(pid, 0)[1], not is_entry
        if not os.WIFSTOPPED(status):
            return _outcome(status), None
        assert os.WSTOPSIG(status) == signal.SIGTRAP, "a signal would put entries and exits out of step"
        if is_entry and (name := CALLS[fault].get(_ptrace(_PEEKUSER, pid, _NUMBER_AT, 0))):
            struck, position = (name if position == 0 else None), position - 1
    if fault == KILL:
        os.kill(pid, signal.SIGKILL)
    else:
        _ptrace(_POKEUSER, pid, _NUMBER_AT, -1)  # the kernel skips a call with no number
        _ptrace(_SYSCALL, pid, 0, 0)
        os.waitpid(pid, 0)
        _ptrace(_POKEUSER, pid, _RESULT_AT, -fault)
        _ptrace(_DETACH, pid, 0, 0)
    return _outcome(os.waitpid(pid, 0)[1]), struck


def _run_traced(operation: Callable[[], object]) -> None:
    status = 2
    try:
        _ptrace(_TRACEME, 0, 0, 0)
        # To this thread alone: some libraries start another after a fork, and that one is not traced.
        signal.raise_signal(signal.SIGTRAP)
        operation()
        status = 0
    except VgpuError:
        status = 1
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(status)


def _outcome(status: int) -> Outcome:
    return _OUTCOMES.get(os.waitstatus_to_exitcode(status), "crashed")
