"""Preparing a machine, and taking that back. Each step is announced, and in a dry run that is all."""

from __future__ import annotations

import os
import re
import subprocess
from collections.abc import Callable
from pathlib import Path

import psutil

import vgpu_shim
from vgpu.base import files
from vgpu.base.units import format_count
from vgpu.errors import VgpuError
from vgpu.hardware.pids import read_proc, read_status
from vgpu.placement.admin_file import ADMIN_FILE
from vgpu.preflight.shim import check_shim
from vgpu.registry import agents, logins
from vgpu.registry.entry import Entry
from vgpu.registry.locations import (
    ADMIN_REGISTRY,
    ADMIN_STORE,
    FALLBACK_REGISTRY,
    LOGIN_SHIM,
    SETUP_FOLDER,
    State,
)
from vgpu.registry.store import Registry
from vgpu.setup import entrances, installation, items, layout
from vgpu.setup.entrances import ENVIRONMENT
from vgpu.setup.items import Folder, Item, Line
from vgpu.setup.journal import Journal
from vgpu.setup.layout import CODE_CHECKSUM, SHIM, UNIT_FOLDER, UNITS

_HAS_LINE = "line"  # the state of a file that setup made only to hold its line


class Steps:
    def __init__(self, show: Callable[[str], None], is_dry_run: bool) -> None:
        self.change_count = 0
        self._show = show
        self._is_dry_run = is_dry_run
        self._journal = Journal()
        self._has_stopped_agent = False  # a dry run still finds it running
        self._made: set[Path] = set()
        self._removed: set[Path] = set()

    def set_up(self, all_users: bool) -> None:
        """Logins that are limited stay so, with or without `all_users`."""
        all_users = all_users or logins.is_on()
        scripts = installation.scripts_folder()
        _check_machine(all_users)
        for item in (*layout.machine_items(scripts), *(layout.login_items() if all_users else ())):
            self._make(item)
        self._start_services(scripts)
        if all_users:
            self._add_lines()  # last, when the shim and the agent are there
            for problem, fix in entrances.open_entrances():
                self._show(f"warning: {problem} ({fix})")

    def undo(self, only_all_users: bool) -> None:
        # First, since this lifts the limits and needs no free space.
        if logins.is_on() and self._change(f"remove {logins.SWITCH}"):
            logins.SWITCH.unlink()
        self._removed.add(logins.SWITCH)
        self._journal.forget(logins.SWITCH)
        for line in entrances.added_lines():
            self._remove_line(line)
        self._journal.forget(ENVIRONMENT.path)
        paths = [
            path
            for path in reversed(self._journal.changes)
            if not only_all_users or path in layout.LOGIN_PATHS
        ]
        units = [unit for unit in UNITS if UNIT_FOLDER / unit in paths and self._is_ours(UNIT_FOLDER / unit)]
        if units and _has_systemd():
            self._systemctl("stop", *units)
            self._has_stopped_agent = UNITS[0] in units
        for path in paths:
            self._take_back(path)
        if units and _has_systemd():
            self._systemctl("daemon-reload")
        if not self._is_dry_run:
            self._journal.close()

    def _change(self, action: str) -> bool:
        """Whether to go on and make it."""
        self.change_count += 1
        self._show(f"would {action}" if self._is_dry_run else action)
        return not self._is_dry_run

    def _is_ours(self, path: Path) -> bool:
        return self._journal.has_made(path, items.read_state(path))

    def _make(self, item: Item) -> None:
        present = items.read_state(item.path)
        if present == item.state or item.path in self._made:
            return
        if present and layout.is_admins_to_edit(item.path) and not self._is_ours(item.path):
            self._show(f"keep {item.path}, which is the admin's own")
            return
        if not item.path.parent.exists():
            self._make(Folder(item.path.parent))
        self._made.add(item.path)
        if self._change(item.action):
            self._journal.note(item.path, present, item.state)
            item.make()

    def _start_services(self, scripts: Path) -> None:
        units = [unit for unit in UNITS if (UNIT_FOLDER / unit).resolve() != Path(os.devnull)]  # not masked
        if not _has_systemd():
            if not agents.has_agent(ADMIN_REGISTRY, 0):
                self._show(
                    f"systemd is not running, so start these yourself: {scripts}/vgpu agent, {scripts}/vgpud"
                )
        elif self._made & {SHIM, CODE_CHECKSUM, *(UNIT_FOLDER / unit for unit in UNITS)}:
            self._systemctl("daemon-reload")
            self._systemctl("restart", *units)
        elif subprocess.run(["systemctl", "is-active", "--quiet", UNITS[0]]).returncode:
            self._systemctl("start", *units)

    def _systemctl(self, *words: str) -> None:
        command = ["systemctl", *words]
        if self._change(f"run {' '.join(command)}") and subprocess.run(command).returncode:
            raise VgpuError(f"{' '.join(command)} failed", "see journalctl -u 'vgpu*', and run this again")

    def _add_lines(self) -> None:
        if lines := entrances.missing_lines():
            if not self._is_dry_run:
                check_shim(SHIM)  # if the loader refused it, every program of every login would say so
                if not ENVIRONMENT.path.exists():
                    self._journal.note(ENVIRONMENT.path, None, _HAS_LINE)
            for line in lines:
                if self._change(f"add '{line.text}' to {line.path}"):
                    line.add()
        if ENVIRONMENT in lines and not self._is_dry_run:
            self._show(
                f"new logins are limited, and those that are open are not; set the sizes in {ADMIN_FILE}"
            )

    def _remove_line(self, line: Line) -> None:
        if self._change(f"remove '{line.text}' from {line.path}"):
            if (rest := line.rest()) or not self._journal.has_made(line.path, _HAS_LINE):
                items.write_file(line.path, rest)
            else:
                line.path.unlink()

    def _take_back(self, path: Path) -> None:
        present, mode = items.read_state(path), items.folder_mode(self._journal.changes[path].before)
        if present is None:
            pass
        elif not self._is_ours(path):
            self._show(f"keep {path}, which is the admin's own")
        elif mode is not None:
            if self._change(f"give {path} the mode {mode:o} again"):
                path.chmod(mode)
        elif reason := self._reason_to_keep(path):
            self._show(f"keep {path}: {reason}")
            return  # for a later undo
        else:
            self._removed.add(path)
            if self._change(f"remove {path}"):
                _remove(path)
        self._journal.forget(path)

    def _reason_to_keep(self, path: Path) -> str | None:
        if path in (SHIM, LOGIN_SHIM) and (count := _count_users_of(path)):
            # Without the file, the loader would complain at the start of each of their programs.
            return f"it is still used by {format_count(count, 'program')} (undo again once they have ended)"
        if path == LOGIN_SHIM and os.fsencode(path) in re.sub(rb"#.*", b"", ENVIRONMENT.rest()):
            return f"{ENVIRONMENT.path} still names it (remove it there, and undo again)"
        if path == SHIM and os.path.lexists(LOGIN_SHIM) and LOGIN_SHIM not in self._removed:
            return f"{LOGIN_SHIM.name} leads to it"
        if path == ADMIN_REGISTRY:
            is_in_use = _held_slices(path) or (agents.running_agents(path) and not self._has_stopped_agent)
            return "a slice or an agent is running (undo again once it has ended)" if is_in_use else None
        if path.is_dir() and not path.is_symlink() and set(path.iterdir()) - self._removed:
            return (
                "it has accounting records or standing slices" if path == ADMIN_STORE else "it is not empty"
            )
        return None


