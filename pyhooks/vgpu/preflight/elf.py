"""The little of an ELF file that decides whether the loader will honour LD_AUDIT."""

from __future__ import annotations

import os
import struct

TYPE_CHECKING = False  # vgpu-run must not import typing, nor a container's hook vgpu_shim
if TYPE_CHECKING:
    from typing import BinaryIO

MAGIC = b"\x7fELF"

_PT_LOAD = 1
_PT_INTERP = 3
_HEADER = struct.Struct("<4sBB12xH12xQQ6xHHHH2x")
_SEGMENT = struct.Struct("<I4xQ16xQ16x")
_X86_64 = (2, 1, 62)  # 64-bit, little-endian, EM_X86_64
_PATH_MAX = 4096


class Elf:
    def __init__(self, is_x86_64: bool, interpreter: str | None = None, truncated: bool = False) -> None:
        self.is_x86_64 = is_x86_64
        self.interpreter = interpreter
        self.truncated = truncated


def read_elf(file: BinaryIO) -> Elf | None:
    """None if the file is not ELF. Of another architecture, nothing more is read."""
    file.seek(0)
    header = file.read(_HEADER.size)
    if len(header) < _HEADER.size or not header.startswith(MAGIC):
        return None
    _, bits, order, machine, table, _, entry_bytes, count, _, _ = _HEADER.unpack(header)
    if (bits, order, machine) != _X86_64:
        return Elf(is_x86_64=False)
    file_bytes = os.fstat(file.fileno()).st_size
    if entry_bytes != _SEGMENT.size or table + count * entry_bytes > file_bytes:
        return Elf(is_x86_64=True, truncated=True)
    file.seek(table)
    interpreter = None
    for kind, offset, size in _SEGMENT.iter_unpack(file.read(count * entry_bytes)):
        if kind in (_PT_LOAD, _PT_INTERP) and size and offset + size > file_bytes:
            return Elf(is_x86_64=True, truncated=True)
        if kind == _PT_INTERP:
            file.seek(min(offset, file_bytes))
            interpreter = os.fsdecode(file.read(min(size, _PATH_MAX)).partition(b"\0")[0])
    return Elf(is_x86_64=True, interpreter=interpreter)
