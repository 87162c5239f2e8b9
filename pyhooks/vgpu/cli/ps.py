"""Show what each GPU, slice and process is using, or what finished slices used.

A dash is a figure that is not known, and ~ marks CUs that are shared. OUTSIDE is memory that no slice
holds. BUSY covers the last 10 seconds, and IDLE is the time since the last GPU work. A loan is + where
it is borrowed, and - where it is lent. ENDS is the time left, with * if GPU work would put the end off.
In the history, > marks a slice whose end nobody saw.
"""

from __future__ import annotations

import argparse
import sys

from rich.text import Text

from vgpu.base.text import plain
from vgpu.base.units import format_count
from vgpu.cli.frame import UsageError, add_json_argument, print_json, print_lines, say, terminal_width
from vgpu.host import open_host
from vgpu.slices.host import Host
from vgpu.usage.accounts import clear_dead_slices, read_accounts
from vgpu.usage.observer import Observer
from vgpu.usage.snapshot import as_json
from vgpu.views import format, processes, tables
from vgpu.views.csv import write_csv

EXAMPLES = """
  vgpu ps
  vgpu ps --json
  vgpu ps --history --csv > usage.csv
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--history", action="store_true", help="list finished slices instead")
    parser.add_argument(
        "--all", action="store_true", help="in a terminal too, list all of a slice's many processes"
    )
    add_json_argument(parser)
    parser.add_argument("--csv", action="store_true", help="print the history as CSV")


def run(arguments: argparse.Namespace) -> int:
    if arguments.csv and arguments.json:
        raise UsageError("--csv and --json exclude each other", "give one")
    if arguments.csv and not arguments.history:
        raise UsageError("--csv is for finished slices", "add --history, or use --json")
    host = open_host(arguments.simulate)
    if arguments.history:
        _show_history(host, arguments)
    else:
        _show_present(host, arguments)
    return 0


def _show_present(host: Host, arguments: argparse.Namespace) -> None:
    host.require_gpus()
    snapshot = Observer(host, with_holders=True).take()
    if arguments.json:
        print_json(snapshot.to_json())
        return
    snapshot, width = snapshot.with_full_names(), terminal_width()
    rows = processes.all_rows(snapshot)
    rows, notes = (rows, []) if arguments.all or width is None else processes.shorten(rows)
    print_lines(tables.gpu_table(snapshot, width))
    for lines, least_rows in (
        (tables.slice_table(snapshot, width), 1),
        (tables.loan_table(snapshot, width), 1),
        (tables.user_table(snapshot, width), 2),
        (tables.process_table(snapshot, rows, width), 1),
    ):
        if len(lines) > least_rows:
            print_lines([Text(), *lines])
    if notes := [*notes, *processes.hidden_notes(snapshot)]:
        print_lines([Text(), *(Text(plain(note)) for note in notes)])
    for name, message in format.warnings(snapshot):
        say("vgpu", f"slice {name}: {message}")


def _show_history(host: Host, arguments: argparse.Namespace) -> None:
    clear_dead_slices(host)
    accounts = read_accounts(host.registry.state)
    if arguments.json:
        print_json(as_json(accounts.slices))
    elif arguments.csv:
        write_csv(accounts.slices, sys.stdout)
    else:
        print_lines(tables.history_table(accounts.slices, terminal_width()))
    if accounts.skipped:
        say("vgpu", f"skipped {format_count(accounts.skipped, 'record')}: damaged, or from a newer vgpu")
