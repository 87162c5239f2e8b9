"""Where a machine's state lives."""

import contextlib
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from vgpu.base import files as folders
from vgpu.errors import VgpuError
from vgpu_shim import ShimError

ADMIN_REGISTRY = Path("/run/vgpu")
FALLBACK_REGISTRY = Path("/dev/shm/vgpu")
ADMIN_STORE = Path("/var/lib/vgpu")

# glibc silently skips an LD_AUDIT entry of 255 bytes or more.
_LONGEST_AUDIT_PATH = 254


class StateError(VgpuError):
    def __init__(self, folder: Path, reason: str | None) -> None:
        super().__init__(
            f"cannot use the state folder {folder}: {reason}", "fix it, or set VGPU_STATE_DIR to another"
        )


class State(NamedTuple):
    registry: Path
    """The live slices."""
    stores: tuple[Path, ...]
    """Standing slices, kept across reboots. All are read, and the first that allows it is written."""
    is_moved: bool

    @property
    def simulations(self) -> Path:
        """Holds simulated machines. They are a user's own, unless VGPU_STATE_DIR names a place to share."""
        return self.registry / ("simulated" if self.is_moved else f"simulated-{os.geteuid()}")

    def of_simulated(self, machine_name: str) -> "State":
        registry = self.simulations / f"{machine_name}.slices"
        return State(registry, (self.stores[-1] / f"simulated-{machine_name}",), self.is_moved)

    def prepare_simulations(self) -> None:
        with state_errors(self.registry):
            os.close(self.open_registry())
            folders.ensure_folder(self.simulations, folders.SHARED_MODE if self.is_moved else 0o755)
            with folders.closing(folders.open_folder(self.simulations)) as folder:
                found = os.fstat(folder)
        if found.st_uid != os.geteuid() and not self.is_moved:
            raise StateError(self.simulations, "it belongs to another user")

    def open_registry(self) -> int:
        """Makes the folder if need be."""
        folders.ensure_folder(self.registry, folders.SHARED_MODE)
        folder = folders.open_folder(self.registry)
        if self.registry == FALLBACK_REGISTRY and os.geteuid() == 0 and os.fstat(folder).st_uid != 0:
            # Its owner could swap root's slice folder for one whose link names other code.
            with contextlib.suppress(OSError):
                os.fchown(folder, 0, 0)
                os.fchmod(folder, folders.SHARED_MODE)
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
                folders.ensure_folder(store.parent, folders.SHARED_MODE)
            folders.ensure_folder(store, folders.SHARED_MODE if self.is_moved else 0o755)
        return store


def find_state(environ: Mapping[str, str]) -> State:
    if moved := environ.get("VGPU_STATE_DIR"):
        folder = Path(os.path.realpath(moved))
        return State(folder, (folder / "standing",), is_moved=True)
    home_state = environ.get("XDG_STATE_HOME", "")
    if not os.path.isabs(home_state):
        home_state = os.path.expanduser("~/.local/state")
    registry = ADMIN_REGISTRY if os.path.isdir(ADMIN_REGISTRY) else FALLBACK_REGISTRY
    return State(registry, (ADMIN_STORE, Path(home_state, "vgpu")), is_moved=False)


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
        reason = "it is a symbolic link" if os.path.islink(folder) else error.strerror
        raise StateError(folder, reason) from error
    except ShimError as error:
        raise VgpuError(error.problem, error.hint) from error
