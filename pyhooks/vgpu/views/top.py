"""One frame of `vgpu top`. It uses only ASCII, and reads the same without colour.

The frame always fits the terminal. Each list gets some of the lines, and scrolls by itself.
"""

from __future__ import annotations

import textwrap
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

from rich.text import Text

from vgpu.base.text import plain
from vgpu.usage.snapshot import Slice, Snapshot
from vgpu.views import format, processes, tables, top_gpus
from vgpu.views.processes import ProcessRow
from vgpu.views.tables import ALARM
from vgpu.views.top_lists import PROCESSES, SLICES, Settings, choose, chosen_gpus

_GPUS, _PROBLEMS, _USERS, _LOANS, _REFUSALS = "GPUs", "problems", "users", "loans", "refusals"
_COLOURS = ("cyan", "yellow", "green", "magenta", "blue", "bright_cyan", "bright_yellow", "bright_magenta")
_SHOWN_REFUSALS = 5
_LEAST_ROWS = 3
_HELP = """
 Up, Down, j, k      select; also Page Up, Page Down, Home and End
 Left, Right, ^      scroll the command lines sideways, or back to their start
 Tab, Shift-Tab      go to the next or the previous list
 , .                 sort by the previous or the next column
 /                   reverse the order
 on ou op og os ot   sort by GPU, user, PID, memory, busy or age
 oi or oa            sort by idle time, priority or name; a capital reverses
 \\ or F4             filter by name, user, label, command, PID, or gpu2
 T, K                a process: send SIGTERM or SIGKILL
                     a slice: vgpu kill, with or without its grace
 I                   a process: send SIGINT
 Esc                 clear the selection, then the filter, then quit
 r                   update now
 q                   quit

 Bars   A held by slice A   - booked   + loan   ~ shared   ! no slice   . free
 GPUs   after the bar: the memory in use, the booked CUs, and how busy it is
 ENDS   the time left; with * only if the slice stays idle

 Press any key."""


class Pane(NamedTuple):
    """One list. Only slices and processes have `items`, one for each row, by the row's key."""

    heading: Sequence[Text]
    rows: Sequence[Text]
    items: Mapping[Hashable, Slice | ProcessRow] | None = None


class Frame(NamedTuple):
    lines: list[Text]
    panes: Mapping[str, Pane]
    row_counts: Mapping[str, int]
    """How many rows of each are shown."""


