"""A copy of the shim that outlives the installation, and that every user can read.

If the loader cannot open an audit library it only warns, and the program runs with no limit. So a slice's
link must not lead into a virtual environment, which may be deleted, or lie in a private home folder.
"""

from __future__ import annotations

import contextlib
import os
import zlib
from collections.abc import Iterator
from pathlib import Path

import vgpu_shim
from vgpu.base import files
from vgpu.errors import VgpuError
from vgpu.preflight.command import UnenforceableError
from vgpu.preflight.shim import check_shim
from vgpu.registry.locations import State, state_errors
from vgpu.registry.store import Registry


def lasting_shim(registry: Registry) -> Path | None:
    """None if the installed shim is missing or damaged, which whoever starts a program reports.

    A copy is named after its content, so an upgrade adds one and changes none.
    """
    with files.unless_absent(or_denied=True), contextlib.suppress(UnenforceableError):
        content = vgpu_shim.shim_path().read_bytes()
        parent = executable_folder(registry.state, beside_slices=True)
        path = parent / f"shim-{os.geteuid()}-{len(content)}-{zlib.crc32(content):08x}.so"
        with state_errors(parent), files.closing(files.open_folder(parent)) as folder:
            if not files.has_content(path.name, folder, content, os.geteuid()):
                check_shim(vgpu_shim.shim_path())
                files.replace_file(path.name, folder, content, uid=os.geteuid())
        return path
    return None


def executable_folder(state: State, beside_slices: bool = False) -> Path:
    """Where copies of the shim can be loaded from. Only the stores outlive a reboot."""
    for folder in _candidates(state, beside_slices):
        with state_errors(folder):
            files.ensure_folder(folder, 0o755)
            if files.allows_execution(folder):
                return folder
    raise VgpuError(
        f"cannot install the shim: {folder} is mounted noexec",
        "set XDG_DATA_HOME to a folder that allows execution",
    )


def _candidates(state: State, beside_slices: bool) -> Iterator[Path]:
    if beside_slices:
        yield state.registry
    yield state.writable_store()
    yield state.data_folder
