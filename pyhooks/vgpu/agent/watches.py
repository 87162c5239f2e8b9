"""Watches the registry, each slice's folder, and the bell in its ledger."""

from __future__ import annotations

import enum
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from vgpu.agent.log import Log
from vgpu.base import files, inotify
from vgpu.errors import VgpuError

_ENTRIES = inotify.CREATE | inotify.DELETE | inotify.MOVED_TO | inotify.MOVED_FROM | inotify.ONLY_FOLDER
_REMOVAL = inotify.ATTRIB | inotify.MOVE_SELF  # ATTRIB tells of a file that has lost a link


class Event(enum.Enum):
    BOOKING = enum.auto()  # a slice's folder has come, changed or gone, or its ledger has gone
    BELL = enum.auto()
    OVERFLOW = enum.auto()  # the kernel has dropped events


class Watches:
    def __init__(self, registry: Path, log: Log) -> None:
        self._registry = registry
        self._log = log
        try:
            self._notices = inotify.Inotify()
        except OSError as error:
            raise VgpuError(
                f"cannot watch {registry}: {error.strerror}", "raise the sysctl fs.inotify.max_user_instances"
            ) from error
        self.descriptor = self._notices.descriptor
        with files.closing_on_error(self.descriptor):
            # A new folder can be entered only once it has its mode.
            self._of_registry = self._notices.watch(registry, _ENTRIES | inotify.ATTRIB)
        self._watches: dict[tuple[Event, str], int] = {}
        self._meanings: defaultdict[int, set[tuple[Event, str]]] = defaultdict(set)

    def close(self) -> None:
        self._notices.close()

    def watch_folder(self, slice_id: str) -> None:
        self._watch((Event.BOOKING, slice_id), self._registry / slice_id, _ENTRIES)

    def watch_ledger(self, slice_id: str, ledger: int) -> None:
        self._watch((Event.BELL, slice_id), f"/proc/self/fd/{ledger}", inotify.MODIFY | _REMOVAL)

    def has_ledger(self, slice_id: str) -> bool:
        return (Event.BELL, slice_id) in self._watches

    def unwatch(self, slice_id: str, *kinds: Event) -> None:
        for kind in kinds:
            if (watch := self._watches.pop((kind, slice_id), None)) is not None:
                self._meanings[watch].discard((kind, slice_id))
                if not self._meanings[watch]:
                    del self._meanings[watch]
                    self._notices.unwatch(watch)

    def read(self) -> Iterator[tuple[Event, str]]:
        """With the id of the slice that it is about, if any."""
        for watch, events, name in self._notices.read():
            if events & inotify.OVERFLOW:
                yield Event.OVERFLOW, ""
            elif watch != self._of_registry:
                if not name.startswith("."):  # a draft
                    for event, slice_id in tuple(self._meanings.get(watch, ())):
                        yield Event.BOOKING if events & _REMOVAL else event, slice_id
            elif "@" in name:
                yield Event.BOOKING, name

    def _watch(self, meaning: tuple[Event, str], path: str | Path, events: int) -> None:
        try:
            watch = self._notices.watch(path, events)
        except OSError as error:
            if not files.is_absent(error) and not isinstance(error, PermissionError):
                self._log.warn(
                    "cannot watch every slice, so some lend no CUs and wait longer for memory"
                    " (raise the sysctl fs.inotify.max_user_watches)"
                )
            self.unwatch(meaning[1], meaning[0])
            return
        if self._watches.get(meaning) != watch:
            self.unwatch(meaning[1], meaning[0])
            self._watches[meaning] = watch
            self._meanings[watch].add(meaning)
