"""The files through which amdgpu shows and switches a card's compute mode."""

from __future__ import annotations

import os
from pathlib import Path

from vgpu.base import files
from vgpu.hardware import sysfs

MODE_FILE = "current_compute_partition"
MODES = ("SPX", "DPX", "TPX", "QPX", "CPX")


def available_modes(sysroot: Path, pci_address: str) -> list[str]:
    """Empty for a card that has no modes, or whose driver cannot switch them."""
    text = sysfs.read_text(sysroot / sysfs.PCI_DEVICES / pci_address / "available_compute_partition") or ""
    return [word for word in text.replace(",", " ").split() if word in MODES]


def write_mode(sysroot: Path, pci_address: str, mode: str) -> None:
    """The switch is done when this returns. Raises the kernel's OSError."""
    with files.closing(os.open(sysroot / sysfs.PCI_DEVICES / pci_address / MODE_FILE, os.O_WRONLY)) as file:
        os.write(file, f"{mode}\n".encode())
