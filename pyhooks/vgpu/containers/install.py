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
from collections.abc import Iterator, Mapping
from pathlib import Path

import vgpu_shim
from vgpu.base import files as folders
from vgpu.containers import layout
from vgpu.errors import VgpuError
from vgpu.preflight.shim import check_shim
from vgpu.registry.locations import state_errors
from vgpu.slices.site import Site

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
        files = {name: source.read_bytes() for name, source in sources.items()}
    except OSError as error:
        raise VgpuError(f"cannot read {error.filename}: {error.strerror}", "reinstall vgpu") from error
    files[PRELOAD_LIST_NAME] = layout.preload_list(images_preloads)
    content = hashlib.sha256(b"".join([*files.values(), os.fsencode(sys.executable)]))
    path = parent.absolute() / f"lib-{os.geteuid()}-{content.hexdigest()[:16]}"
    try:
        folders.ensure_folder(path, 0o755)
        with folders.closing(folders.open_folder(path)) as folder:
            if os.fstat(folder).st_uid != os.geteuid():
                raise VgpuError(f"cannot install the shim in {path}: it is another user's", "remove it")
            if not _allows_execution(path):
                # The loader would only warn, and run the container with no limit.
                raise VgpuError(
                    f"cannot install the shim in {parent}: it is mounted noexec", "choose another"
                )
            _fill(folder, files)
    except OSError as error:
        raise VgpuError(f"cannot install the shim in {path}: {error.strerror}") from error
    return path


def own_libraries(parent: Path) -> list[Path]:
    """This user's folders of every version. Other users can make a link or a folder of such a name."""
    folders_and_links = ((path, path.lstat()) for path in parent.glob(f"lib-{os.geteuid()}-*"))
    return [path for path, s in folders_and_links if stat.S_ISDIR(s.st_mode) and s.st_uid == os.geteuid()]


def default_parent(site: Site) -> Path:
    """Beside the standing slices, unless that file system forbids execution."""
    for parent in _candidates(site):
        with state_errors(parent):
            folders.ensure_folder(parent, 0o755)
            if _allows_execution(parent):
                return parent
    raise VgpuError(
        f"cannot install the shim for containers: {parent} is mounted noexec",
        "set XDG_DATA_HOME to a folder that allows execution",
    )


def _candidates(site: Site) -> Iterator[Path]:
    yield site.registry.state.writable_store()
    data = site.environ.get("XDG_DATA_HOME", "")
    yield Path(data if os.path.isabs(data) else os.path.expanduser("~/.local/share"), "vgpu")


def _allows_execution(path: Path) -> bool:
    return not os.statvfs(path).f_flag & os.ST_NOEXEC


def _fill(folder: int, files: Mapping[str, bytes]) -> None:
    """The shim looks for the grant and the ledger beside itself, so links lead into the slice's mount."""
    mount_point = os.path.basename(layout.SLICE)
    with contextlib.suppress(FileExistsError):
        os.close(folders.make_folder(mount_point, 0o755, folder))
    links = {name: f"{mount_point}/{name}" for name in (vgpu_shim.GRANT_NAME, vgpu_shim.LEDGER_NAME)}
    for name, target in {**links, HOOK_NAME: sys.executable}.items():
        with contextlib.suppress(FileExistsError):
            os.symlink(target, name, dir_fd=folder)
    for name, content in files.items():
        with contextlib.suppress(OSError):
            if folders.read_file(name, folder, len(content)) == content:
                continue
        # A half-written library would crash every program that loads it.
        draft = f".{name}.{os.urandom(4).hex()}"
        with open(folders.create_file(draft, folder, 0o644), "wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        os.rename(draft, name, src_dir_fd=folder, dst_dir_fd=folder)
