"""The files, links and folders that a prepared machine has."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Iterator
from pathlib import Path

import vgpu_shim
from vgpu.base import files
from vgpu.placement.admin_file import ADMIN_FILE
from vgpu.registry import logins
from vgpu.registry.locations import ADMIN_REGISTRY, ADMIN_STORE, LOGIN_SHIM, SETUP_FOLDER
from vgpu.setup.entrances import PAM_VARIABLES
from vgpu.setup.items import File, Folder, Item, Link, read_if_there

SHIM = SETUP_FOLDER / "libvgpu.so"
CODE_CHECKSUM = SETUP_FOLDER / "code.sha256"
"""It changes at an upgrade, which tells setup to restart the services."""
UNITS = ("vgpu-agent.service", "vgpud.service")
UNIT_FOLDER = Path("/etc/systemd/system")
LOGIN_PATHS = (logins.SWITCH, PAM_VARIABLES.path, LOGIN_SHIM)

_HERE = Path(__file__).parent
_COMMAND_FOLDER = Path("/usr/local/bin")


def machine_items(scripts: Path) -> Iterator[Item]:
    yield Folder(ADMIN_REGISTRY, files.SHARED_MODE)
    yield Folder(ADMIN_STORE, files.SHARED_MODE)
    yield File(Path("/etc/tmpfiles.d/vgpu.conf"), (_HERE / "vgpu.tmpfiles.conf").read_bytes())
    yield File(SHIM, vgpu_shim.shim_path().read_bytes())
    yield File(CODE_CHECKSUM, _code_checksum())
    yield File(Path(ADMIN_FILE), (_HERE / "admin.toml").read_bytes())
    for command in ("vgpu", "vgpu-run"):
        if (_COMMAND_FOLDER / command).resolve() != (scripts / command).resolve():
            yield Link(_COMMAND_FOLDER / command, str(scripts / command))
    for unit in UNITS:
        text = (_HERE / unit).read_text().replace(f"ExecStart={_COMMAND_FOLDER}/", f"ExecStart={scripts}/")
        yield File(UNIT_FOLDER / unit, text.encode())
        # What `systemctl enable` does, which needs no running systemd.
        yield Link(UNIT_FOLDER / "multi-user.target.wants" / unit, str(UNIT_FOLDER / unit))


def login_items() -> Iterator[Item]:
    yield Link(LOGIN_SHIM, SHIM.name)
    yield PAM_VARIABLES
    yield Link(logins.SWITCH, str(_first_ordinary_uid()))


def is_admins_to_edit(path: Path) -> bool:
    """The rest must be as vgpu needs it."""
    return not path.is_relative_to(SETUP_FOLDER) and path not in (ADMIN_REGISTRY, ADMIN_STORE)


def has_this_installation() -> bool:
    shim = vgpu_shim.shim_path()
    return read_if_there(SHIM) == read_if_there(shim) and read_if_there(CODE_CHECKSUM) == _code_checksum()


def _code_checksum() -> bytes:
    code = b"".join(path.read_bytes() for path in sorted(_HERE.parent.rglob("*.py")))
    return f"{hashlib.sha256(code).hexdigest()}\n".encode()


def _first_ordinary_uid() -> int:
    found = re.search(rb"(?m)^\s*UID_MIN\s+(\d+)", read_if_there(Path("/etc/login.defs")))
    return int(found[1]) if found else logins.USUAL_FIRST_UID
