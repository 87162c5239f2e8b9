"""A GPU as a device of a ResourceSlice. Its attributes and capacities have the names of AMD's own driver."""

from __future__ import annotations

import bisect
import os
import re
from pathlib import Path
from typing import Any, NamedTuple

from vgpu.base.units import MIB
from vgpu.hardware import sysfs
from vgpu.hardware.geometry import atom_cus
from vgpu.hardware.topology import Gpu
from vgpu.placement.fit import Shortage, fit_count
from vgpu.placement.policy import Policy
from vgpu.placement.room import Room
from vgpu.request.parse import Request
from vgpu_shim import MIN_LIMIT_BYTES

DRIVER = "gpu.amd.com"
MEMORY, CUS, SIMDS = "memory", "computeUnits", "simdUnits"

_LONGEST_ATTRIBUTE = 64


class Amounts(NamedTuple):
    """Of the two capacities that a claim consumes."""

    memory_bytes: int = 0
    cus: int = 0

    def plus(self, other: Amounts) -> Amounts:
        return Amounts(self.memory_bytes + other.memory_bytes, self.cus + other.cus)

    def fits_in(self, other: Amounts) -> bool:
        return self.memory_bytes <= other.memory_bytes and self.cus <= other.cus


def device_name(gpu: Gpu) -> str:
    """A DNS label. A partition's has its size too: in another mode, one of the same number is another GPU.

    The mode's own name would not do, since the driver hides it during a reset.
    """
    name = gpu.id if gpu.partition is None else f"{gpu.id}-{gpu.cus}cu"
    return re.sub(r"[^a-z0-9]", "-", name.lower())


def whole(gpu: Gpu, policy: Policy) -> Amounts:
    return Amounts(policy.bookable_bytes(gpu), gpu.cus)


def least(gpu: Gpu) -> Amounts:
    return Amounts(MIN_LIMIT_BYTES, atom_cus(gpu))


def _steps(gpu: Gpu) -> Amounts:
    # Not a CU for each XCD, which would round a quarter of an MI300X up from 76 CUs to 80.
    return Amounts(MIB, gpu.cus_per_wgp)


def consumed_by(memory_bytes: int | None, cus: int | None, gpu: Gpu, policy: Policy) -> Amounts:
    """What the scheduler makes of a request, under the policy that `describe` publishes."""
    bounds = zip((memory_bytes, cus), whole(gpu, policy), least(gpu), _steps(gpu), strict=True)
    return Amounts._make(
        default if asked is None else max(low, asked + (low - asked) % step)
        for asked, default, low, step in bounds
    )


def obtainable(room: Room, policy: Policy) -> Amounts:
    """The most that one more claim could get. Free CUs count only if every XCD has one of them."""
    open_cus = (room.free_cu_mask | room.yielding_cu_mask).bit_count()
    counts = range(atom_cus(room.gpu), open_cus + 1, room.gpu.cus_per_wgp)

    def is_too_many(count: int) -> bool:
        return isinstance(fit_count(Request(cus=count), room, policy), Shortage)

    fitting = counts[: bisect.bisect_left(counts, True, key=is_too_many)]
    return Amounts(room.free_bytes, max(fitting, default=0))


def describe(gpu: Gpu, capacity: Amounts, policy: Policy, sysroot: Path) -> dict[str, Any]:
    """`capacity` is at least `least(gpu)`. The default stays all of the GPU, so such a claim waits for it."""
    capacities = {}
    fields = zip(capacity, whole(gpu, policy), least(gpu), _steps(gpu), strict=True)
    for name, (value, default, low, step) in zip((MEMORY, CUS), fields, strict=True):
        # The API server refuses a step that leads past the capacity.
        valid = {"min": _quantity(low), **({"step": _quantity(step)} if low + step <= value else {})}
        rules = {"default": _quantity(default), "validRange": valid}
        capacities[name] = {"value": _quantity(value), "requestPolicy": rules}
    # For selectors. SIMDs come with the CUs, so no claim consumes any unasked.
    simds = sysfs.read_properties(sysfs.topology_folder(sysroot) / f"nodes/{gpu.node}").get("simd_count", 0)
    capacities[SIMDS] = {"value": str(simds), "requestPolicy": {"default": "0"}}
    return {
        "name": device_name(gpu),
        "allowMultipleAllocations": True,
        "attributes": {name: _typed(name, value) for name, value in attributes(gpu, sysroot).items()},
        "capacity": capacities,
    }


def attributes(gpu: Gpu, sysroot: Path) -> dict[str, str | int]:
    """Those that are known."""
    card = sysroot / sysfs.PCI_DEVICES / (gpu.pci_address or "unknown")
    product = sysfs.read_text(card / "product_name") or (gpu.model.product if gpu.model else gpu.title)
    modes = (gpu.compute_partition, gpu.memory_partition)
    version = sysfs.read_text(sysroot / "sys/module/amdgpu/version")
    numbers = re.match(r"([0-9]+)\.([0-9]+)\.([0-9]+)", version or "")
    found = {
        "type": "amdgpu" if gpu.partition is None else "amdgpu-partition",
        "uuid": gpu.id,
        "productName": re.sub(r"[()]", "", product).replace(" ", "_"),
        "brand": _first(r"Instinct|Radeon", gpu.model.product if gpu.model else product),
        "architecture": gpu.gfx,
        "deviceID": f"{gpu.device_id:#06x}" if gpu.device_id else None,
        "driverVersion": ".".join(str(int(part)) for part in numbers.groups()) if numbers else None,
        "driverVersionFull": version or None,
        "partitionProfile": "_".join(filter(None, modes)).lower() if all(modes) else None,
        "numaNode": gpu.numa_node,
        "resource.kubernetes.io/pciBusID": gpu.pci_address,
        "resource.kubernetes.io/pcieRoot": _first(r"(?<=/devices/)pci[0-9a-f:]+", os.path.realpath(card)),
    }
    return {name: value for name, value in found.items() if value is not None}


def _first(pattern: str, text: str) -> str | None:
    return found[0] if (found := re.search(pattern, text)) else None


def _typed(name: str, value: str | int) -> dict[str, str | int]:
    if isinstance(value, int):
        return {"int": value}
    return {"version" if name == "driverVersion" else "string": value[:_LONGEST_ATTRIBUTE]}


def _quantity(number: int) -> str:
    return f"{number // MIB}Mi" if number and number % MIB == 0 else str(number)
