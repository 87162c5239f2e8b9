"""A machine as one caller finds it: its GPUs, its admin's rules and its registry."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

from vgpu.errors import VgpuError
from vgpu.hardware.topology import Gpu, read_gpus
from vgpu.placement.admin_file import load_policy
from vgpu.placement.place import Booking
from vgpu.placement.policy import Policy
from vgpu.registry.store import Registry
from vgpu.slices.outer_limits import Enclosure, find_enclosure


class NoGpuError(VgpuError):
    pass


class Site:
    def __init__(self, sysroot: Path, registry: Registry, environ: Mapping[str, str]) -> None:
        self.sysroot = sysroot
        self.registry = registry
        self.environ = environ
        self._gpus: list[Gpu] | None = None

    def gpus(self) -> list[Gpu]:
        if self._gpus is None:
            self._gpus = read_gpus(self.sysroot)
        return self._gpus

    def require_gpus(self) -> list[Gpu]:
        if not self.gpus():
            where = "on this machine" if self.sysroot == Path("/") else f"under {self.sysroot}"
            raise NoGpuError(
                f"found no AMD GPU {where}",
                "add --simulate mi300x to use a simulated one, or run vgpu doctor",
            )
        return self.gpus()

    def usage_root(self) -> Path:
        """The sysroot, for a reader of the driver's changing figures."""
        return self.sysroot

    def policy(self) -> Policy:
        return load_policy(self.environ)

    def enclosure(self) -> Enclosure:
        return find_enclosure(self.require_gpus(), self.sysroot, self.environ)

    def holdings(self) -> list[Booking]:
        """What is booked on the machine now."""
        return self.registry.bookings(self.registry.live_entries(), self.gpus())
