"""The thread for all that takes the registry's lock, and so may be slow.

Memory moves in a transaction that reads only the slices of the GPUs concerned. All slices are read only to
clear those that have ended, and to settle shared pools.
"""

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
from vgpu.agent.scanner import Scan
from vgpu.agent.slice_state import SliceState, gpus_of
from vgpu.registry.entry import Entry
from vgpu.registry.locations import LockedError
from vgpu.registry.transaction import transaction
from vgpu.slices.settle import LET_GO_SECONDS, settle

_POLL_SECONDS = 0.03
_RETRY_SECONDS = 1.0
_LONGEST_SLEEP_SECONDS = 60.0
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
        self.is_lending = False
        """It is in a transaction that an allocation waits for."""
        self._is_woken = self._is_stopping = False
        self._has_new_booking, self._needs_settling = True, False
        self._changed_gpus: dict[str, None] = {}
        """The ids of those whose loans need a transaction, in order of turn."""
        self._scanned: Sequence[Entry] | None = None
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

    def note_changed_loan(self, state: SliceState) -> None:
        """A loan is larger than its slice needs, or has lapsed, or has to come back."""
        with self._condition:
            self._note_gpus(state.gpus)
            self._wake()

    def note_booking(self) -> None:
        with self._condition:
            self._has_new_booking = True
            self._wake()

    def note_scan(self, scan: Scan) -> None:
        with self._condition:
            self._scanned = scan.entries
            self._wake()

    def stop(self) -> None:
        with self._condition:
            self._is_stopping = True
            self._wake()

    def run(self, _report: Callable[[None], None]) -> None:
        self._scanned = self._known_entries()
        while not self._is_stopping:
            try:
                pause_seconds = self._step()
            except FAILURES as error:
                self._log.warn(error)
                self._needs_settling, pause_seconds = True, _RETRY_SECONDS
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
        if self._seconds_to_requests() == 0:
            self._serve_requests()
        self._find_work()
        if self._seconds_to_routine() == 0:
            self._do_routine()
        pause_seconds = min(self._seconds_to_requests(), self._seconds_to_routine(), _LONGEST_SLEEP_SECONDS)
        return _POLL_SECONDS if self._recalls.is_under_way else max(pause_seconds, _POLL_SECONDS)

    def _seconds_to_requests(self) -> float:
        """A slice that keeps asking in vain waits longer for its answers."""
        with self._condition:
            return min(
                (self._refusal_limits[name].seconds_until() for name in self._askers), default=math.inf
            )

    def _seconds_to_routine(self) -> float:
        return self._cpu_limit.seconds_until() if self._needs_settling or self._changed_gpus else math.inf

    def _find_work(self) -> None:
        with self._condition:
            has_new_booking, self._has_new_booking = self._has_new_booking, False
            scanned, self._scanned = self._scanned, None
        if self._recalls.is_under_way:
            self._note_gpus(self._recalls.advance())
        if has_new_booking:
            entries = self._known_entries()
            self._note_loans(entries)
            if any(_is_pooled(entry) or _is_moving(entry) for entry in entries if entry.is_ours_to_change):
                self._needs_settling, self._poll_until = True, time.monotonic() + 2 * LET_GO_SECONDS
        if scanned is not None:
            self._follow_scan(scanned)

    def _follow_scan(self, entries: Sequence[Entry]) -> None:
        self._recalls.follow(entries)
        self._note_loans(entries)
        ours = [entry for entry in entries if entry.is_ours_to_change]
        self._needs_settling |= any(entry.seems_dead or _is_moving(entry) for entry in ours)
        with self._condition:
            for name in self._refusal_limits.keys() - {entry.id for entry in entries}:
                del self._refusal_limits[name]
        if any(one.max_memory_bytes > one.memory_bytes for entry in ours for one in entry.allocations):
            self._processes.refresh()

    def _note_loans(self, entries: Iterable[Entry]) -> None:
        for entry in filter(_has_loans, entries):
            self._note_gpus(gpus_of(entry))

    def _note_gpus(self, gpus: Iterable[str]) -> None:
        with self._condition:
            self._changed_gpus |= dict.fromkeys(gpus)

    def _known_entries(self) -> list[Entry]:
        return [entry for state in list(self._slices.values()) if (entry := state.entry)]

    def _serve_requests(self) -> None:
        with self._condition:
            askers, self._askers = self._askers, set()
        gpus = {gpu for name in askers if (state := self._slices.get(name)) for gpu in state.gpus}
        self.is_lending = True
        try:
            served = self._transact(gpus, askers)
        finally:
            self.is_lending = False
        with self._condition:
            if served is None:
                self._askers |= askers
                return
            for name in askers - served:
                self._refusal_limits[name].spend(1)

    def _do_routine(self) -> None:
        """One GPU at a time, so that an allocation does not wait for them all."""
        started = time.thread_time()
        with self._condition:
            gpus = None if self._needs_settling else {next(iter(self._changed_gpus))}
            self._changed_gpus = {gpu: None for gpu in self._changed_gpus if gpus and gpu not in gpus}
        self._needs_settling = False
        if self._transact(gpus, set()) is None:
            self._needs_settling = gpus is None
            self._note_gpus(gpus or ())
        self._cpu_limit.spend(time.thread_time() - started)

    def _transact(self, gpus: set[str] | None, askers: set[str]) -> set[str] | None:
        """On these GPUs, or on all. Returns the slices whose limits have risen, or None if it got no lock."""
        skipped = {} if gpus is None else self._slices_elsewhere(gpus)
        self._host.refresh_policy({entry.uid for entry in self._known_entries()})
        try:
            with (
                transaction(self._host.registry, _LOCK_SECONDS, skipped) as change,
                self._processes.reading(),
            ):
                memory = MemoryLoans(
                    self._host, self._log, self._processes, change, self.recall_seconds, skipped
                )
                memory.run(gpus, askers)
                self._recalls.follow(change.live)
                if gpus is None:
                    settle(change)
                    self._needs_settling = time.monotonic() < self._poll_until and _are_cus_moving(
                        change.live
                    )
        except LockedError:
            self._locked_since = min(self._locked_since, time.monotonic())
            if time.monotonic() - self._locked_since > _LONG_LOCK_SECONDS:
                self._log.warn("the registry stays locked, so no memory moves (lslocks names the process)")
            return None
        self._locked_since = math.inf
        return memory.served

    def _slices_elsewhere(self, gpus: set[str]) -> dict[str, Entry]:
        """A slice never changes its GPUs. One that is new, or has to be read again, may be on any."""
        return {
            state.id: entry
            for state in list(self._slices.values())
            if (entry := state.entry) and state.gpus.isdisjoint(gpus) and not state.is_stale
            if state.gpus and (entry.is_held or entry.is_standing)
        }


def _are_cus_moving(entries: Iterable[Entry]) -> bool:
    return any(
        one.still_used_cu_mask or one.awaited_cu_mask for entry in entries for one in entry.allocations
    )


def _is_pooled(entry: Entry) -> bool:
    return any(not one.exclusive for one in entry.allocations)


def _is_moving(entry: Entry) -> bool:
    """Whether its record has room that a resize has yet to give up, or to get."""
    recorded = entry.record.allocations if entry.record else ()
    return any(one.still_used_cu_mask or one.awaited_cu_mask or one.still_used_bytes for one in recorded)


def _has_loans(entry: Entry) -> bool:
    """Of memory, which a transaction may have to move, clear or publish."""
    recorded = entry.record.allocations if entry.record else ()
    has_loans = any(one.lent_bytes or one.borrowed_bytes for one in (*entry.allocations, *recorded))
    return (has_loans or (entry.grant is not None and entry.grant.is_recalled)) and entry.is_ours_to_change
