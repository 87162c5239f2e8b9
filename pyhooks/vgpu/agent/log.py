"""The agent's log. A reader that stops reading must not hold up a recall, so a thread does the writing."""

from __future__ import annotations

import contextlib
import os
import queue
import threading
import time
from collections.abc import Callable

from vgpu.registry.entry import Entry

_MOST_WAITING_LINES = 1000
_REPEAT_SECONDS = 600.0
_CLOSE_SECONDS = 1.0


def name_of(entry: Entry) -> str:
    """Another user's has that user in front. The record says who, since a look-up may block."""
    is_anothers = entry.uid != os.geteuid()
    return f"{entry.record.owner}/{entry.name}" if is_anothers and entry.record else entry.name


class Log:
    def __init__(self, write: Callable[[str], None]) -> None:
        self._write = write
        self._lines: queue.Queue[str | None] = queue.Queue(_MOST_WAITING_LINES)
        self._said_at: dict[str, float] = {}
        self._thread = threading.Thread(target=self._run, name="log", daemon=True)
        self._thread.start()

    def say(self, line: str) -> None:
        with contextlib.suppress(queue.Full):
            self._lines.put_nowait(line)

    def warn(self, problem: object) -> None:
        """For what is tried again and again. It is repeated only now and then."""
        line, now = f"warning: {problem}", time.monotonic()
        if now - self._said_at.get(line, -_REPEAT_SECONDS) >= _REPEAT_SECONDS:
            if len(self._said_at) > _MOST_WAITING_LINES:
                self._said_at.clear()
            self._said_at[line] = now
            self.say(line)

    def close(self) -> None:
        with contextlib.suppress(queue.Full):
            self._lines.put(None, timeout=_CLOSE_SECONDS)
        self._thread.join(_CLOSE_SECONDS)

    def _run(self) -> None:
        while (line := self._lines.get()) is not None:
            self._write(line)
