"""What the agent remembers of one slice between two readings of its files."""

from __future__ import annotations

import math
import time

from vgpu.agent.cu_policy import Borrower
from vgpu.agent.host import is_served
from vgpu.agent.log import name_of
from vgpu.agent.rate_limit import RateLimit
from vgpu.placement.allocation import Allocation
from vgpu.registry.entry import Entry
from vgpu_shim.ledger import TickSummary

# A process rings when it wakes from half a second of idleness, so this must be longer than that.
IDLE_SECONDS = 0.6
# A kernel that was paused half way shows neither in the ticks nor in the driver's occupancy. So a paused
# slice that seems idle gets CUs after so long, in case it is not.
_LONGEST_PAUSE_SECONDS = 15.0
# A new slice is not held for a moment, and nor is one whose process is in exec.
_DEAD_SECONDS = 2.0


class SliceOnGpu:
    """One GPU's part of a slice. Its times are the wall clock's, like the ledger's."""

    def __init__(self, state: SliceState, entry: Entry, allocation: Allocation) -> None:
        self.slice = state
        self.gpu_id = allocation.gpu.gpu_id or 0
        self.set_booking(entry, allocation)
        self.loan_mask = 0
        self.is_offered = False
        self.wants_cus = False
        self.awaits_occupancy = False
        self.switched_at = time.time()
        """When it last got its first borrowed CUs, or lost its last."""
        self._active_at = entry.record.created_at if entry.record else 0
        self._unoccupied_at = 0.0
        self._is_idle = True

    def set_booking(self, entry: Entry, allocation: Allocation) -> None:
        """Works out once what every check and every recall on its GPU asks."""
        self.allocation = allocation
        self.held_mask = allocation.held_cu_mask
        self.may_borrow_cus = allocation.max_cus > allocation.cus
        self.is_ours = entry.is_ours_to_change
        self.borrower = Borrower(
            entry.id,
            entry.uid,
            allocation.cu_mask & allocation.gpu.all_cus_mask,
            allocation.max_cus if is_served(entry) else 0,
            cap_mask=allocation.cap_cu_mask or -1,
            is_high=entry.record is not None and entry.record.priority == "high",
        )
        self._lends_cus = entry.record is not None and entry.record.lends_cores

    @property
    def is_paused(self) -> bool:
        return not self.loan_mask and self.allocation.is_best_effort

    @property
    def quiet_at(self) -> float:
        """When its ticks will have shown no work for so long that the driver should be asked."""
        return math.inf if self._is_idle or self.awaits_occupancy else self._active_at + IDLE_SECONDS

    def set_loan(self, loan_mask: int) -> None:
        if bool(loan_mask) != bool(self.loan_mask):
            self.switched_at = time.time()
            if self.is_paused and self.wants_cus:
                self._active_at = self.switched_at
        self.loan_mask = loan_mask

    def note_occupancy(self, at: float, is_occupied: bool) -> None:
        self.awaits_occupancy = False
        if is_occupied:
            self._active_at = max(self._active_at, at)
        else:
            self._unoccupied_at = at

    def update(self, ticks: TickSummary | None, now: float, is_watched: bool) -> None:
        """`is_watched` is whether the agent would hear it wake. What is not known to be idle is busy."""
        if ticks is None or not (self._lends_cus or self.may_borrow_cus):
            self.is_offered = self.wants_cus = False
            self._is_idle = True
            return
        may_be_held_up = self.is_paused and (
            self.wants_cus or now - self.switched_at > _LONGEST_PAUSE_SECONDS
        )
        if not ticks.has_all_ticks or (may_be_held_up and ticks.has_processes):
            self._active_at = now
        self._active_at = min(now, max(self._active_at, ticks.active_at_ns / 1e9))
        idle_until = min(self._unoccupied_at, now) if ticks.has_processes else now
        self._is_idle = idle_until >= self._active_at + IDLE_SECONDS
        self.is_offered = self._lends_cus and self._is_idle and is_watched
        can_borrow = self.slice.loans_hold and self.may_borrow_cus and ticks.has_any_tick
        self.wants_cus = can_borrow and not self._is_idle


class SliceState:
    def __init__(self, slice_id: str) -> None:
        self.id = slice_id
        self.entry: Entry | None = None
        self.parts: dict[str, SliceOnGpu] = {}
        """By GPU id. Empty unless the slice is alive and outermost."""
        self.is_stale = True
        """Its record has to be read again."""
        self.gpus: frozenset[str] = frozenset()
        """The ids of those that it books, also if it is nested or has ended."""
        self.needs_checks = False
        """Whether the agent renews its grant and watches its ledger."""
        self.ticks: dict[SliceOnGpu, TickSummary] = {}
        """As of the last check. Empty if its ledger could not be read."""
        self.due_at = math.inf
        self.renew_at = 0.0
        self.loans_hold = self.has_memory_loans = False
        """As of the last renewal."""
        self.has_recall_time = False
        """Its grant says how long this agent takes to get lent memory back."""
        self.cpu_limit = RateLimit(most=0.05, per_second=0.01)
        """Seconds of the agent's time, so that no slice can keep it from the others."""
        self._dead_since = math.inf

    @property
    def name(self) -> str:
        return name_of(self.entry) if self.entry else self.id.rpartition("@")[0]

    @property
    def offers_cus(self) -> bool:
        return any(part.is_offered for part in self.parts.values())

    def set_entry(self, entry: Entry | None) -> None:
        now = time.monotonic()
        self._dead_since = min(self._dead_since, now) if entry and entry.seems_dead else math.inf
        self.has_recall_time = self.is_stale = self.needs_checks = False
        self.entry, old, self.parts, self.renew_at = entry, self.parts, {}, 0.0
        self.gpus = gpus_of(entry) if entry else frozenset()
        if entry is None or entry.parent is not None or now - self._dead_since > _DEAD_SECONDS:
            return
        if entry.is_held or entry.is_standing or entry.grant_inode:
            for one in entry.allocations:
                part = old.get(one.gpu.id)
                if part is None or part.gpu_id != one.gpu.gpu_id:
                    part = SliceOnGpu(self, entry, one)
                if one.borrowed_bytes > part.allocation.borrowed_bytes:
                    self.cpu_limit.refill()  # a program that loads a model asks hundreds of times
                part.set_booking(entry, one)
                self.parts[one.gpu.id] = part
        self.needs_checks = bool(self.parts) and is_served(entry) and _takes_part_in_loans(entry)


def gpus_of(entry: Entry) -> frozenset[str]:
    return frozenset(one.gpu.id for one in entry.allocations)


def _takes_part_in_loans(entry: Entry) -> bool:
    return entry.grant is not None and (
        entry.grant.is_elastic
        or entry.grant.is_recalled
        or any(one.loans.borrowed_bytes or one.loans.lent_bytes for one in entry.grant.gpus)
        or any(one.borrowed_bytes or one.borrowed_cu_mask for one in entry.allocations)
    )
