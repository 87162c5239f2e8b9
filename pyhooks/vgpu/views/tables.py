"""The tables of `vgpu ps` and `vgpu top`. A narrow terminal loses the less important columns."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from itertools import zip_longest
from typing import NamedTuple

from rich.cells import cell_len, set_cell_size
from rich.text import Text

from vgpu.base.text import plain
from vgpu.usage.accounts import Account
from vgpu.usage.snapshot import Slice, Snapshot
from vgpu.views import format, users
from vgpu.views.format import UNKNOWN, number, size
from vgpu.views.processes import ProcessRow

ALARM = "bold red"

_GAP, _NARROW_GAP = "  ", " "
_SHORTEST_TEXT = 12
_SHORTEST_COMMAND = 22
_LONGEST_TEXT = 63


class Column(NamedTuple):
    heading: str
    is_text: bool = False
    """Text is aligned left, and may be cut short. Figures are never cut."""
    drop_rank: int = 0
    """In a narrow terminal, the highest is dropped first. A column with 0 is always shown."""
    is_important: bool = False
    """Before it is dropped, the columns move closer together."""
    shortest: int = _SHORTEST_TEXT
    """Other columns are dropped before its text is cut to less."""


def table(
    columns: Sequence[Column], rows: Iterable[Sequence[str]], width: int | None, styles: Iterable[str] = ()
) -> list[Text]:
    """A line for each row. rich's own table takes seconds for thousands of them."""
    cells = [[column.heading for column in columns], *([plain(cell) for cell in row] for row in rows)]
    widths = {place: max(cell_len(row[place]) for row in cells) for place in range(len(columns))}
    gap = _GAP if width is None else _narrow(widths, columns, width)
    lines = []
    for texts, style in zip_longest(cells, ["bold", *styles], fillvalue=""):
        fitted = (_fit(texts[place], room, columns[place].is_text) for place, room in widths.items())
        lines.append(Text(gap.join(fitted).rstrip(), style, no_wrap=True))
    return lines


def _narrow(widths: dict[int, int], columns: Sequence[Column], width: int) -> str:
    """Returns the gap to put between the columns."""
    gap = _GAP

    def excess(longest_text: int | None = None) -> int:
        rooms = (
            min(room, longest_text or columns[at].shortest) if columns[at].is_text else room
            for at, room in widths.items()
        )
        return sum(rooms) + len(gap) * (len(widths) - 1) - width

    for place in sorted(widths, key=lambda place: -columns[place].drop_rank):
        if columns[place].is_important and excess() > 0:
            gap = _NARROW_GAP
        if columns[place].drop_rank and excess() > 0:
            del widths[place]
    longest_text = next((room for room in range(max(width, _LONGEST_TEXT), 4, -1) if excess(room) <= 0), 4)
    widths.update({at: min(room, longest_text) for at, room in widths.items() if columns[at].is_text})
    return gap


def _fit(text: str, room: int, is_text: bool) -> str:
    if not is_text:
        return text.rjust(room)
    return set_cell_size(text, room) if cell_len(text) <= room else f"{set_cell_size(text, room - 2)}.."


def gpu_table(snapshot: Snapshot, width: int | None) -> list[Text]:
    columns = [
        Column("GPU"),
        Column("MODEL", is_text=True),
        *map(Column, ("MEMORY", "BOOKED", "USED", "OUTSIDE", "CUS")),
        Column("BUSY", drop_rank=1),
        Column("TEMP", drop_rank=2),
        Column("POWER", drop_rank=3),
    ]
    rows = (
        [
            str(gpu.index),
            format.short_model(gpu),
            *map(size, (gpu.memory_bytes, gpu.booked_bytes, gpu.used_bytes, gpu.outside_bytes)),
            f"{gpu.booked_cus}/{gpu.cus}",
            number(gpu.busy_percent, "%"),
            number(gpu.temperature_celsius, "C"),
            number(gpu.power_watts, "W"),
        ]
        for gpu in snapshot.gpus
    )
    return table(columns, rows, width)


def slice_table(
    snapshot: Snapshot, width: int | None, symbols: Mapping[str, tuple[str, str]] | None = None
) -> list[Text]:
    """`symbols` has each slice's letter and style."""
    slices, now = snapshot.slices, snapshot.taken_at
    has_ends, has_locks = any(one.ends_at for one in slices), any(one.is_locked for one in slices)
    has_priorities = any(one.priority for one in slices)
    has_refusals = any(share.refusals for one in slices for share in one.gpus)
    columns = [
        Column("SLICE", is_text=True, shortest=_SHORTEST_TEXT + 2),
        Column("OWNER", is_text=True, drop_rank=2, is_important=True, shortest=8),
        *map(Column, ("GPU", "USED", "LIMIT")),
        Column("PEAK", drop_rank=7),
        Column("REFUSED", drop_rank=5, is_important=has_refusals),
        *map(Column, ("CUS", "BUSY")),
        Column("IDLE", drop_rank=1, is_important=True),
        Column("AGE", drop_rank=4, is_important=True),
        Column("PRIO", drop_rank=3 if has_priorities else 6, is_important=has_priorities),
        *[Column("ENDS")] * has_ends,
        *[Column("LOCK")] * has_locks,
        Column("PROCS", drop_rank=8),
        Column("OCCUPIED", drop_rank=11),
        Column("RUNTIME", drop_rank=12),
        Column("MANAGED", drop_rank=13),
        Column("SPILLED", drop_rank=9),
        Column("LABELS", is_text=True, drop_rank=10),
    ]
    indexes = snapshot.gpu_indexes()
    shares = [(slice_, share) for slice_ in snapshot.slices for share in slice_.gpus]
    rows = (
        [
            (f"{symbols[slice_.name][0]} " if symbols else "") + _name(slice_),
            slice_.owner or UNKNOWN,
            number(indexes.get(share.gpu)),
            size(share.used_bytes),
            format.limit(share),
            size(share.peak_bytes),
            number(share.refusals),
            format.cus(share),
            format.percent(share.busy_ratio),
            format.idle(share.idle_seconds),
            format.age(slice_.created_at, now),
            slice_.priority or UNKNOWN,
            *[format.time_left(slice_, now, if_idle="*")] * has_ends,
            *["yes" if slice_.is_locked else UNKNOWN] * has_locks,
            *map(number, (slice_.process_count, share.occupied_cus)),
            *map(size, (share.runtime_bytes, share.managed_bytes, share.spilled_bytes)),
            format.labels(slice_.labels),
        ]
        for slice_, share in shares
    )
    return table(columns, rows, width, (symbols[slice_.name][1] for slice_, _ in shares if symbols))


