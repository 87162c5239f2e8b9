"""The createRuntime hook of a CDI spec: with CDI, vgpu's only chance to read the image.

It refuses a program that cannot load the shim, and a spec whose GPUs have changed.
It adds the image's own entries to /etc/ld.so.preload.
The runtime has made the container's mounts by now, and has not yet changed its root.
Specs on disk name this module's `main`, and run it with only the standard library and this package.
"""

from __future__ import annotations

import contextlib
import ctypes
import json
import os
import stat
import sys
from pathlib import Path
from typing import BinaryIO

from vgpu.base.text import plain
from vgpu.containers import layout, selinux
from vgpu.errors import VgpuError
from vgpu.hardware.sysfs import node_fingerprints
from vgpu.preflight.command import MOST_PRELOAD_BYTES, check_program, variable

_ALLOW_VARIABLE = "VGPU_ALLOW_UNENFORCED"
_CLONE_NEWNS = 0x20000
_MS_RDONLY, _MS_REMOUNT, _MS_BIND = 1, 32, 4096
_MNT_DETACH = 2  # crun still has its mounts open
_libc = ctypes.CDLL(None, use_errno=True)


def main() -> None:
    state = json.load(sys.stdin)
    with open(os.path.join(state["bundle"], "config.json"), "rb") as file:
        configuration = json.load(file)
    process = configuration["process"]
    variables = process.get("env") or []
    # A runtime discards the output of a hook that succeeds, so write to the container's stderr too.
    outputs = [sys.stderr.fileno()]
    with contextlib.suppress(OSError):
        flags = os.O_WRONLY | os.O_APPEND | os.O_NONBLOCK | os.O_NOCTTY
        outputs.append(os.open(f"/proc/{state['pid']}/fd/2", flags))
    # Even an unenforced container is refused: no shim would keep it off another slice's partition.
    if len(sys.argv) > 1 and (changed := _changed_gpus(*sys.argv[1:])):
        _say(outputs, changed)
        sys.exit(1)
    try:
        if process.get("selinuxLabel"):
            # A relabel of the disk may have undone the labels, and an older vgpu set none.
            sources = {mount["destination"]: mount.get("source") for mount in configuration["mounts"]}
            selinux.share_with_containers(Path(sources[layout.LIBRARIES]), Path(sources[layout.SLICE]))
        _enter_container(state["pid"], os.path.join(state["bundle"], configuration["root"]["path"]))
        check_program(process["args"], variables, process["cwd"], _open_file)
        return
    except VgpuError as error:
        problem = error.problem
    except OSError as error:
        problem = f"cannot read the container's files: {error}"
    is_allowed = (variable(variables, _ALLOW_VARIABLE) or "").lower() in ("1", "true", "yes", "on")
    outcome = "; running it unenforced" if is_allowed else f" (-e {_ALLOW_VARIABLE}=1 runs it with no limit)"
    _say(outputs, problem + outcome)
    sys.exit(0 if is_allowed else 1)


def _changed_gpus(name: str, sysroot: str, *fingerprints: str) -> str | None:
    """The arguments are those of `cdi.gpu_check`. Older specs have none."""
    if set(fingerprints) <= set(node_fingerprints(Path(sysroot)).values()):
        return None
    return (
        f"a GPU of slice {name!r} has gone, or changed its partition mode or render node"
        f" (run vgpu container-args {name})"
    )


def _say(outputs: list[int], text: str) -> None:
    for output in outputs:
        with contextlib.suppress(OSError):
            os.write(output, f"vgpu: {plain(text)}\n".encode())


def _enter_container(pid: int, root: str) -> None:
    """Changes root into the container, so that the image's links cannot lead to the host's files."""
    # In the host's mount namespace our mount does not cover this path, so it is the image's own file.
    has_own_list = False
    with contextlib.suppress(OSError):
        has_own_list = os.lstat(root + layout.PRELOAD_LIST).st_size > 0
    with open(f"/proc/{pid}/ns/mnt", "rb") as namespace:
        # From here on an import would run the image's code.
        sys.meta_path.clear()
        _check(_libc.setns(namespace.fileno(), _CLONE_NEWNS))
    os.chroot(root)
    os.chdir("/")
    if has_own_list:
        _merge_preloads()


def _merge_preloads() -> None:
    target = os.fsencode(os.path.realpath(layout.PRELOAD_LIST))
    _check(_libc.umount2(target, _MNT_DETACH))
    image_list = b""
    if (file := _open_file(layout.PRELOAD_LIST)) is not None:
        with file:
            image_list = file.read(MOST_PRELOAD_BYTES)
    # The root may be read-only, so the new list is written to a file system of its own.
    scratch = layout.SLICE.encode()
    _mount(b"tmpfs", scratch, b"tmpfs", 0)
    with open(scratch + b"/list", "wb") as merged:
        os.fchmod(merged.fileno(), 0o644)
        merged.write(layout.preload_list(image_list))
    # Without SELinux this may fail, and is not needed.
    with contextlib.suppress(OSError):
        selinux.label(Path(layout.SLICE, "list"))
    _mount(scratch + b"/list", target, None, _MS_BIND)
    _mount(None, target, None, _MS_BIND | _MS_REMOUNT | _MS_RDONLY)
    _check(_libc.umount2(scratch, _MNT_DETACH))


def _open_file(path: str) -> BinaryIO | None:
    with contextlib.suppress(OSError, ValueError):
        if stat.S_ISREG(os.stat(path).st_mode):
            return open(path, "rb")
    return None


def _mount(source: bytes | None, target: bytes, kind: bytes | None, flags: int) -> None:
    _check(_libc.mount(source, target, kind, ctypes.c_ulong(flags), None))


def _check(result: int) -> None:
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
