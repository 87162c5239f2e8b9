"""Which machine a command works on: the real one, a tree under VGPU_SYSROOT, or a simulated one."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from vgpu.registry.locations import find_state, state_errors
from vgpu.registry.store import Registry
from vgpu.slices.site import Site

if TYPE_CHECKING:
    from vgpu.simulator import Machine
    from vgpu.simulator.runtime import Runtime


class Host(Site):
    machine: Machine | None = None

    def usage_root(self) -> Path:
        if self.machine is not None:
            self.machine.refresh_sysfs()
        return self.sysroot

    def runtime(self) -> Runtime:
        """The ROCm that our own HIP clients load."""
        from vgpu.simulator.runtime import find_runtime

        return self.machine.find_runtime(self.environ) if self.machine else find_runtime(self.environ)

    def environment(self, base: Mapping[str, str]) -> dict[str, str]:
        """What a program needs to use this machine, and a vgpu command to find the same one."""
        environment = dict(base)
        for name in ("VGPU_STATE_DIR", "VGPU_SYSROOT", "VGPU_ADMIN_FILE"):
            if path := self.environ.get(name):
                environment[name] = path if os.path.isabs(path) else os.path.abspath(path)
        if self.machine is None:
            return environment
        return {**self.machine.environment(environment), "VGPU_SIMULATE": self.machine.spec}


def open_host(simulate: str | None = None, environ: Mapping[str, str] = os.environ) -> Host:
    """A simulated machine is used only when `simulate` or VGPU_SIMULATE names one."""
    state = find_state(environ)
    spec = simulate or environ.get("VGPU_SIMULATE")
    if not spec:
        return Host(Path(os.path.abspath(environ.get("VGPU_SYSROOT") or "/")), Registry(state), environ)

    from vgpu.simulator import open_machine

    state.prepare_simulations()
    with state_errors(state.simulations):
        machine = open_machine(spec, state.simulations)
    host = Host(machine.sysroot, Registry(state.of_simulated(machine.name)), environ)
    host.machine = machine
    return host
