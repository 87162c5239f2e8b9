"""The status page: one document, with no script and no outside asset."""

from __future__ import annotations

import html
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from vgpu.base.text import plain
from vgpu.base.units import format_count, format_cu_list
from vgpu.usage.snapshot import TIMELINE_SECONDS, GpuState, Point, Slice, SliceGpu, Snapshot
from vgpu.views import format, users
from vgpu.views.format import Cu, Mark

_STYLE = Path(__file__).with_name("page.css").read_text()
_REFRESH_SECONDS = 5
_COLOUR_COUNT = 40
_ROW_CUS = 38
_SHOWN_REFUSALS = 10
_SHOWN_PROCESSES = 500
_CHART_HEIGHT = 100
# More of these would push the slices off the first screen.
_MOST_OVERVIEW_GPUS = 10
_FIRST_PROBLEMS = 3


class Html(str):
    """Markup. Every other string is escaped on its way into a tag."""


def tag(name: str, /, *children: str | Iterable[str], **attributes: object) -> Html:
    """`class_` is written `class`, and `aria_label` is written `aria-label`."""
    pairs = "".join(
        f' {key.rstrip("_").replace("_", "-")}="{html.escape(str(value))}"'
        for key, value in attributes.items()
    )
    parts = (part for child in children for part in ([child] if isinstance(child, str) else child))
    inside = "".join(part if isinstance(part, Html) else html.escape(plain(part)) for part in parts)
    return Html(f"<{name}{pairs}>{inside}</{name}>")


def render(snapshot: Snapshot, timeline: Mapping[str, Iterable[Point]], node: str) -> str:
    snapshot = snapshot.with_full_names()
    marks = format.marks(snapshot)
    head = tag(
        "head",
        Html('<meta charset="utf-8"><meta name="viewport" content="width=device-width,initial-scale=1">'),
        Html(f'<meta http-equiv="refresh" content="{_REFRESH_SECONDS}"><link rel="icon" href="data:,">'),
        tag("title", f"vgpu on {node}"),
        tag("style", Html(_STYLE)),
    )
    header = tag(
        "header",
        tag("h1", f"vgpu on {node}"),
        tag("span", f"{format.summary(snapshot)}, at {format.clock(snapshot.taken_at)}", class_="dim"),
        tag("nav", tag("a", "metrics", href="metrics"), tag("a", "JSON", href="api/v1/snapshot")),
    )
    cards = [_card(snapshot, gpu, marks, timeline.get(gpu.id, ())) for gpu in snapshot.gpus]
    problems = [tag("p", f"{name}: {text}", class_="problem") for name, text in format.warnings(snapshot)]
    body = tag(
        "body",
        header,
        problems[:_FIRST_PROBLEMS],
        _overview(snapshot, marks),
        _slice_table(snapshot, marks),
        problems[_FIRST_PROBLEMS:],
        tag("div", cards or "This machine has no AMD GPU that vgpud can see.", class_="cards"),
        _table("Users", users.HEADINGS, users.user_rows(snapshot)),
        _loan_table(snapshot, marks),
        _process_table(snapshot, marks),
        _refusal_table(snapshot, marks),
    )
    return f"<!doctype html>{tag('html', head, body, lang='en')}"


def _colour(mark: Mark) -> str:
    return f"c{mark.number % _COLOUR_COUNT}"


def _named(slice_: Slice | None, marks: Mapping[str, Mark]) -> Html:
    if slice_ is None:
        return tag("span", tag("i", class_="key outside"), "outside any slice", class_="warning")
    within = tag("span", f" in {slice_.parent}", class_="dim") if slice_.parent else ""
    mark = marks[slice_.name]
    return tag("span", tag("i", mark.symbol, class_=f"key mark {_colour(mark)}"), slice_.name, within)


def _overview(snapshot: Snapshot, marks: Mapping[str, Mark]) -> str:
    """Each GPU's memory in little room. Its card comes after the slices."""
    if not 0 < len(snapshot.gpus) <= _MOST_OVERVIEW_GPUS:
        return ""
    parts = (
        tag(
            "div",
            tag("b", f"GPU {gpu.index} "),
            tag("small", f"{format.size(gpu.used_bytes)} used"),
            tag("small", f", {gpu.busy_percent} % busy") if gpu.busy_percent is not None else "",
            tag("div", _memory_bar(gpu, snapshot.tenants(gpu), marks), class_="bar"),
        )
        for gpu in snapshot.gpus
    )
    return tag("section", parts, class_="overview")


