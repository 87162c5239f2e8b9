"""Which slice borrows which of one GPU's CUs. Pure functions; a loan is the CUs beyond a slice's own."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from vgpu.agent import cu_sets
from vgpu.hardware.geometry import atom_cus
from vgpu.hardware.topology import Gpu
from vgpu_shim.grant import LENDABLE_CUS

TURN_SECONDS = 2.0
"""How long a best-effort slice runs while another waits for CUs."""

# A best-effort slice weighs as much as a guarantee of this part of the GPU.
_BEST_EFFORT_PARTS = 10
# A mask change stalls the whole GPU, so no busy borrower's loan is cut for one that lacks less than this
# part of its share.
_TOLERATED_PARTS = 8


class Borrower(NamedTuple):
    id: str
    uid: int
    own_mask: int
    max_cus: int
    loan_mask: int = 0
    cap_mask: int = -1
    is_busy: bool = True
    is_high: bool = False
    turn_seconds: float = 0.0
    """Best effort only: how long it has had CUs, or has had none."""


class Holder(NamedTuple):
    """Booked CUs, or those that another agent has lent."""

    cu_mask: int
    is_offered: bool = False
    """Their slice lends cores, and has been idle for long enough."""


class CuState(NamedTuple):
    gpu: Gpu
    holders: Sequence[Holder]
    borrowers: Sequence[Borrower]
    allowed_cus: Mapping[int, int]
    """By uid: the most that a user's slices may borrow here together. A user with no cap is left out."""

    @property
    def idle_mask(self) -> int:
        idle_mask = self.gpu.all_cus_mask & ((1 << LENDABLE_CUS) - 1)
        for holder in self.holders:
            idle_mask &= -1 if holder.is_offered else ~holder.cu_mask
        return cu_sets.whole_units(self.gpu, idle_mask)


def recall(state: CuState) -> dict[str, int]:
    """Each borrower's loan, less all that it may no longer have. It adds nothing."""
    open_mask, allowed_cus = state.idle_mask, dict(state.allowed_cus)
    loans = dict.fromkeys((one.id for one in state.borrowers), 0)
    for one in sorted((one for one in state.borrowers if one.loan_mask), key=lambda one: not one.is_high):
        most_cus = min(_ceiling_cus(one), allowed_cus.get(one.uid, LENDABLE_CUS))
        kept_mask = one.loan_mask & open_mask & one.cap_mask & ~one.own_mask
        loans[one.id] = cu_sets.shrink(state.gpu, one.own_mask, kept_mask, most_cus)
        open_mask &= ~loans[one.id]
        if one.uid in allowed_cus:
            allowed_cus[one.uid] -= loans[one.id].bit_count()
    return loans


def divide(state: CuState, most_changes: int) -> dict[str, int]:
    """Each borrower's loan. Beyond what `recall` takes, at most `most_changes` of them change."""
    division = _Division(state, most_changes)
    without_cuts = division.fill(division.kept)
    if not division.lack_cus(without_cuts):
        return without_cuts
    with_cuts = division.fill(division.cut())
    return with_cuts if division.lack_cus(with_cuts) < division.lack_cus(without_cuts) else without_cuts


def shares_of(state: CuState) -> dict[str, int]:
    """How many CUs each busy borrower should have on loan."""
    gpu, idle_mask = state.gpu, state.idle_mask
    left_cus, left_atoms = idle_mask.bit_count(), cu_sets.count_atoms(gpu, idle_mask)
    allowed_cus, shares = dict(state.allowed_cus), dict[str, int]()
    for is_high in (True, False):
        tier = [one for one in state.borrowers if one.is_busy and one.is_high == is_high]
        wants = {
            one: min(_ceiling_cus(one), cu_sets.useful_cus(gpu, one.own_mask, idle_mask & one.cap_mask))
            for one in tier
        }
        for uid in allowed_cus.keys() & {one.uid for one in tier}:
            own = {one: cus for one, cus in wants.items() if one.uid == uid}
            wants |= _apportion(gpu, own, allowed_cus[uid], left_atoms)
        for one, cus in _apportion(gpu, wants, left_cus, left_atoms).items():
            shares[one.id] = cus
            left_cus -= cus
            if one.uid in allowed_cus:
                allowed_cus[one.uid] -= cus
    return shares


