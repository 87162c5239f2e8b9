"""A slice as a Container Device Interface spec."""

from __future__ import annotations

import contextlib
import json
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from vgpu.base import files
from vgpu.base.users import user_name
from vgpu.containers.edits import Edits, Mount
from vgpu.containers.install import HOOK_NAME
from vgpu.errors import VgpuError
from vgpu.hardware.sysfs import node_fingerprints
from vgpu.registry.record import Record
from vgpu.slices.environment import HIP_VISIBLE

KIND = "amd.com/vgpu"
SYSTEM_FOLDER = Path("/etc/cdi")

# The newest version that podman 4 reads. It cannot add groups, so the device nodes get mode 0666.
VERSION = "0.5.0"
_NODE_MODE = 0o666
_MAX_SPEC_BYTES = 1 << 20
_HOOK_TIMEOUT_SECONDS = 60


def _make_spec(
    name: str, edits: Edits, libraries: Path, hook_arguments: Sequence[str] = ()
) -> dict[str, Any]:
    # The hook may run as root in any working folder, so -I and -S keep Python from importing other code.
    package_parent = str(Path(__file__).parents[2])
    start = f"import sys; sys.path.append({package_parent!r}); import vgpu.containers.hook as h; h.main()"
    hook = {
        "path": str(libraries / HOOK_NAME),
        "args": [sys.executable, "-I", "-S", "-c", start, *hook_arguments],
    }
    if os.geteuid() != 0:
        # A rootless runtime ignores a device's hostPath, so the simulator's stand-ins become mounts.
        stand_ins = [node for node in edits.devices if node.host_path != node.container_path]
        edits = edits._replace(
            mounts=[*edits.mounts, *(Mount(*node, read_only=False) for node in stand_ins)],
            devices=[node for node in edits.devices if node not in stand_ins],
        )
    hooks = [{"hookName": "createRuntime", **hook, "timeout": _HOOK_TIMEOUT_SECONDS}]
    device = {"name": name, "containerEdits": {**encode_edits(edits), "hooks": hooks}}
    return {"cdiVersion": VERSION, "kind": KIND, "devices": [device]}


def encode_edits(edits: Edits) -> dict[str, Any]:
    """As a spec's `containerEdits`."""
    # A spec's variables override the user's -e. The shim drops this prefix where the user set none.
    variables = dict(edits.variables)
    if HIP_VISIBLE in variables:
        variables[f"VGPU_UNLESS_SET_{HIP_VISIBLE}"] = variables.pop(HIP_VISIBLE)
    return {
        "env": [f"{variable}={value}" for variable, value in variables.items()],
        "deviceNodes": [
            {"path": device.container_path, "hostPath": device.host_path, "fileMode": _NODE_MODE}
            for device in edits.devices
        ],
        "mounts": [
            {
                "hostPath": mount.host_path,
                "containerPath": mount.container_path,
                "options": ["bind", "ro" if mount.read_only else "rw"],
            }
            for mount in edits.mounts
        ],
    }


def gpu_check(sysroot: Path, record: Record) -> list[str]:
    """The arguments with which the hook refuses a container once the render nodes lead to other GPUs."""
    fingerprints = node_fingerprints(sysroot)
    return [record.name, str(sysroot), *(fingerprints.get(one.gpu.node, "") for one in record.allocations)]


def write_spec(
    folder: Path, name: str, edits: Edits, libraries: Path, hook_arguments: Sequence[str] = ()
) -> None:
    if not name[-1].isalnum():
        raise VgpuError(f"{name!r} cannot name a CDI device", "end it with a letter or digit")
    content = json.dumps(_make_spec(name, edits, libraries, hook_arguments), indent=2).encode() + b"\n"
    try:
        files.ensure_folder(folder, 0o755)
        with files.closing(files.open_folder(folder)) as opened:
            with contextlib.suppress(FileNotFoundError):
                if (uid := os.lstat(_file_name(name), dir_fd=opened).st_uid) != os.geteuid():
                    problem = f"{folder} has the CDI spec of {user_name(uid)}'s slice {name!r}"
                    raise VgpuError(problem, "choose another name or folder")
            files.replace_file(_file_name(name), opened, content, uid=os.geteuid())
    except OSError as error:
        raise VgpuError(
            f"cannot write a CDI spec in {folder}: {error.strerror}", "choose another folder"
        ) from error


def remove_spec(folder: Path, name: str, slice_id: str, uid: int) -> None:
    """A user's record names the folder and root may be the caller, so check the file's owner and slice."""
    with contextlib.suppress(OSError), files.closing(files.open_folder(folder)) as opened:
        flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
        with files.closing(os.open(_file_name(name), flags, dir_fd=opened)) as spec:
            if os.fstat(spec).st_uid == uid and os.fsencode(slice_id) in os.read(spec, _MAX_SPEC_BYTES):
                os.unlink(_file_name(name), dir_fd=opened)


def _file_name(name: str) -> str:
    return f"vgpu-{name}.json"
