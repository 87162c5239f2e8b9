"""What the user of `vgpu top` has chosen, and the slices and processes in that order and with that filter."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

from vgpu.registry.record import PRIORITY_RANKS
from vgpu.usage.snapshot import GpuState, ProcessGpu, Slice, SliceGpu, Snapshot
from vgpu.views import format, processes
from vgpu.views.processes import ProcessRow

SLICES, PROCESSES = "slices", "processes"
# By the letter that follows `o`. All but the last three are nvitop's.
ORDERS = {
    "n": "GPU",
    "u": "user",
    "p": "PID",
    "g": "memory",
    "s": "busy",
    "t": "age",
    "i": "idle",
    "r": "priority",
    "a": "name",
}

_T = TypeVar("_T")


@dataclass
class Settings:
    focus: str = SLICES
    """The list that the keys move in."""
    selected: Hashable | None = None
    """A row's key, not its place, so that the selection stays with its slice or process."""
    first_rows: Counter[str] = field(default_factory=Counter)
    order: str | None = None
    """One of ORDERS' values. None is as in `vgpu ps`."""
    is_reversed: bool = False
    filter: str = ""
    command_offset: int = 0
    """How far the command lines are scrolled sideways."""
    users: Sequence[str] = ()
    gpu_indexes: Sequence[int] = ()
    pids: Sequence[int] = ()
    """These three are the command's options. An empty one leaves nothing out."""

    def describe(self) -> str:
        parts = [f"by {self.order}" * bool(self.order), "reversed" * self.is_reversed]
        options = (("user", self.users), ("GPU", self.gpu_indexes), ("PID", self.pids))
        parts += [f"{name} {','.join(map(str, values))}" for name, values in options if values]
        return "  ".join(filter(None, [*parts, f"filter: {self.filter}" * bool(self.filter)]))


class _Facts(NamedTuple):
    slice: Slice | None
    user: str | None
    pid: int | None
    started_at: float | None
    uses: Sequence[SliceGpu | ProcessGpu]


def chosen_gpus(snapshot: Snapshot, settings: Settings) -> tuple[GpuState, ...]:
    return tuple(gpu for gpu in snapshot.gpus if gpu.index in (settings.gpu_indexes or [gpu.index]))


def choose(snapshot: Snapshot, settings: Settings) -> tuple[Snapshot, list[ProcessRow]]:
    """A slice is shown if it matches the filter, or if one of its processes does."""
    words, indexes = settings.filter.lower().split(), snapshot.gpu_indexes()

    def matches(facts: _Facts, *texts: str | None) -> bool:
        if facts.slice:
            texts += (facts.slice.name, facts.slice.owner, format.labels(facts.slice.labels))
        text = " ".join(filter(None, [*texts, facts.user])).lower()
        uses = facts.uses or (facts.slice.gpus if facts.slice else ())
        on_gpus = {indexes.get(use.gpu) for use in uses}
        exact = {str(facts.pid or ""), *(f"gpu{index}" for index in on_gpus)}
        return (
            all(word in exact or word in text for word in words)
            and (not settings.users or facts.user in settings.users)
            and (not settings.gpu_indexes or not on_gpus.isdisjoint(settings.gpu_indexes))
            and (not settings.pids or facts.pid in settings.pids)
        )

    def ordered(pairs: Iterable[tuple[_T, _Facts]]) -> list[_T]:
        ranked = [(_rank(settings.order, facts, indexes), item) for item, facts in pairs]
        items = [item for _, item in sorted(ranked, key=lambda pair: pair[0])]
        return items[::-1] if settings.is_reversed else items

    every = ((row, _process_facts(row)) for row in processes.all_rows(snapshot))
    rows = ordered(pair for pair in every if matches(pair[1], pair[0].command, pair[0].process.name))
    with_rows = {row.slice.name for row in rows if row.slice}
    slices = ((one, _slice_facts(one)) for one in snapshot.slices)
    outside_pids = {row.process.pid for row in rows if row.slice is None}
    shown = snapshot._replace(
        slices=tuple(ordered(pair for pair in slices if pair[0].name in with_rows or matches(pair[1]))),
        outside_processes=tuple(one for one in snapshot.outside_processes or () if one.pid in outside_pids),
    )
    return shown, rows


def _slice_facts(slice_: Slice) -> _Facts:
    pid = max((process.pid or 0 for process in slice_.processes or ()), default=None)
    return _Facts(slice_, slice_.owner, pid, slice_.created_at, slice_.gpus)


def _process_facts(row: ProcessRow) -> _Facts:
    process = row.process
    return _Facts(row.slice, process.user, process.pid, process.started_at, [row.use] if row.use else [])


def _rank(order: str | None, facts: _Facts, indexes: dict[str, int]) -> tuple[float, str]:
    """The lowest comes first: the largest, busiest, oldest or idlest, and last what is not known."""
    uses, last = facts.uses, float("inf")
    if order == "user":
        return 0, facts.user or ""
    if order == "name":
        return 0, facts.slice.name if facts.slice else ""
    figures = {
        "GPU": min((indexes.get(use.gpu, last) for use in uses), default=last),
        "PID": -(facts.pid or 0),
        "memory": -sum(use.used_bytes or 0 for use in uses),
        "busy": min((-use.busy_ratio for use in uses if use.busy_ratio is not None), default=last),
        "age": facts.started_at or last,
        "idle": max((-use.idle_seconds for use in uses if use.idle_seconds is not None), default=last),
        "priority": -PRIORITY_RANKS[facts.slice.priority if facts.slice else None],
    }
    return figures[order] if order else 0, ""
