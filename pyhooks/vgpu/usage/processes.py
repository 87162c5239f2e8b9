"""Names the processes of a snapshot."""

from __future__ import annotations

import contextlib

import psutil

from vgpu.base.users import owner_name
from vgpu.hardware import pids
from vgpu.registry import logins
from vgpu.usage import untrusted


def describe(pid: int | None) -> tuple[str | None, str | None]:
    """A process's name and user. It may have ended, or be hidden from us."""
    if pid:
        with contextlib.suppress(psutil.Error, OSError, OverflowError):
            process = psutil.Process(pid)
            return untrusted.text(process.name()), owner_name(process.uids().effective)
    return None, None


def should_be_limited(pid: int) -> bool:
    """Whether `vgpu setup --all-users` is on, and covers the process's user."""
    status = pids.read_status(pid) if logins.is_on() else None
    return status is not None and logins.is_limited(status.uid)
