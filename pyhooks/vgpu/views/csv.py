"""Accounting records as CSV."""

from __future__ import annotations

import csv
import json
from collections.abc import Iterable
from datetime import datetime, timezone
from typing import IO

from vgpu.usage.accounts import Account

_FORMULA_STARTS = ("=", "+", "-", "@")


def write_csv(accounts: Iterable[Account], file: IO[str]) -> None:
    headings = [field for field in Account._fields if field != "resizes"]
    write_rows(headings, ([cells[name] for name in headings] for cells in map(_cells, accounts)), file)


def write_rows(headings: Iterable[str], rows: Iterable[Iterable[object]], file: IO[str]) -> None:
    writer = csv.writer(file)
    writer.writerow(headings)
    writer.writerows([_escape_cell(cell) if isinstance(cell, str) else cell for cell in row] for row in rows)


def _cells(account: Account) -> dict[str, object]:
    return account._asdict() | {
        "labels": json.dumps(account.labels, ensure_ascii=False),
        "started_at": _iso_time(account.started_at),
        "ended_at": _iso_time(account.ended_at),
        "is_end_exact": "true" if account.is_end_exact else "false",
        "gpus": " ".join(gpu.gpu for gpu in account.gpus),
    }


def _escape_cell(cell: str) -> str:
    """Makes text safe for a spreadsheet and a terminal. JSON's escapes keep the labels valid JSON."""
    cell = "".join(c if c.isprintable() else json.dumps(c)[1:-1].replace("\x7f", r"\u007f") for c in cell)
    return f"'{cell}" if cell.lstrip().startswith(_FORMULA_STARTS) else cell


def _iso_time(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, timezone.utc).isoformat(timespec="milliseconds")
