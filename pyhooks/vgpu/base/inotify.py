"""The kernel's notices of changes to files, which Python's library lacks."""

from __future__ import annotations

import ctypes
import os
import struct
from collections.abc import Iterator
from pathlib import Path

MODIFY = 0x2
ATTRIB = 0x4
OPEN = 0x20
MOVED_FROM = 0x40
MOVED_TO = 0x80
CREATE = 0x100
DELETE = 0x200
MOVE_SELF = 0x800
OVERFLOW = 0x4000
"""Notices were lost."""
ONLY_FOLDER = 0x1000000 | 0x2000000  # and not through a link

_HEAD = struct.Struct("iIII")
_libc = ctypes.CDLL(None, use_errno=True)


class Inotify:
    """It and `watch` raise OSError, also where the user has reached the kernel's limits."""

    def __init__(self) -> None:
        self.descriptor = _checked(_libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC))

    def watch(self, path: str | Path, events: int) -> int:
        """Returns the watch's number, which is the same for every path to one file."""
        return _checked(_libc.inotify_add_watch(self.descriptor, os.fsencode(path), events))

    def unwatch(self, watch: int) -> None:
        """It may have ended already."""
        _libc.inotify_rm_watch(self.descriptor, watch)

    def read(self) -> Iterator[tuple[int, int, str]]:
        """Some of the notices that are waiting: the watch, the events and, in a folder, the file's name."""
        try:
            data = os.read(self.descriptor, 1 << 14)
        except BlockingIOError:
            return
        offset = 0
        while offset < len(data):
            watch, events, _, name_bytes = _HEAD.unpack_from(data, offset)
            offset += _HEAD.size + name_bytes
            yield watch, events, os.fsdecode(data[offset - name_bytes : offset].rstrip(b"\0"))

    def close(self) -> None:
        os.close(self.descriptor)


def _checked(result: int) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result
