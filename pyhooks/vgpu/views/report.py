"""The totals of `vgpu report`, as a table and as CSV."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import IO

from rich.text import Text

from vgpu.base.text import plain
from vgpu.base.units import GIB, MIB, format_count, format_size
from vgpu.usage.report import Period, Suggestion, Total
from vgpu.views import format
from vgpu.views.csv import write_rows
from vgpu.views.tables import Column, table

_SUGGESTIONS_SHOWN = 10
_FIGURES = ("gib_hours", "used_gib_hours", "cu_hours", "used_cu_hours")


def report_lines(totals: Sequence[Total], by: str, period: Period, width: int | None) -> list[Text]:
    since = "the start" if math.isinf(period.since) else format.clock(period.since, with_date=True)
    until = "now" if math.isinf(period.until) else format.clock(period.until, with_date=True)
    if not totals:
        return [Text(f"Nothing was booked from {since} until {until}.")]
    has_owners = by == "slice"
    columns = [
        Column(by.removeprefix("label:").upper(), is_text=True),
        *[Column("USER", is_text=True)] * has_owners,
        Column("SLICES", drop_rank=1),
        Column("LIVE", drop_rank=2),
        *map(Column, ("GIB-HOURS", "USED", "CU-HOURS", "USED")),
    ]
    rows = [
        ["(none)" if one.name is None else one.name, *[one.owner or ""] * has_owners, *_figures([one])]
        for one in totals
    ]
    rows.append(["total", *[""] * has_owners, *_figures(totals)])
    styles = [""] * len(totals) + ["bold"]
    notes = [Text(plain(line)) for line in _notes(totals)]
    return [Text(f"From {since} until {until}"), *table(columns, rows, width, styles), *notes]


def write_report_csv(totals: Sequence[Total], file: IO[str]) -> None:
    rows = ((*one[:-1], "; ".join(map(_advice, one.suggestions[:_SUGGESTIONS_SHOWN]))) for one in totals)
    write_rows(Total._fields, rows, file)


def _figures(totals: Sequence[Total]) -> Iterator[str]:
    yield str(sum(one.slices for one in totals))
    yield str(sum(one.live_slices for one in totals))
    for field in _FIGURES:
        known = [hours for one in totals if (hours := getattr(one, field)) is not None]
        yield f"{sum(known):.2f}" if known else format.UNKNOWN


def _notes(totals: Sequence[Total]) -> Iterator[str]:
    if count := sum(one.unmeasured_slices for one in totals):
        yield from ("", f"USED leaves out {format_count(count, 'slice')} whose use is not known.")
    suggestions = sorted((s for one in totals for s in one.suggestions), key=lambda s: -s.spare_gib_hours)
    if suggestions:
        yield from ("", "Booked far more than they used:")
        yield from (f"  {_advice(one)}" for one in suggestions[:_SUGGESTIONS_SHOWN])
    if len(suggestions) > _SUGGESTIONS_SHOWN:
        yield f"  and {len(suggestions) - _SUGGESTIONS_SHOWN} more: see --json"


def _advice(one: Suggestion) -> str:
    size_bytes = one.suggested_bytes
    size = f"{size_bytes // MIB}M" if size_bytes % GIB else f"{size_bytes // GIB}G"
    return (
        f"{one.owner}/{one.name}: {format_size(one.peak_bytes)} at most of {format_size(one.limit_bytes)};"
        f" try --memory {size}"
    )
