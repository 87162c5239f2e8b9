"""How a driver tries again: a booking for a little while, and the jobs of its main loop for ever."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable
from typing import TypeVar

from vgpu.errors import NoRoomError, VgpuError

_log = logging.getLogger(__name__)
_T = TypeVar("_T")

ROOM_WAIT_SECONDS = 10.0
_ROOM_POLL_SECONDS = 0.25


def retry_while_room_is_held(attempt: Callable[[], _T]) -> _T:
    """A scheduler counts a deleted pod's room as free at once, while its processes may linger."""
    deadline = time.monotonic() + ROOM_WAIT_SECONDS
    while True:
        try:
            return attempt()
        except NoRoomError as error:
            if not error.waiting_helps or time.monotonic() >= deadline:
                # Placement's hint is about options that a pod does not have.
                raise NoRoomError(error.problem, "vgpu ps on the node shows what is booked") from error
        time.sleep(_ROOM_POLL_SECONDS)


class Attempts:
    """Runs jobs that may fail. A lasting problem is logged once."""

    def __init__(self) -> None:
        self._problems: dict[str, str] = {}

    def run(self, subject: str, action: Callable[[], None]) -> bool:
        try:
            action()
        except (VgpuError, OSError) as error:
            if self._problems.get(subject) != str(error):
                _log.warning("%s; will try again", error)
            self._problems[subject] = str(error)
            return False
        if self._problems.pop(subject, None):
            _log.info("back in step with the %s", subject)
        return True

    def is_failing(self, subject: str) -> bool:
        return subject in self._problems
