"""Calls into the simulated driver's library (csrc/sim/control.c), which alone knows the books' layout."""

from __future__ import annotations

import ctypes
import json
import os
from functools import cache
from pathlib import Path
from typing import Any

import vgpu_shim
from vgpu.simulator.errors import SimulatorError

_ARGUMENT_TYPES: dict[str, list[Any]] = {
    "close": [],
    "write_books": [ctypes.c_int],
    "write_buffers": [ctypes.c_int],
    "refresh_sysfs": [],
    "reset": [ctypes.c_bool],
    "note_switch": [],
    "reset_peaks": [],
    "hold_for_graphics": [ctypes.c_uint32, ctypes.c_uint64],
    "fail": [ctypes.c_char_p, ctypes.c_uint32, ctypes.c_uint32],
    "delay": [ctypes.c_char_p, ctypes.c_uint64],
}


@cache
def _library() -> ctypes.CDLL:
    # Loaded locally, so that its open and ioctl replace nobody's.
    try:
        library = ctypes.CDLL(str(vgpu_shim.simulator_path()), os.RTLD_LOCAL)
    except OSError as error:
        raise SimulatorError(f"cannot load the simulated driver: {error}", "reinstall vgpu") from error
    for name, types in _ARGUMENT_TYPES.items():
        getattr(library, f"vgpusim_{name}").argtypes = [ctypes.c_void_p, *types]
    return library


def call(folder: Path, name: str, *arguments: int | bytes) -> int:
    """Returns 0 or an errno."""
    library = _library()
    path = os.fsencode(folder)
    machine = ctypes.c_void_p()
    if error := -library.vgpusim_open(path, ctypes.byref(machine)):
        raise SimulatorError(
            f"cannot open the simulated machine in {folder}: {os.strerror(error)}",
            "remove that folder to start afresh",
        )
    try:
        return -int(getattr(library, f"vgpusim_{name}")(machine, *arguments))
    finally:
        library.vgpusim_close(machine)


def read_records(folder: Path, name: str) -> list[list[Any]]:
    """What one of the `write_` functions writes: a JSON array on each line."""
    import tempfile  # slow, and every booking loads this module

    with tempfile.TemporaryFile() as file:
        if error := call(folder, name, file.fileno()):
            raise SimulatorError(f"cannot read the books in {folder}: {os.strerror(error)}")
        file.seek(0)
        records: list[list[Any]] = json.loads(b"[" + file.read().rstrip().replace(b"\n", b",") + b"]")
    return records
