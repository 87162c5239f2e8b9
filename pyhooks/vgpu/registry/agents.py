"""Which agents are at work. Each keeps touching a file in the registry, so a stopped one does not count."""

import os
import time
from pathlib import Path

from vgpu.base import files
from vgpu_shim.grant import LOAN_SECONDS


def agent_file(registry: Path, agent_uid: int) -> Path:
    return registry / f"agent.{agent_uid}"


def agent_seen_at_ns(registry: Path, uid: int) -> int | None:
    """The last sign of life of an agent that serves this user's slices: root's, or the user's own."""
    for agent_uid in dict.fromkeys((0, uid)):
        with files.unless_absent(or_denied=True):
            found = os.lstat(agent_file(registry, agent_uid))
            if found.st_uid == agent_uid and abs(time.time() - found.st_mtime) < LOAN_SECONDS:
                return found.st_mtime_ns
    return None


def has_agent(registry: Path, uid: int) -> bool:
    return agent_seen_at_ns(registry, uid) is not None


def can_change(registry: Path, uid: int) -> bool:
    """Whether a slice of this user can be changed for the caller: by the caller, or by root's agent."""
    return os.geteuid() in (0, uid) or has_agent(registry, 0)