def draw(snapshot: Snapshot, width: int, height: int, settings: Settings | None = None) -> Frame:
    """It scrolls `settings` to the selected row, and drops a selection that has gone."""
    settings = settings or Settings()
    symbols = {
        name: (mark.symbol, _COLOURS[mark.number % len(_COLOURS)])
        for name, mark in format.marks(snapshot).items()
    }
    lists = _lists(snapshot, symbols, width, settings)
    chosen = chosen_gpus(snapshot, settings)
    drawings = list(top_gpus.drawings(snapshot._replace(gpus=chosen), symbols, width))
    # The GPUs get the lines that the slices and a fair number of the other rows leave.
    needed = sum(
        1 + len(pane.heading) + min(len(pane.rows), height if name == SLICES else height // 4)
        for name, pane in lists.items()
    )
    gpus = next(
        (lines for lines in drawings if len(lines) <= max(height - needed, height // 7)), drawings[-1]
    )
    panes = {_GPUS: Pane([], gpus), **lists}
    if settings.focus not in panes:
        settings.focus = next(iter(lists), _GPUS)
    if settings.selected not in (panes[settings.focus].items or ()):
        settings.selected = None
    row_counts = _share_out(panes, settings.focus, height)
    parts = [_visible(name, panes[name], count, settings) for name, count in row_counts.items() if count]
    has_gaps = sum(map(len, parts)) + len(parts) - 1 <= height
    lines = [line for part in parts for line in [*[Text()] * has_gaps, *part]][has_gaps:]
    return Frame(lines, panes, row_counts)


def _lists(
    snapshot: Snapshot, symbols: Mapping[str, tuple[str, str]], width: int, settings: Settings
) -> dict[str, Pane]:
    """Those that have rows, from the top of the screen down."""
    shown, rows = choose(snapshot, settings)
    problems = [Text(plain(f"{name}: {message}"), ALARM) for name, message in format.warnings(snapshot)]
    problems += [Text(plain(note), "dim") for note in processes.hidden_notes(snapshot)]
    slices: dict[Hashable, Slice | ProcessRow] = {
        (one.id or one.name, share.gpu): one for one in shown.slices for share in one.gpus
    }
    by_key: dict[Hashable, ProcessRow] = {}
    for row in rows:
        key = (row.process.pid, row.process.started_at, row.use and row.use.gpu)
        by_key[(key, len(by_key)) if key in by_key else key] = row  # processes that we cannot see look alike

    longest = max((len(row.command) for row in rows), default=1)
    settings.command_offset = max(min(settings.command_offset, longest - 1), 0)

    def pane(lines: list[Text], items: Mapping[Hashable, Slice | ProcessRow] | None = None) -> Pane:
        return Pane(lines[:1], lines[1:], items)

    lists = {
        SLICES: pane(tables.slice_table(shown, width, symbols), slices),
        PROCESSES: pane(tables.process_table(shown, rows, width, settings.command_offset), by_key),
        _USERS: pane(tables.user_table(shown, width)),
        _LOANS: pane(tables.loan_table(shown, width)),
        _REFUSALS: pane(tables.refusal_table(shown, width, _SHOWN_REFUSALS)),
        _PROBLEMS: Pane([], problems),
    }
    return {name: one for name, one in lists.items() if one.rows}


def _share_out(panes: Mapping[str, Pane], focus: str, height: int) -> dict[str, int]:
    """How many rows each list shows. The claims are met in their order, until the lines run out."""
    counts = dict.fromkeys(panes, 0)

    def spare() -> int:
        return height - sum(count + len(panes[name].heading) for name, count in counts.items() if count)

    def claim(name: str, most_rows: int) -> None:
        if pane := panes.get(name):
            room = counts[name] + spare() - (0 if counts[name] else len(pane.heading))
            counts[name] = max(counts[name], min(most_rows, len(pane.rows), room))

    claim(focus, 1)
    claim(_GPUS, max(height // 4, 1))
    claim(SLICES, _LEAST_ROWS)
    claim(PROCESSES, _LEAST_ROWS)
    claim(_PROBLEMS, 1)
    claim(focus, height // 2)
    if SLICES in panes and len(panes[SLICES].rows) <= counts[SLICES] + spare():
        claim(SLICES, height)
    claim(SLICES, height // 2)
    for most_rows in (height // 4, height):
        for name in (SLICES, PROCESSES, _GPUS, _USERS, _LOANS, _REFUSALS, _PROBLEMS):
            claim(name, most_rows)
    return counts


def _visible(name: str, pane: Pane, count: int, settings: Settings) -> list[Text]:
    rows, first = list(pane.rows), settings.first_rows[name]
    if name == settings.focus and pane.items and settings.selected is not None:
        place = list(pane.items).index(settings.selected)
        first = min(max(first, place - count + 1), place)
        rows[place] = Text(rows[place].plain, f"reverse {rows[place].style}")
    first = settings.first_rows[name] = max(min(first, len(rows) - count), 0)
    return [*pane.heading, *rows[first : first + count]]


def draw_failure(problem: str, width: int) -> Frame:
    """Replaces all figures while the machine cannot be read, because old ones would pass for current."""
    lines = textwrap.wrap(f"{plain(problem)}; trying again", width)
    return Frame([Text(line, ALARM) for line in lines], {}, {})


def draw_help() -> list[Text]:
    return [Text(line) for line in _HELP.splitlines()]


def title(snapshot: Snapshot, width: int, settings: Settings | None = None) -> Text:
    left = f" vgpu top  {format.summary(snapshot)}"
    left += f"  {plain(settings.describe())}" if settings else ""
    return Text(left + f" {format.clock(snapshot.taken_at)} ".rjust(width - len(left)), "reverse")


def footer(frame: Frame, settings: Settings, width: int, prompt: str = "") -> Text:
    """A question or a result if there is one. Otherwise the lists, and which of their rows are shown."""
    if prompt:
        return Text(plain(prompt), "bold")
    places = []
    for name, pane in frame.panes.items():
        first, count = settings.first_rows[name], frame.row_counts[name]
        if name != _GPUS or count < len(pane.rows):
            shown = f"{first + 1}-{first + count}/" if 0 < count < len(pane.rows) else ""
            place = f"{name} {shown}{len(pane.rows)}"
            places.append(Text(f"[{place}]", "bold") if name == settings.focus else Text(place, "dim"))
    line = Text("  ").join([Text("q quit  h help" + "  Tab:" * bool(places), "dim"), *places])
    return line if line.cell_len <= width else Text(" ").join([Text("h help, Tab:", "dim"), *places])
