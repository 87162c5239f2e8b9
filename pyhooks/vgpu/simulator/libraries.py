"""The folder through which programs on a simulated machine find the ROCm libraries."""

from __future__ import annotations

import contextlib
import os
import struct
import zlib
from collections.abc import Callable, Iterable
from pathlib import Path

from vgpu.simulator.errors import SimulatorError
from vgpu.simulator.layout import published
from vgpu.simulator.runtime import Runtime

_ROCM_NAMES = ("libamd", "libhip", "libhsa", "libroc", "librccl", "libMIOpen", "libdrm")
_ELF_HEADER = struct.Struct("<4s36xQ12xH2x")  # magic, where the sections are, how many
_SECTION = struct.Struct("<4xI16xQQI20x")  # type, offset, size, linked section
_DYNAMIC_SECTION, _NEEDED = 6, 1


def search_folder(runtime: Runtime, machine_folder: Path) -> Path:
    """What to put in LD_LIBRARY_PATH.

    A conda prefix also holds OpenSSL, curl and more, which would replace the system's in every program
    of the slice. So it is represented by links to ROCm's libraries and to what those need.
    """
    folder = runtime.library_folder
    if not (runtime.prefix / "conda-meta").is_dir():
        return folder
    identity = f"{folder} {folder.stat().st_mtime_ns}"
    return link_folder(machine_folder, identity, lambda: _rocm_and_its_needs(folder))


def link_folder(machine_folder: Path, identity: str, list_files: Callable[[], Iterable[Path]]) -> Path:
    """This user's own folder of links to some files, made once for each `identity`."""
    folder = machine_folder / f"links-{os.geteuid()}-{zlib.crc32(os.fsencode(identity)):08x}"
    if not os.path.lexists(folder):
        with published(folder) as draft:
            for path in list_files():
                (draft / path.name).symlink_to(path)
            draft.chmod(0o755)
    if folder.lstat().st_uid != os.geteuid():
        raise SimulatorError(f"{folder} belongs to another user", "remove it")
    return folder


def _rocm_and_its_needs(folder: Path) -> list[Path]:
    present = set(os.listdir(folder))
    pending = [name for name in present if name.startswith(_ROCM_NAMES) and ".so" in name]
    found = set(pending)
    while pending:
        needed = (present & _needed_by(folder / pending.pop())) - found
        found |= needed
        pending += needed
    return [folder / name for name in found]


def _needed_by(library: Path) -> set[str]:
    with contextlib.suppress(OSError, struct.error, IndexError), library.open("rb") as file:

        def read(offset: int, size: int) -> bytes:
            return os.pread(file.fileno(), size, offset)

        magic, table, count = _ELF_HEADER.unpack(read(0, _ELF_HEADER.size))
        sections = (
            list(_SECTION.iter_unpack(read(table, count * _SECTION.size))) if magic == b"\x7fELF" else []
        )
        return {
            os.fsdecode(read(sections[link][1] + value, 256).partition(b"\0")[0])
            for kind, offset, size, link in sections
            if kind == _DYNAMIC_SECTION
            for tag, value in struct.iter_unpack("<qQ", read(offset, size))
            if tag == _NEEDED
        }
    return set()
