"""Standing slices for containers, and the CDI specs that come and go with them."""

from __future__ import annotations

import os
from pathlib import Path

from vgpu.containers import cdi, install
from vgpu.containers.edits import Edits, container_edits
from vgpu.registry.entry import find_entry
from vgpu.slices import standing
from vgpu.slices.host import Host
from vgpu.slices.lease import Lease


def default_cdi_folder(host: Host) -> Path | None:
    """Engines read the system's folder, so only a real GPU in the machine's own registry belongs there."""
    is_real = host.sysroot == Path("/") and not host.registry.state.is_moved
    return (
        cdi.SYSTEM_FOLDER
        if is_real and (os.geteuid() == 0 or os.access(cdi.SYSTEM_FOLDER, os.W_OK))
        else None
    )


def open_standing(
    host: Host, name: str, cdi_folder: Path | None = None, images_preloads: bytes = b""
) -> Edits:
    """Restores the slice if the machine was rebooted, and brings its CDI spec up to date."""
    lease = standing.join(host, name)
    try:
        parent = install.default_parent(host)
        libraries = install.install_libraries(parent)
        edits = container_edits(host, lease.id, lease.record, libraries)
        if folder := cdi_folder or lease.record.cdi_dir:
            check = cdi.gpu_check(host.sysroot, lease.record)
            cdi.write_spec(Path(folder), lease.record.name, edits, libraries, check)
        remember_containers(host, lease, cdi_folder)
        if not images_preloads:
            return edits
        libraries = install.install_libraries(parent, images_preloads)
        return container_edits(host, lease.id, lease.record, libraries)
    finally:
        lease.release(processes_may_remain=False)


def remember_containers(host: Host, lease: Lease, cdi_folder: Path | None = None) -> None:
    """Containers keep their variables and mounts, so from now on the slice must keep its own."""
    with host.transaction() as change:
        for entry in change.live:
            if entry.id == lease.id and entry.is_standing and entry.record is not None:
                cdi_dir = str(cdi_folder) if cdi_folder else entry.record.cdi_dir
                content = entry.record._replace(has_containers=True, cdi_dir=cdi_dir)
                if content != entry.record:
                    change.update(entry, content)


def remove(host: Host, name: str) -> bool:
    """As `slices.standing.remove`, with the slice's CDI spec."""
    entry = find_entry(host.registry.live_entries(), name)
    is_gone = standing.remove(host, name)
    if entry.record is not None and entry.record.cdi_dir is not None:
        cdi.remove_spec(Path(entry.record.cdi_dir), entry.name, entry.id, entry.uid)
    return is_gone
