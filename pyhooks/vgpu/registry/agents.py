"""Which agents are at work. Each keeps touching a file in the registry, so a stopped one does not count."""

import contextlib
import os
import stat
import time
from pathlib import Path

from vgpu.base import files
from vgpu_shim.grant import LOAN_SECONDS


def agent_file(registry: Path, agent_uid: int) -> Path:
    return registry / f"agent.{agent_uid}"


def agent_seen_at_ns(registry: Path, uid: int) -> int | None:
    """The last sign of life of an agent that serves this user's slices: root's, or the user's own."""
    for agent_uid in dict.fromkeys((0, uid)):
        if (seen_at_ns := _seen_at_ns(registry, agent_uid)) is not None:
            return seen_at_ns
    return None


def _seen_at_ns(registry: Path, agent_uid: int) -> int | None:
    with files.unless_absent(or_denied=True):
        found = os.lstat(agent_file(registry, agent_uid))
        if found.st_uid == agent_uid and abs(time.time() - found.st_mtime) < LOAN_SECONDS:
            return found.st_mtime_ns
    return None


def running_agents(registry: Path) -> list[int]:
    """The uids that they run as."""
    return [uid for uid in _uids_in(registry, "agent") if _seen_at_ns(registry, uid) is not None]


def note_recall(registry: Path) -> None:
    """Adds a byte to a file, since the slice may be gone before any scrape. A failure costs the count."""
    flags = os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_NOFOLLOW | os.O_NONBLOCK
    with (
        contextlib.suppress(OSError),
        files.closing(os.open(registry / f"recalls.{os.geteuid()}", flags, 0o600)) as file,
    ):
        # With a second link it could be any file of ours, put here by someone else.
        if os.fstat(file).st_nlink == 1:
            os.write(file, b".")


def count_recalls(registry: Path) -> int:
    count = 0
    for uid in _uids_in(registry, "recalls"):
        with files.unless_absent(or_denied=True):
            found = os.lstat(registry / f"recalls.{uid}")
            count += found.st_size if found.st_uid == uid and stat.S_ISREG(found.st_mode) else 0
    return count


def _uids_in(registry: Path, kind: str) -> list[int]:
    """Of the files that are named KIND.UID."""
    with files.unless_absent():
        names = (name.partition(".") for name in os.listdir(registry))
        return sorted({int(uid) for start, _, uid in names if start == kind and uid.isdecimal()})
    return []


def has_agent(registry: Path, uid: int) -> bool:
    return agent_seen_at_ns(registry, uid) is not None


def can_change(registry: Path, uid: int) -> bool:
    """Whether a slice of this user can be changed for the caller: by the caller, or by root's agent."""
    return os.geteuid() in (0, uid) or has_agent(registry, 0)
