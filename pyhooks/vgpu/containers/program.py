"""Whether a container's first program loads the shim, however its files are reached."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from typing import BinaryIO

from vgpu.preflight.command import UnenforceableError, launched_command, loader_problem, script_line
from vgpu.preflight.elf import read_elf

MOST_PRELOAD_BYTES = 64 * 1024

_DEFAULT_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_MOST_STEPS = 10
# These are usually static, and only start the real command.
_INITS = frozenset({"podman-init", "docker-init", "catatonit", "tini", "tini-static", "dumb-init"})


def variable(variables: Sequence[str], name: str) -> str | None:
    """From NAME=VALUE words, of which the last counts."""
    values = (word.partition("=")[2] for word in reversed(variables) if word.startswith(f"{name}="))
    return next(values, None)


def check_program(
    argv: Sequence[str], variables: Sequence[str], folder: str, open_file: Callable[[str], BinaryIO | None]
) -> None:
    """Raises UnenforceableError. `open_file` opens a regular file of the container, if there is one."""
    search_path = (variable(variables, "PATH") or _DEFAULT_PATH).split(":")
    for _ in range(_MOST_STEPS):
        if not argv:
            return
        if os.path.basename(argv[0]) in _INITS or argv[0] == "/dev/init":
            argv = argv[argv.index("--") + 1 :] if "--" in argv else [w for w in argv[1:] if w[:1] != "-"]
            continue
        places = [""] if "/" in argv[0] else search_path
        for path in (os.path.join("/", folder, place, argv[0]) for place in places):
            if (file := open_file(path)) is not None:
                break
        else:
            return  # the engine reports it
        with file:
            interpreter, elf = script_line(file), read_elf(file)
        if elf is not None and (reason := loader_problem(elf, path)):
            raise UnenforceableError(f"cannot limit the container's {path}: {reason}", "use a glibc image")
        argv = [*interpreter, path, *argv[1:]] if interpreter else launched_command(argv)
