"""Names the processes of a snapshot."""

from __future__ import annotations

import contextlib

import psutil

from vgpu.base.users import owner_name
from vgpu.usage import untrusted


def describe(pid: int | None) -> tuple[str | None, str | None]:
    """A process's name and user. It may have ended, or be hidden from us."""
    if pid:
        with contextlib.suppress(psutil.Error, OSError, OverflowError):
            process = psutil.Process(pid)
            return untrusted.text(process.name()), owner_name(process.uids().effective)
    return None, None
