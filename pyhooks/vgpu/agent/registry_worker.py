"""The thread for all that takes the registry's lock or reads every slice, and so may be slow."""

from __future__ import annotations

import math
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence

from vgpu.agent.agent_file import AgentFile
from vgpu.agent.host import FAILURES, AgentHost
from vgpu.agent.log import Log
from vgpu.agent.memory_loans import MemoryLoans
from vgpu.agent.processes import SliceProcesses
from vgpu.agent.rate_limit import RateLimit
from vgpu.agent.recalls import Recalls, recall_seconds
from vgpu.agent.slice_state import SliceState
from vgpu.registry.entry import Entry
from vgpu.registry.locations import LockedError
from vgpu.slices.settle import LET_GO_SECONDS, settle

_SCAN_SECONDS = 5.0
_POLL_SECONDS = 0.03
_RETRY_SECONDS = 1.0
# Short, so that signals still go out while another process holds the lock.
_LOCK_SECONDS = 0.25
_LONG_LOCK_SECONDS = 5.0


class RegistryWorker:
    def __init__(
        self,
        host: AgentHost,
        log: Log,
        file: AgentFile,
        slices: Mapping[str, SliceState],
        grace_seconds: float,
    ) -> None:
        self._host = host
        self._log = log
        self._file = file
        self._slices = slices
        self._processes = SliceProcesses(host)
        self._recalls = Recalls(host, log, self._processes, grace_seconds)
        self.recall_seconds = recall_seconds(grace_seconds)
        self._condition = threading.Condition()
        self._askers: set[str] = set()
        self._is_woken = self._is_stopping = False
        self._has_new_booking, self._needs_transaction = True, False
        self._scan_at = time.monotonic() + _SCAN_SECONDS
        self._poll_until, self._locked_since = 0.0, math.inf
        self._cpu_limit = RateLimit(most=0.2, per_second=0.05)
        """Seconds for the transactions that no allocation is waiting for."""
        self._refusal_limits: defaultdict[str, RateLimit] = defaultdict(
            lambda: RateLimit(most=16, per_second=2)
        )

    def note_request(self, slice_id: str) -> None:
        """An allocation is waiting."""
        with self._condition:
            self._askers.add(slice_id)
            self._wake()

    def note_changed_loan(self) -> None:
        """A loan is larger than its slice needs, or has lapsed, or has to come back."""
        with self._condition:
            self._needs_transaction = True
            self._wake()

    def note_booking(self) -> None:
        with self._condition:
            self._has_new_booking = True
            self._wake()

    def scan_soon(self) -> None:
        with self._condition:
            self._scan_at = 0
            self._wake()

    def stop(self) -> None:
        with self._condition:
            self._is_stopping = True
            self._wake()

    def run(self, report_scan: Callable[[Sequence[Entry]], None]) -> None:
        while not self._is_stopping:
            try:
                if time.monotonic() >= self._scan_at:
                    report_scan(self._scan())
                pause_seconds = self._step()
            except FAILURES as error:
                self._log.warn(error)
                self._needs_transaction, pause_seconds = True, _RETRY_SECONDS
                self._cpu_limit.spend(max(0, self._cpu_limit.left()) + 0.01)
            with self._condition:
                self._condition.wait_for(lambda: self._is_woken, pause_seconds)
                self._is_woken = False

    def _wake(self) -> None:
        self._is_woken = True
        self._condition.notify()

    def _step(self) -> float:
        """Returns how long to sleep if nothing happens."""
        if self._file.is_outranked():
            return _RETRY_SECONDS
        if self._recalls.is_under_way and self._recalls.advance():
            self._needs_transaction = True
        with self._condition:
            has_new_booking, self._has_new_booking = self._has_new_booking, False
        if has_new_booking and any(map(_needs_settling, self._known_entries())):
            self._needs_transaction, self._poll_until = True, time.monotonic() + 2 * LET_GO_SECONDS
        if self._seconds_to_transaction() == 0:
            self._transact()
        pause_seconds = min(self._seconds_to_transaction(), self._scan_at - time.monotonic())
        if self._recalls.is_under_way:
            pause_seconds = min(pause_seconds, _POLL_SECONDS)
        return max(pause_seconds, _POLL_SECONDS)

    def _seconds_to_transaction(self) -> float:
        """A slice that keeps asking in vain waits longer for its answers."""
        with self._condition:
            waits = [self._refusal_limits[name].seconds_until() for name in self._askers]
        return min([*waits, self._cpu_limit.seconds_until() if self._needs_transaction else math.inf])

    def _scan(self) -> list[Entry]:
        """Finds what no event has told of: a killed supervisor, a new GPU, a changed admin file."""
        self._scan_at = time.monotonic() + _SCAN_SECONDS
        entries = self._host.scan()
        self._recalls.follow(entries)
        self._needs_transaction |= any(map(_is_unfinished, entries))
        with self._condition:
            for name in self._refusal_limits.keys() - {entry.id for entry in entries}:
                del self._refusal_limits[name]
        return entries

    def _known_entries(self) -> list[Entry]:
        return [entry for state in list(self._slices.values()) if (entry := state.entry)]

    def _transact(self) -> None:
        started = time.thread_time()
        with self._condition:
            askers, self._askers, self._needs_transaction = self._askers, set(), False
        try:
            self._host.refresh_policy(entry.uid for entry in self._known_entries())
            with self._host.transaction(_LOCK_SECONDS) as change, self._processes.reading():
                memory = MemoryLoans(self._host, self._log, self._processes, change, self.recall_seconds)
                memory.run(askers)
                self._recalls.follow(change.live)
                settle(change)
        except LockedError:
            self._locked_since = min(self._locked_since, time.monotonic())
            if time.monotonic() - self._locked_since > _LONG_LOCK_SECONDS:
                self._log.warn("the registry stays locked, so no memory moves (lslocks names the process)")
            with self._condition:
                self._askers |= askers
                self._needs_transaction = True
            return
        self._locked_since = math.inf
        with self._condition:
            for name in askers - memory.served:
                self._refusal_limits[name].spend(1)
        if not askers:
            self._cpu_limit.spend(time.thread_time() - started)
        if time.monotonic() < self._poll_until and _are_cus_moving(change.live):
            self._needs_transaction = True


def _are_cus_moving(entries: Iterable[Entry]) -> bool:
    return any(
        one.still_used_cu_mask or one.awaited_cu_mask for entry in entries for one in entry.allocations
    )


def _is_unfinished(entry: Entry) -> bool:
    """Whether a transaction may find something to clear or publish, though no booking has changed."""
    recorded = entry.record.allocations if entry.record else ()
    is_moving = any(one.still_used_cu_mask or one.awaited_cu_mask or one.still_used_bytes for one in recorded)
    has_loans = any(one.lent_bytes or one.borrowed_bytes for one in (*entry.allocations, *recorded))
    is_recalled = entry.grant is not None and entry.grant.is_recalled
    return entry.is_ours_to_change and (entry.seems_dead or is_moving or has_loans or is_recalled)


def _needs_settling(entry: Entry) -> bool:
    is_pooled = any(not one.exclusive for one in entry.allocations)
    return (is_pooled and entry.is_ours_to_change) or (_is_unfinished(entry) and not entry.seems_dead)
