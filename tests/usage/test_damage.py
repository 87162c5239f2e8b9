"""Damaged files are counted, and cost no other slice its figures."""

import json
import os
import random
import signal
import struct
import threading
import time

import pytest

from cli.commands import folder_of, host_of
from support import wait_for
from support.client import GIB, MIB
from usage.scenes import change_record, exposition, holder, make_slice, named, snapshot_of
from vgpu.daemon.timeline import Timeline
from vgpu.usage.observer import Observer
from vgpu.views import page, top
from vgpu_shim import MAX_GPUS
from vgpu_shim._core import ffi

COLUMNS_AT = 303104
ACTIVITY_IN_TICK = 160


def patch(path, offset, data):
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(data)


def replaced_by(make):
    return lambda path: (path.unlink(), make(path))


def render_everything(snapshot):
    timeline = Timeline()
    timeline.add(snapshot)
    json.dumps(snapshot.to_json(), allow_nan=False, ensure_ascii=False).encode()
    page.render(snapshot, timeline.points, "node").encode()
    return exposition(snapshot)


DAMAGE = {
    "empty": lambda path: os.truncate(path, 0),
    "truncated": lambda path: os.truncate(path, 100),
    "random": lambda path: path.write_bytes(random.Random(1).randbytes(1 << 20)),
    "huge": lambda path: (os.truncate(path, 0), os.truncate(path, 1 << 40)),
    "newer": lambda path: patch(path, 8, b"\x02"),
    "link": replaced_by(lambda path: path.symlink_to(path.with_name("record.json"))),
    "fifo": replaced_by(os.mkfifo),
    "folder": replaced_by(os.mkdir),
    "missing": os.unlink,
}


def test_each_kind_of_bad_ledger_is_an_error_and_the_rest_is_served(make_bench):
    bench = make_bench(count=2)
    holder(make_slice(bench, "good", gpu="0"))
    for name, damage in DAMAGE.items():
        damage(make_slice(bench, name, gpu="1").ledger_path)
    snapshot = snapshot_of(bench)
    assert {problem.slice: problem.reason for problem in snapshot.errors} == {
        name: "newer" if name == "newer" else "damaged" for name in DAMAGE
    }
    assert {named(snapshot, name).gpus[0][1:11:3] for name in DAMAGE} == {(GIB, None, None, None)}
    assert named(snapshot, "good").gpus[0].used_bytes == bench.used_bytes()
    assert [gpu.outside_bytes for gpu in snapshot.gpus] == [0, None]
    assert 'vgpu_unreadable_slices{reason="damaged"} 8.0' in render_everything(snapshot)
    done = bench.vgpu("ps")
    assert (done.returncode, done.stderr.count("\n")) == (0, len(DAMAGE))


@pytest.mark.parametrize("file_name", ["grant", "record.json"])
def test_a_bad_grant_or_record_is_an_error(bench, file_name):
    for name, damage in DAMAGE.items():
        make_slice(bench, name)
        change_record(bench, name, created_at=1.0)
        damage(folder_of(bench, name) / file_name)
    for kept in bench.state.glob("standing/*/*/record.json"):
        kept.write_text("[")
    snapshot = snapshot_of(bench)
    assert {problem.slice for problem in snapshot.errors} == set(DAMAGE)
    render_everything(snapshot)


def test_a_running_slice_with_no_record_keeps_its_figures(bench):
    holder(make_slice(bench, "web"))
    for path in bench.state.rglob("record.json"):
        path.write_text("[")
    snapshot = snapshot_of(bench)
    assert [problem[:2] for problem in snapshot.errors] == [("web", "damaged")]
    assert snapshot.slices[0].gpus[0].used_bytes == bench.used_bytes()


def test_absurd_records_reach_no_view(bench):
    for name in ("nan", "twice"):
        make_slice(bench, name, {"namespace": "n", "pod": "p", "container": "c"})
    (share,) = json.loads((folder_of(bench, "twice") / "record.json").read_text())["gpus"]
    change_record(bench, "nan", created_at=float("nan"), parent=folder_of(bench, "nan").name)
    change_record(bench, "twice", gpus=[share, share], kind="\ud800")
    folder = folder_of(bench, "twice")
    folder.rename(folder.with_name("nan@2"))
    lines = [
        line.rpartition(" ")[0]
        for line in render_everything(snapshot_of(bench)).splitlines()
        if line[0] != "#"
    ]
    assert len(lines) == len(set(lines))
    assert sum(line.startswith("hami_vgpu_memory_limit_bytes") for line in lines) == 3


