"""Which slice borrows, lends or must give back one GPU's memory. Pure functions."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from vgpu.base.units import MIB

STEP_BYTES = 256 * MIB
"""Loans are rounded up to this where unbooked memory allows, so that not every allocation has to ask."""


class Account(NamedTuple):
    """One slice that the agent may change. Its limit is `memory_bytes + loan_bytes - lent_bytes`."""

    id: str
    uid: int
    memory_bytes: int
    max_bytes: int = 0
    loan_bytes: int = 0
    """The loan in force."""
    owed_bytes: int = 0
    """What it holds above its guarantee. That stays booked whatever the loan."""
    needed_bytes: int = 0
    """The loan that it would keep: what it holds or has just asked for, and room for its runtime."""
    lent_bytes: int = 0
    offered_bytes: int = 0
    """The most of its guarantee that may be out on loan, `lent_bytes` included."""
    wanted_bytes: tuple[int, ...] = ()
    """The limits that its allocations are waiting for."""
    rank: int = 0
    """Its priority: the lowest is ended first."""
    is_recalled: bool = False

    @property
    def booked_bytes(self) -> int:
        return max(self.loan_bytes, self.owed_bytes)

    @property
    def limit_bytes(self) -> int:
        return self.memory_bytes + self.loan_bytes - self.lent_bytes


class MemoryState(NamedTuple):
    accounts: Sequence[Account]
    free_bytes: int
    """What can be booked, less the most that all slices can be using. It is negative if that is more."""
    outside_bytes: int
    """How much of what can be booked is lost to programs outside any slice."""
    allowed_bytes: Mapping[int, int]
    """By uid: how much more a user's slices may borrow. A user with no cap is left out."""
    may_lend: bool = True


def decide(state: MemoryState) -> list[Account]:
    """The accounts as they should be. A request that their limits do not meet is refused, or must wait."""
    plan = _Plan(state)
    plan.trim()
    short_bytes = plan.serve_guarantees()
    if short_bytes:
        plan.recall(short_bytes)
    elif state.may_lend:
        plan.serve_borrowers()
    plan.repay_lenders()
    return list(plan.accounts.values())


def choose_victims(accounts: Sequence[Account], short_bytes: int) -> list[Account]:
    """The lowest priorities that will do, and of those as few slices as will do."""
    chosen: list[Account] = []
    left = sorted((one for one in accounts if one.owed_bytes), key=lambda one: (one.rank, one.owed_bytes))
    while short_bytes > 0 and left:
        tier = [one for one in left if one.rank == left[0].rank]
        victim = next((one for one in tier if one.owed_bytes >= short_bytes), tier[-1])
        chosen.append(victim)
        left.remove(victim)
        short_bytes -= victim.owed_bytes
    # A large loan of a higher priority may have made earlier choices needless.
    for victim in chosen[::-1]:
        if short_bytes + victim.owed_bytes <= 0:
            chosen.remove(victim)
            short_bytes += victim.owed_bytes
    return chosen


