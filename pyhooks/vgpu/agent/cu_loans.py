"""Carries out the CU policy, by writing grants. It takes no lock that a recall would have to wait for."""

from __future__ import annotations

import contextlib
import math
import os
import time
from collections import Counter
from collections.abc import Iterable

from vgpu.agent import cu_policy, cu_sets
from vgpu.agent.cu_policy import Borrower, CuState, Holder
from vgpu.agent.host import FAILURES, AgentHost
from vgpu.agent.log import Log
from vgpu.agent.pace import shared_wake_up
from vgpu.agent.rate_limit import RateLimit
from vgpu.agent.slice_files import SliceFiles
from vgpu.agent.slice_state import SliceOnGpu, SliceState
from vgpu.base.text import list_names
from vgpu.base.units import format_count
from vgpu.hardware.topology import Gpu
from vgpu.registry import folder as slice_folder
from vgpu.registry.record import KUBERNETES_KINDS
from vgpu_shim import changes

# On Instinct cards each mask change stalls every tenant. A recall counts, but is never held back.
CHANGES_PER_SECOND = 8
# CUs are divided only once so many changes are allowed, so a busy GPU gets few divisions that each do more.
_FEWEST_CHANGES = CHANGES_PER_SECOND // 2
_RETRY_SECONDS = 0.1
_SLICES_PER_CPU_LIMIT = 100  # more slices get more of the agent's time, or some GPUs would never have a turn
_WHOLE = 10_000  # a user's cap counts in these parts of a GPU, as in placement/quotas.py


class _GpuSlices:
    def __init__(self, name: str) -> None:
        self.id = name
        self.parts: dict[str, SliceOnGpu] = {}
        self.lent_mask = 0
        self.lend_at = math.inf
        self.change_limit = RateLimit(most=CHANGES_PER_SECOND, per_second=CHANGES_PER_SECOND)


