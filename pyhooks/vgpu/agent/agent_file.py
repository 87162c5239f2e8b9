"""The agent's file in the registry. Its lock keeps a second agent out, and its time shows that it runs."""

from __future__ import annotations

import contextlib
import fcntl
import os

from vgpu.agent.host import serves_everyone
from vgpu.base import files
from vgpu.base.users import owner_name
from vgpu.errors import VgpuError
from vgpu.registry import agents
from vgpu.registry.locations import State, state_errors


class AgentFile:
    def __init__(self, state: State) -> None:
        self._state = state
        self._path = agents.agent_file(state.registry, os.geteuid())
        self._file: int | None = None

    def take(self) -> bool:
        """False if another agent serves these slices."""
        if self.is_outranked():
            return False
        with state_errors(self._state.registry), files.closing(self._state.open_registry()) as folder:
            file = self._open(folder)
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                os.close(file)
                return False
        self._file = file
        return True

    def touch(self) -> bool:
        """False if root's agent has taken over, or the file has been removed."""
        if self._file is None or self.is_outranked() or not self._is_in_place():
            return False
        os.utime(self._file)
        return True

    def release(self) -> None:
        if self._file is not None:
            with files.closing(self._file), contextlib.suppress(OSError):
                if self._is_in_place():
                    os.unlink(self._path)
            self._file = None

    def is_outranked(self) -> bool:
        """Root's agent serves every slice, so a user's gives way to it."""
        return not serves_everyone() and agents.has_agent(self._state.registry, 0)

    def _is_in_place(self) -> bool:
        with files.unless_absent():
            return self._file is not None and os.path.samestat(os.fstat(self._file), os.lstat(self._path))
        return False

    def _open(self, folder: int) -> int:
        """Only its owner may open it, or anyone could hold the lock."""
        with files.unless_absent(or_denied=True):
            return files.open_file(self._path.name, folder, uid=os.geteuid())
        with files.unless_absent():
            if (uid := os.lstat(self._path).st_uid) != os.geteuid() and not serves_everyone():
                raise VgpuError(f"{self._path} belongs to {owner_name(uid)}", "ask root to remove it")
            if uid != os.geteuid() or not self._path.is_file():
                files.clear_name(self._path)
        return os.open(self._path.name, os.O_RDONLY | os.O_CREAT | os.O_NOFOLLOW, 0o600, dir_fd=folder)
