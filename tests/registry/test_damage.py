"""A damaged or newer slice keeps its room, and stops nobody else."""

import contextlib
import json
import os

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cli.commands import assert_refused, booked, folder_of, host_of, kill_supervisor
from support.client import GIB
from vgpu.hardware.topology import Gpu
from vgpu.placement.allocation import Allocation
from vgpu.registry import record
from vgpu.request.parse import parse_request
from vgpu.slices import book

SAMPLE = record.Record(
    "job",
    record.RUN,
    "alice",
    1.5,
    (Allocation(Gpu.absent("GPU-1")._replace(gpu_id=7), GIB, 0xFF, True),),
    {"a": "\x1b"},
)


STORED = json.loads(SAMPLE.encode())


def edited(**changes):
    return lambda path: path.write_text(json.dumps({**json.loads(path.read_text()), **changes}))


def replaced(make):
    return lambda path: (path.unlink(), make(path))


DAMAGE = {
    "empty": lambda path: path.write_bytes(b""),
    "random": lambda path: path.write_bytes(bytes(range(256)) * 40),
    "deep": lambda path: path.write_text("[" * 100_000),
    "huge": lambda path: os.truncate(path, 1 << 40),
    "fifo": replaced(os.mkfifo),
    "folder": replaced(os.mkdir),
    "link": replaced(lambda path: path.symlink_to("/dev/zero")),
    "missing": os.unlink,
    "newer": edited(version=2, gpus="another layout"),
    "understated": edited(gpus=[]),
    "unknown key": edited(colour="red"),
}


def next_grant(bench):
    return book.preview(host_of(bench), parse_request(cores=25), book.Description()).record.allocations[0]


def test_whatever_happens_to_a_record_the_grant_says_what_is_booked(bench):
    client = bench.run_client("--name", "job", "--cores", "25", "--memory", "3G")
    path, expected = folder_of(bench, "job") / "record.json", next_grant(bench)
    content = path.read_bytes()
    assert not expected.cu_mask & 1
    for name, damage in DAMAGE.items():
        damage(path)
        assert next_grant(bench) == expected, name
        assert [booking.allocation.held_bytes for booking in host_of(bench).bookings()] == [3 * GIB], name
        with contextlib.suppress(FileNotFoundError):
            (path.rmdir if path.is_dir() else path.unlink)()
        path.write_bytes(content)

    DAMAGE["newer"](path)
    assert_refused(bench.vgpu("resize", "job", "--memory", "1G"), "newer vgpu", status=1)
    DAMAGE["random"](path)
    assert_refused(bench.vgpu("resize", "job", "--memory", "1G"), "damaged", status=1)
    kill_supervisor(client)
    client.kill()
    assert booked(bench) == []


def test_with_a_damaged_grant_the_record_says_what_is_booked(bench):
    bench.run_client("--name", "job", "--cores", "25")
    expected = next_grant(bench)
    with open(folder_of(bench, "job") / "grant", "r+b") as grant:
        grant.write(b"junk")
    assert next_grant(bench) == expected


def test_a_damaged_slice_on_shared_cus_still_shares_them(bench):
    bench.run_client("--name", "job", "--memory", "1G")
    DAMAGE["empty"](folder_of(bench, "job") / "record.json")
    assert bench.vgpu_run("--memory", "1G", "true").returncode == 0


def test_a_damaged_standing_slice_can_be_removed(bench):
    bench.vgpu("create", "web", "--memory", "1G")
    copies = list(bench.state.glob("**/web@*/record.json"))
    DAMAGE["random"](copies[0])
    assert bench.vgpu_run("--slice", "web", "true").returncode == 0
    DAMAGE["random"](copies[0])
    DAMAGE["random"](copies[1])
    assert booked(bench) == ["web"]
    assert bench.vgpu("remove", "web").returncode == 0
    assert booked(bench) == []


def test_strays_in_the_registry_are_ignored(bench):
    bench.vgpu_run("true")
    registry, elsewhere = host_of(bench).registry.folder, bench.folder / "elsewhere"
    elsewhere.mkdir()
    (elsewhere / "grant").write_text("precious")
    (registry / "link@1").symlink_to(elsewhere)
    (registry / "half-made@2").mkdir()
    os.mkfifo(registry / "fifo@3")
    assert bench.vgpu_run("--name", "link", "true").returncode == 0
    assert (elsewhere / "grant").read_text() == "precious"


def test_a_record_survives_its_encoding():
    assert record.decode(SAMPLE.encode(), ()) == SAMPLE


def test_the_released_format_stays_readable():
    released = b"""{"version": 1, "name": "job", "kind": "run", "owner": "alice", "created_at": 1.5,
        "labels": {"a": "\\u001b"}, "gpus": [{"id": "GPU-1", "gpu_id": 7, "memory_bytes": 1073741824,
        "cu_mask": "0xff", "shared": false, "booked_bytes": 1073741824}]}"""
    assert record.decode(released, ()) == SAMPLE


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=3), inner, max_size=2),
    max_leaves=3,
)


@settings(derandomize=True, max_examples=200, deadline=None, database=None)
@given(st.sampled_from([*STORED, *STORED["gpus"][0]]), VALUES)
def test_any_value_in_any_field_is_read_or_refused(field, value):
    fields = json.loads(SAMPLE.encode())
    (fields if field in fields else fields["gpus"][0])[field] = value
    with contextlib.suppress(record.RecordError):
        decoded = record.decode(json.dumps(fields).encode(), ())
        assert record.decode(decoded.encode(), ()).allocations == decoded.allocations


@pytest.mark.parametrize("name", ["", "-a", "../x", "a:b", "a@b", "a b", "é", "x" * 64, "a\n"])
def test_names_that_would_break_a_path_are_refused(name):
    with pytest.raises(record.VgpuError, match="cannot name a slice"):
        record.check_name(name)
