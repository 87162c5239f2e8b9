"""Where a machine's state lives."""

from __future__ import annotations

import contextlib
import errno
import os
from collections.abc import Iterator, Mapping
from pathlib import Path

from vgpu.base import files
from vgpu.errors import VgpuError
from vgpu_shim import ShimError
from vgpu_shim.tuples import NamedTuple

ADMIN_REGISTRY = Path("/run/vgpu")
FALLBACK_REGISTRY = Path("/dev/shm/vgpu")
ADMIN_STORE = Path("/var/lib/vgpu")
SETUP_FOLDER = Path("/usr/local/lib/vgpu")
LOGIN_SHIM = SETUP_FOLDER / "vgpu-login.so"

# glibc silently skips an LD_AUDIT entry of 255 bytes or more.
_LONGEST_AUDIT_PATH = 254


class StateError(VgpuError):
    def __init__(
        self, folder: Path, reason: str | None, fix: str = "fix it, or set VGPU_STATE_DIR to another"
    ) -> None:
        super().__init__(f"cannot use the state folder {folder}: {reason}", fix)


class LockedError(VgpuError):
    """Another process kept the lock for longer than the caller would wait."""


class State(NamedTuple):
    registry: Path
    """The live slices."""
    stores: tuple[Path, ...]
    """Standing slices, kept across reboots. All are read, and the first that allows it is written."""
    is_moved: bool
    data_folder: Path
    """For copies of the shim, where the other folders are mounted noexec."""

    @property
    def simulations(self) -> Path:
        """Holds simulated machines. They are a user's own, unless VGPU_STATE_DIR names a place to share."""
        return self.registry / ("simulated" if self.is_moved else f"simulated-{os.geteuid()}")

    def of_simulated(self, machine_name: str) -> State:
        registry = self.simulations / f"{machine_name}.slices"
        return self._replace(registry=registry, stores=(self.stores[-1] / f"simulated-{machine_name}",))

    def prepare_simulations(self) -> None:
        with state_errors(self.registry):
            os.close(self.open_registry())
            files.ensure_folder(self.simulations, files.SHARED_MODE if self.is_moved else 0o755)
            with files.closing(files.open_folder(self.simulations)) as folder:
                found = os.fstat(folder)
        if found.st_uid != os.geteuid() and not self.is_moved:
            raise StateError(self.simulations, "it belongs to another user")

    def open_registry(self) -> int:
        """Makes the folder if need be."""
        files.ensure_folder(self.registry, files.SHARED_MODE)
        folder = files.open_folder(self.registry)
        if self.registry == FALLBACK_REGISTRY and os.geteuid() == 0 and os.fstat(folder).st_uid != 0:
            # Its owner could swap root's slice folder for one whose link names other code.
            with contextlib.suppress(OSError):
                os.fchown(folder, 0, 0)
                os.fchmod(folder, files.SHARED_MODE)
        return folder

    def writable_store(self) -> Path:
        """Makes the folder if need be."""
        for store in self.stores[:-1]:
            if os.geteuid() == 0 or os.access(store, os.W_OK):
                break
        else:
            store = self.stores[-1]
        with state_errors(store):
            if self.is_moved:
                files.ensure_folder(store.parent, files.SHARED_MODE)
            files.ensure_folder(store, files.SHARED_MODE if self.is_moved else 0o755)
        return store


def find_state(environ: Mapping[str, str]) -> State:
    data_folder = files.xdg_folder(environ, "XDG_DATA_HOME", ".local/share")
    if moved := environ.get("VGPU_STATE_DIR"):
        folder = Path(os.path.realpath(moved))
        return State(folder, (folder / "standing",), is_moved=True, data_folder=data_folder)
    home_store = files.xdg_folder(environ, "XDG_STATE_HOME", ".local/state")
    registry = ADMIN_REGISTRY if os.path.isdir(ADMIN_REGISTRY) else FALLBACK_REGISTRY
    return State(registry, (ADMIN_STORE, home_store), is_moved=False, data_folder=data_folder)


def check_audit_path(registry: Path, link: Path) -> None:
    """The loader would skip such a path, and run the command with no limit."""
    if ":" in str(link) or "$" in str(link):
        raise StateError(registry, "LD_AUDIT cannot name a path with ':' or '$'")
    if len(os.fsencode(link)) > _LONGEST_AUDIT_PATH:
        raise StateError(registry, "its path, with the slice's name, is too long for LD_AUDIT")


@contextlib.contextmanager
def state_errors(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno == errno.EMFILE:
            raise StateError(folder, error.strerror, "close some files, or raise ulimit -n") from error
        reason = "it is a symbolic link" if os.path.islink(folder) else error.strerror
        raise StateError(folder, reason) from error
    except ShimError as error:
        raise VgpuError(error.problem, error.hint) from error
