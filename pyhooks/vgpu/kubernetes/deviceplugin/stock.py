"""The mode for the stock scheduler: a layout cuts each GPU into slots, which the kubelet deals out."""

from __future__ import annotations

import contextlib
import logging
from collections import defaultdict
from collections.abc import Sequence

from vgpu.errors import NoRoomError, VgpuError
from vgpu.hardware.topology import Gpu
from vgpu.kubernetes import claims
from vgpu.kubernetes.deviceplugin.deliveries import answer_for
from vgpu.kubernetes.deviceplugin.endpoint import Answer, Device, Endpoint
from vgpu.kubernetes.deviceplugin.layouts import (
    LayoutError,
    Layouts,
    Slot,
    choose_slots,
    merge_slots,
    warnings_of,
)
from vgpu.kubernetes.deviceplugin.node import Node
from vgpu.kubernetes.retries import retry_while_room_is_held
from vgpu.placement.allocation import Allocation, Booking
from vgpu.placement.place import on_present_gpus, verify
from vgpu.placement.room import bookings_by_gpu
from vgpu.registry.entry import Entry, bookings_of
from vgpu.slices.elastic import with_lending

_log = logging.getLogger(__name__)

_SLOTS = "slots"


class StockMode:
    def __init__(self, node: Node, layouts: Layouts) -> None:
        self._node = node
        self._layouts = layouts
        self._slots: dict[str, Slot] = {}
        self._divided: dict[str, Gpu] = {}
        misfits = self._divide_new_gpus()
        if misfits and not self._slots:
            raise misfits[0]
        used = sorted({resource for layout in layouts.layouts for resource in layout.counts})
        self.endpoints = [Endpoint(node.kubelet_folder, name, self.allocate, self.choose) for name in used]

    def publish(self) -> None:
        self._divide_new_gpus()
        usable = self._usable_slots(self._node.host.registry.live_entries())
        devices = defaultdict(list)
        for slot in self._slots.values():
            gpu = slot.allocation.gpu
            is_healthy = self._node.trouble(gpu) is None and slot.id in usable
            devices[slot.resource].append(Device(slot.id, is_healthy, gpu.numa_node))
        for endpoint in self.endpoints:
            endpoint.publish(devices[endpoint.resource])

    def reconcile(self) -> None:
        self._node.sync(self._node.cluster)

    def choose(self, available: Sequence[str], required: Sequence[str], count: int) -> list[str]:
        kept = [slot for name, slot in self._slots.items() if name in required]
        free = [slot for name, slot in self._slots.items() if name in available and name not in required]
        added = choose_slots(free, count - len(required), beside=kept)
        return [*required, *(slot.id for slot in added)]

    def allocate(self, device_ids: Sequence[str]) -> Answer:
        """Needs no API server. Whose slice it is shows afterwards, in the kubelet's checkpoint."""
        for name in device_ids:
            if name not in self._slots:
                raise VgpuError(f"{name} is no slot of the present layouts", "create the pod again")
            gpu = self._slots[name].allocation.gpu
            if trouble := self._node.trouble(gpu):
                raise VgpuError(f"{gpu.id} {trouble}", "create the pod again")
        slots = [slot for name, slot in self._slots.items() if name in device_ids]
        if not slots:
            raise VgpuError("the kubelet asks for no slot")
        return retry_while_room_is_held(lambda: self._book(slots))

    def _book(self, slots: Sequence[Slot]) -> Answer:
        host, names = self._node.host, [slot.id for slot in slots]
        # On the GPUs as they are now, since a switch of another card renumbers them.
        allocations = on_present_gpus(merge_slots(slots), host.current_gpus(), slots[0].resource)
        content = claims.new_pod_record(slots[0].resource.partition("/")[2], allocations, host.policy())
        content = with_lending(content, slots[0].lend)._replace(labels={_SLOTS: " ".join(names)})
        with host.transaction() as change:
            # An idle slice of the same slot is an init container's, or that of a pod which has just ended.
            if holders := [
                entry.name for entry in change.live if entry.is_held and _slots_of(entry) & {*names}
            ]:
                raise NoRoomError(f"{slots[0].resource} is still held by {', '.join(holders)}", None, True)
            taken = [booking for name, booking in self._taken_slots(change.live).items() if name not in names]
            verify(allocations, [*self._outside_bookings(change.live), *taken], host.policy())
            slice_id = change.add(content)
        self._node.has_unclaimed_slices = True
        _log.info("made %s of %s", content.name, ", ".join(names))
        return answer_for(host, slice_id, content)

    def _divide_new_gpus(self) -> list[LayoutError]:
        """One GPU that its layout does not fit, such as a display adapter, must not stop the others."""
        misfits, gpus = [], self._node.gpus
        # A change of partition mode ends a card's slots.
        self._divided = {
            name: gpu for name, gpu in self._divided.items() if name in gpus and gpus[name].is_same_as(gpu)
        }
        self._slots = {
            name: slot for name, slot in self._slots.items() if slot.allocation.gpu.id in self._divided
        }
        for name, gpu in gpus.items():
            if name in self._divided:
                continue
            self._divided[name] = gpu
            try:
                slots = self._layouts.divide(self._node.cluster.node, gpu, self._node.host.policy())
            except LayoutError as error:
                _log.warning("%s is not offered: %s", name, error)
                misfits.append(error)
                continue
            self._slots = self._slots | {slot.id: slot for slot in slots}
            for warning in warnings_of(slots):
                _log.warning("on %s: %s", name, warning)
            if not slots:
                _log.warning("%s is not offered: no layout gives it a slice", name)
        return misfits

    def _has_slots(self, entry: Entry) -> bool:
        return set() < _slots_of(entry) <= self._slots.keys()

    def _taken_slots(self, live: Sequence[Entry]) -> dict[str, Booking]:
        """By slot id. A slot counts once and in full, however many slices it has and whatever their size."""
        return {
            name: Booking(entry.name, self._slots[name].allocation)
            for entry in filter(self._has_slots, live)
            for name in _slots_of(entry)
        }

    def _outside_bookings(self, live: Sequence[Entry]) -> list[Booking]:
        """What the kubelet does not count: an earlier layout or plugin, vgpu-run, resizes and loans."""
        bookings = bookings_of(entry for entry in live if not self._has_slots(entry))
        for entry in filter(self._has_slots, live):
            slots = merge_slots(self._slots[name] for name in _slots_of(entry))
            slots_bytes = {one.gpu.id: one.memory_bytes for one in slots}
            for one in (booking.allocation for booking in bookings_of([entry])):
                if (added_bytes := one.held_bytes - slots_bytes.get(one.gpu.id, 0)) > 0:
                    bookings.append(Booking(entry.name, Allocation(one.gpu, added_bytes, 0, exclusive=True)))
        return [*bookings, *(self._node.legacy.bookings if self._node.legacy else ())]

    def _usable_slots(self, live: Sequence[Entry]) -> set[str]:
        """Those with room beside the outside bookings. Taken slots keep theirs, so free ones give way."""
        taken, policy, usable = self._taken_slots(live), self._node.host.policy(), set()
        by_gpu = bookings_by_gpu(self._outside_bookings(live))
        for name in sorted(self._slots, key=lambda name: name not in taken):
            allocation = self._slots[name].allocation
            with contextlib.suppress(NoRoomError):
                verify([allocation], by_gpu[allocation.gpu.id], policy)
                usable.add(name)
            if name in usable or name in taken:
                by_gpu[allocation.gpu.id].append(Booking(name, allocation))
        return usable


def _slots_of(entry: Entry) -> set[str]:
    return set(entry.record.labels.get(_SLOTS, "").split()) if entry.record else set()
