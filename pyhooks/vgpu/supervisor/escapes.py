"""Finds descendants that use the GPU outside the slice."""

from __future__ import annotations

import contextlib
import fcntl
import os
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import psutil

from vgpu.errors import VgpuError
from vgpu.preflight.launchers import starts_container
from vgpu.slices.lease import Lease
from vgpu.supervisor.child import Pace
from vgpu_shim import GRANT_NAME

_INITIAL_PID_NAMESPACE = 0xEFFFFFFC
# However many processes there are, scanning takes at most this share of a core: unprompted, and prompted.
_IDLE_LOAD = 0.002
_BUSY_LOAD = 0.05
_SHORTEST_PAUSE_SECONDS = 0.2
_LONGEST_PAUSE_SECONDS = 1.0
_LONGEST_NOTIFIED_PAUSE_SECONDS = 5.0


class Watch:
    def __init__(
        self,
        lease: Lease,
        kill: bool,
        report: Callable[[str], None],
        reaches_containers: bool = False,
    ) -> None:
        self._lease = lease
        self._reaches_containers = reaches_containers
        self._host = host = lease.host
        self._kill = kill
        self._report = report
        self._drivers = {"/dev/kfd", os.path.realpath(host.sysroot / "dev/kfd")}
        self._notices = _notify_of_opens(sorted(self._drivers))
        self._pause_seconds = _SHORTEST_PAUSE_SECONDS
        self._reported: set[psutil.Process] = set()
        self._uncharged: set[psutil.Process] = set()
        # Another PID namespace's /proc would show strangers under our numbers.
        self._can_see = os.path.realpath("/proc/self") == f"/proc/{os.getpid()}"
        if kill and not self._can_see:
            report("cannot watch for escapes, because this PID namespace has no /proc of its own")

    def scan(self) -> Pace:
        started = time.process_time()
        self._lease.tend()
        if self._notices is not None:
            with contextlib.suppress(BlockingIOError):
                os.read(self._notices, 1 << 16)
        # Nothing that goes wrong here may end the supervision.
        with contextlib.suppress(psutil.Error, OSError, VgpuError):
            if self._can_see:
                self._examine_all(psutil.Process().children(recursive=True))
        cost_seconds = time.process_time() - started
        longest = _LONGEST_PAUSE_SECONDS if self._notices is None else _LONGEST_NOTIFIED_PAUSE_SECONDS
        self._pause_seconds = min(1.5 * self._pause_seconds, longest)
        soonest_seconds = cost_seconds / _BUSY_LOAD
        if self._uncharged:
            return Pace(soonest_seconds, max(_SHORTEST_PAUSE_SECONDS, soonest_seconds))
        return Pace(soonest_seconds, max(self._pause_seconds, cost_seconds / _IDLE_LOAD))

    def _examine_all(self, descendants: Sequence[psutil.Process]) -> None:
        usage, namespace = self._lease.usage(), os.stat("/proc/self/ns/pid").st_ino
        slots = usage.processes if usage else ()
        charged = {slot.pid for slot in slots if slot.pid_namespace_inode == namespace}
        # KFD's figures go by the host's PIDs, and a slot's by its own namespace.
        can_compare = usage is not None and namespace == _INITIAL_PID_NAMESPACE and len(charged) == len(slots)
        suspects, self._uncharged = self._uncharged, set()
        self._reported.intersection_update(descendants)
        for process in descendants:
            if process.pid in charged or process in self._reported:
                continue
            # A process may end, or be another user's, at any point.
            with contextlib.suppress(psutil.Error, OSError):
                if not self._reaches_containers and starts_container(process.cmdline()):
                    # A client that forks would be reported twice.
                    if process.parent() not in self._reported:
                        how = "starts a container, which the slice does not reach"
                        self._escaped(process, how, kill=False)
                elif not self._has_driver_open(process.pid):
                    continue
                elif self._lacks_shim(process.pid) and self._has_driver_open(process.pid):
                    why = "in a container" if _has_own_mounts(process.pid) else "as after env -i"
                    self._escaped(process, f"opened the GPU without the shim, {why}", self._kill)
                elif can_compare and self._holds_vram(process.pid):
                    # A forked child has the driver open and no slot too, but it holds no memory.
                    self._uncharged.add(process)
                    if process in suspects:
                        self._escaped(process, "holds GPU memory that the shim did not see", self._kill)

    def _escaped(self, process: psutil.Process, how: str, kill: bool) -> None:
        self._reported.add(process)
        who = f"process {process.pid} ({process.name()})"
        outcome = "it is not limited"
        if kill:
            with contextlib.suppress(psutil.Error):
                process.kill()
                outcome = "killed it"
        self._report(f"{who} escaped slice {self._lease.record.name!r}: it {how}; {outcome}")

    def _has_driver_open(self, pid: int) -> bool:
        # psutil's open_files leaves out devices.
        for name in os.listdir(f"/proc/{pid}/fd"):
            with contextlib.suppress(FileNotFoundError):
                if os.readlink(f"/proc/{pid}/fd/{name}") in self._drivers:
                    return True
        return False

    def _lacks_shim(self, pid: int) -> bool:
        """The shim maps its slice's grant, before the loader maps libc."""
        maps = Path(f"/proc/{pid}/maps").read_bytes()
        is_starting = b"[vdso]" not in maps or (
            b"/ld-" in maps and b"/libc" not in maps and b"musl" not in maps
        )
        inode, name = str(self._lease.grant_inode[1]).encode(), f"/{GRANT_NAME}".encode()
        return not is_starting and not any(
            name in line and line.split()[4] == inode for line in maps.splitlines()
        )

    def _holds_vram(self, pid: int) -> bool:
        figures = (self._host.usage_root() / f"sys/class/kfd/kfd/proc/{pid}").glob("vram_*")
        return any(path.read_bytes().strip() not in (b"", b"0") for path in figures)


def _has_own_mounts(pid: int) -> bool:
    return not os.path.samefile(f"/proc/{pid}/ns/mnt", "/proc/self/ns/mnt")


def _notify_of_opens(paths: Sequence[str]) -> int | None:
    """An inotify descriptor that raises SIGIO when anyone opens the driver, so we can sleep till then."""
    from vgpu.base import inotify

    try:
        notices = inotify.Inotify()
    except OSError:
        return None
    watches = []
    for path in paths:
        with contextlib.suppress(OSError):
            watches.append(notices.watch(path, inotify.OPEN))
    if not watches:
        notices.close()
        return None
    fcntl.fcntl(notices.descriptor, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(notices.descriptor, fcntl.F_SETFL, os.O_NONBLOCK | os.O_ASYNC)
    return notices.descriptor