class CuLoans:
    def __init__(self, host: AgentHost, log: Log, slice_files: SliceFiles) -> None:
        self._host = host
        self._files = slice_files
        self._log = log
        self._by_gpu: dict[str, _GpuSlices] = {}
        self._to_recall: set[_GpuSlices] = set()
        self._cpu_limit = RateLimit(most=0.1, per_second=0.02)
        self.unread_ids: set[str] = set()
        """Slices whose records could not be read. Any CU may be theirs, so nothing more is lent."""
        self.due_at = math.inf
        """When `lend_next` has work."""

    def note_booking(self, state: SliceState) -> None:
        for here in self._by_gpu.values():
            if here.parts.pop(state.id, None):
                self._schedule(here)
        for gpu, part in state.parts.items():
            self._by_gpu.setdefault(gpu, _GpuSlices(gpu)).parts[state.id] = part
            part.set_loan(part.allocation.borrowed_cu_mask)
            self._note_change(part)

    def note_loan(self, part: SliceOnGpu, loan_mask: int) -> None:
        """What its grant says, which may not be what the agent last wrote."""
        if loan_mask != part.loan_mask:
            part.set_loan(loan_mask)
            self._note_change(part)

    def note_activity(self, part: SliceOnGpu) -> None:
        """It has woken, or gone idle."""
        here = self._by_gpu[part.allocation.gpu.id]
        if not part.is_offered and part.held_mask & here.lent_mask:
            self._to_recall.add(here)
        self._schedule(here)

    def _note_change(self, part: SliceOnGpu) -> None:
        """It has another booking or loan."""
        if part.loan_mask:
            here = self._by_gpu[part.allocation.gpu.id]
            here.lent_mask |= part.loan_mask
            self._to_recall.add(here)
        self.note_activity(part)

    def note_new_rules(self) -> None:
        for here in self._by_gpu.values():
            self._to_recall.add(here)
            self._schedule(here)

    def recall(self) -> None:
        """Takes back all that the noted changes call for."""
        while self._to_recall:
            here = self._to_recall.pop()
            if not here.lent_mask or not (state := self._state(here, with_all_borrowers=False)):
                continue
            if lost := self._write(here, cu_policy.recall(state)):
                here.change_limit.spend(min(len(lost), max(0, here.change_limit.left())))
                self._log_recall(here, state.gpu, lost)
                for name in lost:
                    self._count_recall(here.parts[name].slice)

    def lend_next(self) -> None:
        """Divides the idle CUs of one GPU. Call it once `due_at` has come."""
        here = min(self._by_gpu.values(), key=lambda here: here.lend_at)
        here.lend_at = math.inf
        self.due_at = min(one.lend_at for one in self._by_gpu.values())
        if self.unread_ids or not any(part.wants_cus for part in here.parts.values()):
            return
        if here.change_limit.left() < _FEWEST_CHANGES or self._cpu_limit.left() < 0:
            self._schedule(here)
            return
        started = time.thread_time()
        try:
            self._read_others_loans(here)
            if self._lend(here):
                self._schedule(here, _RETRY_SECONDS)
        except FAILURES as error:
            self._log.warn(f"cannot lend CUs: {error}")
        crowd = sum(len(one.parts) for one in self._by_gpu.values()) / _SLICES_PER_CPU_LIMIT
        self._cpu_limit.spend((time.thread_time() - started) / max(1, crowd))

    def _read_others_loans(self, here: _GpuSlices) -> None:
        """Another user's agent lends unbooked CUs too. If both lend one at once, a scan undoes that."""
        for part in here.parts.values():
            entry = part.slice.entry
            if not part.is_ours and part.may_borrow_cus and entry:
                entry = self._host.registry.entry(entry.id)
                found = (
                    one for one in (entry.allocations if entry else ()) if one.gpu == part.allocation.gpu
                )
                part.set_loan(sum(one.borrowed_cu_mask for one in found))

    def _lend(self, here: _GpuSlices) -> bool:
        """Whether it changed a loan. There may then be more to do."""
        if not (state := self._state(here, with_all_borrowers=True)):
            return False
        loans = cu_policy.divide(state, int(here.change_limit.left()))
        count = sum(loan_mask != here.parts[name].loan_mask for name, loan_mask in loans.items())
        here.change_limit.spend(count)
        self._write(here, loans)
        return count > 0

    def _schedule(self, here: _GpuSlices, seconds: float = 0) -> None:
        seconds = max(
            seconds, here.change_limit.seconds_until(_FEWEST_CHANGES), self._cpu_limit.seconds_until()
        )
        now = time.monotonic()
        here.lend_at = min(here.lend_at, shared_wake_up(now + seconds) if seconds else now)
        self.due_at = min(self.due_at, here.lend_at)

    def _state(self, here: _GpuSlices, with_all_borrowers: bool) -> CuState | None:
        """The policy's input. None if the GPU has gone."""
        gpu = next((gpu for gpu in self._host.gpus() if gpu.id == here.id), None)
        if gpu is None or not gpu.cus:
            return None
        taken_mask, offered_mask = 0 if self._host.may_lend(gpu) else gpu.all_cus_mask, 0
        borrowers, now = [], time.time()
        for part in here.parts.values():
            if part.is_offered:
                offered_mask |= part.held_mask
            else:
                taken_mask |= part.held_mask
            if not part.is_ours:
                taken_mask |= part.loan_mask
            elif part.loan_mask or (part.wants_cus and with_all_borrowers):
                borrower = part.borrower._replace(
                    loan_mask=part.loan_mask, is_busy=part.wants_cus, turn_seconds=now - part.switched_at
                )
                borrowers.append(borrower if part.gpu_id == gpu.gpu_id else borrower._replace(max_cus=0))
        holders = [Holder(taken_mask), Holder(offered_mask, is_offered=True)]
        return CuState(gpu, holders, borrowers, self._allowed_cus(gpu, borrowers))

    def _allowed_cus(self, gpu: Gpu, borrowers: Iterable[Borrower]) -> dict[int, int]:
        policy = self._host.policy()
        caps = {uid: policy.caps_with_loans(uid, gpu)[1] for uid in {one.uid for one in borrowers}}
        left = Counter({uid: percent * _WHOLE // 100 for uid, percent in caps.items() if percent is not None})
        for here in self._by_gpu.values() if left else ():
            for part in here.parts.values():
                one, entry = part.allocation, part.slice.entry
                if entry and entry.uid in left and one.gpu.cus:
                    elsewhere_cus = 0 if one.gpu.id == gpu.id else part.loan_mask.bit_count()
                    left[entry.uid] -= (one.exclusive * one.cus + elsewhere_cus) * _WHOLE // one.gpu.cus
        return {uid: max(0, parts) * gpu.cus // _WHOLE for uid, parts in left.items()}

    def _write(self, here: _GpuSlices, loans: dict[str, int]) -> dict[str, int]:
        """Takes before it gives. Returns the CUs that each slice has lost."""
        lost = {name: here.parts[name].loan_mask & ~loan_mask for name, loan_mask in loans.items()}
        stuck_mask = 0
        for name in sorted(loans, key=lambda name: not lost[name]):
            part = here.parts[name]
            if loans[name] == part.loan_mask or loans[name] & stuck_mask:
                continue
            try:
                changes.set_borrowed_cus(self._files.grant(name), part.gpu_id, loans[name])
                part.set_loan(loans[name])
            except FAILURES:
                # Its next check reports that. A grant that cannot be written is not renewed either.
                stuck_mask |= lost.pop(name)
        here.lent_mask = cu_sets.union(part.loan_mask for part in here.parts.values())
        return {name: cu_mask for name, cu_mask in lost.items() if cu_mask}

    def _count_recall(self, state: SliceState) -> None:
        """For the event on a pod, whose author cannot read the agent's log. A failure costs the count."""
        entry = state.entry
        if entry and entry.uid == os.geteuid() and entry.record and entry.record.kind in KUBERNETES_KINDS:
            with contextlib.suppress(*FAILURES), self._host.registry.opened(entry.id) as folder:
                slice_folder.note_cu_recall(folder)

    def _log_recall(self, here: _GpuSlices, gpu: Gpu, lost: dict[str, int]) -> None:
        lost_mask = cu_sets.union(lost.values())
        owners = [
            part.slice.name
            for name, part in here.parts.items()
            if name not in lost and not part.is_offered and part.held_mask & lost_mask
        ]
        borrowers = list_names([here.parts[name].slice.name for name in lost])
        whom = f" for {list_names(owners)}" if owners else ""
        cus = format_count(lost_mask.bit_count(), "CU")
        self._log.say(f"GPU {gpu.index}: recalled {cus} from {borrowers}{whom}")
