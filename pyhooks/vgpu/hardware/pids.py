"""Matches ledger slots, which know only their own PID namespace, with the host's processes."""

from __future__ import annotations

import os
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping

from vgpu.hardware.sysfs import may_be_absent
from vgpu_shim.tuples import NamedTuple

# The fourth field of mountinfo is the mounted folder. Slice folders are named NAME@RANDOM.
_MOUNTED_SLICE = re.compile(rb"^(?:\S+ ){3}\S*/([^/\s]+@[0-9a-f]+)/", re.MULTILINE)
_HOST_NAMESPACE_INODE = 0xEFFFFFFC  # the kernel's PROC_PID_INIT_INO


class Status(NamedTuple):
    name: str
    uid: int
    parent_pid: int
    is_exiting: bool  # its address space is gone, and with it its place in any ledger


class InnerPid(NamedTuple):
    """A process as it sees itself. Only root and its own user may know the namespace."""

    namespace_inode: int | None
    pid: int


class PidMap:
    """Covers the processes that KFD lists. It reads /proc once for each, and only if a slot needs it."""

    def __init__(self) -> None:
        self._own_namespace = _namespace_inode("self")
        self._inodes: Mapping[int, int] = {}
        self._known: dict[tuple[int, int], InnerPid | None] = {}
        self._index: dict[InnerPid, list[int]] | None = None
        self._mounted: dict[tuple[int, int], list[str]] = {}

    def start_snapshot(self, kfd_inodes: Mapping[int, int]) -> None:
        self._inodes, self._index = kfd_inodes, None
        self._mounted = {key: ids for key, ids in self._mounted.items() if key in kfd_inodes.items()}

    def mounted_slices(self, pid: int) -> list[str]:
        """The ids of the slices that its container was given. Any user may read a process's mounts."""
        key = pid, self._inodes[pid]
        if key not in self._mounted:
            names = _MOUNTED_SLICE.findall(read_proc(pid, "mountinfo"))
            self._mounted[key] = [os.fsdecode(name) for name in names]
        return self._mounted[key]

    def is_foreign(self, namespace_inode: int) -> bool:
        return namespace_inode != self._own_namespace

    def candidates(self, namespace_inode: int, pid: int) -> list[int]:
        """The host PIDs that a slot may be. There are several only where namespaces are hidden from us."""
        if namespace_inode == self._own_namespace:
            return [pid]
        index = self._index_by_inner()
        if not namespace_inode:  # the process has no /proc
            return index.get(InnerPid(0, pid), [])
        return index.get(InnerPid(namespace_inode, pid)) or index.get(InnerPid(None, pid), [])

    def _index_by_inner(self) -> dict[InnerPid, list[int]]:
        if self._index is None:
            self._known = {key: self._known.get(key) or _read_inner(key[0]) for key in self._inodes.items()}
            self._index = defaultdict(list)
            for (pid, _), inner in self._known.items():
                if inner is not None:
                    self._index[inner].append(pid)
                    self._index[InnerPid(0, inner.pid)].append(pid)
        return self._index


def read_proc(pid: int, name: str) -> bytes:
    """Empty if the process has ended or is hidden from us."""
    with may_be_absent(path := f"/proc/{pid}/{name}"), open(path, "rb") as file:
        return file.read()
    return b""


def sees_host_pids() -> bool:
    """KFD lists the host's PIDs to everyone, and in a container they name other processes."""
    return _namespace_inode("self") == _HOST_NAMESPACE_INODE


def read_status(pid: int) -> Status | None:
    """None if the process has ended or is hidden from us. Importing psutil would slow a start."""
    fields = dict(line.partition(b":\t")[::2] for line in read_proc(pid, "status").split(b"\n"))
    if b"Uid" not in fields:
        return None
    name = fields[b"Name"].decode(errors="backslashreplace")
    return Status(name, int(fields[b"Uid"].split()[1]), int(fields[b"PPid"]), b"VmSize" not in fields)


def ancestors(status: Status) -> Iterator[Status]:
    while parent := read_status(status.parent_pid):
        yield (status := parent)


def _namespace_inode(pid: int | str) -> int | None:
    with may_be_absent(path := f"/proc/{pid}/ns/pid"):
        return os.stat(path).st_ino
    return None


def _read_inner(pid: int) -> InnerPid | None:
    """psutil does not report PID namespaces."""
    for line in read_proc(pid, "status").split(b"\n"):
        if line.startswith(b"NSpid:"):
            return InnerPid(_namespace_inode(pid), int(line.split()[-1]))
    return None
