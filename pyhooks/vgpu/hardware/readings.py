"""The driver's own figures, from sysfs. No device is opened, and any file may be missing."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path

from vgpu.errors import VgpuError
from vgpu.hardware import sysfs
from vgpu.hardware.topology import Gpu
from vgpu_shim.tuples import NamedTuple

_PROCESS_FOLDERS = ("sys/devices/virtual/kfd/kfd/proc", "sys/class/kfd/kfd/proc")
# Edge, else junction: the MI300 has only the second.
_TEMPERATURES = ("temp1_input", "temp2_input")
_POWERS = ("power1_average", "power1_input")
_ASLEEP = ("suspending", "suspended", "resuming")

SILENCE = "does not answer: a reset has failed, or is under way"


class Sensors(NamedTuple):
    busy_percent: int | None = None
    temperature_celsius: float | None = None
    power_watts: float | None = None


class KfdProcesses:
    """KFD's folder for each process that has it open, by the host's PID."""

    def __init__(self, sysroot: Path) -> None:
        self.inodes: dict[int, int] = {}
        """A folder's inode tells a process from an earlier one with its PID."""
        self._folder: int | None = None
        for name in _PROCESS_FOLDERS:
            with sysfs.may_be_absent(sysroot / name), os.scandir(sysroot / name) as found:
                self.inodes = {int(entry.name): entry.inode() for entry in found if entry.name.isdecimal()}
                self._folder = os.open(sysroot / name, os.O_RDONLY | os.O_DIRECTORY)
                break

    @property
    def is_listed(self) -> bool:
        return self._folder is not None

    def close(self) -> None:
        if self._folder is not None:
            os.close(self._folder)

    def vram_bytes(self, pid: int, gpu_id: int) -> int:
        """There is no file for a GPU that the process cannot see, and so holds nothing on."""
        return self._read(f"{pid}/vram_{gpu_id}") or 0

    def can_use(self, pid: int, gpu_id: int) -> bool:
        """True for each GPU that its device cgroup allows, whether or not it works there."""
        return self._read(f"{pid}/vram_{gpu_id}") is not None

    def vram_by_pid(self, gpu_id: int) -> dict[int, int]:
        """Of the processes that hold any."""
        return {pid: held for pid in self.inodes if (held := self.vram_bytes(pid, gpu_id)) > 0}

    def occupied_cus(self, pid: int | None, gpu_id: int) -> int | None:
        return self._read(f"{pid}/stats_{gpu_id}/cu_occupancy") if pid in self.inodes else None

    def _read(self, name: str) -> int | None:
        """A scrape reads thousands, so this skips Python's file objects."""
        try:
            file = os.open(name, os.O_RDONLY | os.O_NONBLOCK, dir_fd=self._folder)
            try:
                return int(os.read(file, 32))
            finally:
                os.close(file)
        except OSError as error:
            sysfs.raise_if_fault(error, f"KFD's proc/{name}")
        except ValueError:
            pass
        return None


def card_used_bytes(sysroot: Path, gpu: Gpu) -> int | None:
    """The card's figure says nothing about one partition, nor about an APU, which uses system memory."""
    if gpu.partition is not None or gpu.is_apu:
        return None
    return sysfs.read_number(f"{_device_folder(sysroot, gpu)}/mem_info_vram_used")


def read_sensors(sysroot: Path, gpu: Gpu) -> Sensors:
    """They are the whole card's, so only its first partition has them."""
    if gpu.partition:
        return Sensors()
    folder = _device_folder(sysroot, gpu)
    monitors = [f"{folder}/hwmon/{name}" for name in sysfs.list_folder(f"{folder}/hwmon")]
    return Sensors(
        _read_sensor(f"{folder}/gpu_busy_percent"),
        _read_first(monitors, _TEMPERATURES, per_unit=1e3),
        _read_first(monitors, _POWERS, per_unit=1e6),
    )


def is_silent(sysroot: Path, gpu: Gpu) -> bool:
    """Whether its card is awake and answers for none of its sensors.

    amdgpu refuses them all during a reset and after one that failed, with a code that depends on the kernel.
    Some chips never answer for one of them. A card that sleeps is not asked, since that could wake it.
    """
    folder = f"{sysroot}/{sysfs.PCI_DEVICES}/{gpu.pci_address}"
    status_path = f"{folder}/power/runtime_status"
    if (status := _read_quietly(status_path)) in _ASLEEP:
        return False
    if status == "error":  # it could not be woken, or put to sleep
        return True
    if (is_busy_refused := _is_refused(f"{folder}/gpu_busy_percent")) is False:
        return False
    try:
        monitors = [f"{folder}/hwmon/{name}" for name in sysfs.list_folder(f"{folder}/hwmon")]
    except VgpuError:
        return False
    refusals = {
        is_busy_refused,
        *(_is_refused(f"{one}/{name}") for one in monitors for name in _TEMPERATURES),
    }
    # One that has just begun to sleep refuses too.
    return refusals - {None} == {True} and _read_quietly(status_path) not in _ASLEEP


def _is_refused(path: str) -> bool | None:
    """Only the read reaches the driver. None if the file cannot be opened."""
    try:
        file = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    except OSError:
        return None
    try:
        os.read(file, 32)
    except OSError:
        return True
    finally:
        os.close(file)
    return False


def _read_quietly(path: str) -> str | None:
    with contextlib.suppress(VgpuError):
        return sysfs.read_text(path)
    return None


def _device_folder(sysroot: Path, gpu: Gpu) -> str:
    folder = f"{sysroot}/sys/class/drm/renderD{gpu.render_minor}/device"
    return folder if sysfs.exists(folder) else f"{sysroot}/{sysfs.PCI_DEVICES}/{gpu.pci_address}"


def _read_sensor(path: str) -> int | None:
    """Firmware that does not answer gives EIO. That sensor is then unknown, and the rest is still true."""
    with contextlib.suppress(VgpuError):
        return sysfs.read_number(path)
    return None


def _read_first(folders: list[str], names: tuple[str, ...], per_unit: float) -> float | None:
    numbers = (_read_sensor(f"{folder}/{name}") for folder in folders for name in names)
    return next((number / per_unit for number in numbers if number is not None), None)
