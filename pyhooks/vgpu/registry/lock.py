"""The registry's one lock. Only transaction.py takes it."""

from __future__ import annotations

import contextlib
import fcntl
import signal
import time
from collections.abc import Iterator

from vgpu.base import files
from vgpu.registry.locations import LockedError, State

_STOPS = {signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU}


@contextlib.contextmanager
def locked(state: State, wait_seconds: float) -> Iterator[int]:
    """Locks the folder itself, so that there is no lock file for anyone to own or delete."""
    with files.closing(state.open_registry()) as folder:
        deadline, pause_seconds = time.monotonic() + wait_seconds, 0.001
        while True:
            # Ctrl-Z must not stop a process while all others wait for it.
            mask = signal.pthread_sigmask(signal.SIG_BLOCK, _STOPS)
            try:
                if _try_lock(folder):
                    yield folder
                    return
            finally:
                # Closing would not do, if another thread forked meanwhile.
                fcntl.flock(folder, fcntl.LOCK_UN)
                signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            if time.monotonic() > deadline:
                raise LockedError(
                    f"{state.registry} has been locked for {wait_seconds:g} seconds",
                    "lslocks names the process; continue or end it",
                )
            time.sleep(pause_seconds)
            pause_seconds = min(2 * pause_seconds, 0.02)


def _try_lock(folder: int) -> bool:
    try:
        fcntl.flock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
