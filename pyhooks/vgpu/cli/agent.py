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

EXAMPLES = """
  vgpu agent &
  vgpu agent --grace 30 &
"""

_PROGRAM = "vgpu agent"
_MOST_GRACE_SECONDS = 600


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--grace",
        metavar="SECONDS",
        default="10",
        help="from SIGTERM to SIGKILL, for a borrower whose memory is recalled (default: %(default)s)",
    )


def run(arguments: argparse.Namespace) -> int:
    grace_seconds, host = _parse_grace(arguments.grace), open_host(arguments.simulate)
    with contextlib.closing(Log(lambda line: say(_PROGRAM, line))) as log:
        serve(AgentHost(host, log), log, grace_seconds)
    return 0


def _parse_grace(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 <= float(text) <= _MOST_GRACE_SECONDS:
            return float(text)
    raise UsageError(f"cannot use --grace {text[:80]!r}", f"give seconds, from 0 to {_MOST_GRACE_SECONDS}")
