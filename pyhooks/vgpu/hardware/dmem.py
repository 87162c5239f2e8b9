"""The kernel's cap on VRAM, the dmem cgroup controller: reading the caps in force, and setting a backstop."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable, Mapping
from pathlib import Path

from vgpu_shim import OVERDRAFT_BYTES

_MOUNT = "sys/fs/cgroup"
_PREFIX = "vgpu-"
# Above the shim's overdraft and the driver's page tables, so that the shim refuses first.
_MARGIN_BYTES = OVERDRAFT_BYTES + (256 << 20)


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
        parent = self._folder.parent
        with contextlib.suppress(OSError):
            if self._enabled_here:
                _write(parent / "cgroup.subtree_control", "-dmem")
            if self._folder.exists():
                _write(parent / "cgroup.procs", str(os.getpid()))
                self._folder.rmdir()


def move_backstop(
    sysroot: Path, cgroup: str, slice_id: str, owner_uid: int, limits_bytes: Mapping[str, int]
) -> None:
    """Follow a resize. `cgroup` comes from a record, so it must prove to be this slice's own."""
    mount = Path(os.path.realpath(sysroot / _MOUNT))
    folder = Path(os.path.realpath(mount / cgroup.replace("\0", "")))
    is_ours = folder.name == f"{_PREFIX}{slice_id}" and mount in folder.parents
    if is_ours and folder.is_dir() and folder.stat().st_uid == owner_uid:
        _write(folder / "dmem.max", *_backstop_lines(sysroot, limits_bytes))


def _backstop_lines(sysroot: Path, limits_bytes: Mapping[str, int]) -> list[str]:
    regions = _read_regions(sysroot / _MOUNT / "dmem.capacity")
    return [
        f"drm/{address}/vram {limit_bytes + _MARGIN_BYTES}"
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
    try:
        return os.fsdecode(path.read_bytes())
    except OSError:
        return ""


def _write(path: Path, *lines: str) -> None:
    """One line a write, as cgroup files want it."""
    flags = os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_NOFOLLOW
    with open(os.open(path, flags, 0o644), "wb", buffering=0) as file:
        for line in lines:
            file.write(f"{line}\n".encode())
