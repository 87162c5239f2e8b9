"""Loans, ceilings and recalls in each view. The test plays the agent."""

import csv
import io
import json
import os
import re

import pytest

from cli.commands import host_of
from daemon.running import samples
from support.client import GIB
from usage.scenes import (
    NASTY,
    change_record,
    exposition,
    holder,
    lending_scene,
    make_slice,
    play_agent,
    snapshot_of,
)
from vgpu.registry import agents, loans
from vgpu.registry.entry import find_entry
from vgpu.slices import standing
from vgpu.views import page, tables, top
from vgpu_shim import changes

pytestmark = pytest.mark.driver_only


@pytest.fixture
def bench(make_bench):
    return make_bench("mi300x")


def loan_lines(snapshot):
    return [" ".join(line.plain.split()) for line in tables.loan_table(snapshot, 80)[1:]]


def by_slice(text, series):
    return {labels.get("slice") or labels["pod"]: value for labels, value in samples(text, series)}


def test_the_listings_show_who_borrows_from_whom(bench):
    lending_scene(bench)
    snapshot = snapshot_of(bench)
    assert loan_lines(snapshot) == [
        "batch 0 16 GiB 0 304 0 paused, best effort",
        "serve 0 96 GiB -32 GiB 152 -152 lends cores,memory",
        "train 0 128 GiB +32 GiB 304 +228",
    ]
    found = snapshot.to_json()
    batch, serve, train = (slice_["gpus"][0] for slice_ in found["slices"])
    assert (train["cus"], train["borrowed_cu_list"], serve["lent_cu_list"]) == (76, "0-151,228-303", "0-151")
    assert (train["limit_bytes"], train["max_bytes"], batch["is_paused"]) == (64 * GIB, 128 * GIB, True)
    assert (found["gpus"][0]["booked_bytes"], found["gpus"][0]["borrowed_bytes"]) == (176 * GIB, 32 * GIB)

    text = exposition(snapshot)
    assert by_slice(text, "vgpu_slice_borrowed_cus") == {"batch": 0, "serve": 0, "train": 228}
    assert by_slice(text, "vgpu_slice_memory_lent_bytes") == {"batch": 0, "serve": 32 * GIB, "train": 0}
    assert by_slice(text, "hami_vgpu_memory_limit_bytes")["train"] == 96 * GIB
    assert "\nvgpu_agents 1.0" in text

    play_agent(bench)
    assert re.search(r"train .* 76\+228 .*CU LOAN.*train .* \+228\n", bench.vgpu("ps").stdout, re.DOTALL)
    play_agent(bench)
    (gpu,) = json.loads(bench.vgpu("devices", "--json").stdout)
    assert (gpu["borrowed_memory_bytes"], gpu["borrowed_cus"], gpu["free_cus"]) == (32 * GIB, 228, 76)


def test_the_cu_map_and_the_memory_bar_show_loans(bench):
    lending_scene(bench)
    snapshot = snapshot_of(bench)
    screen = "\n".join(line.plain for line in top.draw(snapshot, 80, 60).lines)
    cu_map = "".join(re.findall(r"^  (?:CUs|   ) \[(.*)]", screen, re.MULTILINE))
    assert [cu_map.count(symbol) for symbol in "AB+."] == [0, 76, 228, 0]
    # 52 cells for 192 GiB. The lender has 64 GiB of them, and the borrower its own 64 and then its loan.
    assert "mem [" + "A" * 13 + "-" * 4 + "B" * 9 + "-" * 9 + "+" * 8 + "-" * 5 + "." * 4 + "]" in screen
    assert max(line.cell_len for line in top.draw(snapshot, 80, 22).lines) <= 80

    document = page.render(snapshot, {}, "node")
    assert [document.count(f": {owner}, lent to train") for owner in ("serve", "free")] == [152, 76]
    for text in ("train: 32 GiB borrowed", "serve: 48 GiB of 96 GiB, 32 GiB lent", "agent running"):
        assert text in document


def test_without_the_agent_cu_loans_are_gone_and_the_views_say_why(bench):
    lending_scene(bench)
    play_agent(bench, is_alive=False)
    snapshot = snapshot_of(bench)
    assert (snapshot.agents, snapshot.gpus[0].borrowed_cus) == ((), 0)
    assert loan_lines(snapshot)[2] == "train 0 128 GiB 0 304 0 no agent"
    assert "no agent" in top.title(snapshot, 80).plain
    assert set(by_slice(exposition(snapshot), "vgpu_slice_has_agent").values()) == {0}


def test_fixed_slices_show_nothing_of_loans(bench):
    holder(make_slice(bench, "web"))
    snapshot = snapshot_of(bench)
    assert not re.search("loan|agent", bench.vgpu("ps").stdout + top.title(snapshot, 80).plain, re.IGNORECASE)
    assert not re.search(r"^vgpu_slice_\w*(borrowed|lent|max|agent)", exposition(snapshot), re.MULTILINE)


def test_a_recall_shows_while_it_lasts_and_then_in_the_count_and_the_history(bench):
    host = host_of(bench)
    for name in ("train", "odd"):
        make_slice(bench, name, max_memory="2G")
    change_record(bench, "odd", end_reason=NASTY)
    assert snapshot_of(bench).recalls == 0
    with host.transaction() as change:
        loans.set_recalled(change, find_entry(change.live, "train"), True)
    assert loan_lines(snapshot_of(bench))[1].endswith("recalled, no agent")
    for name in ("train", "odd"):
        standing.remove(host, name)
    assert "\nvgpu_recalls_total 1.0" in exposition(snapshot_of(bench))
    table = bench.vgpu("ps", "--history").stdout
    assert re.search(r"REASON.*\ntrain .* recalled\n", table)
    rows = bench.vgpu("ps", "--history", "--csv").stdout
    train, odd = (row["end_reason"] for row in csv.DictReader(io.StringIO(rows)))
    assert (train, odd[:5], (table + rows).replace("\n", "").isprintable()) == ("recalled", "'=1+1", True)


@pytest.mark.parametrize("make", [os.link, os.symlink, lambda _, path: os.mkfifo(path)])
def test_a_file_in_the_way_of_the_count_is_left_alone(tmp_path, make):
    (other := tmp_path / "other").touch()
    make(other, tmp_path / f"recalls.{os.geteuid()}")
    for name in ("recalls.x", "recalls.-1", "agent.²", "agent."):
        (tmp_path / name).write_text("junk")
    agents.note_recall(tmp_path)
    assert (other.read_text(), agents.count_recalls(tmp_path), agents.running_agents(tmp_path)) == ("", 0, [])


def test_cus_that_a_program_with_no_tick_keeps_after_a_resize_stay_booked(bench):
    holder(make_slice(bench, "web", cus=80))
    with host_of(bench).transaction() as change, change.open_grant(find_entry(change.live, "web")) as grant:
        changes.set_cus(grant, bench.gpus[0].gpu_id, range(40))
    snapshot = snapshot_of(bench)
    assert loan_lines(snapshot) == ["web 0 1 GiB 0 40 0 still on 40 old CUs"]
    assert snapshot.gpus[0].booked_cus == 80
    assert page.render(snapshot, {}, "node").count("still held after a resize") == 40
