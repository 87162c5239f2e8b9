"""Whether root's units may run this installation."""

from __future__ import annotations

import os
import re
import stat
import sys
import sysconfig
from collections.abc import Iterator
from pathlib import Path

import vgpu_shim
from vgpu.base import files
from vgpu.base.users import user_name
from vgpu.errors import VgpuError

_FIX = "as root: python3 -m venv /opt/vgpu, install vgpu in that, and run /opt/vgpu/bin/vgpu setup"


def scripts_folder() -> Path:
    """Where `vgpu` and `vgpud` are. Raises unless root alone can change the code that they run."""
    scripts = Path(sysconfig.get_path("scripts"))
    if not re.fullmatch(r"[\w./+@-]+", str(scripts), re.ASCII):
        raise VgpuError(f"a systemd unit cannot name the folder {str(scripts)!r}", _FIX)
    for name in ("vgpu", "vgpud"):
        if not (scripts / name).is_file():
            raise VgpuError(f"this Python has no {scripts / name}", _FIX)
    packages = [Path(__file__).parents[1], Path(vgpu_shim.__file__).parent]
    programs = [scripts / "vgpu", scripts / "vgpud", Path(sys.executable), Path(sys.prefix, "pyvenv.cfg")]
    # A library, or a .pth file, can run code just as vgpu's own modules do.
    seen: set[str] = set()
    for top in (*programs, *packages, *(Path(entry).absolute() for entry in sys.path)):
        for problem in _weak_points(top, seen):
            raise VgpuError(f"root's services would run code that others can change: {problem}", _FIX)
    return scripts


def check_owned_by_root(path: Path) -> None:
    """For a place from which root loads what setup writes."""
    for problem in _weak_points_on_the_way(path):
        raise VgpuError(f"cannot use {path}: {problem}", "give it to root, and run chmod go-w on it")


def _weak_points(top: Path, seen: set[str]) -> Iterator[str]:
    yield from _weak_points_on_the_way(top)
    folders = [os.path.realpath(top)]
    while folders:
        if (folder := folders.pop()) in seen:
            continue
        seen.add(folder)
        with files.unless_absent(or_denied=True), os.scandir(folder) as entries:
            for entry in entries:
                if entry.is_symlink():
                    yield from _weak_points(Path(entry.path), seen)
                elif (status := entry.stat()).st_uid or _others_can_write(status):
                    yield from _weak_point(entry.path, may_be_sticky=False)
                elif entry.is_dir() and entry.name != "site-packages":  # it counts if sys.path names it
                    folders.append(entry.path)


def _weak_points_on_the_way(path: Path) -> Iterator[str]:
    real = Path(os.path.realpath(path))
    for step in dict.fromkeys([*reversed(path.parents), *reversed(real.parents), real]):
        # In a sticky folder nobody can replace what root has, but anyone can add what is missing.
        yield from _weak_point(step, may_be_sticky=step != real and real.exists())


def _others_can_write(status: os.stat_result) -> bool:
    return bool(status.st_mode & (0o022 if status.st_gid else 0o002))


def _weak_point(path: str | Path, may_be_sticky: bool) -> Iterator[str]:
    with files.unless_absent(or_denied=True):
        status = os.stat(path)
        if status.st_uid != 0:
            yield f"{path} belongs to {user_name(status.st_uid)}"
        elif _others_can_write(status) and not (may_be_sticky and status.st_mode & stat.S_ISVTX):
            yield f"{path} can be written by {'everyone' if status.st_mode & 0o002 else 'its group'}"
