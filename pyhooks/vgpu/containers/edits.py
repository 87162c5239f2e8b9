"""What a container needs to be in a slice, in no engine's terms."""

from __future__ import annotations

import contextlib
import os
import stat
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import vgpu_shim
from vgpu.containers import install, layout, selinux
from vgpu.errors import VgpuError
from vgpu.hardware.topology import Gpu
from vgpu.host import Host
from vgpu.slices import entry as entries
from vgpu.slices.lease import slice_variables
from vgpu.slices.placement import GpuGrant
from vgpu.slices.record import Record
from vgpu.slices.state import state_errors

VISIBLE_VARIABLE = "ROCR_VISIBLE_DEVICES"


class Mount(NamedTuple):
    host_path: str
    container_path: str
    read_only: bool = True


class Device(NamedTuple):
    host_path: str
    container_path: str


class Edits(NamedTuple):
    variables: dict[str, str]
    mounts: list[Mount]
    """A mount comes after the one that holds its mount point."""
    devices: list[Device]
    groups: list[int]
    """The groups that own the device nodes, where these are not open to all."""


def container_edits(
    host: Host, slice_id: str, record: Record, grants: Sequence[GpuGrant], libraries: Path | None = None
) -> Edits:
    """Opens a booked slice to containers. `libraries` is a folder from `install.install_libraries`.

    It may be repeated, and takes no lock. The paths stay valid until the slice ends.
    """
    if record.parent is not None:
        raise VgpuError(
            "cannot start a container from inside a slice, which would not be charged for it",
            "start it from a shell outside",
        )
    libraries = libraries or install.install_libraries(install.default_parent(host))
    with state_errors(host.registry.folder), host.registry.opened(slice_id) as folder:
        view = host.registry.folder / slice_id / entries.open_to_containers(folder)
    selinux.share_with_containers(libraries, view)
    gpus = [grant.gpu for grant in grants]
    variables = {
        **slice_variables(record, grants, {}),
        VISIBLE_VARIABLE: _visible_inside(gpus),
        "LD_AUDIT": f"{layout.LIBRARIES}/{vgpu_shim.LINK_NAME}",
    }
    # The libraries are mounted apart from the slice: when that ends, the shim must stay to refuse the GPU.
    mounts = [
        Mount(str(libraries), layout.LIBRARIES),
        Mount(str(view), layout.SLICE),
        Mount(str(view / vgpu_shim.LEDGER_NAME), f"{layout.SLICE}/{vgpu_shim.LEDGER_NAME}", read_only=False),
        Mount(str(libraries / install.PRELOAD_LIST_NAME), layout.PRELOAD_LIST),
    ]
    nodes = ["/dev/kfd", *(f"/dev/dri/renderD{gpu.render_minor}" for gpu in gpus)]
    if host.machine is None:
        return Edits(variables, mounts, [Device(node, node) for node in nodes], _groups(host.sysroot, nodes))
    simulated = _simulator_edits(host, gpus)
    devices = [Device(os.devnull, node) for node in nodes]
    return Edits({**variables, **simulated.variables}, [*mounts, *simulated.mounts], devices, [])


def _visible_inside(gpus: Sequence[Gpu]) -> str:
    """ROCr numbers only the GPUs whose render nodes it has. A UUID needs no renumbering."""
    order = sorted(gpu.index for gpu in gpus)
    return ",".join(
        str(order.index(gpu.index)) if gpu.visible_token.isdigit() else gpu.visible_token for gpu in gpus
    )


def _groups(sysroot: Path, nodes: Sequence[str]) -> list[int]:
    groups = set()
    for node in nodes:
        with contextlib.suppress(OSError):
            found = os.stat(sysroot / node.lstrip("/"))
            if found.st_gid and not found.st_mode & stat.S_IWOTH:
                groups.add(found.st_gid)
    return sorted(groups)


def _simulator_edits(host: Host, gpus: Sequence[Gpu]) -> Edits:
    """The simulated driver, and the host's ROCm if it has one that can be mounted."""
    machine = host.machine
    assert machine is not None
    hidden = [gpu.index for gpu in host.gpus() if gpu.id not in {own.id for own in gpus}]
    shared = [vgpu_shim.simulator_path()]
    variables = machine.driver_environment({}, hidden)
    with contextlib.suppress(VgpuError):
        if not (runtime := host.runtime()).is_system_wide:
            variables = machine.environment({}, runtime, hidden)
            shared.append(runtime.prefix)
    mounts = [Mount(str(path), str(path)) for path in shared]
    return Edits(variables, [*mounts, Mount(str(machine.folder), str(machine.folder), False)], [], [])
