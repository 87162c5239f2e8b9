"""Where the kernel shows its GPUs, and how to read those files. Any of them may be missing."""

from __future__ import annotations

import os
from pathlib import Path

TOPOLOGY = "sys/devices/virtual/kfd/kfd/topology"
PCI_DEVICES = "sys/bus/pci/devices"
RENDER_NODES = "dev/dri"

_TOPOLOGY_ALIAS = "sys/class/kfd/kfd/topology"
_FILE_LIMIT_BYTES = 1 << 16  # sysfs serves one page


def topology_folder(sysroot: Path) -> Path:
    usual = sysroot / TOPOLOGY
    return usual if os.path.isdir(usual) else sysroot / _TOPOLOGY_ALIAS


def read_text(path: str | Path) -> str | None:
    try:
        with open(path, "rb", buffering=0) as file:
            return file.read(_FILE_LIMIT_BYTES).decode("ascii", "replace").strip()
    except OSError:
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


def list_folder(folder: str | Path) -> list[str]:
    try:
        return sorted(os.listdir(folder))
    except OSError:
        return []


def numbered_entries(folder: str | Path) -> list[int]:
    return sorted(int(name) for name in list_folder(folder) if _is_u64(name))


def _is_u64(text: str) -> bool:
    return text.isascii() and text.isdigit() and len(text) <= 20