class _Plan:
    def __init__(self, state: MemoryState) -> None:
        self.accounts = {one.id: one for one in state.accounts}
        self._state = state
        self._free_bytes = state.free_bytes
        self._borrowed_since: Counter[int] = Counter()

    def trim(self) -> None:
        """What has been freed comes back, and a slice that is being ended does not grow."""
        for one in self._all():
            keep_bytes = one.owed_bytes if one.is_recalled else _rounded(one.needed_bytes)
            self._lower_loan(one, min(keep_bytes, max(0, one.max_bytes - one.memory_bytes)))

    def serve_guarantees(self) -> int:
        """Moves debts to free and offered memory. Returns what only the borrowers can now give back."""
        short_bytes = sum(map(_overdue_bytes, self._all())) - self._free_bytes
        short_bytes -= self._take_offers(short_bytes)
        for one in sorted(self._all(), key=lambda one: one.rank):
            if short_bytes > 0:
                short_bytes -= self._lower_loan(one, max(one.owed_bytes, one.loan_bytes - short_bytes))
        # Those that wait first, and the smallest debt first, so that most can go on.
        for one in sorted(self._all(), key=lambda one: (not one.wanted_bytes, _overdue_bytes(one))):
            self._repay(one, _overdue_bytes(one))
        return max(0, short_bytes)

    def recall(self, short_bytes: int) -> None:
        short_bytes -= sum(one.owed_bytes for one in self._all() if one.is_recalled)
        for victim in choose_victims([one for one in self._all() if not one.is_recalled], short_bytes):
            self._put(victim._replace(is_recalled=True))

    def serve_borrowers(self) -> None:
        for name in sorted(self.accounts, key=lambda name: -self.accounts[name].rank):
            for wanted_bytes in sorted(self.accounts[name].wanted_bytes):
                one = self.accounts[name]
                if (
                    max(one.limit_bytes, one.memory_bytes) < wanted_bytes <= one.max_bytes
                    and not one.is_recalled
                ):
                    self._lend(one, wanted_bytes - one.memory_bytes)

    def repay_lenders(self) -> None:
        for one in self._all():
            self._repay(one, one.lent_bytes)

    def _lend(self, one: Account, loan_bytes: int) -> None:
        """All or nothing. A slice gets back what it has lent before it borrows."""
        more_bytes = max(0, loan_bytes - one.booked_bytes)
        allowed_bytes = self._state.allowed_bytes.get(one.uid, one.max_bytes + self._borrowed_since[one.uid])
        allowed_bytes -= self._borrowed_since[one.uid]
        spare_bytes = self._free_bytes - self._state.outside_bytes - more_bytes - one.lent_bytes
        # The registry repays a lender from memory that outsiders hold, so its offer cannot make up for them.
        others = [] if self._state.outside_bytes else [other for other in self._all() if other.id != one.id]
        if more_bytes > max(0, allowed_bytes) or spare_bytes + sum(map(_spare_bytes, others)) < 0:
            return
        self._put(one._replace(lent_bytes=0, offered_bytes=0))
        self._take_offers(-spare_bytes)
        unlent_bytes = spare_bytes - sum(other.lent_bytes for other in self._all())
        most_bytes = min(one.max_bytes - one.memory_bytes, _rounded(loan_bytes))
        loan_bytes += max(0, min(most_bytes - loan_bytes, unlent_bytes, allowed_bytes - more_bytes))
        self._put(self.accounts[one.id]._replace(loan_bytes=max(loan_bytes, one.loan_bytes)))

    def _take_offers(self, wanted_bytes: int) -> int:
        """From those with most to spare, which are the least likely to want it back."""
        taken_bytes = 0
        for one in sorted(self._all(), key=_spare_bytes, reverse=True):
            if (part_bytes := min(_spare_bytes(one), wanted_bytes - taken_bytes)) <= 0:
                break
            self._put(one._replace(lent_bytes=one.lent_bytes + part_bytes))
            taken_bytes += part_bytes
        return taken_bytes

    def _repay(self, one: Account, most_bytes: int) -> None:
        self._put(one._replace(lent_bytes=one.lent_bytes - max(0, min(most_bytes, self._free_bytes))))

    def _lower_loan(self, one: Account, loan_bytes: int) -> int:
        """Returns the memory that this frees."""
        lowered = one._replace(loan_bytes=min(loan_bytes, one.loan_bytes))
        self._put(lowered)
        return one.booked_bytes - lowered.booked_bytes

    def _put(self, new: Account) -> None:
        old = self.accounts[new.id]
        self._free_bytes += old.booked_bytes - new.booked_bytes + new.lent_bytes - old.lent_bytes
        self._borrowed_since[new.uid] += new.booked_bytes - old.booked_bytes
        self.accounts[new.id] = new

    def _all(self) -> list[Account]:
        return list(self.accounts.values())


def _most_lent_bytes(one: Account) -> int:
    """Its offer, less what its allocations are waiting for within its guarantee."""
    wanted_bytes = max((wanted for wanted in one.wanted_bytes if wanted <= one.memory_bytes), default=0)
    return min(one.offered_bytes, one.memory_bytes - wanted_bytes)


def _overdue_bytes(one: Account) -> int:
    return max(0, one.lent_bytes - _most_lent_bytes(one))


def _spare_bytes(one: Account) -> int:
    return 0 if one.wanted_bytes or one.booked_bytes else max(0, one.offered_bytes - one.lent_bytes)


def _rounded(size_bytes: int) -> int:
    return -(-size_bytes // STEP_BYTES) * STEP_BYTES