def _card(snapshot: Snapshot, gpu: GpuState, marks: Mapping[str, Mark], points: Iterable[Point]) -> Html:
    tenants = snapshot.tenants(gpu)
    sensors = ((gpu.busy_percent, " % busy"), (gpu.temperature_celsius, " °C"), (gpu.power_watts, " W"))
    facts = [format.number(value, unit) for value, unit in sensors if value is not None]
    facts += [format_count(gpu.resets, "reset")] if gpu.resets else []
    outside = f", {format.size(gpu.outside_bytes)} outside any slice" if gpu.outside_bytes else ""
    memory = f"{format.size(gpu.used_bytes)} used, {format.size(gpu.booked_bytes)} booked"
    loans = f", {format.size(gpu.borrowed_bytes)} on loan" if gpu.borrowed_bytes else ""
    cus = f"{gpu.booked_cus} of {gpu.cus} booked" + f", {gpu.borrowed_cus} on loan" * bool(gpu.borrowed_cus)
    cus += ", a row for each XCD" * (gpu.xcds > 1)
    legend = (tag("span", tag("i", class_=f"key {name}"), name) for name in ("used", "booked", "busy"))
    return tag(
        "section",
        tag("h2", f"GPU {gpu.index}: {gpu.model or gpu.id}", tag("small", " · ".join(facts)), title=gpu.id),
        tag("h3", tag("b", "Memory"), f"{memory} of {format.size(gpu.memory_bytes)}{loans}{outside}"),
        tag("div", _memory_bar(gpu, tenants, marks), class_="bar"),
        tag("h3", tag("b", "CUs"), cus),
        _cu_map(gpu, tenants, marks),
        tag("h3", tag("b", "Last hour"), legend),
        _chart(gpu, list(points), snapshot.taken_at),
        tag("div", (tag("span", text) for text in ("60 min ago", "30 min ago", "now")), class_="axis dim"),
        class_="gpu",
    )


def _width(part: int | None, whole: int | None) -> str:
    return f"width:{min(100 * (part or 0) / whole, 100) if whole else 0:.2f}%"


def _memory_bar(
    gpu: GpuState, tenants: Sequence[tuple[Slice, SliceGpu]], marks: Mapping[str, Mark]
) -> Iterator[Html]:
    """A pale stretch for each limit, filled as far as it is used. A loan follows it, striped."""
    for slice_, share in sorted(tenants, key=lambda tenant: marks[tenant[0].name].number):
        part, colour = format.stretches(share), _colour(marks[slice_.name])
        lent = f", {format.size(share.lent_bytes)} lent" if share.lent_bytes else ""
        yield tag(
            "div",
            tag("div", style=_width(part.own_used_bytes, part.own_bytes)),
            tag("span", marks[slice_.name].symbol),
            class_=f"limit {colour}",
            style=_width(part.own_bytes, gpu.memory_bytes),
            title=f"{slice_.name}: {format.size(share.used_bytes)} of {format.limit(share)}{lent}",
        )
        if part.loan_bytes:
            yield tag(
                "div",
                tag("div", class_="loan", style=_width(part.loan_used_bytes, part.loan_bytes)),
                class_=f"limit {colour}",
                style=_width(part.loan_bytes, gpu.memory_bytes),
                title=f"{slice_.name}: {format.size(part.loan_bytes)} borrowed",
            )
    if gpu.outside_bytes:
        yield tag("div", class_="outside", style=_width(gpu.outside_bytes, gpu.memory_bytes), title="outside")


def _cu_map(gpu: GpuState, tenants: Sequence[tuple[Slice, SliceGpu]], marks: Mapping[str, Mark]) -> Html:
    cells = [_cu_cell(cu, state, marks) for cu, state in enumerate(format.cu_states(gpu, tenants))]
    # Consecutive CUs lie on different XCDs, so the cells run down the columns.
    rows = gpu.xcds if gpu.xcds > 1 else math.ceil(gpu.cus / _ROW_CUS)
    columns = max(math.ceil(gpu.cus / rows), _ROW_CUS)
    return tag("div", cells, class_="cus", style=f"grid-template:repeat({rows},auto)/repeat({columns},1fr)")


def _cu_cell(cu: int, state: Cu, marks: Mapping[str, Mark]) -> Html:
    """In its owner's colour, with its borrower's inside."""
    if isinstance(state.holder, Slice):
        colour, title = _colour(marks[state.holder.name]), state.holder.name
    else:
        colour = title = "shared" if state.holder == format.SHARED else "free"
    if state.is_leaving:
        colour, title = f"{colour} leaving", f"{title}, still held after a resize"
    if state.borrower is None:
        return tag("i", class_=colour, title=f"CU {cu}: {title}")
    loan = tag("i", class_=f"loan {_colour(marks[state.borrower.name])}")
    return tag("i", loan, class_=f"{colour} lent", title=f"CU {cu}: {title}, lent to {state.borrower.name}")


