"""What each user has booked and uses now."""

from __future__ import annotations

from collections import Counter, defaultdict

from vgpu.usage.snapshot import Slice, Snapshot
from vgpu.views.format import UNKNOWN, size

HEADINGS = ("User", "Slices", "Booked", "Used", "Outside", "CUs")


def user_rows(snapshot: Snapshot) -> list[list[str]]:
    """The cells under HEADINGS, the largest booking first. A nested slice counts as part of its parent."""
    owned: defaultdict[str, list[Slice]] = defaultdict(list)
    for slice_ in snapshot.slices:
        if slice_.parent is None:
            owned[slice_.owner or UNKNOWN].append(slice_)
    outside_bytes: Counter[str] = Counter()
    for process in snapshot.outside_processes or ():
        for use in filter(snapshot.is_escape, process.gpus):
            outside_bytes[process.user or UNKNOWN] += use.used_bytes
    users = sorted({*owned, *outside_bytes}, key=lambda user: (-_booked_bytes(owned[user]), user))
    return [_cells(user, owned[user], outside_bytes[user]) for user in users]


def _booked_bytes(slices: list[Slice]) -> int:
    return sum(share.limit_bytes or 0 for slice_ in slices for share in slice_.gpus)


def _cells(user: str, slices: list[Slice], outside_bytes: int) -> list[str]:
    shares = [share for slice_ in slices for share in slice_.gpus]
    used = [share.used_bytes for share in shares]
    cu_masks: defaultdict[str, int] = defaultdict(int)
    for share in shares:
        cu_masks[share.gpu] |= share.cu_mask
    return [
        user,
        str(len(slices)),
        size(_booked_bytes(slices)),
        size(None if None in used else sum(filter(None, used))),
        size(outside_bytes),
        str(sum(mask.bit_count() for mask in cu_masks.values())),
    ]
