"""Reads an Apptainer image, whatever its format, through a shell that runs in it for a moment."""

from __future__ import annotations

import contextlib
import os
import re
import shlex
import socket
import struct
import subprocess
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import BinaryIO, NamedTuple

import vgpu_shim
from vgpu.containers import layout
from vgpu.preflight.command import MOST_PRELOAD_BYTES, UnenforceableError, check_program

# It opens each path that it is sent as descriptor 3, so the image's links are followed inside the image.
_SCRIPT = """while IFS= read -r path
do if [ -f "$path" ] && [ -r "$path" ]; then exec 3<"$path"; echo vgpu-open; else echo vgpu-none; fi
done"""
_ANSWERS = (b"vgpu-open\n", b"vgpu-none\n")
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_RUNSCRIPT = "/.singularity.d/runscript"
_WRITABLE_HINT = (
    f"for --writable, first make the folder {layout.LIBRARIES} and the file {layout.PRELOAD_LIST}"
)
_MOST_SCRIPT_BYTES = 64 * 1024


class Image(NamedTuple):
    environment: Mapping[str, str]
    """What the container's command would get without a slice."""
    preloads: bytes = b""
    problem: UnenforceableError | None = None
    takes_mounts: bool = True


class _Shell:
    def __init__(self, channel: socket.socket) -> None:
        self._channel = channel
        self.folder = Path()
        """Its folder in /proc. The kernel gives the sender's PID, in our namespace, with each answer."""

    def open(self, path: str) -> BinaryIO | None:
        if "\n" in path:
            return None
        self._channel.sendall(os.fsencode(path) + b"\n")
        # The image's start-up scripts may have printed something first.
        answer = b""
        while not answer.endswith(_ANSWERS):
            data, credentials, _, _ = self._channel.recvmsg(4096, socket.CMSG_SPACE(12))
            if not data:
                raise ConnectionResetError("its shell ended")
            answer = answer[-16:] + data
            self.folder = Path(f"/proc/{struct.unpack_from('i', credentials[0][2])[0]}")
        return open(self.folder / "fd/3", "rb") if answer.endswith(_ANSWERS[0]) else None

    def read(self, path: str, most_bytes: int) -> bytes:
        with self.open(path) or contextlib.nullcontext() as file:
            return file.read(most_bytes) if file else b""


def examine_image(
    trial: Callable[[list[str]], list[str]],
    name: str,
    verb: str,
    arguments: Sequence[str],
    environ: Mapping[str, str],
) -> Image:
    """`trial` makes the command line that runs a program in the container, with the shim's folder mounted."""
    ours, theirs = socket.socketpair()
    ours.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)
    with tempfile.TemporaryFile() as log:
        with theirs:
            # A URL may be pulled, which takes long and shows its progress.
            errors = None if "://" in name else log
            words, channel = trial(["/bin/sh", "-c", _SCRIPT]), theirs.fileno()
            process = subprocess.Popen(words, env=environ, stdin=channel, stdout=channel, stderr=errors)
        try:
            with process, ours:
                return _examine(_Shell(ours), verb, arguments)
        except OSError as error:
            log.seek(0)
            lines = _COLOUR.sub("", log.read().decode(errors="replace")).strip().splitlines()
            reason = " ".join(lines[-1].split()) if lines else error.strerror or error
            hint = _WRITABLE_HINT if f"destination {layout.LIBRARIES} " in str(reason) else None
            problem = UnenforceableError(f"cannot read the image {name}: {reason}", hint)
            return Image({}, problem=problem, takes_mounts=False)


def _examine(shell: _Shell, verb: str, arguments: Sequence[str]) -> Image:
    preloads = shell.read(layout.PRELOAD_LIST, MOST_PRELOAD_BYTES)
    variables = os.fsdecode((shell.folder / "environ").read_bytes()).split("\0")
    image = Image(dict(pair.split("=", 1) for pair in variables if "=" in pair), preloads)
    if not shell.read(f"{layout.LIBRARIES}/{vgpu_shim.LINK_NAME}", 1):
        hint = "it needs 'user bind control' and an overlay or underlay in apptainer.conf"
        problem = UnenforceableError("cannot mount the shim in the container", hint)
        return image._replace(problem=problem, takes_mounts=False)
    try:
        folder = os.readlink(shell.folder / "cwd")
        check_program(_first_program(shell, verb, arguments), variables, folder, shell.open)
    except UnenforceableError as error:
        return image._replace(problem=error)
    return image


def _first_program(shell: _Shell, verb: str, arguments: Sequence[str]) -> Sequence[str]:
    if verb == "exec":
        return arguments
    if verb == "shell":
        return ["/bin/bash" if shell.read("/bin/bash", 1) else "/bin/sh"]
    if verb == "test":
        return ["/.singularity.d/test"]
    script = os.fsdecode(shell.read(_RUNSCRIPT, _MOST_SCRIPT_BYTES))
    # The runscript of an image from Docker has a line such as OCI_CMD='"python" "serve.py"'.
    given = dict(re.findall(r"^OCI_(ENTRYPOINT|CMD)='(.*)'$", script, re.M))
    with contextlib.suppress(KeyError, ValueError):
        return [*shlex.split(given["ENTRYPOINT"]), *(arguments or shlex.split(given["CMD"]))]
    return [_RUNSCRIPT if script else "/bin/sh"]
