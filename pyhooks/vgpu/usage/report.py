"""Totals of what slices booked and used over a period. docs/admin.md says how exact they are."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from vgpu.base.units import GIB, MIB
from vgpu.usage.accounts import Account, BookedUntil

# A suggestion is the highest peak, and a fifth for runs that need more.
_MARGIN = 1.2
_STEP_BYTES = 256 * MIB


class Period(NamedTuple):
    """It includes `since`, and not `until`."""

    since: float = -math.inf
    until: float = math.inf


class Suggestion(NamedTuple):
    """For the runs of one name. Sizes are for each GPU."""

    name: str
    owner: str
    limit_bytes: int
    peak_bytes: int
    suggested_bytes: int
    spare_gib_hours: float
    """What the smaller size would have left to others in the period."""


class Total(NamedTuple):
    name: str | None
    """The user, the slice or the label's value. None for slices that lack the label."""
    owner: str | None
    """None where the slices have several."""
    slices: int
    live_slices: int
    gib_hours: float
    used_gib_hours: float | None
    cu_hours: float
    used_cu_hours: float | None
    unmeasured_slices: int
    """Those whose use is not known. They count in what was booked alone."""
    suggestions: tuple[Suggestion, ...]


class _Part(NamedTuple):
    """What lies within the period, of one slice."""

    account: Account
    is_live: bool
    gib_hours: float
    cu_hours: float
    share: float
    """Of its life."""


GroupKey = Callable[[Account], tuple[str | None, ...]]
"""The first item names the group."""


def total(finished: Iterable[Account], live: Iterable[Account], period: Period, key: GroupKey) -> list[Total]:
    """The largest first. A slice inside another books nothing of its own, and is left out."""
    # One that ends between the two readings is in both.
    accounts = {one.identity: (one, True) for one in live} | {one.identity: (one, False) for one in finished}
    groups: defaultdict[tuple[str | None, ...], list[_Part]] = defaultdict(list)
    for account, is_live in accounts.values():
        if account.parent is None and account.started_at < period.until and account.ended_at > period.since:
            groups[key(account)].append(_part(account, is_live, period))
    totals = (_total(names[0], parts) for names, parts in groups.items())
    return sorted(totals, key=lambda one: (-one.gib_hours, one.name or ""))


def _part(account: Account, is_live: bool, period: Period) -> _Part:
    first, last = (_booked_until(account, at) for at in period)
    share = (last.at - first.at) / account.duration_seconds if account.duration_seconds else 1
    return _Part(account, is_live, last.gib_hours - first.gib_hours, last.cu_hours - first.cu_hours, share)


def _booked_until(account: Account, at: float) -> BookedUntil:
    """Between two resizes the totals grow evenly."""
    start = BookedUntil(account.started_at, 0, 0)
    end = BookedUntil(account.ended_at, account.gib_hours, account.cu_hours)
    if at <= start.at:
        return start
    resizes = sorted(one for one in account.resizes if start.at < one.at < end.at)
    for before, after in itertools.pairwise([start, *resizes, end]):
        if at < after.at:
            share = (at - before.at) / (after.at - before.at)
            return BookedUntil(*(low + share * (high - low) for low, high in zip(before, after, strict=True)))
    return end


def _total(name: str | None, parts: Sequence[_Part]) -> Total:
    owners = {part.account.owner for part in parts}
    measured = [part for part in parts if part.account.used_gib_hours is not None]
    used_gib_hours = sum((part.account.used_gib_hours or 0) * part.share for part in measured)
    used_cu_hours = sum((part.account.used_cu_hours or 0) * part.share for part in measured)
    runs: defaultdict[tuple[str, str], list[_Part]] = defaultdict(list)
    for part in parts:
        runs[part.account.owner, part.account.name].append(part)
    suggestions = filter(None, map(_suggest, runs.values()))
    return Total(
        name=name,
        owner=owners.pop() if len(owners) == 1 else None,
        slices=len(parts),
        live_slices=sum(part.is_live for part in parts),
        gib_hours=sum(part.gib_hours for part in parts),
        used_gib_hours=used_gib_hours if measured else None,
        cu_hours=sum(part.cu_hours for part in parts),
        used_cu_hours=used_cu_hours if measured else None,
        unmeasured_slices=len(parts) - len(measured),
        suggestions=tuple(sorted(suggestions, key=lambda one: -one.spare_gib_hours)),
    )


def _suggest(runs: Sequence[_Part]) -> Suggestion | None:
    """Only where half would do. After a refusal, the peak does not show what the program needs."""
    gpus = [gpu for run in runs for gpu in run.account.gpus]
    latest = max(runs, key=lambda run: run.account.ended_at).account
    if not latest.gpus or any(gpu.peak_bytes is None or gpu.refusals for gpu in gpus):
        return None
    peak_bytes = max(gpu.peak_bytes or 0 for gpu in gpus)
    step_bytes = GIB if peak_bytes > 2 * GIB else _STEP_BYTES
    suggested_bytes = math.ceil(peak_bytes * _MARGIN / step_bytes) * step_bytes
    limit_bytes = min(gpu.limit_bytes for gpu in latest.gpus)
    if not peak_bytes or suggested_bytes > limit_bytes // 2:
        return None
    gpu_hours = sum(len(run.account.gpus) * run.account.duration_seconds * run.share / 3600 for run in runs)
    spare_gib_hours = max(sum(run.gib_hours for run in runs) - gpu_hours * suggested_bytes / GIB, 0)
    return Suggestion(latest.name, latest.owner, limit_bytes, peak_bytes, suggested_bytes, spare_gib_hours)
