"""Show the requests that wait for room, in order of turn. vgpu kill cancels one.

A later request may start first if it fits sooner, until room is kept for the earlier one.
"""

from __future__ import annotations

import argparse
import time
from typing import Any

from vgpu.base.users import owner_name
from vgpu.cli.frame import add_json_argument, print_json, print_lines, terminal_width
from vgpu.host import open_host
from vgpu.registry.queue import Waiting, read_queue
from vgpu.views import format
from vgpu.views.tables import Column, table

EXAMPLES = """
  vgpu queue
  vgpu queue --json
"""

_COLUMNS = (
    Column("NAME", is_text=True),
    Column("USER", is_text=True),
    Column("PID", drop_rank=2),
    Column("PRIORITY", is_text=True, drop_rank=1),
    Column("WANTS", is_text=True),
    Column("SINCE", drop_rank=3),
    Column("WAITED"),
    Column("STATE", is_text=True),
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_json_argument(parser)


def run(arguments: argparse.Namespace) -> int:
    waiters = [_fields(one) for one in read_queue(open_host(arguments.simulate).registry.folder)]
    if arguments.json:
        print_json(waiters)
    elif waiters:
        print_lines(table(_COLUMNS, map(_row, waiters), terminal_width()))
    else:
        print("Nothing is waiting.")
    return 0


def _fields(waiting: Waiting) -> dict[str, Any]:
    wish = waiting.wish
    return {
        "name": wish and wish.name,
        "owner": owner_name(waiting.uid),
        "pid": waiting.pid,
        "priority": wish and wish.priority,
        "wants": wish and wish.wants,
        "since": waiting.since,
        "state": "stopped" if waiting.is_stopped else "room kept" if waiting.has_claim else "waiting",
    }


def _row(fields: dict[str, Any]) -> list[str]:
    since = fields["since"]
    return [
        fields["name"] or format.UNKNOWN,
        fields["owner"],
        format.number(fields["pid"]),
        fields["priority"] or "normal",
        fields["wants"] or format.UNKNOWN,
        format.clock(since, with_date=True) if since else format.UNKNOWN,
        format.idle(since and max(time.time() - since, 0)),
        fields["state"],
    ]
