"""Keeps the agent's picture of the slices up to date, and passes on what needs a decision.

To *check* a slice is to read a summary of its ticks, and to renew its loans if that is due. An elastic slice
is checked every second or two, when it may have become idle, and at once when its ledger's bell is rung.
"""

from __future__ import annotations

import contextlib
import heapq
import math
import time

import vgpu_shim
from vgpu.agent import heartbeat, ledgers
from vgpu.agent.cu_loans import CuLoans
from vgpu.agent.host import FAILURES, AgentHost
from vgpu.agent.log import Log
from vgpu.agent.memory_policy import STEP_BYTES
from vgpu.agent.occupancy import Occupancy, OccupancyReader
from vgpu.agent.pace import shared_wake_up
from vgpu.agent.registry_worker import RegistryWorker
from vgpu.agent.scanner import Scan, Scanner
from vgpu.agent.slice_files import SliceFiles
from vgpu.agent.slice_state import SliceOnGpu, SliceState
from vgpu.agent.watches import Event, Watches
from vgpu.base import files
from vgpu.registry.entry import Entry
from vgpu_shim import Grant, ShimError, Usage
from vgpu_shim.grant import Loans
from vgpu_shim.ledger import TickSummary, read_tick_summary

_CHECK_SECONDS = 0.9
_SLOW_CHECK_SECONDS = 1.8  # where the bell is heard and no memory is on loan
_RENEW_NS = 700_000_000
_ROUTINE_TURNS = 3  # in the slow period. Each falls on a shared wake-up
# In place of a time, for checks that must not wait behind routine ones.
_FOR_A_RECALL, _AT_ONCE = -2.0, -1.0
_NO_LOANS = Loans()


