"""The figures of scrape.py, beside their targets."""

from __future__ import annotations

from collections.abc import Iterator

import scrape
from comparison import Row, alone
from stage import Options


def daemon(options: Options) -> Iterator[Row]:
    usual, large = scrape.measure(idle_seconds=2 * options.rounds)
    yield alone("Scraping 100 slices, 1,000 processes", "ms", [usual["scrape_median_ms"]], 100)
    yield alone("  vgpud's resident memory", "MB", [usual["resident_mb"]], 60)
    yield alone("  its use of a core when idle", "%", [usual["idle_percent"]], 0.5)
    yield alone("Scraping 1,000 slices, 10,000 processes", "ms", [large["scrape_median_ms"]], 1000)
    yield alone("  vgpud's resident memory", "MB", [large["resident_mb"]], None)
