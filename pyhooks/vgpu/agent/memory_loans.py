"""Carries out the memory policy, within one transaction."""

from __future__ import annotations

import contextlib
import time
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Mapping

import vgpu_shim
from vgpu.agent import heartbeat, ledgers, memory_policy
from vgpu.agent.host import FAILURES, AgentHost, is_served
from vgpu.agent.log import Log, name_of
from vgpu.agent.memory_policy import Account, MemoryState
from vgpu.agent.processes import SliceProcesses
from vgpu.agent.recalls import owed_bytes
from vgpu.base.text import list_names
from vgpu.base.units import format_size
from vgpu.hardware.readings import card_used_bytes
from vgpu.hardware.topology import Gpu
from vgpu.placement.allocation import Allocation
from vgpu.placement.outside import Outside
from vgpu.placement.room import find_room, peak_total
from vgpu.registry import loans, record
from vgpu.registry.entry import Entry
from vgpu.registry.store import living
from vgpu.registry.transaction import Transaction
from vgpu.slices.census import take_census
from vgpu_shim import GpuGrant, Usage, changes
from vgpu_shim.ledger import Tick

# Programs allocate while the agent decides, so a plan may have to be made again.
_MOST_PLANS = 6


class MemoryLoans:
    def __init__(
        self,
        host: AgentHost,
        log: Log,
        processes: SliceProcesses,
        change: Transaction,
        recall_seconds: float,
        skipped: Mapping[str, Entry] | None = None,
    ) -> None:
        """`skipped` are the slices that the transaction has not read, as they last were."""
        self._host = host
        self._log = log
        self._processes = processes
        self._change = change
        self._recall_seconds = recall_seconds
        self._entries = {entry.id: entry for entry in change.live if entry.parent is None}
        self._booked: defaultdict[str, dict[str, Gpu]] = defaultdict(dict)
        """By GPU id and slice id: the GPU as that slice knows it."""
        for entry in self._entries.values():
            for one in entry.allocations:
                self._booked[one.gpu.id][entry.id] = one.gpu
        self._skipped = skipped or {}
        self._elsewhere: dict[int, list[Entry]] = {}
        self._usages: dict[str, Usage | None] = {}
        self._owed_bytes: dict[tuple[str, int], int] = {}
        self._failed: set[str] = set()
        self.served: set[str] = set()
        """The slices whose limits have risen."""

    def run(self, gpus: Container[str] | None = None, askers: Container[str] | None = None) -> None:
        """On the GPUs with these ids, or on all. `askers` are the slices that may have a request, or all."""
        left = [gpu for gpu in self._host.gpus() if gpus is None or gpu.id in gpus]
        if askers:
            self._reconcile_all(name for name in self._entries if name in askers)
            if not (left := [gpu for gpu in left if not self._lend_unbooked(gpu, askers)]):
                return
        self._reconcile_all(self._entries)
        for gpu in left:
            entries = list(filter(is_served, self._on(gpu)))
            if any(
                askers is None or one.id in askers or _has_loans(self._allocation(one, gpu))
                for one in entries
            ):
                requests = {entry.id: self._requests(entry, gpu) for entry in entries}
                self._balance(gpu, requests, self._outside_bytes(gpu) if any(requests.values()) else 0)

    def _lend_unbooked(self, gpu: Gpu, askers: Container[str]) -> bool:
        """The quick way, which reads few ledgers but the askers'. False if it takes a lender or a recall."""
        entries = self._on(gpu)
        if any(self._allocation(entry, gpu).lent_bytes for entry in entries):
            return False
        requests, wanted_bytes = {}, 0
        for entry in (entry for entry in entries if entry.id in askers and is_served(entry)):
            if asked := self._requests(entry, gpu):
                one, requests[entry.id] = self._allocation(entry, gpu), asked
                more_bytes = max(tick.wanted_bytes for tick in asked) - one.memory_bytes - one.borrowed_bytes
                wanted_bytes += max(0, more_bytes) + memory_policy.STEP_BYTES
        if requests:
            spare_bytes = self._free_bytes(gpu) - wanted_bytes
            if spare_bytes < 0 or (outside_bytes := self._most_outside_bytes(gpu, spare_bytes)) > spare_bytes:
                return False
            self._balance(gpu, requests, outside_bytes)
        return True

    def _reconcile_all(self, slice_ids: Iterable[str]) -> None:
        for entry in filter(is_served, [self._entries[name] for name in slice_ids]):
            with self._unless_it_fails(entry.id):
                self._reconcile(entry)

    def _reconcile(self, entry: Entry) -> None:
        """Ends lapsed loans, whose memory others may have booked, and books what the driver shows as held."""
        assert entry.grant is not None
        granted = {one.gpu_id: one.loans.borrowed_bytes for one in entry.grant.gpus}
        borrowed = [one for one in entry.allocations if one.borrowed_bytes or granted.get(_id(one.gpu))]
        for one in borrowed:
            self._owed_bytes[entry.id, _id(one.gpu)] = owed_bytes(
                entry, one, self._usage(entry), self._processes
            )
        if borrowed and not entry.grant.loans_hold():
            for one in borrowed:
                self._set_borrowed(entry.id, one.gpu, 0)
            self._renew(entry.id)
        for one in borrowed:
            # The registry believes the ledger. Only a loan in force keeps more than that booked.
            owed = min(self._owed_bytes[entry.id, _id(one.gpu)], one.max_memory_bytes - one.memory_bytes)
            if owed > self._allocation(self._entries[entry.id], one.gpu).borrowed_bytes:
                self._set_borrowed(entry.id, one.gpu, owed)
        if entry.grant.is_recalled and not any(self._owed_bytes[entry.id, _id(one.gpu)] for one in borrowed):
            self._keep(loans.set_recalled(self._change, self._entries[entry.id], False))

    def _balance(self, gpu: Gpu, requests: Mapping[str, list[Tick]], outside_bytes: int) -> None:
        """Changes only the slices in `requests`.

        It takes memory first, reads the result, and gives only by a plan that takes no more.
        """
        most_offered_bytes: dict[str, int] = {}
        for _ in range(_MOST_PLANS):
            entries = [self._entries[name] for name in requests if name not in self._failed]
            before = [self._account(entry, gpu, requests[entry.id], most_offered_bytes) for entry in entries]
            state = MemoryState(
                before,
                self._free_bytes(gpu),
                outside_bytes,
                self._allowed_bytes(gpu, {one.uid for one in before if one.wanted_bytes}),
                self._host.may_lend(gpu) and not self._is_overbooked(gpu),
            )
            pairs = list(zip(before, memory_policy.decide(state), strict=True))
            if not self._take(gpu, pairs, most_offered_bytes):
                self._give(gpu, pairs)
                break
        for name, asked in requests.items():
            with self._unless_it_fails(name):
                self._refuse_the_rest(self._entries[name], gpu, asked)

    def _take(
        self, gpu: Gpu, pairs: list[tuple[Account, Account]], most_offered_bytes: dict[str, int]
    ) -> bool:
        """False if the plan takes nothing."""
        takings = [
            (old, new)
            for old, new in pairs
            if new.loan_bytes < old.loan_bytes or new.lent_bytes > old.lent_bytes
        ]
        for old, new in takings:
            with self._unless_it_fails(old.id):
                if new.loan_bytes < old.loan_bytes:
                    self._set_borrowed(old.id, gpu, new.loan_bytes)
                    self._owed_bytes.pop((old.id, _id(gpu)), None)
                    self._usages.pop(old.id, None)
                if new.lent_bytes > old.lent_bytes:
                    entry = self._entries[old.id]
                    held_bytes = self._processes.held_bytes(entry, _id(gpu)) or 0
                    lent_bytes = min(
                        new.lent_bytes, ledgers.unused_bytes(self._allocation(entry, gpu), held_bytes)
                    )
                    if lent_bytes > old.lent_bytes:
                        self._renew(old.id)
                        entry = self._keep(loans.set_lent(self._change, entry, _id(gpu), lent_bytes))
                    if (lent_bytes := self._allocation(entry, gpu).lent_bytes) < new.lent_bytes:
                        most_offered_bytes[old.id] = lent_bytes
        return bool(takings)

    def _give(self, gpu: Gpu, pairs: list[tuple[Account, Account]]) -> None:
        for old, new in pairs:
            if new == old:
                continue
            with self._unless_it_fails(old.id):
                entry = self._entries[old.id]
                if new.is_recalled and not old.is_recalled:
                    self._keep(loans.set_recalled(self._change, entry, True))
                    self._log_recall(gpu, entry, old, [one for _, one in pairs])
                if new.lent_bytes < old.lent_bytes:
                    self._keep(loans.set_lent(self._change, entry, _id(gpu), new.lent_bytes))
                if new.loan_bytes > old.loan_bytes:
                    self._renew(old.id)
                    self._set_borrowed(old.id, gpu, new.loan_bytes)
                    more, total = format_size(new.loan_bytes - old.loan_bytes), format_size(new.loan_bytes)
                    self._log.say(
                        f"GPU {gpu.index}: lent {more} to {name_of(entry)}, whose loan is now {total}"
                    )
                if new.limit_bytes > old.limit_bytes:
                    self.served.add(old.id)

    def _refuse_the_rest(self, entry: Entry, gpu: Gpu, asked: list[Tick]) -> None:
        if not asked or entry.grant is None:
            return
        granted = self._granted(entry, gpu)
        most_bytes = granted.limit_bytes + max(0, granted.loans.borrowed_bytes - granted.loans.lent_bytes)
        if refused_ns := [tick.asked_at_ns for tick in asked if tick.wanted_bytes > most_bytes]:
            with self._change.open_grant(entry) as grant:
                changes.set_answered_at(grant, _id(gpu), max(refused_ns))

    def _account(
        self, entry: Entry, gpu: Gpu, asked: list[Tick], most_offered_bytes: dict[str, int]
    ) -> Account:
        assert entry.record is not None
        assert entry.grant is not None
        one, usage = self._allocation(entry, gpu), self._usage(entry)
        loan_bytes = self._granted(entry, gpu).loans.borrowed_bytes
        owed = needed_bytes = 0
        if booked_bytes := max(loan_bytes, one.borrowed_bytes):
            key = entry.id, _id(gpu)
            if key not in self._owed_bytes:
                self._owed_bytes[key] = owed_bytes(entry, one, usage, self._processes)
            owed = booked_bytes if booked_bytes > loan_bytes else min(self._owed_bytes[key], booked_bytes)
            needed_bytes = max(owed, ledgers.needed_bytes(one, usage) if usage else 0)
        offered_bytes = min(
            self._offered_bytes(entry, one), most_offered_bytes.get(entry.id, one.memory_bytes)
        )
        return Account(
            entry.id,
            entry.uid,
            one.memory_bytes,
            min(one.max_memory_bytes, one.cap_bytes or one.max_memory_bytes),
            loan_bytes,
            owed,
            needed_bytes,
            one.lent_bytes,
            offered_bytes,
            tuple(tick.wanted_bytes for tick in asked),
            record.PRIORITY_RANKS[entry.record.priority],
            entry.grant.is_recalled,
        )

    def _offered_bytes(self, entry: Entry, one: Allocation) -> int:
        """What it has lent stays on offer until it asks for it, which an older shim cannot do."""
        if not (entry.record and entry.record.lends_memory and (usage := self._usage(entry))):
            return 0
        if ledgers.has_older_shim(usage, _id(one.gpu)):
            return 0
        if (
            self._shares_booking(entry, one.gpu)
            or one.still_used_bytes
            or not ledgers.has_all_ticks(usage, _id(one.gpu))
        ):
            return one.lent_bytes
        return max(one.lent_bytes, ledgers.unused_bytes(one, ledgers.use_on(usage, _id(one.gpu)).used_bytes))

    def _shares_booking(self, entry: Entry, gpu: Gpu) -> bool:
        """As a pod's container does until its init containers are done. What it leaves may be theirs."""
        if (turn := entry.turn) is None:
            return False
        others = (other.turn for other in self._on(gpu))
        return any(other and other.group == turn.group and other != turn for other in others)

    def _free_bytes(self, gpu: Gpu) -> int:
        reach_bytes = peak_total((one.turn, self._counted(one, gpu).reach_bytes) for one in self._on(gpu))
        if self._is_overbooked(gpu):
            return max(0, self._guaranteed_bytes(gpu) - reach_bytes)
        return self._host.policy().bookable_bytes(gpu) - reach_bytes

    def _is_overbooked(self, gpu: Gpu) -> bool:
        """By a wrong grant, or an admin who now holds more back. Neither is a reason to end a borrower."""
        return self._guaranteed_bytes(gpu) > self._host.policy().bookable_bytes(gpu)

    def _guaranteed_bytes(self, gpu: Gpu) -> int:
        return peak_total((entry.turn, self._allocation(entry, gpu).held_bytes) for entry in self._on(gpu))

    def _counted(self, entry: Entry, gpu: Gpu) -> Allocation:
        one = self._allocation(entry, gpu)
        if not entry.is_ours_to_change:
            # What it has lent is for its own agent to lend, who could not recall it from our borrowers.
            return one._replace(lent_bytes=0)
        if is_served(entry) and (loan_bytes := self._granted(entry, gpu).loans.borrowed_bytes):
            return one._replace(borrowed_bytes=max(one.borrowed_bytes, loan_bytes))
        return one

    def _allowed_bytes(self, gpu: Gpu, uids: Iterable[int]) -> dict[int, int]:
        caps = {uid: self._host.policy().caps_with_loans(uid, gpu)[0] for uid in uids}
        return {uid: cap - self._held_by(uid) for uid, cap in caps.items() if cap is not None}

    def _held_by(self, uid: int) -> int:
        """A user's cap covers every GPU, so this reads those of the user's slices that were skipped."""
        if uid not in self._elsewhere:
            others = {name for name, entry in self._skipped.items() if entry.uid != uid}
            found = self._host.registry.all_entries(skipped_ids=others | self._entries.keys())
            self._elsewhere[uid] = [one for one in living(found, set()) if one.id in self._skipped]
        entries = (*self._entries.values(), *self._elsewhere[uid])
        return peak_total(
            (entry.turn, one.with_loan_booked().held_bytes)
            for entry in entries
            if entry.uid == uid and entry.parent is None
            for one in entry.allocations
        )

    def _most_outside_bytes(self, gpu: Gpu, harmless_bytes: int) -> int:
        """A bound on `_outside_bytes`: the card's use, less the ledgers' one by one until it is harmless."""
        used_bytes = card_used_bytes(self._host.usage_root(), gpu)
        if used_bytes is None:
            return self._outside_bytes(gpu)
        unread = sorted(self._on(gpu), key=lambda entry: self._allocation(entry, gpu).reach_bytes)
        while True:
            lost_bytes = find_room(gpu, [], self._host.policy(), outside=Outside(used_bytes)).lost_bytes
            if lost_bytes <= harmless_bytes or not unread:
                return lost_bytes
            if usage := self._usage(unread.pop()):
                use = ledgers.use_on(usage, _id(gpu))
                used_bytes -= use.used_bytes - use.managed_bytes

    def _outside_bytes(self, gpu: Gpu) -> int:
        policy, live = self._host.policy(), list(self._entries.values())
        census = take_census(self._host, self._host.usage_root(), live, gpu, policy.held_back_bytes(gpu))
        return find_room(gpu, [], policy, outside=census.outside).lost_bytes if census else 0

    def _requests(self, entry: Entry, gpu: Gpu) -> list[Tick]:
        granted = self._granted(entry, gpu)
        can_ask = granted.loans.max_bytes or granted.loans.lent_bytes
        return ledgers.requests_on(usage, granted) if can_ask and (usage := self._usage(entry)) else []

    def _renew(self, slice_id: str) -> None:
        now_ns = time.time_ns()
        with self._change.open_grant(self._entries[slice_id]) as file:
            heartbeat.renew(file, vgpu_shim.read_grant(file), now_ns, self._recall_seconds)

    def _set_borrowed(self, slice_id: str, gpu: Gpu, loan_bytes: int) -> None:
        self._keep(loans.set_borrowed(self._change, self._entries[slice_id], _id(gpu), loan_bytes))

    def _keep(self, entry: Entry) -> Entry:
        """A slice whose files have been spoilt meanwhile keeps counting as it was last read."""
        before = self._entries[entry.id]
        if not is_served(entry) or [one.gpu for one in entry.allocations] != [
            one.gpu for one in before.allocations
        ]:
            raise vgpu_shim.RegionError("its files are damaged")
        self._entries[entry.id] = entry
        return entry

    def _usage(self, entry: Entry) -> Usage | None:
        if entry.id not in self._usages:
            self._usages[entry.id] = self._host.read_usage(entry)
        return self._usages[entry.id]

    def _on(self, gpu: Gpu) -> list[Entry]:
        return [self._entries[name] for name, known in self._booked[gpu.id].items() if known == gpu]

    @contextlib.contextmanager
    def _unless_it_fails(self, slice_id: str) -> Iterator[None]:
        """One slice's damaged files must not keep the others from their memory."""
        try:
            yield
        except FAILURES as error:
            self._failed.add(slice_id)
            self._log.warn(f"cannot change the memory of slice {self._entries[slice_id].name}: {error}")

    def _log_recall(self, gpu: Gpu, entry: Entry, account: Account, after: list[Account]) -> None:
        owners = [
            one
            for one in after
            if one.lent_bytes and (one.wanted_bytes or one.lent_bytes > one.offered_bytes)
        ]
        names = list_names([name_of(self._entries[one.id]) for one in owners]) or "the guarantees"
        size = format_size(account.owed_bytes)
        self._log.say(
            f"GPU {gpu.index}: recalled {size} from {name_of(entry)} for {names}; ending its GPU processes"
        )

    @staticmethod
    def _allocation(entry: Entry, gpu: Gpu) -> Allocation:
        return next(one for one in entry.allocations if one.gpu == gpu)

    @staticmethod
    def _granted(entry: Entry, gpu: Gpu) -> GpuGrant:
        assert entry.grant is not None
        return next(one for one in entry.grant.gpus if one.gpu_id == gpu.gpu_id)


def _has_loans(allocation: Allocation) -> bool:
    return bool(allocation.lent_bytes or allocation.borrowed_bytes)


def _id(gpu: Gpu) -> int:
    return gpu.gpu_id or 0
