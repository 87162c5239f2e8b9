"""GPUs of other makers, which HIP does not list although their owner expects to see them."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple

from vgpu.hardware import sysfs

_GPU_CLASSES = (0x03, 0x12)  # display controllers, processing accelerators
# Named one by one, because a server's console adapter is a display controller too.
_VENDORS = {
    0x10DE: "NVIDIA",
    0x8086: "Intel",
    0x1D17: "Zhaoxin",
    0x1D94: "Hygon",
    0x1DA3: "Habana",
    0x1E3E: "Iluvatar",
    0x1ED5: "Moore Threads",
}


class OtherGpu(NamedTuple):
    vendor: str
    pci_address: str


def read_other_gpus(sysroot: Path) -> list[OtherGpu]:
    folder = sysroot / sysfs.PCI_DEVICES
    found = []
    for address in sysfs.list_folder(folder):
        vendor = _VENDORS.get(sysfs.read_number(folder / address / "vendor", 16) or 0)
        if vendor and (sysfs.read_number(folder / address / "class", 16) or 0) >> 16 in _GPU_CLASSES:
            found.append(OtherGpu(vendor, address))
    return found
