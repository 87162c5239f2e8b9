"""Reads every slice now and then, for what no event tells of: a killed supervisor, a new GPU, new rules.

With a thousand slices that takes a while, so it has its own thread, and holds up no loan or recall.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from vgpu.agent.host import FAILURES, AgentHost
from vgpu.agent.log import Log
from vgpu.agent.slice_state import SliceState
from vgpu.registry.entry import Entry

_SCAN_SECONDS = 5.0
_MOST_LOAD = 0.02  # of a core. Past a few hundred slices, scans come less often


class Scan(NamedTuple):
    entries: Sequence[Entry]
    changed_ids: Sequence[str]
    """The slices that differ from the agent's picture. The entries are soon old, so read these again."""


class Scanner:
    def __init__(self, host: AgentHost, log: Log, slices: Mapping[str, SliceState]) -> None:
        self._host = host
        self._log = log
        self._slices = slices
        self._is_due = threading.Event()
        self._is_stopping = False
        self._cost_seconds = 0.0

    def scan(self) -> Scan:
        started = time.thread_time()
        entries = self._host.scan()
        self._cost_seconds = time.thread_time() - started
        found = {entry.id: entry for entry in entries}
        known = {state.id: state.entry for state in list(self._slices.values())}
        return Scan(entries, [name for name in found | known if _differ(found.get(name), known.get(name))])

    def scan_soon(self) -> None:
        self._is_due.set()

    def stop(self) -> None:
        self._is_stopping = True
        self._is_due.set()

    def run(self, report: Callable[[Scan], None]) -> None:
        while True:
            self._is_due.wait(max(_SCAN_SECONDS, self._cost_seconds / _MOST_LOAD))
            self._is_due.clear()
            if self._is_stopping:
                return
            try:
                report(self.scan())
            except FAILURES as error:
                self._log.warn(error)


def _differ(found: Entry | None, known: Entry | None) -> bool:
    if found is None or known is None or found.seems_dead or known.seems_dead:
        return True
    if (found.record, found.grant_inode, found.grant) != (known.record, known.grant_inode, known.grant):
        return True
    if found.allocations == known.allocations:
        return False
    # The agent knows which CUs it has lent.
    ours, theirs = (
        [one._replace(borrowed_cu_mask=0) for one in entry.allocations] for entry in (known, found)
    )
    return ours != theirs or not found.is_ours_to_change