def test_a_ledger_that_claims_too_much_is_refused_or_hides_no_escape(bench):
    launcher = make_slice(bench, "liar")
    holder(launcher)
    holder(bench, 32 * MIB)
    patch(launcher.ledger_path, COLUMNS_AT, struct.pack("<Q", 1 << 48 | GIB))
    assert snapshot_of(bench).gpus[0].outside_bytes == 32 * MIB
    patch(launcher.ledger_path, COLUMNS_AT, struct.pack("<Q", 1 << 48 | 1 << 47))
    assert "claims more memory" in snapshot_of(bench).errors[0].message


def test_false_ticks_give_figures_within_bounds(bench):
    launcher, chance = make_slice(bench, "liar"), random.Random(2)
    client = launcher.client()
    client.allocate(MIB)
    wait_for(lambda: snapshot_of(bench).slices[0].gpus[0].busy_ratio is not None, "a tick")
    client.signal(signal.SIGSTOP)
    tick_at = ffi.sizeof("struct vgpu_ledger") + 4096 + MAX_GPUS * ffi.sizeof("struct vgpu_holdings")
    places = COLUMNS_AT + ffi.offsetof("struct vgpu_column", "totals", "activity"), tick_at + ACTIVITY_IN_TICK
    watcher, size_bytes = Observer(host_of(bench)), ffi.sizeof("struct vgpu_activity")
    for junk in (b"\xff" * size_bytes, *(chance.randbytes(size_bytes) for _ in range(20))):
        for place in places:
            patch(launcher.ledger_path, place, junk)
        patch(launcher.ledger_path, tick_at + 8, struct.pack("<Q", time.time_ns()))
        snapshot = watcher.take()
        (liar,) = snapshot.slices
        for figures in (liar.gpus[0], liar.processes[0].gpus[0]):
            assert 0 <= figures.busy_ratio <= 1
            assert 0 <= figures.idle_seconds <= time.time()
            assert 1e6 < figures.busy_seconds <= time.time()
        render_everything(snapshot)
        top.draw(snapshot, 80, 24)


def test_a_damaged_bare_ledger_is_an_error_and_its_memory_stays_in_view(bench):
    launcher = bench.hami(HIP_DEVICE_MEMORY_LIMIT="1g")
    holder(launcher)
    patch(launcher.ledger_path, 8, b"\x02")
    snapshot = snapshot_of(bench)
    assert [problem.reason for problem in snapshot.errors] == ["newer"]
    assert snapshot.gpus[0].outside_bytes == bench.used_bytes()


def test_the_process_of_a_damaged_slice_is_not_called_an_escape(bench):
    launcher = make_slice(bench, "web")
    client, _ = holder(launcher)
    patch(launcher.ledger_path, 0, b"junk")
    done = bench.vgpu("ps")
    assert (str(client.pid) in done.stdout, "no slice" in done.stdout) == (True, False)
    assert done.stderr == "vgpu: slice web: cannot read the ledger: it is not a file that vgpu wrote\n"


@pytest.mark.parametrize("is_bare", [False, True])
def test_a_ledger_that_is_cut_and_scribbled_on_while_it_is_read(bench, is_bare):
    holder(make_slice(bench, "good"))
    launcher = bench.hami(HIP_DEVICE_MEMORY_LIMIT="1g") if is_bare else make_slice(bench, "bad")
    holder(launcher)
    with launcher.ledger_path.open("rb") as file:  # the ticks lie beyond a hole of many megabytes
        whole = file.read(COLUMNS_AT + ffi.sizeof("struct vgpu_column"))
    chance, stop = random.Random(5), threading.Event()
    watcher = Observer(host_of(bench))

    def vandalise():
        with launcher.ledger_path.open("r+b", buffering=0) as file:
            while not stop.is_set():
                os.pwrite(file.fileno(), whole, 0)
                start = chance.choice([12, 24, 1536, 2048, 4108, 4136, 8192, 40960, COLUMNS_AT])
                os.pwrite(file.fileno(), chance.randbytes(chance.randrange(64)), start)
                stop.wait(0.0003)
                file.truncate(chance.randrange(len(whole)))
                stop.wait(0.0003)

    vandal = threading.Thread(target=vandalise)
    vandal.start()
    try:
        error_count = snapshot_count = 0
        while error_count < 10 or snapshot_count < 50:
            snapshot = watcher.take()
            assert named(snapshot, "good").gpus[0].used_bytes == 64 * MIB
            render_everything(snapshot)
            error_count, snapshot_count = error_count + len(snapshot.errors), snapshot_count + 1
            assert snapshot_count < 10_000
    finally:
        stop.set()
        vandal.join()
