"""Which machine a command works on: the real one, a tree under VGPU_SYSROOT, or a simulated one."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path

from vgpu.registry.locations import find_state, state_errors
from vgpu.slices.host import Host


def open_host(simulate: str | None = None, environ: Mapping[str, str] = os.environ) -> Host:
    """A simulated machine is used only when `simulate` or VGPU_SIMULATE names one."""
    state = find_state(environ)
    spec = simulate or environ.get("VGPU_SIMULATE")
    if not spec:
        return Host(Path(os.path.abspath(environ.get("VGPU_SYSROOT") or "/")), state, environ)

    from vgpu.simulator import open_machine

    state.prepare_simulations()
    with state_errors(state.simulations):
        machine = open_machine(spec, state.simulations)
    return Host(machine.sysroot, state.of_simulated(machine.name), environ, machine)
