"""vgpu report: its sums against sizes and times that the test knows."""

import csv
import os
import random
import time
from datetime import datetime

import pytest

from admin.jobs import listing
from cli.commands import ALICE, BOB, assert_refused, host_of
from support import need_root, wait_for
from support.client import GIB, MIB
from vgpu.placement.allocation import Allocation
from vgpu.registry import history
from vgpu.registry.entry import Entry
from vgpu.registry.record import RUN, Record
from vgpu.request.dates import parse_moment
from vgpu.usage.accounts import read_accounts
from vgpu.usage.report import Period, total
from vgpu_shim import GpuUsage, Usage, Use

HOUR = 3600
APRIL = datetime(2026, 4, 1).timestamp()


def finish(bench, name, steps, uid=ALICE, peak_gib=None, refusals=0, **fields):
    """Writes the record of a slice. `steps` are (time, GiB, CUs), and the last time is its end."""
    need_root()
    gpu, content, held = bench.gpus[0], Record(name, RUN, "", steps[0][0], (), **fields), None
    for at, gib, cus in steps[:-1]:
        content = history.with_resize(content, held, at) if held else content
        held = (Allocation(gpu, gib * GIB, (1 << cus) - 1, exclusive=True),)
    usage = peak_gib and Usage({gpu.gpu_id: GpuUsage(Use(), int(peak_gib * GIB), 0, refusals)}, (), ())
    entry = Entry(f"{name}@{int(steps[0][0]):x}", uid, content, held)
    assert history.note_end(host_of(bench).registry.state, entry, usage, steps[-1][0], True)


def hours(bench, *options):
    rows = listing(bench, "report", *options)
    return {row["name"]: (round(row["gib_hours"], 6), round(row["cu_hours"], 6)) for row in rows}


@pytest.mark.driver_only
def test_a_slice_that_crosses_the_month_s_edge_is_split_by_the_sizes_that_it_had(bench):
    steps = [
        (APRIL - 10 * HOUR, 4, 8),
        (APRIL - HOUR, 16, 32),
        (APRIL + 2 * HOUR, 1, 8),
        (APRIL + 5 * HOUR, 0, 0),
    ]
    finish(bench, "train", steps, labels={"team": "=vision\x1b"})
    finish(bench, "inner", steps, parent="train@1")
    finish(bench, "train", [(APRIL, 2, 8), (APRIL + HOUR, 0, 0)], uid=BOB)
    assert hours(bench, "--month=2026-03") == {f"uid {ALICE}": (36 + 16, 72 + 32)}
    assert hours(bench, "--month=2026-04") == {f"uid {ALICE}": (32 + 3, 64 + 24), f"uid {BOB}": (2, 8)}
    assert hours(bench, "--by=label:team") == {"=vision\x1b": (87, 192), None: (2, 8)}
    assert hours(bench, "--since=2026-04-01", "--until=2026-04-01 00:30")[f"uid {ALICE}"] == (8, 16)
    assert [row["owner"] for row in listing(bench, "report", "--by=slice")] == [f"uid {ALICE}", f"uid {BOB}"]

    text = bench.vgpu("report", "--by=label:team").stdout
    assert "\x1b" not in text
    assert text.splitlines()[4].split() == ["total", "2", "0", "89.00", "-", "200.00", "-"]
    assert "leaves out 2 slices" in text
    rows = list(csv.DictReader(bench.vgpu("report", "--by=label:team", "--csv").stdout.splitlines()))
    assert [(row["name"], float(row["gib_hours"])) for row in rows] == [("'=vision\\u001b", 87), ("", 2)]


@pytest.mark.driver_only
def test_a_period_that_may_have_lost_records_gets_a_warning(bench, monkeypatch):
    monkeypatch.setattr(history, "FULL_FILE_BYTES", 1)
    for number in range(history.KEPT_FILES + 1):
        if number == history.KEPT_FILES:
            assert bench.vgpu("report", "--month=2026-04").stderr == ""
        finish(bench, "sweep", [(APRIL + number, 1, 8), (APRIL + number + 1, 0, 0)])
    for path in host_of(bench).registry.state.writable_store().glob("history-*"):
        os.utime(path, (APRIL + HOUR, APRIL + HOUR))
    assert "before 2026-04-01 01:00:00 have been dropped" in bench.vgpu("report", "--month=2026-04").stderr
    assert bench.vgpu("report", "--month=2026-05").stderr == ""


