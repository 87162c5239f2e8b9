"""Lend idle CUs and memory to the slices that may borrow, and get them back for their owners.

As root it serves every slice, else its user's. Without it, each slice keeps to its guarantee.
"""

from __future__ import annotations

import argparse
import contextlib

from vgpu.agent.host import AgentHost
from vgpu.agent.log import Log
from vgpu.agent.main_loop import serve
from vgpu.cli.frame import UsageError, say
from vgpu.host import open_host
from vgpu.request.durations import parse_duration
from vgpu.slices.ending import GRACE_SECONDS

EXAMPLES = """
  vgpu agent &
  vgpu agent --grace 30s &
"""

_PROGRAM = "vgpu agent"
_MOST_GRACE_SECONDS = 600


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--grace",
        metavar="DURATION",
        default=f"{GRACE_SECONDS:g}s",
        help="from SIGTERM to SIGKILL, for a borrower whose memory is recalled (default: %(default)s)",
    )
    parser.add_argument(
        "--standby", action="store_true", help="if another agent is running, wait to take its place"
    )


def run(arguments: argparse.Namespace) -> int:
    grace_seconds, host = _parse_grace(arguments.grace), open_host(arguments.simulate)
    with contextlib.closing(Log(lambda line: say(_PROGRAM, line))) as log:
        serve(AgentHost(host, log), log, grace_seconds, arguments.standby)
    return 0


def _parse_grace(text: str) -> float:
    if (seconds := parse_duration(text, "--grace")) > _MOST_GRACE_SECONDS:
        raise UsageError(f"cannot use --grace {text[:80]!r}", "a lender waits that long, so give 10m at most")
    return seconds