def loan_table(snapshot: Snapshot, width: int | None) -> list[Text]:
    *figures, notes = (heading.upper() for heading in format.LOAN_HEADINGS)
    columns = [Column("SLICE", is_text=True), *map(Column, figures), Column(notes, is_text=True)]
    return table(columns, ([slice_.name, *cells] for slice_, cells in format.loan_rows(snapshot)), width)


def _name(slice_: Slice | Account) -> str:
    return f"{slice_.name} (in {slice_.parent})" if slice_.parent else slice_.name


def user_table(snapshot: Snapshot, width: int | None) -> list[Text]:
    user, *figures = (heading.upper() for heading in users.HEADINGS)
    return table([Column(user, is_text=True), *map(Column, figures)], users.user_rows(snapshot), width)


def process_table(
    snapshot: Snapshot, every: Sequence[ProcessRow], width: int | None, command_offset: int = 0
) -> list[Text]:
    columns = [
        Column("PID"),
        Column("USER", is_text=True),
        Column("NAME", is_text=True, drop_rank=3),
        Column("SLICE", is_text=True),
        *map(Column, ("GPU", "USED", "BUSY")),
        Column("IDLE", drop_rank=1, is_important=True),
        Column("AGE", drop_rank=2, is_important=True),
        Column("COMMAND", is_text=True, shortest=_SHORTEST_COMMAND),
    ]
    indexes = snapshot.gpu_indexes()
    rows, styles = [], []
    for row in every:
        slice_, process, use = row
        is_escape = slice_ is None and use is not None and snapshot.is_escape(use)
        styles.append(ALARM if is_escape else "")
        rows.append(
            [
                number(process.pid),
                process.user or UNKNOWN,
                process.name or UNKNOWN,
                slice_.name if slice_ else "(no slice)" if is_escape else UNKNOWN,
                number(indexes.get(use.gpu) if use else None),
                size(use.used_bytes if use else None),
                format.percent(use.busy_ratio if use else None),
                format.idle(use.idle_seconds if use else None),
                format.age(process.started_at, snapshot.taken_at),
                row.command[command_offset:],
            ]
        )
    return table(columns, rows, width, styles)


def refusal_table(snapshot: Snapshot, width: int | None, count: int) -> list[Text]:
    columns = [
        Column("REFUSED AT"),
        Column("SLICE", is_text=True),
        Column("PID", drop_rank=1),
        *map(Column, ("GPU", "ASKED FOR", "IN USE", "LIMIT")),
    ]
    indexes = snapshot.gpu_indexes()
    rows = (
        [
            format.clock(refusal.at, with_date=snapshot.taken_at - refusal.at > format.DAY_SECONDS),
            slice_.name,
            number(refusal.pid),
            number(indexes.get(refusal.gpu)),
            *map(size, (refusal.request_bytes, refusal.used_bytes, refusal.limit_bytes)),
        ]
        for slice_, refusal in snapshot.latest_refusals(count)
    )
    return table(columns, rows, width)


def history_table(accounts: Sequence[Account], width: int | None) -> list[Text]:
    has_reasons = any(account.end_reason for account in accounts)
    columns = [
        Column("SLICE", is_text=True),
        Column("OWNER", is_text=True),
        Column("ENDED", drop_rank=3),
        *map(Column, ("DURATION", "GIB-HOURS", "CU-HOURS")),
        Column("PEAK", drop_rank=1),
        Column("REFUSED", drop_rank=2),
        Column("BUSY"),
        *[Column("REASON", is_text=True)] * has_reasons,
        Column("LABELS", is_text=True, drop_rank=4),
    ]
    rows = (
        [
            _name(account),
            account.owner,
            format.clock(account.ended_at, with_date=True),
            ("" if account.is_end_exact else ">") + format.duration(account.duration_seconds),
            f"{account.gib_hours:.3f}",
            f"{account.cu_hours:.3f}",
            size(account.peak_bytes),
            number(account.refusals),
            format.percent(account.busy_ratio),
            *[account.end_reason or ""] * has_reasons,
            format.labels(account.labels),
        ]
        for account in accounts
    )
    return table(columns, rows, width)
