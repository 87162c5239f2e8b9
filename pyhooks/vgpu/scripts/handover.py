"""Turns a script's process into the supervisor of its slice. cli/script_supervisor.py is the other half."""

from __future__ import annotations

import contextlib
import fcntl
import os
import pickle
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple, NoReturn

import vgpu
import vgpu_shim
from vgpu.base import files
from vgpu.errors import VgpuError
from vgpu.registry.entry import Entry
from vgpu.slices.host import Host
from vgpu.slices.lease import Lease

# The script's folders come after Python's own, so that no file of the user's hides a module of ours.
_START = """import sys
sys.path = [*filter(None, sys.path), *sys.argv[2:]]
from vgpu.cli.script_supervisor import main
sys.exit(main(int(sys.argv[1])))"""
_FIRST_FREE_DESCRIPTOR = 3


class Handover(NamedTuple):
    """What the supervisor is told."""

    slice_id: str
    host_environment: dict[str, str]
    """With which it finds the machine and the registry."""
    command: list[str]
    environment: dict[str, str]
    folder: str
    grant: int = -1
    """A descriptor that holds the slice until the supervisor has a lease."""


def become_supervisor(lease: Lease, handover: Handover, own_environment: dict[str, str]) -> NoReturn:
    """An exec, and not a call, so that the threads, files and memory of the first run are gone."""
    packages = [str(Path(package.__path__[0]).parent) for package in (vgpu, vgpu_shim)]
    folders = [os.path.join(handover.folder, folder) for folder in (*packages, *sys.path) if folder]
    # Python's variables are meant for the script, but this Python may need its home to start.
    environment = {
        name: value
        for name, value in own_environment.items()
        if not name.startswith("PYTHON") or name in ("PYTHONHOME", "PYTHONDONTWRITEBYTECODE")
    }
    for stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
        with contextlib.suppress(AttributeError, OSError, ValueError):
            stream.flush()  # type: ignore[union-attr]  # a closed one is None
    with (
        open(lease.link.with_name(vgpu_shim.GRANT_NAME), "rb") as grant_file,
        files.closing(_inheritable_copy(grant_file.fileno())) as grant,
        tempfile.TemporaryFile() as file,
        files.closing(_inheritable_copy(file.fileno())) as descriptor,
    ):
        vgpu_shim.hold(grant)
        pickle.dump(handover._replace(grant=grant), file)
        file.flush()
        file.seek(0)
        # -S, since a sitecustomize may start threads, and those would take the supervisor's signals.
        python = [sys.executable, "-S", f"-Xutf8={sys.flags.utf8_mode}", "-c", _START]
        os.execve(sys.executable, [*python, str(descriptor), *folders], environment)


def read_handover(descriptor: int) -> Handover:
    with open(descriptor, "rb") as file:
        handover: Handover = pickle.load(file)
    return handover


def lease_of(host: Host, slice_id: str) -> Lease:
    """For a slice that this process holds already."""
    with host.transaction() as change:
        entry = next((entry for entry in change.live if entry.id == slice_id), Entry(slice_id, 0, None))
        if entry.record is None:
            raise VgpuError(
                f"the record of slice {entry.name!r} is damaged or gone", "start the script again"
            )
        return Lease(host, change, slice_id, entry.record, [])


def _inheritable_copy(descriptor: int) -> int:
    """Never with the number of a standard stream, which may be closed."""
    return fcntl.fcntl(descriptor, fcntl.F_DUPFD, _FIRST_FREE_DESCRIPTOR)
