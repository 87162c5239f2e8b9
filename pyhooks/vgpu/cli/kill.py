"""End a slice's processes, also those in containers, or cancel a request that waits.

They get SIGTERM, and SIGKILL after the grace. A standing slice stays booked: see vgpu remove.
"""

from __future__ import annotations

import argparse

from vgpu.cli.frame import plain, say
from vgpu.errors import VgpuError
from vgpu.host import open_host
from vgpu.request.durations import parse_duration
from vgpu.slices.ending import GRACE_SECONDS, Ended
from vgpu.slices.kill import kill

EXAMPLES = """
  vgpu kill train
  vgpu kill train --grace 2m
  sudo vgpu kill alice/train
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("slice", metavar="NAME", nargs="+", help="a slice or a waiter; USER/NAME says whose")
    parser.add_argument(
        "--grace",
        metavar="DURATION",
        default=f"{GRACE_SECONDS:g}s",
        help="from SIGTERM to SIGKILL (default: %(default)s)",
    )


def run(arguments: argparse.Namespace) -> int:
    grace_seconds, host = parse_duration(arguments.grace, "--grace"), open_host(arguments.simulate)
    status = 0
    for name in arguments.slice:
        try:
            ended = kill(host, name, grace_seconds)
        except VgpuError as error:
            say("vgpu", error)
            status = 1
            continue
        print(plain(f"{name}: {describe_result(ended)}"), flush=True)
    return status


def describe_result(ended: Ended | None) -> str:
    if ended is None:
        return "cancelled the request that waited"
    count = ended.process_count
    result = f"ended {count} process{'es' * (count != 1)}" if count else "has no process"
    return result + f", {ended.killed_count} by SIGKILL" * bool(ended.killed_count)
