"""Wakes a supervisor that is stopped, as by Ctrl-Z, so that its slice's time limits still hold."""

from __future__ import annotations

import ctypes
import os
import signal
import struct
import time

_SIGEV_SIGNAL = 0
_TIMER_ABSTIME = 1
_SLACK_SECONDS = 3


class Alarm:
    """A POSIX timer that sends SIGCONT, the only signal that a stopped process wakes for. Python has none."""

    def __init__(self) -> None:
        self._library = ctypes.CDLL("librt.so.1", use_errno=True)
        self._timer = ctypes.c_void_p()
        event = struct.pack("8xii48x", signal.SIGCONT, _SIGEV_SIGNAL)
        _check(self._library.timer_create(time.CLOCK_REALTIME, event, ctypes.byref(self._timer)))

    def set(self, check_at: float) -> None:
        """It rings a little after that time, so that a supervisor which runs has set it again by then."""
        times = struct.pack("16xq8x", int(check_at) + _SLACK_SECONDS)
        _check(self._library.timer_settime(self._timer, _TIMER_ABSTIME, times, None))


def _check(result: int) -> None:
    if result != 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
