"""Remove a standing slice. Nothing is killed: one that is in use ends with its processes."""

from __future__ import annotations

import argparse

from vgpu.cli.frame import say
from vgpu.containers import standing
from vgpu.host import open_host

EXAMPLES = """
  vgpu remove web
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("slice", metavar="NAME")


def run(arguments: argparse.Namespace) -> int:
    if not standing.remove(open_host(arguments.simulate), arguments.slice):
        say("vgpu", f"slice {arguments.slice!r} is in use, and stays booked until its last process ends")
    return 0
