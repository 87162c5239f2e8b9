"""Accounting records: when they are written, what they say, and what the store survives."""

import csv
import io
import json
import os
import time

import pytest

from cli.commands import ALICE, BOB, User, assert_refused, folder_of, host_of, kill_supervisor
from support import need_root, wait_for
from support.client import GIB, MIB
from usage.scenes import NASTY, change_record, holder, make_slice
from vgpu.base.users import user_name
from vgpu.registry import history
from vgpu.request.parse import parse_request
from vgpu.slices import standing
from vgpu.slices.update import resize
from vgpu.usage.accounts import read_accounts


def accounts(bench):
    return read_accounts(host_of(bench).registry.state)


def files(bench):
    return sorted(bench.state.rglob("history-*"))


def come_and_go(bench, name, labels=None):
    make_slice(bench, name, labels)
    standing.remove(host_of(bench), name)


def test_a_slice_too_short_for_any_scrape_leaves_its_record(bench):
    started_at = time.time()
    client = bench.run_client("--name", "job", "--memory", "2G", "--cus", "16", "--label", "team=vision")
    route = bench.open_driver(client)
    client.allocate(GIB, route)
    assert client.try_allocate(4 * GIB, route)
    client.finish()
    (job,) = json.loads(bench.vgpu("ps", "--history", "--json").stdout)
    assert (job["name"], job["owner"], job["labels"]) == ("job", user_name(os.geteuid()), {"team": "vision"})
    assert (job["peak_bytes"], job["refusals"], job["is_end_exact"]) == (bench.peak_bytes(), 1, True)
    assert started_at < job["started_at"] < job["ended_at"] < time.time()
    hours = job["duration_seconds"] / 3600
    assert (job["gib_hours"], job["cu_hours"]) == pytest.approx((2 * hours, 16 * hours))


def test_booked_hours_follow_a_resize(bench):
    host = host_of(bench)
    holder(make_slice(bench, "web"))[0].kill()
    change_record(bench, "web", created_at=time.time() - 300 * 3600)
    resize(host, "web", parse_request(memory="4G"))
    change_record(bench, "web", resized_at=time.time() - 100 * 3600)
    standing.remove(host, "web")
    (web,) = accounts(bench).slices
    assert (web.gib_hours, web.peak_bytes) == (pytest.approx(300 * 1 + 100 * 4, abs=0.5), 64 * MIB)


def test_a_crashed_slice_is_charged_until_its_last_sign_of_life(bench):
    client = bench.run_client("--name", "job", "--memory", "1G")
    client.allocate(64 * MIB, bench.open_driver(client))
    grant = folder_of(bench, "job") / "grant"
    os.utime(grant, (1, 1))
    wait_for(lambda: grant.stat().st_mtime > 1, "the supervisor to touch the grant")
    kill_supervisor(client)
    client.kill()
    now = time.time()
    change_record(bench, "job", created_at=now - 10 * 3600)
    for path in (grant, grant.with_name("record.json")):
        os.utime(path, (now - 8 * 3600,) * 2)
    assert ">2.0 h" in bench.vgpu("ps", "--history").stdout
    (job,) = accounts(bench).slices
    assert (job.gib_hours, job.is_end_exact, job.peak_bytes) == (pytest.approx(2), False, 64 * MIB)


def test_a_version_1_record_is_read_and_torn_or_foreign_ones_are_skipped(bench):
    come_and_go(bench, "first")
    (path,) = files(bench)
    line = (
        '{"version":1,"id":"old@1","uid":0,"labels":{"a":"b"},"parent":null,"started_at":3600,"ended_at":7200,'
        '"is_end_exact":true,"booked_byte_seconds":3865470566400,"added_later":1,'
        '"gpus":[{"id":"GPU-1","limit_bytes":1073741824,"cus":76,"shared":false}]}'
    )
    bad = [line.replace(":1,", ":2,", 1), line.replace("7200", "NaN"), line.replace('"b"', "1"), "[" * 10**5]
    with path.open("a") as file:
        file.write("\n".join([line, line, *bad, line[:70]]))
    os.mkfifo(path.with_name("history-1-fifo.jsonl"))
    path.with_name("history-2-link.jsonl").symlink_to(path)
    come_and_go(bench, "last")
    (old, first, last), skipped = accounts(bench)
    assert (old.gib_hours, old.cu_hours, old.peak_bytes) == (1, 76, None)
    assert (first.name, last.name, skipped) == ("first", "last", 7)


def test_the_store_is_bounded_and_keeps_the_newest(bench, monkeypatch):
    monkeypatch.setattr(history, "FULL_FILE_BYTES", 1000)
    make_slice(bench, "job")
    registry = host_of(bench).registry
    (entry,) = registry.live_entries()
    for number in range(200):
        history.note_end(registry.state, entry._replace(id=f"{number}@1"), None, time.time(), True)
    kept = [int(account.name) for account in accounts(bench).slices]
    assert (len(files(bench)), kept) == (history.KEPT_FILES, list(range(kept[0], 200)))
    assert max(path.stat().st_size for path in files(bench)) < 1500


def test_users_share_a_store_and_cannot_charge_each_other(bench):
    need_root()
    for uid in (ALICE, BOB):
        assert User(bench, uid).vgpu_run("--memory", "1G", "--name", "job", "true").returncode == 0
    alices = files(bench)[0]
    alices.write_text(alices.read_text().replace(f'"uid":{ALICE}', f'"uid":{BOB}'))
    assert [account.owner for account in accounts(bench).slices] == [user_name(ALICE), user_name(BOB)]


def test_a_store_that_cannot_be_written_fails_no_command(bench):
    (bench.state / "standing").touch()
    done = bench.vgpu_run("--memory", "1G", "true")
    assert (done.returncode, done.stderr) == (0, "")


def test_csv_and_table_keep_text_as_text(bench):
    come_and_go(bench, "job", {"note": NASTY})
    (path,) = files(bench)
    path.write_text(path.read_text().replace('"job@', '"=cmd()\\u001b\\n,@'))
    text = bench.vgpu("ps", "--history", "--csv").stdout
    (row,) = csv.DictReader(io.StringIO(text))
    assert row["name"] == "'=cmd()\\u001b\\n,"
    assert json.loads(row["labels"]) == {"note": NASTY.replace("\udcff", "\\udcff")}
    assert float(row["gib_hours"]) > 0
    for output in (text, bench.vgpu("ps", "--history").stdout):
        assert [line.isprintable() for line in output.split("\n")] == [True] * 3


def test_csv_needs_the_history(bench):
    assert_refused(bench.vgpu("ps", "--csv"), "--history", status=2)
