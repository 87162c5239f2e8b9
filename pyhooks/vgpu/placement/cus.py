"""Choosing which of a GPU's free CUs a slice gets. hardware/geometry.py explains atoms and stripes."""

from __future__ import annotations

from functools import cache

from vgpu.hardware.geometry import atom_cus, stripe_cus
from vgpu.hardware.topology import Gpu


def choose_cus(gpu: Gpu, free_mask: int, count: int, *, prefer_mask: int = 0, aligned: bool = False) -> int:
    """`count` of the free CUs, valid for the hardware, with as many preferred ones as can be; else 0."""
    if free_mask.bit_count() < count:
        return 0
    prefer_mask &= free_mask
    if prefer_mask.bit_count() >= count:
        within = _choose(gpu, prefer_mask, count, 0, aligned)
        return within or _choose(gpu, free_mask, count, 0, aligned)
    around = _choose(gpu, free_mask, count, prefer_mask, aligned) if prefer_mask else 0
    return around or _choose(gpu, free_mask, count, 0, aligned)


def _choose(gpu: Gpu, free_mask: int, count: int, keep_mask: int, aligned: bool) -> int:
    step = atom_cus(gpu) if aligned else gpu.cus_per_wgp
    chosen = _first_run(free_mask, count, _every(step, gpu.cus), keep_mask)
    if not chosen and aligned and count % stripe_cus(gpu) == 0:
        chosen = _deal(gpu, free_mask, count, keep_mask, stripe_cus(gpu))
    return chosen or _deal(gpu, free_mask, count, keep_mask, atom_cus(gpu))


@cache
def _every(step: int, cus: int) -> int:
    return sum(1 << cu for cu in range(0, cus, step))


def _first_run(free_mask: int, count: int, start_mask: int, keep_mask: int) -> int:
    starts, length = free_mask, 1
    while length < count:  # bit k of `starts` says that `length` CUs from k on are free
        shift = min(length, count - length)
        starts &= starts >> shift
        length += shift
    starts &= start_mask & (-1 << max(0, keep_mask.bit_length() - count))
    run = ((1 << count) - 1) * (starts & -starts)
    return run if run & keep_mask == keep_mask else 0


def _deal(gpu: Gpu, free_mask: int, count: int, keep_mask: int, period: int) -> int:
    """Deal CUs (or pairs) to whichever lane has fewest. A lane is every `period`-th bit: an XCD, say."""
    width = gpu.cus_per_wgp
    whole = free_mask & free_mask >> (width - 1)  # bits that start a free pair
    lanes = [whole & _every(period, gpu.cus) << offset for offset in range(0, period, width)]
    if not all(lanes):
        return 0
    spare = [(lane & ~keep_mask).bit_count() for lane in lanes]
    kept = [(lane & keep_mask).bit_count() for lane in lanes]
    extra = _level(kept, spare, count // width - sum(kept))
    chosen = 0
    for lane, more in zip(lanes, extra, strict=True):
        left = lane & ~keep_mask
        for _ in range(more):
            left &= left - 1
        if left == lane:
            return 0
        chosen |= lane & ~left
    chosen *= (1 << width) - 1
    return chosen if chosen.bit_count() == count else 0


def _level(have: list[int], spare: list[int], total: int) -> list[int]:
    """How many to add to each lane so that the poorest ends with the most."""
    extra = [0] * len(have)
    # A last, partial round draws on the richest lanes, which leaves the rest usable by others.
    order = sorted(range(len(have)), key=lambda lane: -have[lane] - spare[lane])
    for level in range(min(have), have[order[0]] + spare[order[0]]):
        for lane in order:
            if total <= 0:
                return extra
            if have[lane] + extra[lane] == level and extra[lane] < spare[lane]:
                extra[lane] += 1
                total -= 1
    return extra
