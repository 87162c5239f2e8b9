"""One frame of `vgpu top`. It uses only ASCII, and reads the same without colour."""

from __future__ import annotations

import math
import textwrap
from collections.abc import Iterator, Mapping, Sequence

from rich.text import Text

from vgpu.base.text import plain
from vgpu.usage.snapshot import GpuState, Slice, SliceGpu, Snapshot
from vgpu.views import format, tables
from vgpu.views.format import FREE, LOAN, SHARED, Cu, number, size
from vgpu.views.tables import ALARM

_COLOURS = ("cyan", "yellow", "green", "magenta", "blue", "bright_cyan", "bright_yellow", "bright_magenta")
_LEGEND = "A held  - booked  + loan  ~ shared  ! no slice  . free"
_SHOWN_REFUSALS = 5
_LABEL_WIDTH = len("  mem [")
_FIGURE_WIDTH = len("] 1023 MiB / 1023 GiB")

_Cell = tuple[str, str]
_Tenants = Sequence[tuple[Slice, SliceGpu]]


def draw(snapshot: Snapshot, width: int, height: int) -> list[Text]:
    """The lines to scroll through. CU maps shrink to one line when the full ones would not fit."""
    symbols = {
        name: (mark.symbol, _COLOURS[mark.number % len(_COLOURS)])
        for name, mark in format.marks(snapshot).items()
    }
    rest = [Text(plain(f"{name}: {message}"), ALARM) for name, message in format.warnings(snapshot)]
    for lines in (
        tables.slice_table(snapshot, width, symbols),
        tables.loan_table(snapshot, width),
        tables.refusal_table(snapshot, width, _SHOWN_REFUSALS),
        tables.process_table(snapshot, width),
    ):
        rest += [Text(), *lines] if len(lines) > 1 else []
    for is_compact in (False, True):
        gpus = [
            line for gpu in snapshot.gpus for line in _draw_gpu(snapshot, gpu, symbols, width, is_compact)
        ]
        if len(gpus) + len(rest) <= height:
            break
    return gpus + rest


def draw_failure(problem: str, width: int) -> list[Text]:
    """Replaces all figures while the machine cannot be read, because old ones would pass for current."""
    return [Text(line, ALARM) for line in textwrap.wrap(f"{plain(problem)}; trying again", width)]


def title(snapshot: Snapshot, width: int) -> Text:
    left = f" vgpu top  {format.summary(snapshot)}"
    return Text(left + f"{format.clock(snapshot.taken_at)} ".rjust(width - len(left)), "reverse")


def footer(can_scroll: bool) -> Text:
    return Text(f"q quit  {'up/down scroll  ' * can_scroll}{_LEGEND}", "dim")


def _draw_gpu(
    snapshot: Snapshot, gpu: GpuState, symbols: Mapping[str, _Cell], width: int, is_compact: bool
) -> Iterator[Text]:
    sensors = ((gpu.busy_percent, "% busy"), (gpu.temperature_celsius, "C"), (gpu.power_watts, "W"))
    facts = [number(value, unit) for value, unit in sensors if value is not None]
    yield Text.assemble(
        (f"GPU {gpu.index} {format.short_model(gpu)}", "bold"),
        "  ".join(["", *facts, f"{size(gpu.booked_bytes)} booked"]),
        (f"  {size(gpu.outside_bytes)} outside" if gpu.outside_bytes else "", "red"),
    )
    tenants = snapshot.tenants(gpu)
    room = max(width - _LABEL_WIDTH - _FIGURE_WIDTH, 10)
    memory = _memory_cells(gpu, tenants, symbols, room)
    yield Text.assemble("  mem [", *memory, f"] {size(gpu.used_bytes)} / {size(gpu.memory_bytes)}")

    cells = [_cu_cell(state, symbols) for state in format.cu_states(gpu, tenants)]
    if is_compact:
        rows = [[cells[place * len(cells) // room] for place in range(room)]]
    elif gpu.xcds > 1 and math.ceil(gpu.cus / gpu.xcds) <= room:
        rows = [cells[xcd :: gpu.xcds] for xcd in range(gpu.xcds)]
    else:
        rows = [cells[start : start + room] for start in range(0, len(cells), room)]
    yield Text.assemble("  CUs [", *rows[0], f"] {gpu.booked_cus} / {gpu.cus}")
    for row in rows[1:]:
        yield Text.assemble("      [", *row, "]")


def _cu_cell(state: Cu, symbols: Mapping[str, _Cell]) -> _Cell:
    if state.borrower:
        return LOAN, symbols[state.borrower.name][1]
    if isinstance(state.holder, Slice):
        symbol, colour = symbols[state.holder.name]
        return symbol, f"dim {colour}" if state.is_leaving else colour
    return state.holder, "" if state.holder == SHARED and not state.is_leaving else "dim"


def _memory_cells(gpu: GpuState, tenants: _Tenants, symbols: Mapping[str, _Cell], room: int) -> list[_Cell]:
    stretches = [(gpu.outside_bytes or 0, ("!", ALARM))]
    for slice_, share in sorted(tenants, key=lambda tenant: symbols[tenant[0].name][0]):
        part, (symbol, colour) = format.stretches(share), symbols[slice_.name]
        stretches += [
            (part.own_used_bytes, (symbol, colour)),
            (part.own_bytes - part.own_used_bytes, ("-", colour)),
            (part.loan_bytes, (LOAN, colour)),
        ]
    whole_bytes = max(gpu.memory_bytes or 1, sum(size_bytes for size_bytes, _ in stretches))
    cells: list[_Cell] = []
    end_bytes = 0
    for size_bytes, cell in stretches:
        end_bytes += size_bytes
        cells += [cell] * (round(room * end_bytes / whole_bytes) - len(cells))
    return cells + [(FREE, "dim")] * (room - len(cells))