class _Division:
    def __init__(self, state: CuState, most_changes: int) -> None:
        self.kept = recall(state)
        self._state = state
        self._idle_mask = state.idle_mask
        self._unbooked_mask = ~cu_sets.union(holder.cu_mask for holder in state.holders)
        self._most_changes = most_changes
        self._shares = shares_of(state)
        self._has_idle_loans = any(self.kept[one.id] for one in state.borrowers if not one.is_busy)
        self._busy = sorted(
            (one for one in state.borrowers if one.is_busy),
            key=lambda one: (not one.is_high, (one.own_mask | self.kept[one.id]).bit_count()),
        )

    def lack_cus(self, loans: Mapping[str, int]) -> int:
        """What the borrowers that are well short of their shares lack together."""
        return sum(self._lack_cus(one, loans[one.id]) for one in self._busy)

    def cut(self) -> dict[str, int]:
        """The loans, with room made for those who lack CUs. Idle borrowers are the first to lose theirs."""
        loans = dict(self.kept)
        lacking = [one for one in self._busy if self._lack_cus(one, loans[one.id])]

        def surplus_cus(one: Borrower) -> int:
            return loans[one.id].bit_count() - self._shares.get(one.id, 0)

        over_share = [one for one in self._state.borrowers if surplus_cus(one) > 0]
        over_share.sort(key=lambda one: (one.is_busy, -surplus_cus(one)))
        for changes, one in enumerate(over_share):
            # Half of the changes are left for those who get the CUs.
            if changes >= self._most_changes // 2 or (changes and self._would_serve(lacking, loans)):
                break
            share_cus, free_mask = self._shares.get(one.id, 0), self._free_mask(loans)
            loans[one.id] = cu_sets.shrink(self._state.gpu, one.own_mask, loans[one.id], share_cus, free_mask)
        return loans

    def fill(self, start: Mapping[str, int]) -> dict[str, int]:
        """Gives out the free CUs: up to each share, and then what is left to whoever can use it."""
        gpu, loans, free_mask = self._state.gpu, dict(start), self._free_mask(start)
        changed = {name for name, loan_mask in loans.items() if loan_mask != self.kept[name]}
        borrowed_cus: Counter[int] = Counter()
        for one in self._state.borrowers:
            borrowed_cus[one.uid] += loans[one.id].bit_count()
        for is_leftover in (False, True):
            for one in self._busy:
                if not free_mask or (one.id not in changed and len(changed) >= self._most_changes):
                    continue
                goal_cus = _ceiling_cus(one) if is_leftover else self._shares[one.id]
                allowed_cus = self._state.allowed_cus.get(one.uid, LENDABLE_CUS) - borrowed_cus[one.uid]
                most_cus = min(goal_cus - loans[one.id].bit_count(), allowed_cus)
                have_mask = one.own_mask | loans[one.id]
                # Unbooked CUs come before an owner's, which would be recalled whenever it wakes.
                prefer_masks = self.kept[one.id], self._unbooked_mask
                added = cu_sets.grow(gpu, have_mask, free_mask & one.cap_mask, most_cus, prefer_masks)
                # Less than a CU on each XCD speeds up nothing, so it is not worth a change of its own.
                if added and (
                    one.id in changed
                    or cu_sets.count_atoms(gpu, have_mask | added) > cu_sets.count_atoms(gpu, have_mask)
                ):
                    loans[one.id] |= added
                    free_mask &= ~added
                    borrowed_cus[one.uid] += added.bit_count()
                    changed.add(one.id)
        return loans

    def _lack_cus(self, one: Borrower, loan_mask: int) -> int:
        share_cus = self._shares[one.id]
        lack_cus = share_cus - loan_mask.bit_count()
        tolerated_cus = (one.own_mask.bit_count() + share_cus) // _TOLERATED_PARTS
        if self._has_idle_loans:
            tolerated_cus = 0
        return lack_cus if lack_cus > tolerated_cus and lack_cus >= atom_cus(self._state.gpu) else 0

    def _would_serve(self, lacking: Sequence[Borrower], loans: Mapping[str, int]) -> bool:
        filled = self.fill(loans)
        return not any(self._lack_cus(one, filled[one.id]) for one in lacking)

    def _free_mask(self, loans: Mapping[str, int]) -> int:
        return self._idle_mask & ~sum(loans.values())


def _ceiling_cus(one: Borrower) -> int:
    return max(0, one.max_cus - one.own_mask.bit_count())


def _apportion(gpu: Gpu, wants: Mapping[Borrower, int], cus: int, atoms: int) -> dict[Borrower, int]:
    """In proportion. Where that leaves best-effort slices too few CUs to run, they take turns."""
    least_cus = atom_cus(gpu)
    able = {one: wanted for one, wanted in wants.items() if one.own_mask or wanted >= least_cus}
    shares = _in_proportion(gpu, able, cus)
    best_effort = sorted((one for one in able if not one.own_mask), key=_place_in_line)
    if len(best_effort) > atoms or any(shares[one] < least_cus for one in best_effort):
        theirs_cus = sum(shares[one] for one in best_effort)
        running = best_effort[: min(max(1, theirs_cus // least_cus), atoms, max(0, cus) // least_cus)]
        others = {one: wanted for one, wanted in able.items() if one.own_mask}
        shares = _in_proportion(gpu, others, cus - len(running) * least_cus) | dict.fromkeys(
            running, least_cus
        )
    return {one: shares.get(one, 0) for one in wants}


def _in_proportion(gpu: Gpu, wants: Mapping[Borrower, int], cus: int) -> dict[Borrower, int]:
    """What one does not want of its share goes to the rest."""
    weights = {one: one.own_mask.bit_count() or gpu.cus // _BEST_EFFORT_PARTS or 1 for one in wants}
    shares, left_cus, left_weight = {}, max(0, cus), sum(weights.values())
    for one in sorted(wants, key=lambda one: (wants[one] / weights[one], one.id)):
        share_cus = min(wants[one], left_cus * weights[one] // left_weight)
        shares[one] = share_cus - share_cus % gpu.cus_per_wgp
        left_cus -= shares[one]
        left_weight -= weights[one]
    return shares


def _place_in_line(one: Borrower) -> tuple[int, float]:
    """Those whose turn is not over, then those who have waited longest, then those who have run least."""
    if not one.loan_mask:
        return 1, -one.turn_seconds
    return (0 if one.turn_seconds < TURN_SECONDS else 2), one.turn_seconds
