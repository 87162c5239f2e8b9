"""Deal out fixed slices on paper, as the kubelet and the device plugin would."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence

from vgpu.errors import NoRoomError
from vgpu.hardware.topology import Gpu
from vgpu.kubernetes.deviceplugin.layouts import (
    CHART_SIZES,
    Layout,
    LayoutError,
    Layouts,
    Slot,
    choose_slots,
    merge_slots,
    warnings_of,
)
from vgpu.kubernetes.pods import Slots
from vgpu.placement.allocation import Allocation, Booking, Turn
from vgpu.placement.place import verify
from vgpu.placement.policy import Policy
from vgpu.placement.room import bookings_by_gpu

Taken = list[tuple[str, Turn | None]]  # a slot's id, and when its holder runs


class Stock:
    """The slots of a node. With no layouts, a GPU may be cut into any of the chart's sizes."""

    def __init__(
        self, gpus: Sequence[Gpu], policy: Policy, layouts: Layouts | None = None, node: str = ""
    ) -> None:
        self._policy = policy
        self._slots: list[Slot] = []
        self.notes: list[str] = []
        for choice in [layouts] if layouts else map(_filled_with, CHART_SIZES):
            for gpu in gpus:
                try:
                    self._slots += [] if policy.excludes(gpu) else choice.divide(node, gpu, policy)
                except LayoutError as error:
                    self.notes += [f"GPU {gpu.index} is not offered: {error}"] if layouts else []
        self.notes += warnings_of(self._slots)

    def take(
        self, request: Slots, bookings: Sequence[Booking], taken: Taken, turn: Turn | None
    ) -> list[Allocation]:
        """Adds the chosen slots to `taken`. Containers of one pod that never run together may share one."""
        busy = {
            name for name, held in taken if not (held and turn and held.group == turn.group and held != turn)
        }
        offered = [slot for slot in self._slots if slot.resource == request.resource]
        free, by_gpu = [], bookings_by_gpu(bookings)
        for slot in offered:
            with contextlib.suppress(NoRoomError):
                if slot.id not in busy:
                    rivals = by_gpu[slot.allocation.gpu.id]
                    verify([slot.allocation], rivals, self._policy, turn)
                    rivals.append(Booking(slot.id, slot.allocation, turn=turn))
                    free.append(slot)
        if len(free) < request.number:
            left = f"{len(free)} of {len(offered)} are free" if offered else "no GPU here is cut into those"
            raise NoRoomError(f"cannot reserve {request.number} of {request.resource}: {left}")
        chosen = choose_slots(free, request.number)
        taken += [(slot.id, turn) for slot in chosen]
        return merge_slots(chosen)


def _filled_with(resource: str) -> Layouts:
    share = CHART_SIZES[resource].cores
    assert share is not None
    counts = {resource: share.whole // share.parts}
    return Layouts("the chart", CHART_SIZES, [Layout(frozenset(), None, frozenset(), counts)])
