"""The queue for room. Whoever has waited longest gets the first try at room that comes free.

A waiter's ticket is a file named for its arrival, which it touches after each try. Nobody waits for
a ticket that has gone stale, so a stopped or killed waiter holds up nobody, and a request that does
not fit does not hold up a smaller one that does.
"""

from __future__ import annotations

import contextlib
import os
import time
from pathlib import Path

from vgpu.base import files as folders

POLL_SECONDS = 0.2
_STALE_SECONDS = 3
_ABANDONED_SECONDS = 3600
_PREFIX = "waiting."


class Ticket:
    def __init__(self, registry: Path) -> None:
        self._path = registry / f"{_PREFIX}{time.time_ns():020}.{os.urandom(4).hex()}"
        self._fitting_since: float | None = None
        self.found_no_room()

    def found_no_room(self) -> None:
        self._fitting_since = None
        self._touch(time.time())

    def is_next(self) -> bool:
        """Call when the request fits. True once every earlier waiter has tried this room and not fitted."""
        now = time.time()
        self._fitting_since = self._fitting_since or now
        # Keeps the ticket fresh, without telling later waiters that the room is theirs.
        self._touch(None)
        for name in os.listdir(self._path.parent):
            if name.startswith(_PREFIX) and name < self._path.name:
                with contextlib.suppress(OSError):
                    found = os.lstat(self._path.with_name(name))
                    if found.st_mtime <= self._fitting_since and now - found.st_ctime < _STALE_SECONDS:
                        return False
                    if now - found.st_ctime > _ABANDONED_SECONDS:
                        os.unlink(self._path.with_name(name))
        return True

    def discard(self) -> None:
        folders.remove_tree(str(self._path))

    def _touch(self, tried_at: float | None) -> None:
        """The change time says that the waiter is alive, the modification time when it last failed."""
        flags = os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW | os.O_NONBLOCK
        with folders.closing(os.open(self._path, flags, 0o600)) as ticket:
            os.fchmod(ticket, 0o644)
            if tried_at is not None:
                os.utime(ticket, (tried_at, tried_at))
