"""System calls that Python lacks. The binding is loaded anyway, where ctypes would slow every start."""

import contextlib
import os
import signal

from ._core import ffi, lib

SUPERVISOR_NAME = "vgpu-run"
# With no "vgpu" in it, or `pkill vgpu-run` would look like a signal to the whole job.
WITNESS_NAME = "signal-witness"

_PR_SET_PDEATHSIG = 1
_PR_SET_NAME = 15
_PR_SET_CHILD_SUBREAPER = 36
_ARGUMENT_BOUNDS = slice(45, 47)  # among the fields of /proc/PID/stat that follow the name


def adopt_orphans() -> None:
    """Keep daemonised descendants below this process, where they are watched and reaped."""
    lib.sys_call(lib.NR_PRCTL, _PR_SET_CHILD_SUBREAPER, 1, 0, 0)


def die_with_parent() -> None:
    lib.sys_call(lib.NR_PRCTL, _PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0)


def set_title(name: str, *arguments: str) -> None:
    """What ps shows and pkill matches. It is cut to the length of the real command line."""
    short_name = ffi.new("char[]", os.fsencode(name))
    lib.sys_call(lib.NR_PRCTL, _PR_SET_NAME, int(ffi.cast("long", short_name)), 0, 0)
    with contextlib.suppress(OSError, ValueError), open("/proc/self/stat", "rb") as file:
        start, end = map(int, file.read().rpartition(b")")[2].split()[_ARGUMENT_BOUNDS])
        if end > start:
            title = os.fsencode("\0".join((name, *arguments)))[: end - start - 1]
            ffi.memmove(ffi.cast("char *", start), title.ljust(end - start, b"\0"), end - start)
