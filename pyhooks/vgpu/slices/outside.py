"""Measures the memory in use outside any slice: the driver's figures, less what the slices' ledgers show.

Booking loads this, so it reads no more than the driver's figure unless that could matter.
"""

from __future__ import annotations

import contextlib
import time
from collections.abc import Sequence
from pathlib import Path

from vgpu.hardware.readings import KfdProcesses, card_used_bytes
from vgpu.hardware.topology import Gpu
from vgpu.placement.outside import Outside
from vgpu.placement.policy import Policy
from vgpu.placement.room import Room, find_room
from vgpu.registry.entry import Entry
from vgpu.slices.host import Host

# A waiter tries many placements in a row, and one measurement serves them all.
_FRESH_SECONDS = 0.25
_SETTLE_STEP_SECONDS = 0.2
_SETTLE_STEPS = 10


class OutsideMeter:
    """For placement. `measure` leaves out the GPUs whose outside use fits in what is held back."""

    def __init__(self, host: Host) -> None:
        self._host = host
        self._known: dict[str, Outside | None] = {}
        self._stale_at = 0.0

    def measure(self, live: Sequence[Entry], policy: Policy, gpus: Sequence[Gpu]) -> dict[str, Outside]:
        if time.monotonic() >= self._stale_at:
            self._known = {}
        if unknown := [gpu for gpu in gpus if gpu.id not in self._known]:
            self._known.update(self._measure_settled(live, policy, unknown))
            self._stale_at = time.monotonic() + _FRESH_SECONDS
        return {gpu.id: outside for gpu in gpus if (outside := self._known[gpu.id])}

    def _measure_settled(
        self, live: Sequence[Entry], policy: Policy, gpus: Sequence[Gpu]
    ) -> dict[str, Outside | None]:
        """The driver frees a process's memory some time after its exit. That must not refuse the next job."""
        found: dict[str, Outside | None] = dict.fromkeys(gpu.id for gpu in gpus)
        for step in range(_SETTLE_STEPS):
            sysroot, unsettled = self._host.usage_root(), []
            for gpu in gpus:
                before, held_back_bytes = found[gpu.id], policy.held_back_bytes(gpu)
                found[gpu.id] = None
                if _used_bytes(sysroot, gpu) <= held_back_bytes:
                    continue
                from vgpu.slices.census import take_census

                census = take_census(self._host, sysroot, live, gpu, ignored_bytes=held_back_bytes)
                if census is None or census.outside.memory_bytes <= held_back_bytes:
                    continue
                found[gpu.id] = census.outside
                is_falling = not before or before.memory_bytes - census.outside.memory_bytes > held_back_bytes
                if is_falling and census.ownerless_bytes > (gpu.memory_bytes or 0) // 8:
                    unsettled.append(gpu)
            if not (gpus := unsettled) or step == _SETTLE_STEPS - 1:
                break
            time.sleep(_SETTLE_STEP_SECONDS)
        return found


def survey(host: Host, policy: Policy) -> list[tuple[Room, Outside | None]]:
    """For listings: each GPU's room, and its outside use however small, or None if that is unknown."""
    from vgpu.slices.census import take_census
    from vgpu.slices.settle import yielding_bookings

    live, sysroot = host.registry.live_entries() if host.gpus() else [], host.usage_root()
    bookings, found = yielding_bookings(host, live, None), []
    for gpu in host.gpus():
        census = take_census(host, sysroot, live, gpu)
        outside = census.outside if census else None
        found.append((find_room(gpu, bookings, policy, outside=outside), outside))
    return found


def _used_bytes(sysroot: Path, gpu: Gpu) -> int:
    if (used_bytes := card_used_bytes(sysroot, gpu)) is not None:
        return used_bytes
    with contextlib.closing(KfdProcesses(sysroot)) as kfd:
        return sum(kfd.vram_by_pid(gpu.gpu_id or 0).values())
