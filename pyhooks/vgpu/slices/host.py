"""A machine as one caller finds it: its GPUs, its admin's rules and its registry."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

from vgpu.base import files
from vgpu.base.options import option
from vgpu.errors import VgpuError
from vgpu.hardware.sysfs import read_generation
from vgpu.hardware.topology import Gpu, read_gpus
from vgpu.placement.admin_file import load_policy
from vgpu.placement.allocation import Booking
from vgpu.placement.policy import Policy
from vgpu.registry import folder as slice_folder
from vgpu.registry.entry import bookings_of
from vgpu.registry.locations import State
from vgpu.registry.store import Registry
from vgpu.registry.transaction import Transaction, transaction
from vgpu.slices.choice import CHOOSING_VARIABLES, Choice, callers_choice
from vgpu.slices.outer_limits import OuterLimits, find_outer_limits
from vgpu.slices.slurm import with_gpus_renumbered
from vgpu_shim.tuples import TYPE_CHECKING

if TYPE_CHECKING:
    from vgpu.simulator import Machine
    from vgpu.simulator.runtime import Runtime


class NoGpuError(VgpuError):
    pass


class Host:
    """Get one from `vgpu.host.open_host`. `machine` is the simulated one, if any."""

    def __init__(
        self, sysroot: Path, state: State, environ: Mapping[str, str], machine: Machine | None = None
    ) -> None:
        self.sysroot = sysroot
        self.registry = Registry(state, sysroot, self.current_gpus, self.policy)
        self.environ = with_gpus_renumbered(environ)
        self.machine = machine
        self._gpus: list[Gpu] | None = None
        self._generation: int | None = None
        self._choice: Choice | None = None

    def gpus(self) -> list[Gpu]:
        """As they were when the registry was last read, so that they agree with its slices."""
        return self.current_gpus() if self._gpus is None else self._gpus

    def current_gpus(self) -> list[Gpu]:
        """Reads them again if a card has come, gone or changed its partition mode."""
        generation = read_generation(self.sysroot)
        if self._gpus is None or generation != self._generation:
            self._gpus, self._generation = read_gpus(self.sysroot), generation
        return self._gpus

    def require_gpus(self) -> list[Gpu]:
        if not self.gpus():
            where = "on this machine" if self.sysroot == Path("/") else f"under {self.sysroot}"
            raise NoGpuError(
                f"found no AMD GPU {where}",
                f"add {option('simulate', 'mi300x')} to use a simulated one, or run vgpu doctor",
            )
        return self.gpus()

    def usage_root(self) -> Path:
        """The sysroot, for a reader of the driver's changing figures."""
        if self.machine is not None:
            self.machine.refresh_sysfs()
        return self.sysroot

    def policy(self) -> Policy:
        return load_policy(self.environ)

    def outer_limits(self) -> OuterLimits:
        return find_outer_limits(self.require_gpus(), self.sysroot, self.environ)

    def choice(self) -> Choice:
        """The GPUs that the command would use without vgpu: by default, those of the caller's variables."""
        if self._choice is None:
            is_made = any(name in self.environ for name in CHOOSING_VARIABLES)
            self._choice = (
                callers_choice(self.gpus(), self.outer_limits(), self.environ) if is_made else Choice()
            )
        return self._choice

    def choose(self, choice: Choice) -> None:
        """For a command that does not inherit the caller's variables, such as a container."""
        self._choice = choice

    def bookings(self) -> list[Booking]:
        """What is booked on the machine now."""
        return bookings_of(self.registry.live_entries())

    @contextmanager
    def open_grant(self, slice_id: str) -> Iterator[int]:
        """For writing."""
        with (
            self.registry.opened(slice_id) as folder,
            files.closing(slice_folder.open_grant(folder, os.O_RDWR)) as grant,
        ):
            yield grant

    def transaction(self, wait_seconds: float | None = None) -> AbstractContextManager[Transaction]:
        return transaction(self.registry, wait_seconds)

    def runtime(self) -> Runtime:
        """The ROCm that our own HIP clients load."""
        from vgpu.simulator.runtime import find_runtime

        return self.machine.find_runtime(self.environ) if self.machine else find_runtime(self.environ)

    def driver_environment(self) -> Mapping[str, str]:
        """For a helper process that opens this machine's devices, and loads no runtime."""
        return self.machine.driver_environment(os.environ) if self.machine else os.environ

    def environment(self, base: Mapping[str, str]) -> dict[str, str]:
        """What a program needs to use this machine, and a vgpu command to find the same one."""
        environment = dict(with_gpus_renumbered(base))
        for name in ("VGPU_STATE_DIR", "VGPU_SYSROOT", "VGPU_ADMIN_FILE"):
            if path := self.environ.get(name):
                environment[name] = path if os.path.isabs(path) else os.path.abspath(path)
        if self.machine is None:
            return environment
        return {**self.machine.environment(environment), "VGPU_SIMULATE": self.machine.spec}
