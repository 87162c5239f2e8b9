"""A copy of the shim that outlives the installation, and that every user can read.

If the loader cannot open an audit library it only warns, and the program runs with no limit. So a slice's
link must not lead into a virtual environment, which may be deleted, or lie in a private home folder.
"""

from __future__ import annotations

import contextlib
import os
import stat
import zlib
from collections.abc import Iterator
from pathlib import Path

import vgpu_shim
from vgpu.base import files
from vgpu.errors import VgpuError
from vgpu.preflight.shim import check_shim
from vgpu.registry.locations import State


def lasting_shim(state: State) -> Path:
    """Raises UnenforceableError if the installed shim is missing or damaged.

    A copy is named after its content, so an upgrade adds one and changes none. It is tried in the loader
    only as it is made. Where no folder takes a copy, as on a read-only root, the installed shim must do.
    """
    installed = vgpu_shim.shim_path()
    with contextlib.suppress(OSError):
        content = installed.read_bytes()
        name = f"shim-{os.geteuid()}-{len(content)}-{zlib.crc32(content):08x}.so"
        for parent in _executable_folders(state, beside_slices=True):
            # Root's job may drop to another user.
            if os.geteuid() == 0 and is_open_to_all(state.registry) and not is_open_to_all(parent):
                continue
            with contextlib.suppress(OSError), files.closing(files.open_folder(parent)) as folder:
                if not files.has_content(name, folder, content, os.geteuid()):
                    check_shim(installed)
                    files.replace_file(name, folder, content, uid=os.geteuid())
                return parent / name
    check_shim(installed)
    return installed


def lasting_folder(state: State) -> Path:
    """Where copies of the shim can be loaded from, also after a reboot."""
    for folder in _executable_folders(state, beside_slices=False):
        return folder
    raise VgpuError(
        f"cannot install the shim: {state.data_folder} cannot be made, or is mounted noexec",
        "set XDG_DATA_HOME to a folder that allows execution",
    )


def is_open_to_all(folder: Path) -> bool:
    return all(os.stat(path).st_mode & stat.S_IXOTH for path in (folder, *folder.parents))


def _executable_folders(state: State, beside_slices: bool) -> Iterator[Path]:
    if beside_slices:
        os.close(state.open_registry())
        if files.allows_execution(state.registry):
            yield state.registry
    for find in (state.writable_store, lambda: state.data_folder):
        with contextlib.suppress(OSError, VgpuError):
            files.ensure_folder(folder := find(), 0o755)
            if files.allows_execution(folder):
                yield folder
