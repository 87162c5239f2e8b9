"""Ends the GPU processes of slices that are marked as recalled. It needs no lock."""

from __future__ import annotations

import math
import signal
import time
from collections.abc import Iterable

from vgpu.agent import ledgers
from vgpu.agent.host import FAILURES, AgentHost, is_served
from vgpu.agent.log import Log, name_of
from vgpu.agent.processes import SliceProcesses, send_signal
from vgpu.agent.slice_state import gpus_of
from vgpu.placement.allocation import Allocation
from vgpu.registry.entry import Entry
from vgpu_shim import Usage

# Between the mark and SIGTERM, so that the processes' ticks can say why.
_NOTICE_SECONDS = 0.25
# For the processes to go after SIGKILL, and the driver to free their memory.
_FREEING_SECONDS = 3.0


def recall_seconds(grace_seconds: float) -> float:
    """The longest that a lender has to wait."""
    return _NOTICE_SECONDS + grace_seconds + _FREEING_SECONDS


def owed_bytes(entry: Entry, allocation: Allocation, usage: Usage | None, processes: SliceProcesses) -> int:
    """What a slice holds above its guarantee, by its ledger or the driver, whichever says more.

    A ledger counts only up to the loan, so that a wrong one cannot get other borrowers ended.
    """
    assert entry.record is not None
    gpu_id = allocation.gpu.gpu_id or 0
    held_bytes = processes.held_bytes(entry, gpu_id)
    if usage is None:
        return allocation.borrowed_bytes if entry.is_held else 0
    use = ledgers.use_on(usage, gpu_id)
    overdraft_bytes = min(use.overdraft_bytes, entry.record.overdraft_bytes or 0)
    guaranteed_bytes = allocation.held_bytes + overdraft_bytes
    noted_bytes = min(ledgers.excess_bytes(allocation, use), allocation.borrowed_bytes)
    return max(noted_bytes, (held_bytes or 0) - guaranteed_bytes)


def _is_recalled(entry: Entry) -> bool:
    return entry.grant is not None and entry.grant.is_recalled and is_served(entry)


class _Recall:
    def __init__(self, gpus: frozenset[str]) -> None:
        self.gpus = gpus
        self.term_at = time.monotonic() + _NOTICE_SECONDS
        self.kill_at = math.inf
        self.warned_pids: set[int] = set()
        self.has_killed = False


class Recalls:
    def __init__(self, host: AgentHost, log: Log, processes: SliceProcesses, grace_seconds: float) -> None:
        self._host = host
        self._log = log
        self._processes = processes
        self._grace_seconds = grace_seconds
        self._recalls: dict[str, _Recall] = {}

    @property
    def is_under_way(self) -> bool:
        return bool(self._recalls)

    def follow(self, entries: Iterable[Entry]) -> None:
        """The grants say who is recalled, so that an agent takes up what an earlier one began."""
        for entry in filter(_is_recalled, entries):
            self._recalls.setdefault(entry.id, _Recall(gpus_of(entry)))

    def advance(self) -> set[str]:
        """Sends the signals that are due. Returns the GPUs of the slices that have repaid."""
        gpus: set[str] = set()
        with self._processes.reading():
            for slice_id, recall in list(self._recalls.items()):
                try:
                    entry = self._host.registry.entry(slice_id)
                    if entry is None or not _is_recalled(entry):
                        gpus |= self._recalls.pop(slice_id).gpus
                    elif self._has_repaid(entry):
                        gpus |= recall.gpus
                    elif time.monotonic() >= recall.term_at:
                        self._signal(entry, recall)
                except FAILURES as error:
                    self._log.warn(f"cannot end slice {slice_id.rpartition('@')[0]}: {error}")
        return gpus

    def _has_repaid(self, entry: Entry) -> bool:
        usage = self._host.read_usage(entry)
        borrowed = (one for one in entry.allocations if one.borrowed_bytes)
        return not any(owed_bytes(entry, one, usage, self._processes) for one in borrowed)

    def _signal(self, entry: Entry, recall: _Recall) -> None:
        now = time.monotonic()
        recall.kill_at = min(recall.kill_at, now + self._grace_seconds)
        for pid in self._processes.pids_of(entry):
            if pid not in recall.warned_pids:
                recall.warned_pids.add(pid)
                # A stopped process could not use its grace.
                send_signal(entry, pid, signal.SIGTERM, signal.SIGCONT)
            elif now >= recall.kill_at and send_signal(entry, pid, signal.SIGKILL) and not recall.has_killed:
                recall.has_killed = True
                self._log.say(
                    f"killed {name_of(entry)}: it kept its loan for {self._grace_seconds:g} s after SIGTERM"
                )
