"""Growing and shrinking a set of CUs so that it stays even over a GPU's XCDs.

A kernel's workgroups are dealt equally to the XCDs, so the poorest XCD sets its speed. A *unit* is one CU, or
one pair where the hardware masks pairs. A unit is named by its first bit.
"""

from __future__ import annotations

import heapq
import operator
from collections.abc import Iterable, Sequence
from functools import cache, reduce

from vgpu.hardware.geometry import atom_cus
from vgpu.hardware.topology import Gpu


def union(cu_masks: Iterable[int]) -> int:
    return reduce(operator.or_, cu_masks, 0)


def whole_units(gpu: Gpu, cu_mask: int) -> int:
    """The set without its half pairs."""
    width = gpu.cus_per_wgp
    return (cu_mask & cu_mask >> (width - 1) & _first_bits(gpu.cus, width)) * _unit_mask(gpu)


def count_atoms(gpu: Gpu, cu_mask: int) -> int:
    """How many of the smallest valid sets can be cut from this one."""
    return min(_counts(gpu, cu_mask))


def is_valid(gpu: Gpu, cu_mask: int) -> bool:
    return cu_mask == whole_units(gpu, cu_mask) and count_atoms(gpu, cu_mask) > 0


def useful_cus(gpu: Gpu, have_mask: int, free_mask: int) -> int:
    """The most CUs that `grow` could add."""
    have, reach = _counts(gpu, have_mask), _counts(gpu, have_mask | free_mask)
    top = min(reach) + 1 if min(reach) else 0
    return gpu.cus_per_wgp * sum(max(0, min(most, top) - now) for now, most in zip(have, reach, strict=True))


def grow(gpu: Gpu, have_mask: int, free_mask: int, most_cus: int, prefer_masks: Sequence[int] = ()) -> int:
    """The free CUs to add, poorest XCD first. No XCD is taken more than one unit past the poorest.

    Within an XCD they come from the first of `prefer_masks` that has any left.
    """
    if most_cus < gpu.cus_per_wgp:
        return 0
    have, free = _counts(gpu, have_mask), _units_by_xcd(gpu, free_mask & ~have_mask)
    # Among equals, draw on the XCD with most to spare, which leaves the rest usable by others.
    line = sorted((have[xcd], -units.bit_count(), xcd) for xcd, units in enumerate(free) if units)
    added = 0
    for _ in range(min(most_cus, useful_cus(gpu, have_mask, free_mask)) // gpu.cus_per_wgp):
        choice = free[xcd := _take_turn(line, free)]
        for preferred in prefer_masks:
            if choice & preferred:
                choice &= preferred
                break
        unit = choice & -choice
        free[xcd] ^= unit
        added |= unit
    added *= _unit_mask(gpu)
    return added if is_valid(gpu, have_mask | added) else 0


def shrink(gpu: Gpu, own_mask: int, loan_mask: int, most_cus: int, free_mask: int = 0) -> int:
    """What is left of a loan that may have `most_cus`, richest XCD first. 0 if that would be invalid."""
    left = whole_units(gpu, loan_mask)
    if left.bit_count() > most_cus:
        have, loan = _counts(gpu, own_mask | loan_mask), _units_by_xcd(gpu, loan_mask)
        free = _counts(gpu, free_mask)
        # Among equals, give up the XCD that others lack most.
        line = sorted((-have[xcd], free[xcd], xcd) for xcd, units in enumerate(loan) if units)
        for _ in range(sum(map(int.bit_count, loan)) - max(0, most_cus) // gpu.cus_per_wgp):
            xcd = _take_turn(line, loan)
            loan[xcd] ^= 1 << loan[xcd].bit_length() - 1
        left = sum(loan) * _unit_mask(gpu)
    return left if is_valid(gpu, own_mask | left) else 0


def _take_turn(line: list[tuple[int, int, int]], units: Sequence[int]) -> int:
    """The first XCD of a heap. It moves back by one unit, or leaves if it is about to give its last."""
    rank, tie_rank, xcd = heapq.heappop(line)
    if units[xcd].bit_count() > 1:
        heapq.heappush(line, (rank + 1, tie_rank + 1, xcd))
    return xcd


def _unit_mask(gpu: Gpu) -> int:
    return (1 << gpu.cus_per_wgp) - 1


def _counts(gpu: Gpu, cu_mask: int) -> list[int]:
    return list(map(int.bit_count, _units_by_xcd(gpu, cu_mask)))


def _units_by_xcd(gpu: Gpu, cu_mask: int) -> list[int]:
    width = gpu.cus_per_wgp
    starts = cu_mask & cu_mask >> (width - 1)
    return [starts & xcd for xcd in _first_bits_by_xcd(gpu.cus, atom_cus(gpu), width)]


@cache
def _first_bits(cus: int, width: int) -> int:
    return sum(1 << cu for cu in range(0, cus, width))


@cache
def _first_bits_by_xcd(cus: int, period: int, width: int) -> tuple[int, ...]:
    return tuple(sum(1 << cu for cu in range(first, cus, period)) for first in range(0, period, width))
