"""A GPU's CUs drawn as they lie on the chip: a row for each XCD, a symbol for each slice."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from rich.text import Text

from vgpu.base.text import plain
from vgpu.base.units import cus_of, format_count, format_cu_list, format_size
from vgpu.placement.allocation import Booking
from vgpu.placement.room import Room
from vgpu.views.format import FREE, SHARED, SYMBOLS

_ANY = "#"
_COLOURS = ("cyan", "yellow", "green", "magenta", "blue", "red")
_ROW_CUS = 64


def draw_gpu(room: Room) -> Iterator[Text]:
    gpu = room.gpu
    memory = "memory unknown"
    if gpu.memory_bytes is not None:
        memory = f"{format_size(room.free_bytes)} of {format_size(room.card_bytes)} free"
    model = f" ({gpu.model.name})" if gpu.model else ""
    yield Text(
        f"GPU {gpu.index}{model}: {memory}, {room.free_cu_mask.bit_count()} of {gpu.cus} CUs free", "bold"
    )
    legend = list(zip(room.rivals, _marks(room.rivals), strict=True))
    cells = [(FREE, "dim")] * gpu.cus
    # Where an init container overlaps the rest of its pod, show the one that lasts: it was booked first.
    for booking, mark in reversed(legend):
        for cu in cus_of(booking.allocation.held_cu_mask & gpu.all_cus_mask):
            cells[cu] = mark
    for label, row in _rows(cells, gpu.xcds):
        yield Text.assemble(f"  {label:<11}", *row)
    for booking, mark in legend:
        yield Text.assemble("  ", mark, f"  {plain(booking.slice_name)}: {describe_holding(booking)}")


def describe_holding(booking: Booking) -> str:
    if booking.allocation.is_best_effort:
        return f"{format_size(booking.allocation.held_bytes)}, best effort"
    cus = format_count(
        booking.allocation.cu_mask.bit_count(), "CU" if booking.allocation.exclusive else "shared CU"
    )
    return (
        f"{format_size(booking.allocation.held_bytes)}, {cus} ({format_cu_list(booking.allocation.cu_mask)})"
    )


def _marks(bookings: Sequence[Booking]) -> Iterator[tuple[str, str]]:
    number = 0
    for booking in bookings:
        if booking.allocation.exclusive:
            yield SYMBOLS[number : number + 1] or _ANY, _COLOURS[number % len(_COLOURS)]
            number += 1
        else:
            yield SHARED, ""


def _rows(cells: list[tuple[str, str]], xcds: int) -> list[tuple[str, list[tuple[str, str]]]]:
    if xcds > 1:
        return [(f"XCD {xcd}", cells[xcd::xcds]) for xcd in range(xcds)]
    rows = ((start, cells[start : start + _ROW_CUS]) for start in range(0, len(cells), _ROW_CUS))
    return [(f"CU {start}-{start + len(row) - 1}", row) for start, row in rows]
