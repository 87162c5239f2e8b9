"""The processes that `vgpu ps` and `vgpu top` list: those on a GPU, and all others that hold a slice."""

from __future__ import annotations

import os
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from vgpu.usage.snapshot import Holder, Process, ProcessGpu, Slice, Snapshot
from vgpu.views import format

_SHOWN_HOLDERS = 5
_SHOWN_NAMES = 3
_ROLES = {"supervisor": "(supervisor) ", "reserver": "(reserved it) "}


class ProcessRow(NamedTuple):
    slice: Slice | None
    process: Process | Holder
    use: ProcessGpu | None = None
    """None for a holder that has opened no GPU."""

    @property
    def command(self) -> str:
        """Without the program's folder, which would fill a narrow column."""
        program, space, arguments = (self.process.command or "").partition(" ")
        program = os.path.basename(program) if program.startswith("/") else program
        command = program + space + arguments or self.process.name or format.UNKNOWN
        return _ROLES.get(self.process.role, "") + command if isinstance(self.process, Holder) else command


def all_rows(snapshot: Snapshot) -> list[ProcessRow]:
    """Processes outside any slice come first, then the rest by size, then those that use no GPU."""
    on_gpus = sorted(format.process_rows(snapshot), key=lambda row: (row[0] is not None, -row[2].used_bytes))
    listed = {(slice_.name, process.pid) for slice_, process, _ in on_gpus if slice_}
    listed |= {(one.parent or "", holder.pid) for one in snapshot.slices for holder in one.holders or ()}
    others = [
        ProcessRow(slice_, holder)
        for slice_ in snapshot.slices
        for holder in sorted(slice_.holders or (), key=lambda holder: holder.started_at)
        if (slice_.name, holder.pid) not in listed
    ]
    return [*(ProcessRow(*row) for row in on_gpus), *others]


def shorten(rows: Sequence[ProcessRow]) -> tuple[list[ProcessRow], list[str]]:
    """Keeps a few of each slice's processes that use no GPU, and gives a line on the rest."""
    by_slice: defaultdict[str, list[ProcessRow]] = defaultdict(list)
    for row in rows:
        if row.slice and row.use is None:
            by_slice[row.slice.name].append(row)
    kept, notes = [row for row in rows if row.use], []
    for name, holders in by_slice.items():
        if len(holders) > _SHOWN_HOLDERS + 1:
            holders = _varied_first(holders)
            notes.append(f"{name}: {_count_by_name(holders[_SHOWN_HOLDERS:])} (vgpu ps --all)")
            del holders[_SHOWN_HOLDERS:]
        kept += holders
    return kept, notes


def _varied_first(rows: Sequence[ProcessRow]) -> list[ProcessRow]:
    """One of each program before a second of any, so that a hundred workers do not hide one daemon."""
    seen: Counter[str | None] = Counter()
    ranked = []
    for row in rows:
        seen[row.process.name] += 1
        ranked.append((seen[row.process.name], row))
    return [row for _, row in sorted(ranked, key=lambda pair: pair[0])]


def _count_by_name(rows: Sequence[ProcessRow]) -> str:
    counts = Counter(row.process.name for row in rows)
    names = ", ".join(f"{count} {name}" for name, count in counts.most_common(_SHOWN_NAMES))
    return f"{len(rows)} more processes hold it: {names}" + ", ..." * (len(counts) > _SHOWN_NAMES)


def hidden_notes(snapshot: Snapshot) -> Iterator[str]:
    """Only for slices with no process in the list. A user can see others' GPU processes, and no more."""
    if names := [one.name for one in snapshot.slices if one.has_hidden_holder and not one.processes]:
        yield f"held by processes that you cannot see (root on the host can): {', '.join(names)}"