def _check_machine(all_users: bool) -> None:
    check_shim(vgpu_shim.shim_path())
    installation.check_owned_by_root(SHIM)
    if not files.allows_execution(next(path for path in SHIM.parents if path.exists())):
        raise VgpuError(f"no library can be loaded from {SETUP_FOLDER}", "mount it without noexec")
    for folder in (ADMIN_REGISTRY, ADMIN_STORE):
        if os.path.lexists(folder) and (folder.is_symlink() or not folder.is_dir() or folder.stat().st_uid):
            raise VgpuError(f"{folder} is not a folder of root's", "move it away, or give it to root")
    if not ADMIN_REGISTRY.exists() and (held := _held_slices(FALLBACK_REGISTRY)):
        raise VgpuError(
            f"slice {held[0].name!r} is running, and its booking in {FALLBACK_REGISTRY} would be lost",
            "run this when vgpu ps shows no running slice",
        )
    if all_users and re.search(rb"(?m)^\s*(export\s+)?LD_AUDIT=", ENVIRONMENT.rest()):
        raise VgpuError(f"{ENVIRONMENT.path} sets LD_AUDIT already", "remove that line")


def _held_slices(folder: Path) -> list[Entry]:
    registry = Registry(State(folder, (), is_moved=False, data_folder=folder), Path("/"), list)
    return [entry for entry in registry.all_entries() if entry.is_held]


def _count_users_of(shim: Path) -> int:
    """A daemon may have overwritten its environment, and a static program maps no shim."""
    # Root's programs, such as this one under sudo, do not pass the shim on.
    pids = [pid for pid in psutil.pids() if (status := read_status(pid)) and status.uid != 0]
    name, mapped_name = os.fsencode(shim), os.fsencode(SHIM)
    return sum(name in read_proc(pid, "environ") or mapped_name in read_proc(pid, "maps") for pid in pids)


def _has_systemd() -> bool:
    return os.path.isdir("/run/systemd/system")


def _remove(path: Path) -> None:
    if path == ADMIN_REGISTRY:
        for name in os.listdir(path):
            files.remove_tree(str(path / name))
    if path.is_dir() and not path.is_symlink():
        path.rmdir()
    else:
        path.unlink()
