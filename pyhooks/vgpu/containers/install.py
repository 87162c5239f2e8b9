"""Copies the shim to a folder of the host that containers can mount.

A folder is named after its content, so an upgrade adds one and changes none. Running containers keep
their libraries, and restarted ones find them again.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import stat
import sys
from collections.abc import Mapping
from pathlib import Path

import vgpu_shim
from vgpu.base import files
from vgpu.containers import layout
from vgpu.errors import VgpuError
from vgpu.preflight.shim import check_shim
from vgpu.registry.shim_copy import lasting_folder
from vgpu.slices.host import Host

PRELOAD_LIST_NAME = os.path.basename(layout.PRELOAD_LIST)
# A link to Python. Of a hook that fails, crun shows nothing but the path.
HOOK_NAME = "vgpu-refuses-musl-and-static-programs"


def install_libraries(parent: Path, images_preloads: bytes = b"") -> Path:
    """The folder to mount, made under `parent`, which must outlast the containers and allow execution."""
    sources = {
        vgpu_shim.LINK_NAME: vgpu_shim.shim_path(),
        os.path.basename(layout.PRELOAD_LIBRARY): vgpu_shim.preload_path(),
    }
    check_shim(vgpu_shim.shim_path())
    try:
        contents = {name: source.read_bytes() for name, source in sources.items()}
    except OSError as error:
        raise VgpuError(f"cannot read {error.filename}: {error.strerror}", "reinstall vgpu") from error
    contents[PRELOAD_LIST_NAME] = layout.preload_list(images_preloads)
    content = hashlib.sha256(b"".join([*contents.values(), os.fsencode(sys.executable)]))
    path = parent.absolute() / f"lib-{os.geteuid()}-{content.hexdigest()[:16]}"
    try:
        files.ensure_folder(path, 0o755)
        with files.closing(files.open_folder(path)) as folder:
            if os.fstat(folder).st_uid != os.geteuid():
                raise VgpuError(f"cannot install the shim in {path}: it is another user's", "remove it")
            if not files.allows_execution(path):
                # The loader would only warn, and run the container with no limit.
                raise VgpuError(
                    f"cannot install the shim in {parent}: it is mounted noexec", "choose another"
                )
            _fill(folder, contents)
    except OSError as error:
        raise VgpuError(f"cannot install the shim in {path}: {error.strerror}") from error
    return path


def own_libraries(parent: Path) -> list[Path]:
    """This user's folders of every version. Other users can make a link or a folder of such a name."""
    folders_and_links = ((path, path.lstat()) for path in parent.glob(f"lib-{os.geteuid()}-*"))
    return [path for path, s in folders_and_links if stat.S_ISDIR(s.st_mode) and s.st_uid == os.geteuid()]


def default_parent(host: Host) -> Path:
    """Beside the standing slices, unless that file system forbids execution."""
    return lasting_folder(host.registry.state)


def _fill(folder: int, contents: Mapping[str, bytes]) -> None:
    """The shim looks for the grant and the ledger beside itself, so links lead into the slice's mount."""
    mount_point = os.path.basename(layout.SLICE)
    with contextlib.suppress(FileExistsError):
        os.close(files.make_folder(mount_point, 0o755, folder))
    links = {name: f"{mount_point}/{name}" for name in (vgpu_shim.GRANT_NAME, vgpu_shim.LEDGER_NAME)}
    for name, target in {**links, HOOK_NAME: sys.executable}.items():
        with contextlib.suppress(FileExistsError):
            os.symlink(target, name, dir_fd=folder)
    for name, content in contents.items():
        if not files.has_content(name, folder, content):
            files.replace_file(name, folder, content, durable=True)
