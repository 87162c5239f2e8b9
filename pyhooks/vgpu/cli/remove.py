"""Remove a standing slice. Nothing is killed: one that is in use ends with its processes."""

from __future__ import annotations

import argparse
import os

from vgpu.cli.frame import plain, say
from vgpu.containers import standing
from vgpu.host import open_host
from vgpu.registry.entry import NoSuchSliceError, full_name

EXAMPLES = """
  vgpu remove web
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("slice", metavar="NAME")
    parser.add_argument(
        "--if-exists", action="store_true", help="succeed if it is absent; another user's needs USER/NAME"
    )


def run(arguments: argparse.Namespace) -> int:
    host, name = open_host(arguments.simulate), arguments.slice
    # A command that is repeated must mean the same slice each time, and not go on to another user's.
    is_own = arguments.if_exists and "/" not in name and "@" not in name
    try:
        is_gone = standing.remove(host, f"{os.geteuid()}/{name}" if is_own else name)
    except NoSuchSliceError:
        if not arguments.if_exists:
            raise
        print(plain(f"{arguments.slice}: already absent"))
        for other in host.registry.live_entries() if is_own else ():
            if other.name == name and other.is_ours_to_change:
                say(
                    "vgpu",
                    f"{full_name(name, other.uid)} is another user's, and stays (name it so to remove it)",
                )
        return 0
    if not is_gone:
        say("vgpu", f"slice {arguments.slice!r} is in use, and stays booked until its last process ends")
    return 0
