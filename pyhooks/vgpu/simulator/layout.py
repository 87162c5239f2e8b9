"""What a machine's folder holds. csrc/sim uses the same names."""

import contextlib
import struct
from collections.abc import Iterator
from pathlib import Path

SYSROOT = "sysroot"
GPUS = "gpus"
BOOKS = "books"
PROCESSES = "processes"
BUFFERS = "buffers"
STAMP = "stamp"
KFD_LOCK = "kfd-lock"  # while it exists, /dev/kfd cannot be opened
CLOCK = "clock"  # only in a machine that has one: the nanoseconds of a stall, as 64 bits

# struct gpu of csrc/sim/books.h: id, render minor, gfx version, chip, CUs, XCDs, bytes, PCI address, APU.
GPU_RECORD = struct.Struct("=6IQ15s?")

_BOOKS_VERSION = b"books 3\n"  # raise it when csrc/sim/books.h changes


def current_stamp() -> bytes:
    """Books with another stamp are void: after a crash of the host they would show dead processes alive."""
    try:
        with open("/proc/sys/kernel/random/boot_id", "rb") as file:
            return _BOOKS_VERSION + file.read()
    except OSError:
        return _BOOKS_VERSION


@contextlib.contextmanager
def published(folder: Path) -> Iterator[Path]:
    """A draft that becomes `folder` when it is complete. If another process was first, its folder stays."""
    import shutil
    import tempfile

    folder.parent.mkdir(parents=True, exist_ok=True)
    draft = Path(tempfile.mkdtemp(prefix=".draft-", dir=folder.parent))
    try:
        yield draft
        try:
            draft.rename(folder)
        except OSError:
            if not folder.is_dir():
                raise
    finally:
        shutil.rmtree(draft, ignore_errors=True)
