"""The policy for memory: its promises while seeded random programs allocate and free, and examples."""

import itertools
import random
from collections import Counter

import pytest

from support.client import GIB, MIB
from vgpu.agent.memory_policy import STEP_BYTES, Account, MemoryState, choose_victims, decide

CARD_BYTES = 100 * GIB


class Card:
    """Slices whose programs keep to their limits, and a policy that is obeyed."""

    def __init__(self, rng):
        self.rng, self.accounts, self.used, self.lends = rng, {}, {}, {}
        self.caps = {0: rng.randint(0, 30) * GIB} if rng.random() < 0.3 else {}
        for _ in range(rng.randint(2, 6)):
            self.book()

    def free_bytes(self):
        return CARD_BYTES - sum(
            one.memory_bytes + one.booked_bytes - one.lent_bytes for one in self.accounts.values()
        )

    def book(self):
        """As the registry does: what borrowers hold of the guarantee is marked as lent."""
        rng, name = self.rng, f"slice{len(self.accounts)}"
        unbooked_bytes = CARD_BYTES - sum(one.memory_bytes for one in self.accounts.values())
        memory_bytes = rng.randint(0, unbooked_bytes // MIB * 2 // 3) * MIB
        max_bytes = rng.choice([0, CARD_BYTES, memory_bytes + 10 * GIB])
        lent_bytes = max(0, memory_bytes - self.free_bytes())
        self.accounts[name] = Account(
            name, rng.randrange(2), memory_bytes, max_bytes, lent_bytes=lent_bytes, rank=rng.randrange(3)
        )
        self.used[name], self.lends[name] = 0, rng.random() < 0.6

    def act(self):
        for name, one in self.accounts.items():
            more_bytes = self.used[name] + self.rng.randint(1, 20 * GIB)
            own_bytes = self.rng.choice([0, one.memory_bytes, self.rng.randint(0, one.memory_bytes)])
            goal_bytes = more_bytes if one.max_bytes and self.rng.random() < 0.9 else own_bytes
            if one.wanted_bytes or self.rng.random() < 0.3:
                continue
            if goal_bytes <= one.limit_bytes:
                self.used[name] = goal_bytes
            else:
                self.accounts[name] = one._replace(wanted_bytes=(goal_bytes,))

    def decide(self):
        before = [self._as_read(one) for one in self.accounts.values()]
        self.accounts = {one.id: one for one in before}
        allowed = {uid: cap - self.borrowed_by_user()[uid] for uid, cap in self.caps.items()}
        after = decide(MemoryState(before, self.free_bytes(), 0, allowed))
        for one in after:
            if one.wanted_bytes and one.wanted_bytes[0] <= one.limit_bytes:
                self.used[one.id] = one.wanted_bytes[0]
            # Only a request within the guarantee goes on waiting.
            waiting = tuple(size for size in one.wanted_bytes if one.limit_bytes < size <= one.memory_bytes)
            self.accounts[one.id] = one._replace(wanted_bytes=waiting)
        return list(zip(before, after, strict=True))

    def end_the_recalled(self):
        for name, one in self.accounts.items():
            if one.is_recalled:
                self.used[name] = 0
                self.accounts[name] = one._replace(is_recalled=False, wanted_bytes=())

    def borrowed_by_user(self):
        total = Counter()
        for one in self.accounts.values():
            total[one.uid] += one.booked_bytes
        return total

    def _as_read(self, one):
        used_bytes = self.used[one.id]
        return one._replace(
            owed_bytes=max(0, used_bytes - one.memory_bytes),
            needed_bytes=max(0, max([used_bytes, *one.wanted_bytes]) - one.memory_bytes),
            offered_bytes=max(0, one.memory_bytes - used_bytes) * self.lends[one.id],
        )


@pytest.mark.parametrize("seed", range(3))
def test_memory_is_never_overbooked_and_every_guarantee_comes_back(seed):
    rng, seen = random.Random(seed), Counter()
    for _ in range(25):
        card = Card(rng)
        for _ in range(15):
            card.act()
            if rng.random() < 0.1:
                card.book()
            pairs = card.decide()
            assert card.free_bytes() >= 0
            assert sum(card.used.values()) <= CARD_BYTES
            assert all(card.borrowed_by_user()[uid] <= cap for uid, cap in card.caps.items())
            is_owed = any(
                new.lent_bytes > new.offered_bytes or card.accounts[new.id].wanted_bytes for _, new in pairs
            )
            for old, new in pairs:
                assert new.lent_bytes <= max(old.lent_bytes, old.offered_bytes), "it did not offer that"
                assert new.loan_bytes <= max(0, new.max_bytes - new.memory_bytes)
                assert card.used[new.id] <= new.limit_bytes
                assert not new.is_recalled or (is_owed and new.owed_bytes)
                seen.update(loans=new.loan_bytes > old.loan_bytes, recalls=new.is_recalled)
                seen.update(offers=new.lent_bytes > old.lent_bytes)

            card.end_the_recalled()
            card.decide()
            for one in card.accounts.values():
                assert not one.wanted_bytes, "one recall must be enough for every guarantee"
                assert card.lends[one.id] or not one.lent_bytes
                assert not one.is_recalled
    assert min(seen["loans"], seen["recalls"], seen["offers"]) > 10


def test_victims_have_the_lowest_priorities_that_will_do_and_none_is_needless():
    rng = random.Random(0)
    for _ in range(500):
        accounts = [
            Account(str(at), 0, 0, owed_bytes=rng.randint(0, 20), rank=rng.randrange(rng.randint(1, 3)))
            for at in range(rng.randint(1, 6))
        ]
        short_bytes = rng.randint(0, sum(one.owed_bytes for one in accounts))
        victims = choose_victims(accounts, short_bytes)
        freed_bytes = sum(one.owed_bytes for one in victims)
        assert freed_bytes >= short_bytes
        assert all(freed_bytes - one.owed_bytes < short_bytes for one in victims)
        if victims:
            highest = max(one.rank for one in victims)
            assert sum(one.owed_bytes for one in accounts if one.rank < highest) < short_bytes
        if victims and len({one.rank for one in accounts}) == 1:
            fewer = itertools.combinations(accounts, len(victims) - 1)
            assert all(sum(one.owed_bytes for one in some) < short_bytes for some in fewer)


LENDER = Account("lender", 0, 50 * GIB, offered_bytes=40 * GIB)
ASKER = Account("asker", 0, GIB, CARD_BYTES, wanted_bytes=(11 * GIB + 1,))


def test_unbooked_memory_is_lent_before_a_lenders_and_a_loan_is_all_or_nothing():
    def outcome(free_gib, asker=ASKER, outside_gib=0):
        lender, asker = decide(MemoryState([LENDER, asker], free_gib * GIB, outside_gib * GIB, {}))
        return lender.lent_bytes, asker.loan_bytes

    assert outcome(49) == (0, 10 * GIB + STEP_BYTES)
    assert outcome(4) == (6 * GIB + 1, 10 * GIB + 1)
    assert outcome(4, ASKER._replace(wanted_bytes=(46 * GIB,))) == (0, 0)
    assert outcome(49, outside_gib=45) == (0, 0)


def test_another_lenders_offer_spares_the_borrower():
    waking = LENDER._replace(id="waking", lent_bytes=20 * GIB, wanted_bytes=(45 * GIB,))
    loan = dict.fromkeys(("loan_bytes", "owed_bytes", "needed_bytes"), 20 * GIB)
    borrower = ASKER._replace(wanted_bytes=(), **loan)
    waking, other, after = decide(MemoryState([waking, LENDER, borrower], 0, 0, {}))
    assert (waking.limit_bytes, other.lent_bytes, after) == (45 * GIB, 15 * GIB, borrower)
