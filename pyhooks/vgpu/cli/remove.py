"""Remove a standing slice. Nothing is killed: one that is in use ends with its processes."""

from __future__ import annotations

import argparse

from vgpu.cli.frame import plain, say
from vgpu.containers import standing
from vgpu.host import open_host
from vgpu.registry.entry import NoSuchSliceError

EXAMPLES = """
  vgpu remove web
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("slice", metavar="NAME")
    parser.add_argument("--if-exists", action="store_true", help="succeed if there is no such slice")


def run(arguments: argparse.Namespace) -> int:
    try:
        is_gone = standing.remove(open_host(arguments.simulate), arguments.slice)
    except NoSuchSliceError:
        if not arguments.if_exists:
            raise
        print(plain(f"{arguments.slice}: already absent"))
        return 0
    if not is_gone:
        say("vgpu", f"slice {arguments.slice!r} is in use, and stays booked until its last process ends")
    return 0
