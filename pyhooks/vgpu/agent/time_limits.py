"""Keeps the time limits of slices that have no supervisor: standing ones, and those that a daemon holds."""

from __future__ import annotations

import contextlib
import functools
import queue
import threading
import time
from collections.abc import Callable, Sequence

from vgpu.agent.host import FAILURES, AgentHost
from vgpu.agent.log import Log, name_of
from vgpu.agent.scanner import Scan
from vgpu.registry.entry import Entry
from vgpu.slices.countdown import Countdown
from vgpu.slices.ending import end_processes, wait_for_supervisors
from vgpu.slices.members import find_holders

_LONGEST_SLEEP_SECONDS = 60.0
# Each takes a thread, and the systemd unit's TasksMax bounds those.
_MOST_ENDINGS = 8
_RETRY_SECONDS = 0.5


class TimeLimitWorker:
    def __init__(self, host: AgentHost, log: Log) -> None:
        self._host = host
        self._log = log
        self._scans: queue.SimpleQueue[Sequence[Entry] | None] = queue.SimpleQueue()
        self._countdowns: dict[str, Countdown] = {}
        self._endings: dict[str, threading.Thread] = {}
        self._tried_at: dict[str, float] = {}

    def note_scan(self, scan: Scan) -> None:
        self._scans.put([entry for entry in scan.entries if _is_timed(entry)])

    def stop(self) -> None:
        self._scans.put(None)

    def run(self, report: Callable[[None], None]) -> None:
        entries: Sequence[Entry] | None = []
        while entries is not None:
            self._countdowns = {one.id: self._countdowns.get(one.id) or self._start(one) for one in entries}
            self._endings = {name: thread for name, thread in self._endings.items() if thread.is_alive()}
            # Slices that cannot be ended go last, or they would take every thread again and again.
            self._tried_at = {one.id: self._tried_at.get(one.id, 0) for one in entries}
            in_turn = sorted(entries, key=lambda one: self._tried_at[one.id])
            check_at = min(map(self._check, in_turn), default=float("inf"))
            with contextlib.suppress(queue.Empty):
                seconds = min(max(check_at - time.time(), 0), _LONGEST_SLEEP_SECONDS)
                entries = self._scans.get(timeout=seconds)

    def _start(self, entry: Entry) -> Countdown:
        return Countdown(self._host, functools.partial(self._warn, entry))

    def _check(self, scanned: Entry) -> float:
        """Returns when to check it again, unless a scan comes first."""
        countdown = self._countdowns[scanned.id]
        try:
            # Its owner may have extended it since the scan.
            entry = scanned if scanned.grant_inode is None else self._host.registry.entry(scanned.id)
            if entry is None or entry.id in self._endings:
                return float("inf")
            if (reason := countdown.check(entry)) is None:
                return countdown.check_at
            if len(self._endings) >= _MOST_ENDINGS:
                return time.time() + _RETRY_SECONDS
            self._tried_at[entry.id] = time.monotonic()
            # In a thread, so that its grace delays no other slice's warning or end.
            self._endings[entry.id] = threading.Thread(target=self._end, args=(entry, reason), daemon=True)
            self._endings[entry.id].start()
        except FAILURES as error:
            self._log.warn(f"cannot check the time limits of {scanned.name}: {error}")
        return float("inf")

    def _end(self, entry: Entry, reason: str) -> None:
        self._log.say(f"ending {name_of(entry)}: {reason}")
        try:
            end_processes(self._host, entry, reason)
            wait_for_supervisors(entry)  # a stopped one would keep the slice booked
            with self._host.transaction():
                pass  # its sweep clears the slice, and wakes the waiters
        except FAILURES as error:
            self._log.warn(f"cannot end {entry.name}: {error}")

    def _warn(self, entry: Entry, text: str) -> None:
        """A supervisor or the Python API tells the owner itself."""
        self._log.say(f"{name_of(entry)}: {text}")
        entry = self._host.registry.entry(entry.id) or entry
        if all(holder.role == "member" for holder in find_holders([entry])[entry.id]):
            self._countdowns[entry.id].tell_owner(entry, text)


def _is_timed(entry: Entry) -> bool:
    is_live = entry.is_held or entry.is_standing
    return is_live and entry.record is not None and entry.record.has_time_limits and entry.is_ours_to_change
