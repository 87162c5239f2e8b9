"""The policy for CUs: examples, and its promises on seeded random GPUs and slices."""

import random
from collections import Counter

import pytest

from placement.machines import SHAPES, make_gpu
from vgpu.agent.cu_policy import TURN_SECONDS, Borrower, CuState, Holder, divide, recall
from vgpu.base.units import cus_of
from vgpu.hardware.geometry import valid_count

GPUS = [make_gpu(name, mode) for name, mode in SHAPES]
MI300X = make_gpu("mi300x")


def span(first, count):
    return ((1 << count) - 1) << first


def random_state(rng):
    """Slices side by side. Their loans are anything at all, as after a restart or in a damaged grant."""
    gpu, holders, borrowers, first = rng.choice(GPUS), [], [], 0
    for number in range(rng.randint(1, 7)):
        count = 0 if rng.random() < 0.3 else valid_count(gpu, rng.randint(1, gpu.cus // 2))
        own_mask = span(first, count) if first + count <= gpu.cus else 0
        first += own_mask.bit_count()
        is_busy = rng.random() < 0.6
        holders.append(Holder(own_mask, is_offered=not is_busy and rng.random() < 0.7))
        if rng.random() < 0.7:
            borrower = Borrower(
                f"slice{number}",
                rng.randrange(3),
                own_mask,
                rng.choice([gpu.cus, rng.randint(0, gpu.cus)]),
                loan_mask=rng.choice([0, rng.getrandbits(512), span(rng.randrange(gpu.cus), 40)]),
                cap_mask=rng.choice([-1, -1, own_mask | span(0, rng.randint(1, gpu.cus))]),
                is_busy=is_busy,
                is_high=rng.random() < 0.2,
                turn_seconds=rng.uniform(0, 2 * TURN_SECONDS),
            )
            borrowers.append(borrower)
    return CuState(gpu, holders, borrowers, {0: rng.randint(0, gpu.cus)} if rng.random() < 0.3 else {})


def with_loans(state, loans):
    return state._replace(borrowers=[one._replace(loan_mask=loans[one.id]) for one in state.borrowers])


def settled(state):
    for _ in range(12):
        if (after := with_loans(state, divide(state, 8))) == state:
            return state
        state = after
    pytest.fail(f"the loans keep changing: {state}")


def counts(state):
    return [one.loan_mask.bit_count() for one in state.borrowers]


def assert_promises(state, loans):
    gpu, lent, by_user = state.gpu, set(), Counter()
    kept = {cu for holder in state.holders if not holder.is_offered for cu in cus_of(holder.cu_mask)}
    for one in state.borrowers:
        if not (loan := cus_of(loans[one.id])):
            continue
        cus = loan | cus_of(one.own_mask)
        assert not loan & kept, "taken from a slice that did not offer it"
        assert not loan & lent, "lent twice"
        assert not loan & cus_of(one.own_mask)
        assert max(loan) < gpu.cus
        assert len(cus) <= one.max_cus
        assert not loans[one.id] & ~one.cap_mask
        assert {cu % gpu.xcds for cu in cus} == set(range(gpu.xcds)), "an XCD with no CU runs unmasked"
        assert gpu.cus_per_wgp == 1 or {cu ^ 1 for cu in cus} == cus, "half a pair"
        lent |= loan
        by_user[one.uid] += len(loan)
    assert all(by_user[uid] <= most_cus for uid, most_cus in state.allowed_cus.items())


@pytest.mark.parametrize("seed", range(3))
def test_every_loan_is_valid_offered_and_within_its_limits(seed):
    rng, lending_cases = random.Random(seed), 0
    for _ in range(150):
        state, most_changes = random_state(rng), rng.randint(0, 8)
        kept, loans = recall(state), divide(state, most_changes)
        assert_promises(state, kept)
        assert_promises(state, loans)
        assert all(not kept[one.id] & ~one.loan_mask for one in state.borrowers), "a recall lends nothing"
        assert all(one.is_busy or not loans[one.id] & ~kept[one.id] for one in state.borrowers)
        assert sum(loans[name] != kept[name] for name in loans) <= most_changes
        lending_cases += loans != kept
    assert lending_cases > 30


@pytest.mark.parametrize("seed", range(3))
def test_loans_come_to_rest_and_a_waking_owner_has_all_its_cus_back(seed):
    rng = random.Random(seed)
    for _ in range(60):
        state = random_state(rng)
        state = settled(state._replace(borrowers=[one._replace(turn_seconds=0) for one in state.borrowers]))
        assert with_loans(state, recall(state)) == state
        woken = state._replace(holders=[Holder(holder.cu_mask) for holder in state.holders])
        assert_promises(woken, recall(woken))


def beside(*borrowers, idle_cus):
    holders = [Holder(span(0, 304 - idle_cus))]
    return CuState(MI300X, holders, borrowers, {})


def test_shares_follow_the_guarantees_and_what_one_cannot_use_goes_to_the_other():
    small, large = Borrower("small", 0, span(0, 16), 304), Borrower("large", 0, span(16, 48), 304)
    assert counts(settled(beside(small, large, idle_cus=160))) == [40, 120]
    assert counts(settled(beside(small, large._replace(max_cus=80), idle_cus=160))) == [128, 32]
    assert counts(settled(beside(small._replace(is_high=True), large, idle_cus=160))) == [160, 0]


def test_an_idle_borrower_is_left_alone_until_a_busy_one_wants_its_cus():
    idle = Borrower("idle", 0, span(0, 16), 304, loan_mask=span(144, 160), is_busy=False)
    assert counts(settled(beside(idle, idle_cus=160))) == [160]
    assert counts(settled(beside(idle, Borrower("busy", 0, span(16, 16), 304), idle_cus=160))) == [0, 160]
    busy = Borrower("busy", 0, span(16, 16), 304, loan_mask=span(152, 152))
    assert counts(settled(beside(idle._replace(loan_mask=span(144, 8)), busy, idle_cus=160))) == [0, 160]


def test_unbooked_cus_are_lent_before_an_idle_owners():
    holders = [Holder(span(0, 152), is_offered=True)]
    assert divide(CuState(MI300X, holders, [Borrower("job", 0, 0, 80)], {}), 8) == {"job": span(152, 80)}


def test_best_effort_slices_take_turns_where_only_one_fits():
    running, waiting = Borrower("a", 0, 0, 304, span(296, 8)), Borrower("b", 0, 0, 304, turn_seconds=1)
    assert divide(beside(running, waiting, idle_cus=8), 8) == {"a": span(296, 8), "b": 0}
    running = running._replace(turn_seconds=TURN_SECONDS)
    assert divide(beside(running, waiting, idle_cus=8), 8) == {"a": 0, "b": span(296, 8)}
