"""Print a completion script for vgpu and vgpu-run."""

from __future__ import annotations

import argparse
import contextlib
import itertools
import os
import sys
from collections.abc import Iterable, Sequence

from vgpu.errors import VgpuError

EXAMPLES = """
  eval "$(vgpu completion bash)"     # in ~/.bashrc
  eval "$(vgpu completion zsh)"      # in ~/.zshrc, after compinit
  vgpu completion fish | source      # in ~/.config/fish/config.fish
"""

# The scripts know no flags: they send the words so far, one a line, to `--complete`, which reads the
# real parsers. Where the answer is empty, the shell completes file names.
_SCRIPTS = {
    "bash": """\
_vgpu_complete() {
    mapfile -t COMPREPLY < <(
        printf '%s\\n' "${COMP_WORDS[@]:0:COMP_CWORD+1}" | vgpu completion bash --complete 2>/dev/null
    )
    if [[ ${#COMPREPLY[@]} -eq 0 && $3 == -- ]]; then
        mapfile -t COMPREPLY < <(compgen -c -- "$2")
    fi
}
complete -o default -F _vgpu_complete vgpu vgpu-run""",
    "zsh": """\
_vgpu_complete() {
    local -a found
    found=(${(f)"$(print -rl -- "${(@)words[1,CURRENT]}" | vgpu completion zsh --complete 2>/dev/null)"})
    if (( $#found )); then compadd -a found
    elif [[ $words[CURRENT-1] == -- ]]; then _command_names -e
    else _files
    fi
}
compdef _vgpu_complete vgpu vgpu-run""",
    "fish": """\
function __vgpu_complete
    set -l current (commandline -ct)
    printf '%s\\n' (commandline -opc) "$current" | vgpu completion fish --complete 2>/dev/null
end
complete -c vgpu -a '(__vgpu_complete)'
complete -c vgpu-run -a '(__vgpu_complete)'""",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("shell", choices=sorted(_SCRIPTS))
    parser.add_argument("--complete", action="store_true", help=argparse.SUPPRESS)


def run(arguments: argparse.Namespace) -> int:
    if not arguments.complete:
        print(_SCRIPTS[arguments.shell])
    elif len(words := sys.stdin.read().splitlines()) > 1:
        *before, current = words
        with contextlib.suppress(VgpuError):
            for word in _candidates(before, current):
                if word.startswith(current):
                    print(word)
    return 0


def _candidates(before: Sequence[str], current: str) -> Iterable[str]:
    from vgpu.cli import main, run

    program, *words = before
    if "--" in words:
        return []
    if program.endswith("vgpu-run"):
        parser: argparse.ArgumentParser = run.make_parser()
    elif name := next((word for word in words if word in main.COMMANDS), None):
        parser = main.command_parser(name)
    else:
        return _models() if words[-1:] == ["--simulate"] else [*main.COMMANDS, "--help", "--simulate"]

    for action in parser._actions:
        if isinstance(action.choices, dict):
            parser = next((action.choices[word] for word in words if word in action.choices), parser)
    flags = {flag: action for action in parser._actions for flag in action.option_strings}
    previous = flags.get(words[-1]) if words else None
    if previous is not None and previous.nargs is None:
        return _values(previous, words)
    if current.startswith("-"):
        return [flag for flag, action in flags.items() if action.help != argparse.SUPPRESS]
    return [
        word for action in parser._actions if not action.option_strings for word in _values(action, words)
    ]


def _values(action: argparse.Action, words: Sequence[str]) -> Iterable[str]:
    from vgpu.host import open_host

    if action.dest == "simulate":
        return _models()
    if action.dest not in ("slice", "gpu"):
        return action.choices or []
    flags = dict(itertools.pairwise(words))
    host = open_host(flags.get("--simulate"), os.environ)
    if action.dest == "gpu":
        return [gpu.id for gpu in host.gpus()]
    return sorted({entry.name for entry in host.registry.live_entries()})


def _models() -> list[str]:
    from vgpu.hardware import catalogue

    return [model.key for model in catalogue.models()]
