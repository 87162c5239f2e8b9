"""Finds a command as a shell would, and tells whether the shim can reach it.

The loader fails open: where it cannot or will not load an auditor, the program runs unlimited.
"""

from __future__ import annotations

import errno
import os
import stat
from collections.abc import Mapping, Sequence
from typing import BinaryIO

from vgpu.errors import VgpuError
from vgpu.preflight.elf import Elf, read_elf

# The kernel's own bounds on #! lines.
_SCRIPT_DEPTH = 5
_SCRIPT_LINE_BYTES = 256

_CONTAINER_CLIENTS = frozenset(
    {"docker", "docker-compose", "podman", "podman-compose", "podman-remote", "nerdctl", "ctr", "crictl"}
    | {"kubectl", "lxc", "incus"}
)
_CONTAINER_VERBS = frozenset(
    {"run", "create", "start", "restart", "exec", "up", "play", "apply", "launch", "runlabel"}
)
# For each launcher: its options that take a value, and how many operands come before the command.
_LAUNCHERS = {
    "env": ("-u --unset -C --chdir -a --argv0", 0),
    "nice": ("-n --adjustment", 0),
    "nohup": ("", 0),
    "setsid": ("", 0),
    "stdbuf": ("-i -o -e --input --output --error", 0),
    "time": ("-f -o --format --output", 0),
    "timeout": ("-k -s --kill-after --signal", 1),
    "taskset": ("", 1),
    "ionice": ("-c -n --class --classdata", 0),
    "numactl": ("-C -N -i -m -p --physcpubind --cpunodebind --interleave --membind --preferred", 0),
}
_SHELLS = frozenset({"sh", "bash", "dash", "ksh", "zsh"})
_SHELL_SEPARATORS = ";&|()\n"
_SHELL_PREFIXES = frozenset(
    {"!", "{", "command", "do", "elif", "else", "exec", "if", "then", "until", "while"}
)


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


def starts_container(argv: Sequence[str]) -> bool:
    """Whether this is a client that has an engine start the real workload, out of our reach."""
    return (
        bool(argv)
        and os.path.basename(argv[0]) in _CONTAINER_CLIENTS
        and not _CONTAINER_VERBS.isdisjoint(argv[1:])
    )


def _script_starts_container(script: str) -> bool:
    """`docker run -d` may be over before the watch has looked."""
    is_suspect = any(name in script for name in _CONTAINER_CLIENTS)
    return is_suspect and any(map(starts_container, _shell_commands(script)))


def check_command(path: str, argv: Sequence[str], environment: Mapping[str, str]) -> None:
    """Raise UnenforceableError if the shim would not be loaded, following #! lines and launchers."""
    subject = argv[0]
    for _ in range(2 * _SCRIPT_DEPTH):
        if starts_container(argv) or _script_starts_container(_shell_script(argv)):
            raise UnenforceableError(
                f"cannot limit {subject}: it starts a container, which the slice does not reach",
                "write vgpu-run -- podman run or docker run, or see vgpu container-args",
            )
        interpreter = _check_file(path, subject)
        argv = [*interpreter, path, *argv[1:]] if interpreter else launched_command(argv)
        if not argv:
            return
        try:
            path = find_command(argv[0], environment)
        except CommandError:
            return  # the kernel, or env, reports it
        subject = f"{subject} (run by {argv[0]})" if interpreter else f"{subject} {argv[0]}"


def _check_file(path: str, subject: str) -> list[str]:
    """Returns the words of the file's #! line, if it has one."""
    try:
        with open(path, "rb") as file:
            if interpreter := script_line(file):
                return interpreter
            elf = read_elf(file)
    except OSError:
        elf = None  # executable but not readable
    if reason := _privilege(path) or (elf and loader_problem(elf, path)):
        raise UnenforceableError(f"cannot limit {subject}: {reason}")
    return []


def script_line(file: BinaryIO) -> list[str]:
    first_line = file.readline(_SCRIPT_LINE_BYTES)
    return os.fsdecode(first_line[2:].partition(b"\0")[0]).split() if first_line.startswith(b"#!") else []


def loader_problem(elf: Elf, path: str) -> str | None:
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


def launched_command(argv: Sequence[str]) -> Sequence[str]:
    """The command that a launcher would run; empty for any other program."""
    name, rest = os.path.basename(argv[0]), list(argv[1:])
    if name not in _LAUNCHERS:
        return []
    with_value, operands = _LAUNCHERS[name]
    while rest and (rest[0].startswith("-") or (name == "env" and "=" in rest[0])):
        word = rest.pop(0)
        if word in with_value.split():
            del rest[:1]
        elif name == "env" and word in ("-S", "--split-string") and rest:
            rest[:1] = rest[0].split()
    return rest[operands:]


def _shell_script(argv: Sequence[str]) -> str:
    """The text of `sh -c TEXT`; empty for any other command."""
    if os.path.basename(argv[0]) in _SHELLS:
        for position, option in enumerate(argv[1:-1], start=1):
            if option[1:].isalpha() and option.startswith("-") and "c" in option:
                return argv[position + 1]
            if not option.startswith("-") and not argv[position - 1].endswith("o"):  # as in -o pipefail
                break
    return ""


def _shell_commands(script: str) -> list[Sequence[str]]:
    """The commands that a script spells out, past their launchers. What it computes cannot be known."""
    import shlex

    lexer = shlex.shlex(script.replace("\\\n", ""), posix=True, punctuation_chars=_SHELL_SEPARATORS)
    lexer.whitespace, lexer.whitespace_split, lexer.commenters = " \t", True, ""
    spelt: list[list[str]] = [[]]
    try:
        for word in lexer:
            if word and not word.strip(_SHELL_SEPARATORS):
                spelt.append([])
            elif spelt[-1] or not (word in _SHELL_PREFIXES or "=" in word):
                spelt[-1].append(word)
    except ValueError:
        return []  # the shell reports an open quote
    return [_innermost(words) for words in spelt if words]


def _innermost(argv: Sequence[str]) -> Sequence[str]:
    while inner := launched_command(argv):
        argv = inner
    return argv
