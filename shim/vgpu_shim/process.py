"""A system call that Python lacks. The binding is loaded anyway, where ctypes would slow every start."""

from ._core import lib

_PR_SET_CHILD_SUBREAPER = 36


def adopt_orphans() -> None:
    """Keep daemonised descendants below this process, where they are watched and reaped."""
    lib.sys_call(lib.NR_PRCTL, _PR_SET_CHILD_SUBREAPER, 1, 0, 0)
