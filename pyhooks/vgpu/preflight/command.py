"""Finds a command as a shell would, and tells whether the shim can reach it.

The loader fails open: where it cannot or will not load an auditor, the program runs unlimited.
"""

from __future__ import annotations

import errno
import io
import os
import stat
from collections.abc import Callable, Iterator, Mapping, Sequence

from vgpu.errors import VgpuError
from vgpu.preflight.elf import Elf, read_elf
from vgpu.preflight.launchers import launched_command, script_starts_container, starts_container

TYPE_CHECKING = False  # vgpu-run must not import typing, nor a container's hook vgpu_shim
if TYPE_CHECKING:
    from typing import BinaryIO

MOST_PRELOAD_BYTES = 64 * 1024

_MOST_STEPS = 10
_DEFAULT_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
# These are usually static, and only start the real command.
_INITS = frozenset({"podman-init", "docker-init", "catatonit", "tini", "tini-static", "dumb-init"})
# The kernel's own bound on a #! line.
_SCRIPT_LINE_BYTES = 256


class CommandError(VgpuError):
    """The command cannot be started. `status` is what a shell would exit with."""

    def __init__(self, problem: str, status: int, hint: str | None = None) -> None:
        super().__init__(problem, hint)
        self.status = status

    @classmethod
    def from_errno(cls, name: str, number: int) -> CommandError:
        """For a file that exists, and that the kernel would not execute."""
        if number == errno.ENOENT:
            hint = "check its #! line, also for a Windows line ending"
            return cls(f"cannot run {name}: its interpreter is missing", 127, hint)
        return cls(f"cannot run {name}: {os.strerror(number)}", 126)


class UnenforceableError(VgpuError):
    """The command would run with no limit."""


def find_command(name: str, environment: Mapping[str, str], folder: str = "") -> str:
    """The path to execute. A relative one is taken from `folder`."""
    places = [""] if "/" in name else os.get_exec_path(environment)
    forbidden = None
    for place in places if name else []:
        path = os.path.join(folder, place, name)
        if os.path.isfile(path) and os.access(path, os.X_OK):
            return path
        if os.path.isfile(path) or ("/" in name and os.path.exists(path)):
            forbidden = forbidden or path
    if forbidden is None:
        raise CommandError(f"{name}: command not found", 127, _shell_syntax_hint(name))
    if os.path.isdir(forbidden):
        raise CommandError(f"cannot run {forbidden}: it is a directory", 126)
    raise CommandError(f"cannot run {forbidden}: Permission denied", 126, "make it executable with chmod +x")


def _shell_syntax_hint(name: str) -> str | None:
    if "=" in name and name.partition("=")[0].isidentifier():
        return "set a variable in front of vgpu-run, or with env"
    return "give the command as separate words, or to sh -c" if " " in name else None


def check_command(path: str, argv: Sequence[str], environment: Mapping[str, str]) -> None:
    """Raises UnenforceableError if the shim would not be loaded into this command of the host."""
    known_paths = [path]

    def open_program(name: str) -> tuple[str, BinaryIO] | None:
        try:
            found = known_paths.pop() if known_paths else find_command(name, environment)
            return found, open(found, "rb")
        except CommandError:
            return None  # the kernel, or env, reports it
        except OSError:
            return found, io.BytesIO()  # executable but not readable

    subject, was_script = "", False
    for program, words, elf, is_script in _programs(argv, open_program):
        subject = f"{subject} (run by {words[0]})" if was_script else f"{subject} {words[0]}".lstrip()
        if starts_container(words) or script_starts_container(words):
            raise UnenforceableError(
                f"cannot limit {subject}: it starts a container, which the slice does not reach",
                _container_hint(words),
            )
        if not is_script and (reason := _privilege(program) or (elf and _loader_problem(elf, program))):
            raise UnenforceableError(f"cannot limit {subject}: {reason}")
        was_script = is_script


def _container_hint(words: Sequence[str]) -> str:
    text = " ".join(words)
    if "enroot" in text:
        return "run vgpu-run inside the container, or use Apptainer"
    if "apptainer" in text or "singularity" in text:
        return "put vgpu-run right before apptainer exec, run or shell, with an image and no instance"
    if "compose" in text:
        return "see vgpu container-args --compose"
    return "write vgpu-run -- podman run or docker run, or see vgpu container-args"


def check_program(
    argv: Sequence[str], variables: Sequence[str], folder: str, open_file: Callable[[str], BinaryIO | None]
) -> None:
    """The same for a container. `open_file` opens a regular file of the container, if there is one."""
    search_path = (variable(variables, "PATH") or _DEFAULT_PATH).split(":")

    def open_program(name: str) -> tuple[str, BinaryIO] | None:
        paths = (os.path.join("/", folder, place, name) for place in ([""] if "/" in name else search_path))
        return next(((path, file) for path in paths if (file := open_file(path)) is not None), None)

    for program, _, elf, _ in _programs(argv, open_program, skips_inits=True):
        if elf is not None and (reason := _loader_problem(elf, program)):
            raise UnenforceableError(f"cannot limit the container's {program}: {reason}", "use a glibc image")


def variable(variables: Sequence[str], name: str) -> str | None:
    """From NAME=VALUE words, of which the last counts."""
    values = (word.partition("=")[2] for word in reversed(variables) if word.startswith(f"{name}="))
    return next(values, None)


def _programs(
    argv: Sequence[str], open_program: Callable[[str], tuple[str, BinaryIO] | None], skips_inits: bool = False
) -> Iterator[tuple[str, Sequence[str], Elf | None, bool]]:
    """Each program that a command goes through, by #! lines and launchers: path, argv, ELF, is a script."""
    for _ in range(_MOST_STEPS):
        while skips_inits and argv and (os.path.basename(argv[0]) in _INITS or argv[0] == "/dev/init"):
            argv = argv[argv.index("--") + 1 :] if "--" in argv else [w for w in argv[1:] if w[:1] != "-"]
        if not argv or (opened := open_program(argv[0])) is None:
            return
        path, file = opened
        with file:
            interpreter, elf = _script_line(file), read_elf(file)
        yield path, argv, elf, bool(interpreter)
        argv = [*interpreter, path, *argv[1:]] if interpreter else launched_command(argv)


def _script_line(file: BinaryIO) -> list[str]:
    first_line = file.readline(_SCRIPT_LINE_BYTES)
    return os.fsdecode(first_line[2:].partition(b"\0")[0]).split() if first_line.startswith(b"#!") else []


def _loader_problem(elf: Elf, path: str) -> str | None:
    # glibc's loader, run as a command, has no interpreter and honours LD_AUDIT.
    loader = os.path.basename(elf.interpreter or os.path.realpath(path))
    if not elf.is_x86_64:
        return "it is not an x86-64 program, so it cannot load the shim"
    if "musl" in loader or (elf.interpreter is None and "musl" in os.path.basename(path)):
        return "it uses musl, whose loader ignores LD_AUDIT"
    if elf.interpreter is None and not elf.truncated and not loader.startswith(("ld-linux", "ld-2.")):
        return "it is statically linked, so it cannot load the shim"
    return None


def _privilege(path: str) -> str | None:
    mode = os.stat(path).st_mode
    if mode & stat.S_ISUID:
        return "it is setuid, so the loader ignores LD_AUDIT"
    if mode & stat.S_ISGID and mode & stat.S_IXGRP:
        return "it is setgid, so the loader ignores LD_AUDIT"
    try:
        os.getxattr(path, "security.capability")
    except OSError:
        return None
    return "it has file capabilities, so the loader ignores LD_AUDIT"
