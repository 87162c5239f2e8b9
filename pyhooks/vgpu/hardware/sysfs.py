"""Where the kernel shows its GPUs, and how to read those files. Any of them may be missing."""

from __future__ import annotations

import contextlib
import errno
import os
from collections.abc import Iterator
from pathlib import Path

from vgpu.errors import VgpuError

TOPOLOGY = "sys/devices/virtual/kfd/kfd/topology"
GENERATION = f"{TOPOLOGY}/generation_id"
PCI_DEVICES = "sys/bus/pci/devices"
RENDER_NODES = "dev/dri"

_TOPOLOGY_ALIAS = "sys/class/kfd/kfd/topology"
_FINGERPRINT_KEYS = ("drm_render_minor", "domain", "location_id", "simd_count")
_FILE_LIMIT_BYTES = 1 << 16  # sysfs serves one page
# The kernel says "no such figure" with many codes: ENOENT, EPERM, EINVAL, ESRCH, EOPNOTSUPP and more.
# These four say instead that the read failed, so they must not pass for a missing GPU or process.
FAULTS = (errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.EIO)


def raise_if_fault(error: OSError, path: object) -> None:
    """Raises VgpuError unless the error means that a file of /sys or /proc has nothing to give us."""
    if error.errno in FAULTS:
        raise VgpuError(f"cannot read {path}: {error.strerror}") from error


@contextlib.contextmanager
def may_be_absent(path: object) -> Iterator[None]:
    """Skips the rest of the block if the file has nothing to give us."""
    try:
        yield
    except OSError as error:
        raise_if_fault(error, path)


def exists(path: str | Path) -> bool:
    with may_be_absent(path):
        os.stat(path)
        return True
    return False


def topology_folder(sysroot: Path) -> Path:
    usual = sysroot / TOPOLOGY
    return usual if exists(usual) else sysroot / _TOPOLOGY_ALIAS


def read_text(path: str | Path) -> str | None:
    with may_be_absent(path), open(path, "rb", buffering=0) as file:
        return file.read(_FILE_LIMIT_BYTES).decode("ascii", "replace").strip()
    return None


def read_number(path: str | Path, base: int = 10) -> int | None:
    try:
        return int(read_text(path) or "", base)
    except ValueError:
        return None


def parse_properties(text: str) -> dict[str, int]:
    """Read KFD's `key decimal` lines, leaving out any other."""
    lines = (line.split() for line in text.splitlines())
    return {words[0]: int(words[1]) for words in lines if len(words) == 2 and _is_u64(words[1])}


def read_properties(folder: str | Path) -> dict[str, int]:
    return parse_properties(read_text(f"{folder}/properties") or "")


def read_generation(sysroot: Path) -> int | None:
    """KFD counts each node that comes or goes. It is the only sign of a partition switch."""
    return read_number(f"{sysroot}/{GENERATION}")


def node_fingerprints(sysroot: Path) -> dict[int, str]:
    """By node number: which render node leads to which part of which card. Renumbering changes none."""
    folder = topology_folder(sysroot) / "nodes"
    nodes = {number: read_properties(folder / str(number)) for number in numbered_entries(folder)}
    return {number: ":".join(str(one.get(key)) for key in _FINGERPRINT_KEYS) for number, one in nodes.items()}


def list_folder(folder: str | Path) -> list[str]:
    with may_be_absent(folder):
        return sorted(os.listdir(folder))
    return []


def numbered_entries(folder: str | Path) -> list[int]:
    return sorted(int(name) for name in list_folder(folder) if _is_u64(name))


def _is_u64(text: str) -> bool:
    return text.isascii() and text.isdigit() and len(text) <= 20
