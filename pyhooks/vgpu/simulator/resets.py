"""What a reset shows to the rest of the machine: sensors that cannot be read, a locked KFD, one uevent."""

from __future__ import annotations

import contextlib
from collections.abc import Collection
from pathlib import Path

from vgpu.hardware import sysfs
from vgpu.hardware.topology import read_gpus
from vgpu.simulator import layout

# Linux 7.2 refuses the partition modes too, though only until the reset has ended.
_SENSORS = ("gpu_busy_percent", "gpu_metrics", "hwmon/*/*_input", "hwmon/*/*_average", "current_*_partition")
_KEPT = ".answer"


def hang(folder: Path, address: str, locks_kfd: bool) -> None:
    """The kernel's sensor files then open, and fail at the read. So does a folder, for any reader."""
    for sensor in _sensors(folder, _reset_together(folder, address)):
        if sensor.is_file():
            reading = sensor.read_bytes()
            sensor.unlink()
            sensor.mkdir()
            (sensor / _KEPT).write_bytes(reading)
    if locks_kfd:
        (folder / layout.KFD_LOCK).touch()


def recover(folder: Path, address: str) -> dict[str, str]:
    revive(folder, _reset_together(folder, address))
    card = min((folder / layout.SYSROOT / sysfs.PCI_DEVICES / address / "drm").glob("card*")).name
    path = f"/devices/pci0000:00/{address}/drm/{card}"
    return {"ACTION": "change", "SUBSYSTEM": "drm", "DEVPATH": path, "WEDGED": "none"}


def revive(folder: Path, addresses: Collection[str]) -> None:
    for sensor in _sensors(folder, addresses):
        if sensor.is_dir():
            reading = (sensor / _KEPT).read_bytes()
            (sensor / _KEPT).unlink()
            sensor.rmdir()
            sensor.write_bytes(reading)
            sensor.chmod(0o644)
    if not any(sensor.is_dir() for sensor in _sensors(folder, ["*"])):
        with contextlib.suppress(FileNotFoundError):
            (folder / layout.KFD_LOCK).unlink()


def _reset_together(folder: Path, address: str) -> set[str]:
    gpus = read_gpus(folder / layout.SYSROOT)
    hives = {gpu.hive_id for gpu in gpus if gpu.pci_address == address and gpu.hive_id}
    return {address} | {gpu.pci_address for gpu in gpus if gpu.pci_address and gpu.hive_id in hives}


def _sensors(folder: Path, addresses: Collection[str]) -> list[Path]:
    cards = folder / layout.SYSROOT / sysfs.PCI_DEVICES
    return [path for address in addresses for name in _SENSORS for path in cards.glob(f"{address}/{name}")]
