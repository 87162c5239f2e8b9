"""Change the memory limit of a slice. Running programs see it at once.

Lowering kills nothing: it stops growth, and what they already hold stays booked until they free it.
"""

from __future__ import annotations

import argparse

from vgpu.base.units import format_size
from vgpu.cli.frame import plain
from vgpu.host import open_host
from vgpu.request.parse import parse_memory
from vgpu.slices.update import resize

EXAMPLES = """
  vgpu-run --name train --memory 2G --cores 25 -- python train.py &
  vgpu resize train --memory 4G
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("slice", metavar="NAME")
    parser.add_argument("--memory", metavar="SIZE|PERCENT%", required=True, help="the new limit on each GPU")


def run(arguments: argparse.Namespace) -> int:
    memory = parse_memory(arguments.memory)
    host = open_host(arguments.simulate)
    for allocation in resize(host, arguments.slice, memory):
        line = f"{arguments.slice}: GPU {allocation.gpu.index}: {format_size(allocation.memory_bytes)}"
        if allocation.held_bytes > allocation.memory_bytes:
            line += f" ({format_size(allocation.held_bytes)} is in use, and stays booked until it is freed)"
        print(plain(line))
    return 0
