"""The kernel's cap on VRAM, the dmem cgroup controller: reading the caps in force, and setting a backstop."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable, Mapping
from pathlib import Path

from vgpu.hardware import sysfs
from vgpu.hardware.topology import Gpu

_MOUNT = "sys/fs/cgroup"
_PREFIX = "vgpu-"
# The driver's page tables are charged too: a fixed part, and at worst 8 bytes for each page of 4 KiB.
_PAGE_TABLE_BYTES = 256 << 20
_BYTES_PER_TABLE_BYTE = 512


def is_supported(sysroot: Path) -> bool:
    return os.path.exists(sysroot / _MOUNT / "dmem.capacity")


def read_caps(sysroot: Path) -> dict[str, int]:
    """The tightest dmem.max over this process's cgroup and its ancestors, by PCI address."""
    caps: dict[str, int] = {}
    # Inside a cgroup namespace the mount's root has a dmem.max and no dmem.capacity.
    own = _own_cgroup(sysroot)
    for cgroup in (own, *own.parents):
        for address, cap_bytes in _read_regions(sysroot / _MOUNT / cgroup / "dmem.max").items():
            caps[address] = min(cap_bytes, caps.get(address, cap_bytes))
    return caps


def find_obstacle(sysroot: Path, pci_addresses: Iterable[str]) -> str | None:
    """Why this process could not set a backstop on these cards, if it could not. It changes nothing."""
    mount, own = sysroot / _MOUNT, _own_cgroup(sysroot)
    if missing := set(pci_addresses) - _read_regions(mount / "dmem.capacity").keys():
        return f"amdgpu registers no dmem region for {min(missing)}"
    if "dmem" not in _read(mount / own / "cgroup.controllers").split():
        controls = (mount / parent / "cgroup.subtree_control" for parent in reversed(own.parents))
        first = next((path for path in controls if "dmem" not in _read(path).split()), None)
        return f"dmem is not enabled in {first or mount / own}"
    if not os.access(mount / own, os.W_OK):
        return f"the cgroup {mount / own} is not yours to change"
    if own.parts and set(_read(mount / own / "cgroup.procs").split()) - {str(os.getpid())}:
        return f"the cgroup {mount / own} holds other processes"
    return None


def caps_by_card(limits_bytes: Iterable[tuple[Gpu, int]]) -> dict[str, int]:
    """dmem has one region for a PCI device, whatever its partitions. It does not cover an APU's memory."""
    caps: dict[str, int] = {}
    for gpu, limit_bytes in limits_bytes:
        if gpu.pci_address and not gpu.is_apu:
            cap_bytes = caps.get(gpu.pci_address, _PAGE_TABLE_BYTES)
            caps[gpu.pci_address] = cap_bytes + limit_bytes + limit_bytes // _BYTES_PER_TABLE_BYTE
    return caps


class Backstop:
    """A child cgroup that this process moves into, so that the command is born there."""

    def __init__(self, sysroot: Path, slice_id: str) -> None:
        self._sysroot = sysroot
        self.cgroup = str(_own_cgroup(sysroot) / f"{_PREFIX}{slice_id}")
        self._folder = sysroot / _MOUNT / self.cgroup
        self._enabled_here = False

    def enter(self, limits_bytes: Mapping[str, int]) -> bool:
        """False, with nothing changed, where the kernel or the cgroup's owner does not allow it."""
        lines = _backstop_lines(self._sysroot, limits_bytes)
        parent = self._folder.parent
        if not lines or "dmem" not in _read(parent / "cgroup.controllers").split():
            return False
        try:
            self._folder.mkdir()
            # The kernel hands a controller down only from a cgroup with no process, so move first.
            _write(self._folder / "cgroup.procs", str(os.getpid()))
            if "dmem" not in _read(parent / "cgroup.subtree_control").split():
                _write(parent / "cgroup.subtree_control", "+dmem")
                self._enabled_here = True
            _write(self._folder / "dmem.max", *lines)
        except OSError:
            self.leave()
            return False
        return True

    def leave(self) -> None:
        """While a child of the command is left, the cap stays. The slice's end then removes it."""
        parent = self._folder.parent
        with contextlib.suppress(OSError):
            if set(_read(self._folder / "cgroup.procs").split()) - {str(os.getpid())}:
                return
            if self._enabled_here:
                _write(parent / "cgroup.subtree_control", "-dmem")
            if self._folder.exists():
                _write(parent / "cgroup.procs", str(os.getpid()))
                self._folder.rmdir()


def move_backstop(
    sysroot: Path, cgroup: str, slice_id: str, owner_uid: int, limits_bytes: Mapping[str, int]
) -> None:
    """Follow a resize."""
    if folder := _find_backstop(sysroot, cgroup, slice_id, owner_uid):
        _write(folder / "dmem.max", *_backstop_lines(sysroot, limits_bytes))


def remove_backstop(sysroot: Path, cgroup: str, slice_id: str, owner_uid: int) -> None:
    """For a slice that outlived its supervisor. The kernel refuses while a process is still there."""
    with contextlib.suppress(OSError):
        if folder := _find_backstop(sysroot, cgroup, slice_id, owner_uid):
            folder.rmdir()
            # A cgroup that hands a controller down can take no process. The root is the exception.
            is_root = (folder.parent / "dmem.capacity").exists()
            if not is_root and not any(path.is_dir() for path in folder.parent.iterdir()):
                _write(folder.parent / "cgroup.subtree_control", "-dmem")


def _find_backstop(sysroot: Path, cgroup: str, slice_id: str, owner_uid: int) -> Path | None:
    """`cgroup` comes from a record, so it must prove to be this slice's own."""
    mount = Path(os.path.realpath(sysroot / _MOUNT))
    folder = Path(os.path.realpath(mount / cgroup.replace("\0", "")))
    is_ours = folder.name == f"{_PREFIX}{slice_id}" and mount in folder.parents
    return folder if is_ours and folder.is_dir() and folder.stat().st_uid == owner_uid else None


def _backstop_lines(sysroot: Path, limits_bytes: Mapping[str, int]) -> list[str]:
    regions = _read_regions(sysroot / _MOUNT / "dmem.capacity")
    return [
        f"drm/{address}/vram {limit_bytes}"
        for address, limit_bytes in limits_bytes.items()
        if address in regions
    ]


def _own_cgroup(sysroot: Path) -> Path:
    """Relative to the mount. A sysroot may stand in for this file too."""
    for line in (_read(sysroot / "proc/self/cgroup") or _read(Path("/proc/self/cgroup"))).splitlines():
        if line.startswith("0::/") and "/.." not in line:
            return Path(line[4:])
    return Path()


def _read_regions(path: Path) -> dict[str, int]:
    """The lines `drm/<PCI address>/vram <bytes>`; `max` is no cap."""
    regions = {}
    for line in _read(path).splitlines():
        region, _, amount = line.strip().partition(" ")
        if region.startswith("drm/") and region.endswith("/vram") and amount.strip().isdecimal():
            regions[region[4:-5].lower()] = int(amount)
    return regions


def _read(path: Path) -> str:
    with sysfs.may_be_absent(path):
        return os.fsdecode(path.read_bytes())
    return ""


def _write(path: Path, *lines: str) -> None:
    """One line a write, as cgroup files want it."""
    flags = os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_NOFOLLOW
    with open(os.open(path, flags, 0o644), "wb", buffering=0) as file:
        for line in lines:
            file.write(f"{line}\n".encode())
