"""The GPUs at the head of `vgpu top`, in as much detail as there is room for."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence

from rich.text import Text

from vgpu.usage.snapshot import GpuState, Slice, SliceGpu, Snapshot
from vgpu.views import format
from vgpu.views.format import FREE, LOAN, SHARED, Cu, number, size
from vgpu.views.tables import ALARM

_LABEL_WIDTH = len("  mem [")
_FIGURE_WIDTH = len("] 1023 MiB / 1023 GiB")
_SHORTEST_LINE = 39

_Cell = tuple[str, str]
_Tenants = Sequence[tuple[Slice, SliceGpu]]


def drawings(snapshot: Snapshot, symbols: Mapping[str, _Cell], width: int) -> Iterator[list[Text]]:
    """From the tallest down: with each CU, three lines for a GPU, one line, and several GPUs in a line."""
    for is_compact in (False, True):
        yield [line for gpu in snapshot.gpus for line in _draw_gpu(snapshot, gpu, symbols, width, is_compact)]
    for count in range(1, max((width + 2) // (_SHORTEST_LINE + 2), 1) + 1):
        parts = _short_lines(snapshot, symbols, (width + 2) // count - 2)
        yield [Text("  ").join(parts[at : at + count]) for at in range(0, len(parts), count)]


def _short_lines(snapshot: Snapshot, symbols: Mapping[str, _Cell], width: int) -> list[Text]:
    labels, figures = [], []
    for gpu in snapshot.gpus:
        labels.append(f"GPU {gpu.index}")
        cus = f"  {gpu.booked_cus:>3}/{gpu.cus} CUs" if width > 1.5 * _SHORTEST_LINE else ""
        whole = f" / {size(gpu.memory_bytes)}" if cus else ""
        figures.append(f"{size(gpu.used_bytes)}{whole}{cus} {number(gpu.busy_percent, '%'):>4}")
    label_width, figure_width = (max(map(len, texts), default=0) for texts in (labels, figures))
    room = max(width - label_width - figure_width - len(" [] "), 4)
    return [
        Text.assemble(
            (label.ljust(label_width), "bold"),
            " [",
            *_memory_cells(gpu, snapshot.tenants(gpu), symbols, room),
            f"] {figure.rjust(figure_width)}",
        )
        for gpu, label, figure in zip(snapshot.gpus, labels, figures, strict=True)
    ]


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
