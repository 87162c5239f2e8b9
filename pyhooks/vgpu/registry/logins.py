"""The files of `vgpu setup --all-users`. csrc/audit/grant/login.c has the same paths and rules.

The folder holds the agent's socket, and a link for each user who has a login slice, named after the uid.
"""

from __future__ import annotations

import os
from pathlib import Path

from vgpu.base import files
from vgpu.registry.locations import ADMIN_REGISTRY, SETUP_FOLDER

SWITCH = SETUP_FOLDER / "all-users"
"""A link whose target is the first uid of an ordinary user. Without it, the login's shim limits nobody."""
FOLDER = ADMIN_REGISTRY / "logins"
SOCKET = FOLDER / "agent"
USUAL_FIRST_UID = 1000

_NOBODY_UID = 65534


def is_on() -> bool:
    return os.path.lexists(SWITCH)


def is_limited(uid: int) -> bool:
    first_uid = USUAL_FIRST_UID
    with files.unless_absent(or_denied=True):
        if (target := os.readlink(SWITCH)).isdecimal():
            first_uid = int(target)
    return is_on() and uid >= max(first_uid, 1) and uid != _NOBODY_UID


def open_folder() -> int:
    """For root. Any user may have put something else there first."""
    with files.unless_absent():
        if FOLDER.is_symlink() or FOLDER.lstat().st_uid != 0:
            files.clear_name(FOLDER)
    files.ensure_folder(FOLDER, 0o755)
    return files.open_folder(FOLDER)


def slice_ids(folder: int) -> dict[int, str]:
    """By uid. Some may have ended."""
    names = (name for name in os.listdir(folder) if name.isdecimal())
    return {int(name): Path(os.readlink(name, dir_fd=folder)).name for name in names}


def path_of(slice_id: str) -> str:
    """As the shim wants it, in a link or an answer."""
    return f"{ADMIN_REGISTRY / slice_id}/"
