"""The variables, mounts and devices that put a container in a slice, whatever the engine."""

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
from vgpu.registry import folder as slice_folder
from vgpu.registry.locations import state_errors
from vgpu.registry.record import Record
from vgpu.slices.environment import DEFAULT_HIP_VISIBLE, HIP_VISIBLE, VISIBLE, slice_variables
from vgpu.slices.host import Host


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
    """The groups that a user needs to open the device nodes."""


def container_edits(host: Host, slice_id: str, record: Record, libraries: Path | None = None) -> Edits:
    """Prepares a booked slice's files for mounting. `libraries` comes from `install.install_libraries`.

    It takes no lock, and calling it again is harmless. The paths stay valid until the slice ends.
    """
    if record.parent is not None:
        raise VgpuError(
            "cannot start a container from inside a slice: the slice would not be charged for its memory",
            "start it from a shell outside the slice",
        )
    libraries = libraries or install.install_libraries(install.default_parent(host))
    slice_files = open_to_containers(host, slice_id, libraries.parent)
    gpus = [allocation.gpu for allocation in record.allocations]
    variables = {
        **slice_variables(record, host.policy(), {}),
        VISIBLE: _visible_devices(gpus),
        "LD_AUDIT": f"{layout.LIBRARIES}/{vgpu_shim.LINK_NAME}",
    }
    variables[DEFAULT_HIP_VISIBLE] = variables[HIP_VISIBLE]
    # The libraries have their own mount, so that the shim is still there to refuse the GPU after the slice.
    mounts = [
        Mount(str(libraries), layout.LIBRARIES),
        Mount(str(slice_files), layout.SLICE),
        Mount(
            str(slice_files / vgpu_shim.LEDGER_NAME),
            f"{layout.SLICE}/{vgpu_shim.LEDGER_NAME}",
            read_only=False,
        ),
        Mount(str(libraries / install.PRELOAD_LIST_NAME), layout.PRELOAD_LIST),
    ]
    access = device_edits(host, gpus)
    return access._replace(variables={**variables, **access.variables}, mounts=[*mounts, *access.mounts])


def device_edits(host: Host, gpus: Sequence[Gpu]) -> Edits:
    """What it takes to reach these GPUs. Alone, it sets no limit."""
    nodes = ["/dev/kfd", *map(render_node, gpus)]
    if host.machine is None:
        return Edits({}, [], [Device(node, node) for node in nodes], _device_groups(host.sysroot, nodes))
    return _simulator_edits(host, gpus)._replace(devices=[Device(os.devnull, node) for node in nodes])


def render_node(gpu: Gpu) -> str:
    return f"/dev/dri/renderD{gpu.render_minor}"


def open_to_containers(host: Host, slice_id: str, libraries_parent: Path) -> Path:
    """Makes the folder of a slice's files that containers mount, and returns it."""
    with state_errors(host.registry.folder), host.registry.opened(slice_id) as folder:
        slice_files = host.registry.folder / slice_id / slice_folder.open_to_containers(folder)
    # Older copies too: existing containers mount them, and a relabel of the disk may have reset them.
    selinux.share_with_containers(*install.own_libraries(libraries_parent), slice_files)
    return slice_files


def _visible_devices(gpus: Sequence[Gpu]) -> str:
    """ROCR_VISIBLE_DEVICES for the container, where ROCr counts only the slice's GPUs. UUIDs stay."""
    order = sorted(gpu.index for gpu in gpus)
    return ",".join(
        str(order.index(gpu.index)) if gpu.visible_token.isdigit() else gpu.visible_token for gpu in gpus
    )


def _device_groups(sysroot: Path, nodes: Sequence[str]) -> list[int]:
    groups = set()
    for node in nodes:
        with contextlib.suppress(OSError):
            status = os.stat(sysroot / node.lstrip("/"))
            if status.st_gid and not status.st_mode & stat.S_IWOTH:
                groups.add(status.st_gid)
    return sorted(groups)


def _simulator_edits(host: Host, gpus: Sequence[Gpu]) -> Edits:
    """The simulated driver, and the host's ROCm if it has one that can be mounted."""
    machine = host.machine
    assert machine is not None
    hidden = [gpu.index for gpu in host.gpus() if gpu.id not in {own.id for own in gpus}]
    read_only = [vgpu_shim.simulator_path()]
    variables = machine.driver_environment({}, hidden)
    with contextlib.suppress(VgpuError):
        if not (runtime := host.runtime()).is_system_wide:
            variables = machine.environment({}, runtime, hidden)
            read_only.append(runtime.prefix)
    mounts = [Mount(str(path), str(path)) for path in read_only]
    return Edits(variables, [*mounts, Mount(str(machine.folder), str(machine.folder), False)], [], [])
