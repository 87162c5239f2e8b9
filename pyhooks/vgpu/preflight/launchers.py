"""Reads command lines that start other commands: env and its kin, sh -c, and container clients."""

from __future__ import annotations

import os
from collections.abc import Sequence

APPTAINERS = frozenset({"apptainer", "singularity"})

_CONTAINER_CLIENTS = frozenset(
    {"docker", "docker-compose", "podman", "podman-compose", "podman-remote", "nerdctl", "ctr", "crictl"}
    | {"kubectl", "lxc", "incus", "enroot", *APPTAINERS}
)
_CONTAINER_VERBS = frozenset(
    {"run", "create", "start", "restart", "exec", "up", "play", "apply", "launch", "runlabel"}
)
_FURTHER_VERBS = {"apptainer": ("shell", "test"), "singularity": ("shell", "test"), "enroot": ("batch",)}
# These need no verb: an image's #! line, and what Apptainer and enroot turn into.
_CONTAINER_STARTERS = ("run-singularity", "enroot-nsenter", "enroot-switchroot")
_CONTAINER_TITLES = ("Apptainer runtime parent", "Singularity runtime parent")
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


def starts_container(argv: Sequence[str]) -> bool:
    """Whether this is a client that has an engine start the real workload, out of our reach."""
    # A process list shows a script, such as enroot, behind its shell.
    words = argv[1:] if argv and os.path.basename(argv[0]) in _SHELLS else argv
    if not words:
        return False
    name = os.path.basename(words[0])
    if name in _CONTAINER_STARTERS or " ".join(words[:3]).startswith(_CONTAINER_TITLES):
        return True
    verbs = _CONTAINER_VERBS.union(_FURTHER_VERBS.get(name, ()))
    return name in _CONTAINER_CLIENTS and not verbs.isdisjoint(words[1:])


def may_be_apptainer(argv: Sequence[str]) -> bool:
    """A quick test, which spares other commands the import of the full one."""
    name = os.path.basename(innermost(argv)[0])
    return name in APPTAINERS or name.endswith(".sif")


def script_starts_container(argv: Sequence[str]) -> bool:
    """For `sh -c TEXT`. A `docker run -d` in there may be over before the first scan for escapes."""
    script = _shell_script(argv)
    is_suspect = any(name in script for name in _CONTAINER_CLIENTS)
    return is_suspect and any(map(starts_container, _shell_commands(script)))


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
    return [innermost(words) for words in spelt if words]


def innermost(argv: Sequence[str]) -> Sequence[str]:
    """The command past all its launchers."""
    while inner := launched_command(argv):
        argv = inner
    return argv
