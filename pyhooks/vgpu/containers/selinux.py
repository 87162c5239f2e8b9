"""Labels the files that containers mount, so that SELinux lets them load the shim.

The policy gives a confined container the GPU, but no host file with a default label. The loader only warns
of an audit library that it cannot open, so the container would run with no limit. Engines relabel a mount
only when asked, which the device plugin API cannot do.
"""

from __future__ import annotations

import contextlib
import os
from pathlib import Path
from typing import Literal

from vgpu.errors import VgpuError

ATTRIBUTE = "security.selinux"
# What `podman run -v SOURCE:TARGET:z` sets. With no category after s0, every container may use the file.
SHARED_LABEL = "system_u:object_r:container_file_t:s0"
FIX = "install container-selinux, and keep vgpu's state on a local file system, not NFS"


def mode() -> Literal["off", "permissive", "enforcing"]:
    # A kernel that has SELinux and no policy calls every process "kernel".
    if "selinuxfs" not in _read("/proc/filesystems") or _read("/proc/self/attr/current") == "kernel":
        return "off"
    # The device plugin's own container may not have this file, and must then assume the worse.
    return "permissive" if _read("/sys/fs/selinux/enforce") == "0" else "enforcing"


def share_with_containers(*folders: Path) -> None:
    """Labels the folders and their entries. Also while permissive, since that can change at any time."""
    if (current := mode()) == "off":
        return
    for path in (path for folder in folders for path in (folder, *folder.iterdir())):
        try:
            label(path)
        except FileNotFoundError:
            continue  # another command's temporary file
        except OSError as error:
            if current == "enforcing":
                raise VgpuError(
                    f"SELinux would keep containers from the shim: cannot label {path}: {error.strerror}",
                    FIX,
                ) from error


def label(path: Path) -> None:
    # A file system that is mounted with context= refuses every change, but may have the label already.
    with contextlib.suppress(OSError):
        if os.getxattr(path, ATTRIBUTE, follow_symlinks=False).rstrip(b"\0").decode() == SHARED_LABEL:
            return
    os.setxattr(path, ATTRIBUTE, f"{SHARED_LABEL}\0".encode(), follow_symlinks=False)


def _read(path: str) -> str:
    try:
        return os.fsdecode(Path(path).read_bytes()).strip("\0\n")
    except OSError:
        return ""