@pytest.mark.driver_only
def test_the_parts_of_any_history_add_up_to_the_whole(bench):
    chance, expected_gib_hours = random.Random(14), 0
    for count in (1, 2, 20, 200):
        times = sorted(APRIL + chance.uniform(0, 1000 * HOUR) for _ in range(count + 1))
        steps = [(at, chance.randint(1, 100), 8) for at in times]
        expected_gib_hours += sum(
            (end - at) * gib / HOUR for (at, gib, _), end in zip(steps, times[1:], strict=False)
        )
        finish(bench, f"job{count}", steps)
    accounts = read_accounts(host_of(bench).registry.state).slices
    assert max(len(one.resizes) for one in accounts) == 32
    edges = sorted([0, *(APRIL + chance.uniform(0, 1000 * HOUR) for _ in range(30)), 1e12])
    periods = map(Period, edges, edges[1:])
    parts = [row.gib_hours for period in periods for row in total(accounts, (), period, lambda _: ("all",))]
    assert min(parts) > 0
    assert sum(parts) == pytest.approx(expected_gib_hours)


@pytest.mark.driver_only
def test_a_size_is_suggested_only_where_every_run_would_have_fitted(bench):
    for hour, (name, peak_gib, refusals) in enumerate(
        [
            ("large", 3, 0),
            ("large", 5, 0),
            ("right", 30, 0),
            ("refused", 1, 1),
            ("varies", 1, 0),
            ("varies", 40, 0),
        ]
    ):
        at = APRIL + hour * HOUR
        finish(bench, name, [(at, 48, 8), (at + HOUR, 0, 0)], peak_gib=peak_gib, refusals=refusals)
    ((suggestion,),) = (row["suggestions"] for row in listing(bench, "report"))
    assert (suggestion["name"], suggestion["suggested_bytes"], suggestion["spare_gib_hours"]) == (
        "large",
        6 * GIB,
        84,
    )
    assert "large: 5 GiB at most of 48 GiB; try --memory 6G" in bench.vgpu("report").stdout


def test_a_live_slice_s_use_agrees_with_the_driver_s_books(bench):
    bench.vgpu("create", "unused", "--memory=2G", "--cores=25")
    client = bench.run_client("--name=job", "--memory=16G", "--cores=25")
    began = time.time()
    block = client.allocate(4 * GIB)
    held_gib, held_at = bench.used_bytes() / GIB, time.time()

    def row(name):
        return next(row for row in listing(bench, "report", "--by=slice") if row["name"] == name)

    def has_counted_a_second():
        for _ in range(20):
            client.check("hipMemset", block, 0, MIB)
            time.sleep(0.005)
        return row("job")["used_gib_hours"] * HOUR > held_gib

    wait_for(has_counted_a_second)
    live, unused = row("job"), row("unused")
    assert (live["live_slices"], unused["live_slices"], unused["used_gib_hours"]) == (1, 1, 0)
    assert unused["cu_hours"] / unused["gib_hours"] == pytest.approx(76 / 2)
    ended_at = time.time()
    client.finish()
    finished = row("job")
    assert (finished["slices"], finished["live_slices"]) == (1, 0)
    used_seconds = finished["used_gib_hours"] * HOUR / held_gib
    assert (ended_at - held_at) / 2 < used_seconds < time.time() - began
    (account,) = listing(bench, "ps", "--history")
    assert finished["used_cu_hours"] * HOUR == pytest.approx(76 * account["busy_seconds"])
    assert 0 < finished["used_cu_hours"] < finished["cu_hours"]


@pytest.mark.parametrize(
    "text", ["2026-04-01", "2026/04/01", " 2026-04-01t00:00 ", "2026-04-01 00:00:00", "2026-4-1", "2026-04"]
)
def test_dates(text):
    assert parse_moment(text, "--since") == APRIL


def test_zones_and_times_ago():
    for text in ("1970-01-02T00:00:00Z", "1970-01-02T01:00+01:00", "1970-01-02 00:00 UTC", "1970-01-02 utc"):
        assert parse_moment(text, "--since") == 86400
    assert parse_moment("1970-01-02+01:00", "--since") == 86400 - HOUR
    for text in ("2d", "48 hours ago"):
        assert time.time() - parse_moment(text, "--since") == pytest.approx(2 * 86400, abs=60)
    assert parse_moment("yesterday", "") < parse_moment("today", "") <= parse_moment("now", "")


@pytest.mark.driver_only
def test_bad_options_and_an_empty_history(bench):
    assert bench.vgpu("report").stdout == "Nothing was booked from the start until now.\n"
    assert_refused(bench.vgpu("report", "--since=03/01/26"), "--since", "2026-03-01", status=1)
    assert_refused(bench.vgpu("report", "--month=9999-12"), "not a month", status=1)
    assert_refused(bench.vgpu("report", "--by=team"), "label:team", status=2)
    assert_refused(bench.vgpu("report", "--since=today", "--until=today"), "the day after", status=2)
