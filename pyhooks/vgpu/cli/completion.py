"""Print a completion script for vgpu and vgpu-run."""

from __future__ import annotations

import argparse
import functools
import itertools
import os
import shlex
import sys
from typing import Any, TextIO

import argcomplete
from argcomplete.completers import FilesCompleter

from vgpu.cli import main
from vgpu.cli.frame import Parser, add_simulate_argument
from vgpu.cli.run import make_parser
from vgpu.hardware import catalogue
from vgpu.host import open_host

EXAMPLES = """
  eval "$(vgpu completion bash)"     # in ~/.bashrc
  eval "$(vgpu completion zsh)"      # in ~/.zshrc, after compinit
  vgpu completion fish | source      # in ~/.config/fish/config.fish
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("shell", choices=("bash", "fish", "zsh"))
    # Scripts that were saved from release 0.1 call this, with the words so far on stdin.
    parser.add_argument("--complete", action="store_true", help=argparse.SUPPRESS)


def run(arguments: argparse.Namespace) -> int:
    if arguments.complete:
        line = " ".join(word and shlex.quote(word) for word in sys.stdin.read().splitlines())
        os.environ.update(_ARGCOMPLETE="1", _ARGCOMPLETE_IFS="\n", COMP_LINE=line, COMP_POINT=str(len(line)))
        complete(sys.stdout)
    # `vgpu` answers for both, so that vgpu-run never loads argcomplete, and a Tab cannot start a workload.
    print(argcomplete.shellcode(["vgpu", "vgpu-run"], shell=arguments.shell, argcomplete_script="vgpu"))
    return 0


def complete(output: TextIO | None = None) -> None:
    """Answers the shell's question, which is in the environment, and exits."""
    program, *words = os.environ.get("COMP_LINE", "").split() or [""]
    if program.endswith("vgpu-run"):
        parser = make_parser()
    else:
        parser = Parser("vgpu")
        add_simulate_argument(parser)
        commands = parser.add_subparsers()
        for name, summary in main.COMMANDS.items():
            # Importing every command would be slow.
            parents = [main.command_parser(name)] if name in words else []
            commands.add_parser(name, help=summary, parents=parents, add_help=False)
    argcomplete.autocomplete(
        parser,
        always_complete_options=False,
        output_stream=output,
        append_space=False if output else None,
        default_completer=functools.partial(_values, words),  # type: ignore[arg-type]
    )


def _values(words: list[str], prefix: str, action: argparse.Action, parsed_args: Any, **_: Any) -> list[str]:
    # A subcommand's `parsed_args` lacks the options before it.
    simulate = getattr(parsed_args, "simulate", None) or dict(itertools.pairwise(words)).get("--simulate")
    if action.dest == "simulate":
        return [model.key for model in catalogue.models()]
    if action.dest == "gpu":
        return [gpu.id for gpu in open_host(simulate).gpus()]
    if action.dest == "slice":
        return sorted({entry.name for entry in open_host(simulate).registry.live_entries()})
    if action.dest == "command" and parsed_args.command == ["--"] and "/" not in prefix:
        return [name for folder in os.get_exec_path() if os.path.isdir(folder) for name in os.listdir(folder)]
    return FilesCompleter()(prefix)
