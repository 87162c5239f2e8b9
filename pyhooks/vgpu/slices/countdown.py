"""Warns of a slice's time limit or idle timeout, and says when to end it.

Its supervisors, the Python API and the agent each keep a countdown, so that any one of them is enough.
"""

from __future__ import annotations

import contextlib
import math
import os
import time
from collections.abc import Callable
from typing import NamedTuple

import psutil

from vgpu.base import files
from vgpu.base.text import plain
from vgpu.base.units import format_duration
from vgpu.errors import VgpuError
from vgpu.hardware.pids import PidMap
from vgpu.hardware.readings import KfdProcesses
from vgpu.registry import record
from vgpu.registry.entry import Entry
from vgpu.registry.record import Record
from vgpu.slices.ending import end_processes
from vgpu.slices.host import Host
from vgpu_shim import ProcessUsage, ShimError, changes

# The warning comes this long before the end, or a quarter of a short limit.
_WARNING_SECONDS = 300.0
# A resize may set or shorten a limit.
_RECHECK_SECONDS = 5.0


class Due(NamedTuple):
    at: float
    reason: str
    limit_seconds: float

    @property
    def warning_seconds(self) -> float:
        return min(_WARNING_SECONDS, self.limit_seconds / 4)


class Countdown:
    def __init__(self, host: Host, warn: Callable[[str], None]) -> None:
        self._host = host
        self._warn = warn
        self._pids = PidMap()
        self._active_at = time.time() - time.clock_gettime(time.CLOCK_BOOTTIME)  # a boot clears the ledger
        self._warned_at: dict[Due, float] = {}
        self.check_at = math.inf
        """By the wall clock. Check sooner too, since a resize may change the limits."""

    def check(self, entry: Entry) -> str | None:
        """The reason, if the slice must end now. That is never before a warning has had its time."""
        now, self.check_at = time.time(), math.inf
        dues = self._dues(entry, entry.record) if entry.record else []
        self._warned_at = {due: at for due, at in self._warned_at.items() if due in dues}
        for due in dues:
            if due not in self._warned_at and now >= due.at - due.warning_seconds:
                self._warned_at[due] = now
                self._warn(_warning(entry.name, due))
            if due not in self._warned_at:
                self.check_at = min(self.check_at, due.at - due.warning_seconds)
            elif now >= (end_at := self._warned_at[due] + due.warning_seconds):
                return due.reason
            else:
                self.check_at = min(self.check_at, end_at)
        return None

    def tell_owner(self, entry: Entry, text: str) -> None:
        """Gives the latest warning to the slice's GPU programs and its owner's terminals."""
        due, warned_at = next(reversed(self._warned_at.items()))
        with contextlib.suppress(OSError, VgpuError, ShimError), self._host.open_grant(entry.id) as grant:
            changes.warn_of_end(grant, warned_at + due.warning_seconds, due.reason == record.IDLE_TIMEOUT)
        for terminal in (self._host.sysroot / "dev/pts").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                if terminal.stat().st_uid != entry.uid:
                    continue
                with files.closing(os.open(terminal, os.O_WRONLY | os.O_NOCTTY | os.O_NONBLOCK)) as opened:
                    if os.isatty(opened):
                        os.write(opened, f"\r\nvgpu: warning: {plain(text)}\r\n".encode())

    def _dues(self, entry: Entry, content: Record) -> list[Due]:
        dues = []
        if content.time_limit_seconds:
            dues.append(Due(content.expires_at, record.TIME_LIMIT, content.time_limit_seconds))
        if timeout_seconds := content.idle_timeout_seconds:
            self._active_at = max(self._active_at, content.created_at, self._last_activity(entry))
            dues.append(Due(self._active_at + timeout_seconds, record.IDLE_TIMEOUT, timeout_seconds))
        return dues

    def _last_activity(self, entry: Entry) -> float:
        now, usage = time.time(), self._host.registry.usage(entry.id)
        if usage is None:
            return now if entry.is_held else 0
        with contextlib.closing(KfdProcesses(self._host.usage_root())) as kfd:
            self._pids.start_snapshot(kfd.inodes)
            if any(self._may_work_unseen(process, kfd) for process in usage.processes):
                return now
        times_ns = [gpu.activity.active_at_ns for gpu in usage.gpus.values() if gpu.activity]
        times_ns += [process.joined_at_ns for process in usage.processes]
        return min(now, max(times_ns, default=0) / 1e9)

    def _may_work_unseen(self, process: ProcessUsage, kfd: KfdProcesses) -> bool:
        """Ticks miss one long kernel. A process with no ticks counts as busy unless it is stopped."""
        pids = self._pids.candidates(process.pid_namespace_inode, process.pid)
        if any(kfd.occupied_cus(pid, gpu_id) for pid in pids for gpu_id in process.gpus):
            return True
        if all(use.tick and use.tick.is_fresh for use in process.gpus.values()):
            return False
        with contextlib.suppress(psutil.Error, OverflowError, ValueError):
            return {psutil.Process(pid).status() for pid in pids} != {psutil.STATUS_STOPPED}
        return True


class TimeKeeper:
    """Ends the slice when its countdown says so."""

    def __init__(self, host: Host, slice_id: str, warn: Callable[[str], None] | None) -> None:
        """`warn` is None in a process whose stderr nobody reads."""
        self._host = host
        self._slice_id = slice_id
        self._countdown = Countdown(host, warn or self._tell_owner)
        self.was_first = False
        """It has ended the slice, and no other supervisor or agent had just begun to."""

    @property
    def check_at(self) -> float:
        """When the next warning or the end is due, by the wall clock. Infinity with no limit."""
        return self._countdown.check_at

    def keep(self) -> float | None:
        """The seconds until the next call, or None if the slice has ended. It blocks while it ends it."""
        entry = self._host.registry.entry(self._slice_id)
        if entry is None or entry.grant_inode is None:
            return None
        if (reason := self._countdown.check(entry)) is not None:
            self.was_first = end_processes(self._host, entry, reason).is_first
            return None
        return max(0.01, min(self._countdown.check_at - time.time(), _RECHECK_SECONDS))

    def _tell_owner(self, text: str) -> None:
        if entry := self._host.registry.entry(self._slice_id):
            self._countdown.tell_owner(entry, text)


def _warning(name: str, due: Due) -> str:
    limit, left = format_duration(due.limit_seconds), format_duration(max(due.warning_seconds, 1))
    if due.reason == record.TIME_LIMIT:
        return f"slice {name!r} ends in {left}, at its time limit of {limit} (vgpu resize --time extends it)"
    return f"slice {name!r} ends in {left} unless it uses the GPU: its idle timeout is {limit}"
