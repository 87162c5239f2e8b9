"""What the pods of an earlier device plugin hold, which the registry does not know."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from vgpu.base.units import MIB
from vgpu.hardware.topology import Gpu
from vgpu.kubernetes.deviceplugin.checkpoint import Delivery
from vgpu.kubernetes.deviceplugin.hami import annotations as protocol
from vgpu.kubernetes.deviceplugin.hami.annotations import AnnotationError
from vgpu.kubernetes.pods import GPU_RESOURCE, Pod
from vgpu.placement.allocation import Allocation, Booking

# AMD SMI spreads a GPU's unique id over these three fields.
_SMI_UUID = r"([0-9a-f]{2})[0-9a-f]{6}-0000-1000-80([0-9a-f]{2})-([0-9a-f]{12})"


class GpuNames:
    """Finds the GPU that another plugin's device id means."""

    def __init__(self) -> None:
        self._addresses: dict[str, str] = {}

    def learn(self, register: str | None) -> None:
        for entry in protocol.parse_register(register):
            details = entry.get("custominfo")
            if isinstance(details, dict) and isinstance(details.get("pciBDF"), str):
                self._addresses[entry["id"]] = details["pciBDF"].lower()

    def candidates(self, name: str, gpus: Sequence[Gpu]) -> list[Gpu]:
        """Several where it names only a card that has partitions."""
        address = self._addresses.get(name, name.lower())
        uuid = re.fullmatch(_SMI_UUID, name.lower())
        return (
            [gpu for gpu in gpus if gpu.id == name]
            or [gpu for gpu in gpus if uuid and gpu.unique_id == int("".join(uuid.groups()), 16)]
            or [gpu for gpu in gpus if gpu.pci_address == address]
        )

    def find(self, name: str, gpus: Sequence[Gpu]) -> Gpu | None:
        found = self.candidates(name, gpus)
        return found[0] if len(found) == 1 else None


class Legacy(NamedTuple):
    bookings: list[Booking]
    withheld: Mapping[str, Pod]
    """By id, the GPUs that a pod may be using in a way that HAMi's books do not show."""
    renamed: list[tuple[Pod, dict[str, str]]]
    """Annotations respelt with our device ids. HAMi matches its bookings by id."""


def survey(
    strangers: Sequence[Pod], deliveries: Sequence[Delivery], names: GpuNames, gpus: Sequence[Gpu]
) -> Legacy:
    """`strangers` are the live pods that we have not served."""
    bookings, withheld, renamed = [], {}, []
    for pod in strangers:
        if all(container.is_finished for container in pod.gpu_containers):
            continue
        device_names = [
            device_id.partition("#")[0]
            for delivery in deliveries
            if (delivery.pod_uid, delivery.resource) == (pod.uid, GPU_RESOURCE)
            for device_id in delivery.device_ids
        ]
        if pod.annotations.get(protocol.PHASE) == protocol.SUCCESS:
            try:
                listed = protocol.assignments_by_container(pod).values()
                device_names = [assignment.id for assignments in listed for assignment in assignments]
                if found := _read_bookings(pod, names, gpus):
                    bookings += found[0]
                    renamed += [(pod, found[1])] if found[1] else []
                    continue
            except AnnotationError:
                device_names = [""]
        for name in device_names:
            withheld.update({gpu.id: pod for gpu in names.candidates(name, gpus) or gpus})
    bookings += [
        Booking(str(withheld[gpu.id]), Allocation(gpu, gpu.memory_bytes or 0, gpu.all_cus_mask, True))
        for gpu in gpus
        if gpu.id in withheld
    ]
    return Legacy(bookings, withheld, renamed)


def _read_bookings(
    pod: Pod, names: GpuNames, gpus: Sequence[Gpu]
) -> tuple[list[Booking], dict[str, str]] | None:
    """With the annotations to respell. None if a device id fits no one GPU."""
    assigned, masks = protocol.assignments_by_container(pod), protocol.parse_cu_masks(pod)
    mentioned = {*masks, *(assignment.id for listed in assigned.values() for assignment in listed)}
    by_name = {name: gpu for name in mentioned if (gpu := names.find(name, gpus))}
    if len(by_name) < len(mentioned):
        return None
    bookings = [
        Booking(
            slice_name=f"{pod}/{container.name}",
            allocation=Allocation(
                gpu=by_name[assignment.id],
                memory_bytes=assignment.memory_mib * MIB,
                # A container with no recorded mask runs on every CU.
                cu_mask=masks.get(assignment.id) or by_name[assignment.id].all_cus_mask,
                exclusive=True,
            ),
            turn=container.turn(pod.uid),
        )
        for container, listed in assigned.items()
        for assignment in listed
        if not container.is_finished
    ]
    if all(name == gpu.id for name, gpu in by_name.items()):
        return bookings, {}
    ours = {
        container: [assignment._replace(id=by_name[assignment.id].id) for assignment in listed]
        for container, listed in assigned.items()
    }
    return bookings, {
        protocol.ALLOCATED: protocol.format_assignments(pod, ours),
        protocol.CUS: protocol.format_cu_masks((by_name[name].id, masks[name]) for name in masks),
    }