def _chart(gpu: GpuState, points: Sequence[Point], now: float) -> Html:
    def line(values: Iterable[int | None], whole: int | None) -> list[tuple[int, float]]:
        return [
            (round(point.at - now + TIMELINE_SECONDS), round(_CHART_HEIGHT * (1 - min(value / whole, 1)), 1))
            for point, value in zip(points, values, strict=True)
            if value is not None and whole
        ]

    def draw(shape: str, name: str, corners: Iterable[tuple[int, float]]) -> Html:
        return tag(shape, class_=name, points=" ".join(f"{x},{y}" for x, y in corners))

    used = line((point.used_bytes for point in points), gpu.memory_bytes)
    area = [(used[0][0], _CHART_HEIGHT), *used, (used[-1][0], _CHART_HEIGHT)] if used else []
    return tag(
        "svg",
        draw("polygon", "used", area),
        draw("polyline", "busy", line((point.busy_percent for point in points), 100)),
        draw("polyline", "booked", line((point.booked_bytes for point in points), gpu.memory_bytes)),
        draw("polyline", "used", used),
        viewBox=f"0 0 {TIMELINE_SECONDS} {_CHART_HEIGHT}",
        preserveAspectRatio="none",
        role="img",
        aria_label=f"use of GPU {gpu.index} over the last hour",
    )


def _table(name: str, headings: Sequence[str], rows: Iterable[Sequence[str]]) -> Html:
    body = [tag("tr", (tag("td", cell) for cell in row)) for row in rows]
    table = tag("table", tag("tr", (tag("th", heading) for heading in headings)), body)
    return tag(
        "section", tag("h2", name), table if body else tag("p", "None.", class_="dim"), id=name.lower()
    )


def _slice_table(snapshot: Snapshot, marks: Mapping[str, Mark]) -> Html:
    indexes = snapshot.gpu_indexes()
    memory = ("", "Used", "Limit", "Peak", "Spilled", "Refusals")
    headings = (
        "Name",
        "Owner",
        "GPU",
        *memory,
        "CUs",
        "Busy",
        "Idle",
        "Age",
        "Priority",
        "Ends in",
        "Labels",
    )
    rows = (
        (
            tag("span", _named(slice_, marks), tag("small", " locked") if slice_.is_locked else ""),
            slice_.owner or format.UNKNOWN,
            format.number(indexes.get(share.gpu)),
            tag(
                "div",
                tag("div", style=_width(share.used_bytes, share.allowed_bytes)),
                class_=f"limit gauge {_colour(marks[slice_.name])}",
            ),
            format.size(share.used_bytes),
            format.limit(share),
            format.size(share.peak_bytes),
            format.size(share.spilled_bytes),
            tag("span", format.number(share.refusals), class_="warning" if share.refusals else ""),
            _describe_cus(share),
            format.percent(share.busy_ratio),
            format.idle(share.idle_seconds),
            format.age(slice_.created_at, snapshot.taken_at),
            slice_.priority or format.UNKNOWN,
            format.time_left(slice_, snapshot.taken_at, if_idle=" if idle"),
            tag("span", format.labels(slice_.labels), class_="dim"),
        )
        for slice_ in snapshot.slices
        for share in slice_.gpus
    )
    return _table("Slices", headings, rows)


def _describe_cus(share: SliceGpu) -> str:
    own = f"{share.cu_mask.bit_count()}{' shared' * share.shares_cus} ({format_cu_list(share.cu_mask)})"
    loan = f" + {share.borrowed_cu_mask.bit_count()}" if share.borrowed_cu_mask else ""
    return ("best effort" if share.is_best_effort else own) + loan


def _loan_table(snapshot: Snapshot, marks: Mapping[str, Mark]) -> str:
    rows = [(_named(slice_, marks), *cells) for slice_, cells in format.loan_rows(snapshot)]
    return _table("Loans", ("Slice", *format.LOAN_HEADINGS), rows) if rows else ""


def _process_table(snapshot: Snapshot, marks: Mapping[str, Mark]) -> Html:
    indexes, every = snapshot.gpu_indexes(), list(format.process_rows(snapshot))
    rows: list[Sequence[str]] = [
        (
            _named(slice_, marks) if slice_ or snapshot.is_escape(use) else format.UNKNOWN,
            format.number(process.pid),
            process.name or format.UNKNOWN,
            process.user or format.UNKNOWN,
            format.number(indexes.get(use.gpu)),
            format.size(use.used_bytes),
            format.percent(use.busy_ratio),
            format.idle(use.idle_seconds),
        )
        for slice_, process, use in every[:_SHOWN_PROCESSES]
    ]
    if len(every) > len(rows):
        rows.append([f"and {len(every) - len(rows)} more"])
    return _table("Processes", ("Slice", "PID", "Name", "User", "GPU", "Used", "Busy", "Idle"), rows)


def _refusal_table(snapshot: Snapshot, marks: Mapping[str, Mark]) -> Html:
    indexes = snapshot.gpu_indexes()
    rows = (
        (
            _named(slice_, marks),
            format.clock(refusal.at, with_date=True),
            format.number(indexes.get(refusal.gpu)),
            *map(format.size, (refusal.request_bytes, refusal.used_bytes, refusal.limit_bytes)),
        )
        for slice_, refusal in snapshot.latest_refusals(_SHOWN_REFUSALS)
    )
    return _table("Refusals", ("Slice", "Time", "GPU", "Asked for", "In use", "Limit"), rows)
