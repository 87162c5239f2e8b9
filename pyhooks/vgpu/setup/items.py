"""The kinds of thing that setup puts on a machine.

Each can be read as a short *state*, or None if it is absent. Setup records the states that it has made,
so it can tell its own work from an admin's.
"""

from __future__ import annotations

import hashlib
import os
import re
import stat
from pathlib import Path
from typing import NamedTuple

from vgpu.base import files

_DECORATION = re.compile(rb"""^\s*export\s|#.*|[\s"']""")


class File(NamedTuple):
    path: Path
    content: bytes

    @property
    def state(self) -> str:
        return _state_of_content(self.content)

    @property
    def action(self) -> str:
        return f"write {self.path}"

    def make(self) -> None:
        write_file(self.path, self.content)


class Link(NamedTuple):
    path: Path
    target: str

    @property
    def state(self) -> str:
        return f"link {self.target}"

    @property
    def action(self) -> str:
        return f"link {self.path} to {self.target}"

    def make(self) -> None:
        with files.closing(files.open_folder(self.path.parent.resolve())) as folder:
            files.replace_link(self.path.name, folder, self.target)


class Folder(NamedTuple):
    path: Path
    mode: int = 0o755

    @property
    def state(self) -> str:
        return f"folder {self.mode:o}"

    @property
    def action(self) -> str:
        return f"make the folder {self.path}, with mode {self.mode:o}"

    def make(self) -> None:
        self.path.mkdir(0o700, exist_ok=True)
        self.path.chmod(self.mode)


Item = File | Link | Folder


class Line(NamedTuple):
    """In another program's file. It has no comment beside it: scripts split /etc/environment into words."""

    path: Path
    text: str

    def is_there(self) -> bool:
        return self.text.encode() in read_if_there(self.path).splitlines()

    def is_there_in_any_form(self) -> bool:
        return any(map(self._is_form, read_if_there(self.path).splitlines()))

    def add(self) -> None:
        """It goes first, so that the rest stays byte for byte, with or without a last newline."""
        write_file(self.path, f"{self.text}\n".encode() + self.rest())

    def rest(self) -> bytes:
        """The file without this line. Unlike the readers, it raises if it is denied the file."""
        lines = self.path.read_bytes().splitlines(keepends=True) if self.path.exists() else []
        return b"".join(line for line in lines if not self._is_form(line))

    def _is_form(self, line: bytes) -> bool:
        """An admin may have quoted it, aligned it, exported it or added a comment."""
        return _DECORATION.sub(b"", line) == _DECORATION.sub(b"", self.text.encode())


def read_if_there(path: Path) -> bytes:
    with files.unless_absent(or_denied=True):
        return path.read_bytes()
    return b""


def read_state(path: Path) -> str | None:
    with files.unless_absent():
        status = path.lstat()
        if stat.S_ISLNK(status.st_mode):
            return Link(path, os.readlink(path)).state
        if stat.S_ISDIR(status.st_mode):
            return Folder(path, stat.S_IMODE(status.st_mode)).state
        return _state_of_content(path.read_bytes()) if stat.S_ISREG(status.st_mode) else "other"
    return None


def folder_mode(state: str | None) -> int | None:
    """None unless it is a folder's state."""
    return int(state.split()[1], 8) if state and state.startswith("folder ") else None


def write_file(path: Path, content: bytes) -> None:
    """By a rename: a login or a loader must never find half of a file. One that exists keeps its rights."""
    path = path.resolve()
    old = path.stat() if path.exists() else None
    with files.closing(files.open_folder(path.parent)) as folder:
        files.replace_file(path.name, folder, content, durable=True, uid=0)
    if old:
        os.chown(path, old.st_uid, old.st_gid)
        path.chmod(stat.S_IMODE(old.st_mode))


def _state_of_content(content: bytes) -> str:
    return f"file {hashlib.sha256(content).hexdigest()}"