class Monitor:
    def __init__(
        self,
        host: AgentHost,
        log: Log,
        slices: dict[str, SliceState],
        watches: Watches,
        slice_files: SliceFiles,
        cu_loans: CuLoans,
        worker: RegistryWorker,
        occupancy: OccupancyReader,
        scanner: Scanner,
    ) -> None:
        self._host = host
        self._log = log
        self._slices = slices
        self._watches = watches
        self._files = slice_files
        self._cu_loans = cu_loans
        self._worker = worker
        self._occupancy = occupancy
        self._scanner = scanner
        self._stored: dict[str, Entry] = {}
        """Standing slices that have had no folder in the registry since the reboot."""
        self._checks: list[tuple[float, str]] = []

    @property
    def due_at(self) -> float:
        return self._checks[0][0] if self._checks else math.inf

    @property
    def has_urgent_checks(self) -> bool:
        return self.due_at <= _AT_ONCE

    def read_all(self) -> None:
        """Before anything is lent."""
        self.note_scan(self._scanner.scan())
        for state in list(self._slices.values()):
            self._check(state)

    def handle_events(self) -> None:
        for event, slice_id in set(self._watches.read()):
            if event is Event.OVERFLOW:
                self._scanner.scan_soon()
                for state in self._slices.values():
                    self._watches.unwatch(state.id, Event.BELL)  # its ledger may have been replaced
                    self._schedule(state, _FOR_A_RECALL if state.offers_cus else time.monotonic())
                continue
            state = self._state_of(slice_id)
            state.is_stale |= event is Event.BOOKING
            if state.offers_cus:
                self._schedule(state, _FOR_A_RECALL)
            elif pause_seconds := state.cpu_limit.seconds_until():
                self._watches.unwatch(slice_id, event)
                self._schedule(state, time.monotonic() + min(pause_seconds, _CHECK_SECONDS))
            else:
                self._schedule(state, _AT_ONCE)

    def check_next(self, due_by: float) -> None:
        """Checks one slice, if any is due."""
        while self.due_at <= due_by:
            due_at, slice_id = heapq.heappop(self._checks)
            if (state := self._slices.get(slice_id)) and state.due_at == due_at:
                self._check(state)
                return

    def note_scan(self, scan: Scan) -> None:
        self._stored = {
            entry.id: entry for entry in scan.entries if entry.store and entry.grant_inode is None
        }
        for state in map(self._state_of, scan.changed_ids):
            state.is_stale = True
            self._schedule(state, time.monotonic())
        self._cu_loans.note_new_rules()

    def note_occupancy(self, reading: Occupancy) -> None:
        """It reads no ledger again: a slice that has woken since its last check has rung the bell."""
        for part, is_occupied in reading.is_occupied.items():
            part.note_occupancy(reading.at, is_occupied)
            self._note_activity(part.slice)
            self._schedule_next(part.slice)

    def end_loans(self) -> None:
        for state in self._slices.values():
            if state.needs_checks:
                with contextlib.suppress(*FAILURES), self._host.open_grant(state.id) as file:
                    heartbeat.expire(file, vgpu_shim.read_grant(file))

    def _state_of(self, slice_id: str) -> SliceState:
        if slice_id not in self._slices:
            self._slices[slice_id] = SliceState(slice_id)
        return self._slices[slice_id]

    def _schedule(self, state: SliceState, due_at: float) -> None:
        if due_at < state.due_at:
            state.due_at = due_at
            heapq.heappush(self._checks, (due_at, state.id))

    def _check(self, state: SliceState) -> None:
        started, state.due_at = time.thread_time(), math.inf
        if state.is_stale:
            self._read_booking(state)
        if state.needs_checks:
            self._read_and_renew(state)
        else:
            state.ticks = {}
        self._note_activity(state)
        if state.needs_checks or state.is_stale:
            self._schedule_next(state)
        state.cpu_limit.spend(time.thread_time() - started)

    def _schedule_next(self, state: SliceState) -> None:
        now = time.monotonic()
        due_at = state.renew_at if state.renew_at > now else _next_turn(state, _CHECK_SECONDS)
        quiet_at = min((part.quiet_at for part in state.parts.values()), default=math.inf) - time.time() + now
        if quiet_at < due_at:
            due_at = shared_wake_up(max(quiet_at, now))
        self._schedule(state, due_at)

    def _read_booking(self, state: SliceState) -> None:
        self._watches.watch_folder(state.id)
        self._watches.unwatch(state.id, Event.BELL)
        self._files.forget(state.id)
        try:
            entry = self._host.registry.entry(state.id)
        except FAILURES as error:
            self._log.warn(error)
            self._cu_loans.unread_ids.add(state.id)
            return
        self._cu_loans.unread_ids.discard(state.id)
        if entry is None or entry.grant_inode is None:
            entry = self._stored.get(state.id, entry)
        if entry is None:
            self._watches.unwatch(state.id, Event.BOOKING)
            self._slices.pop(state.id, None)
        earlier = state.entry
        state.set_entry(entry)
        self._cu_loans.note_booking(state)
        if not (entry and earlier) or _guarantees(entry) != _guarantees(earlier):
            self._worker.note_booking()

    def _read_and_renew(self, state: SliceState) -> None:
        try:
            state.ticks = self._read_ticks(state)
            has_request = any(one.has_request for one in state.ticks.values())
            if time.monotonic() >= state.renew_at or has_request or state.has_memory_loans:
                grant = self._renew(state)
                if not state.loans_hold:
                    self._worker.note_changed_loan(state)
                if (has_request or state.has_memory_loans) and (usage := self._read_usage(state)):
                    self._note_memory(state, grant, usage)
        except FAILURES as error:
            state.ticks, state.is_stale, state.renew_at = {}, True, 0.0
            if not isinstance(error, FileNotFoundError):
                self._log.warn(f"cannot renew the loans of slice {state.name}: {error}")

    def _read_ticks(self, state: SliceState) -> dict[SliceOnGpu, TickSummary]:
        """Empty if the ledger is damaged."""
        with files.unless_absent(or_denied=True), contextlib.suppress(ShimError):
            if not self._watches.has_ledger(state.id):
                self._files.forget(state.id)  # nothing would have told of a replacement
                # Before the reading, so that no ring falls between the two.
                if state.cpu_limit.left() > 0:
                    self._watches.watch_ledger(state.id, self._files.ledger(state.id))
            ledger = self._files.ledger(state.id)
            return {part: read_tick_summary(ledger, part.gpu_id) for part in state.parts.values()}
        return {}

    def _read_usage(self, state: SliceState) -> Usage | None:
        with contextlib.suppress(*FAILURES):
            return state.entry and ledgers.read_usage(self._files.ledger(state.id), state.entry)
        return None

    def _renew(self, state: SliceState) -> Grant:
        now_ns, loans_hold, file = time.time_ns(), True, self._files.grant(state.id)
        grant = vgpu_shim.read_grant(file)
        if not state.has_recall_time:
            loans_hold = heartbeat.renew(file, grant, now_ns, self._worker.recall_seconds)
            state.has_recall_time = loans_hold
        elif abs(now_ns - grant.agent_seen_at_ns) >= _RENEW_NS:
            loans_hold = heartbeat.renew(file, grant, now_ns)
        state.loans_hold, state.has_memory_loans = loans_hold, False
        granted = {one.gpu_id: one.loans for one in grant.gpus}
        for part in state.parts.values():
            loans = granted.get(part.gpu_id, _NO_LOANS)
            self._cu_loans.note_loan(part, loans.borrowed_cu_mask)
            if loans.borrowed_bytes or loans.lent_bytes or part.allocation.borrowed_bytes:
                state.has_memory_loans = True
        can_wait = self._watches.has_ledger(state.id) and not state.has_memory_loans
        state.renew_at = _next_turn(state, _SLOW_CHECK_SECONDS if can_wait else _CHECK_SECONDS)
        return grant

    def _note_activity(self, state: SliceState) -> None:
        now = time.time()
        is_watched = self._watches.has_ledger(state.id) and state.cpu_limit.left() > 0
        for part in state.parts.values():
            before = part.is_offered, part.wants_cus
            part.update(state.ticks.get(part), now, is_watched)
            if before != (part.is_offered, part.wants_cus) or (part.wants_cus and part.is_paused):
                self._cu_loans.note_activity(part)
            if part.quiet_at <= now and (usage := self._read_usage(state)):
                part.awaits_occupancy = True
                self._occupancy.ask(part, usage)

    def _note_memory(self, state: SliceState, grant: Grant, usage: Usage) -> None:
        allocations = {part.gpu_id: part.allocation for part in state.parts.values()}
        for granted in grant.gpus:
            loans, one = granted.loans, allocations.get(granted.gpu_id)
            if one is None or not (loans.max_bytes or loans.lent_bytes or one.borrowed_bytes):
                continue
            limit_bytes = granted.limit_bytes + loans.borrowed_bytes * state.loans_hold - loans.lent_bytes
            if any(tick.wanted_bytes > limit_bytes for tick in ledgers.requests_on(usage, granted)):
                self._worker.note_request(state.id)
            elif loans.lent_bytes and ledgers.has_older_shim(usage, granted.gpu_id):
                self._worker.note_changed_loan(state)
            elif loan_bytes := max(one.borrowed_bytes, loans.borrowed_bytes):
                needed_bytes = ledgers.needed_bytes(one, usage)
                if not needed_bytes or loan_bytes - needed_bytes >= STEP_BYTES:
                    self._worker.note_changed_loan(state)


def _guarantees(entry: Entry) -> tuple[object, ...]:
    """All that a transaction may have to follow up: not the loans, which come from the agent itself."""
    allocations = [one._replace(borrowed_bytes=0, borrowed_cu_mask=0) for one in entry.allocations]
    return entry.record and entry.record._replace(allocations=()), entry.seems_dead, allocations


def _next_turn(state: SliceState, period_seconds: float) -> float:
    """Each slice has its own place in the period, so that a crowd's checks do not all come at once."""
    offset_seconds = hash(state.id) % _ROUTINE_TURNS * _SLOW_CHECK_SECONDS / _ROUTINE_TURNS
    return ((time.monotonic() - offset_seconds) // period_seconds + 1) * period_seconds + offset_seconds
