"""Total what was booked and used, in GiB-hours and CU-hours. With no period it covers the whole history.

Live and standing slices count up to now. A slice that crosses an edge of the period counts in part.
"""

from __future__ import annotations

import argparse
import sys

from vgpu.base.units import format_count
from vgpu.cli.frame import UsageError, add_json_argument, print_json, print_lines, say, terminal_width
from vgpu.host import open_host
from vgpu.request.dates import parse_moment, parse_month
from vgpu.usage.accounts import clear_dead_slices, incomplete_until, read_accounts, read_live_accounts
from vgpu.usage.report import GroupKey, Period, total
from vgpu.usage.snapshot import as_json
from vgpu.views.format import clock
from vgpu.views.report import report_lines, write_report_csv

EXAMPLES = """
  vgpu report --month 2026-03
  vgpu report --since 7d --by slice
  vgpu report --by label:team --csv > usage.csv
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--since", metavar="DATE", help="2026-03-01, 2026-03-01T14:30, today, or 7d for a week ago")
    add("--until", metavar="DATE", help="the first moment that does not count")
    add("--month", metavar="YYYY-MM", help="that calendar month")
    add("--by", metavar="user|slice|label:KEY", default="user", help="what a row is (default: user)")
    add_json_argument(parser)
    add("--csv", action="store_true", help="print CSV")


def run(arguments: argparse.Namespace) -> int:
    if arguments.csv and arguments.json:
        raise UsageError("--csv and --json exclude each other", "give one")
    period, key, host = _period(arguments), _key(arguments.by), open_host(arguments.simulate)
    clear_dead_slices(host)
    live = read_live_accounts(host.registry)
    finished = read_accounts(host.registry.state)
    totals = total(finished.slices, live, period, key)
    if arguments.json:
        print_json([{**one._asdict(), "suggestions": as_json(one.suggestions)} for one in totals])
    elif arguments.csv:
        write_report_csv(totals, sys.stdout)
    else:
        print_lines(report_lines(totals, arguments.by, period, terminal_width()))
    if finished.skipped:
        say("vgpu", f"skipped {format_count(finished.skipped, 'record')}: damaged, or from a newer vgpu")
    if period.since < (whole_at := incomplete_until(host.registry.state)):
        say(
            "vgpu",
            f"warning: the totals may be too low: some records from before {clock(whole_at, with_date=True)}"
            " have been dropped (export them more often)",
        )
    return 0


def _period(arguments: argparse.Namespace) -> Period:
    moments = {name: text for name in Period._fields if (text := getattr(arguments, name)) is not None}
    if arguments.month is not None:
        if moments:
            raise UsageError("--month excludes --since and --until", "give one or the others")
        return Period(*parse_month(arguments.month, "--month"))
    period = Period(**{name: parse_moment(text, f"--{name}") for name, text in moments.items()})
    if period.until <= period.since:
        raise UsageError(
            f"--until {arguments.until!r} is not after --since {arguments.since!r}",
            "a date means the start of that day, so give --until the day after the last",
        )
    return period


def _key(by: str) -> GroupKey:
    kind, _, label = by.partition(":")
    if by == "user":
        return lambda account: (account.owner,)
    if by == "slice":
        return lambda account: (account.name, account.owner)
    if kind == "label" and label:
        return lambda account: (account.labels.get(label),)
    raise UsageError(f"cannot total by {by[:80]!r}", "give --by user, slice, or label:KEY such as label:team")
