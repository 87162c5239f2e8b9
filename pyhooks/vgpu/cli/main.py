"""`vgpu`: finds the subcommand's module and runs it.

A subcommand is a module of this package with `add_arguments(parser)` and `run(arguments) -> int`.
Its docstring and its optional `EXAMPLES` make its help. Only the chosen one is imported.
"""

from __future__ import annotations

import argparse
import importlib
import os
import sys
from collections.abc import Sequence
from types import ModuleType

from vgpu.base.text import did_you_mean
from vgpu.cli.frame import Parser, UsageError, add_simulate_argument, guarded, print_version

COMMANDS = {
    "devices": "list the GPUs and what is free on them",
    "partition": "switch an idle card to another compute partition mode",
    "ps": "show what each GPU, slice and process uses, or what finished slices used",
    "top": "watch the same, live",
    "report": "total what was booked and used, by user, slice or label",
    "plan": "show what the containers of Kubernetes manifests would get",
    "create": "make a standing slice",
    "resize": "change the memory, CUs or priority of a slice, also while it runs",
    "kill": "end a slice's processes, or cancel a request that waits",
    "queue": "show the requests that wait for room",
    "remove": "remove a standing slice",
    "agent": "lend idle CUs and memory between slices, and get them back",
    "setup": "prepare a machine that several users share, and limit every login",
    "container-args": "print the options that put a container in a standing slice",
    "jupyter": "add, list and remove Jupyter kernels that run in a slice",
    "probe": "show what a HIP program sees here, and whether a limit is live",
    "doctor": "check this machine, and say how to fix what is wrong",
    "sim": "manage simulated machines and the ROCm runtime they run",
    "device-plugin": "offer this node's GPUs to Kubernetes",
    "dra": "offer them to Kubernetes' ResourceClaims, in any size",
    "shim-path": "print the path of the LD_AUDIT library",
    "completion": "print a completion script for bash, zsh or fish",
}

_EXAMPLES = """
  vgpu devices
  vgpu-run --memory 16G --cores 25 -- python train.py
  vgpu-run --simulate mi300x --memory 16G --cores 25 -- vgpu probe
  vgpu resize train --memory 32G
"""


def command_module(name: str) -> ModuleType:
    return importlib.import_module(f"vgpu.cli.{name.replace('-', '_')}")


def command_parser(name: str) -> Parser:
    module = command_module(name)
    parser = Parser(f"vgpu {name}", module.__doc__, getattr(module, "EXAMPLES", None))
    module.add_arguments(parser)
    add_simulate_argument(parser)
    return parser


def _top_parser() -> Parser:
    listing = "\n".join(f"  {name:16}{summary}" for name, summary in COMMANDS.items())
    description = f"Share AMD GPUs between workloads. vgpu-run starts one in a slice.\n\ncommands:\n{listing}"
    parser = Parser("vgpu", description, _EXAMPLES)
    parser.usage = "vgpu [--simulate MODEL[:COUNT]] COMMAND [--help] ..."
    parser.add_argument("--version", action="store_true", help="print the version")
    add_simulate_argument(parser)
    parser.add_argument("words", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    return parser


def _unknown(name: str) -> UsageError:
    if name == "run":
        return UsageError("there is no command 'run'", "use vgpu-run")
    return UsageError(f"there is no command {name!r}", did_you_mean(name, COMMANDS) or "see vgpu --help")


def _dispatch(argv: Sequence[str] | None) -> int:
    if "_ARGCOMPLETE" in os.environ:
        command_module("completion").complete()
    parser = _top_parser()
    top = parser.parse_args(argv)
    if top.version:
        return print_version("vgpu")
    if not top.words:
        parser.print_help(sys.stderr)
        return 2
    name, *rest = top.words
    if name not in COMMANDS:
        raise _unknown(name)
    arguments = command_parser(name).parse_args(rest)
    arguments.simulate = arguments.simulate or top.simulate
    status: int = command_module(name).run(arguments)
    return status


def main(argv: Sequence[str] | None = None) -> int:
    return guarded("vgpu", lambda: _dispatch(argv), failure_status=1, usage_status=2)
