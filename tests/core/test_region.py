"""The stored formats. The offsets here are those of version 1 and never change."""

import fcntl
import os
import struct
import tempfile
from contextlib import contextmanager, suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import vgpu_shim
from vgpu_shim import UNLIMITED, GpuGrant, Grant, NewerRegionError, RegionError, Use

GRANT = Grant("web", (GpuGrant(7, 1 << 34, frozenset(range(76))), GpuGrant(9, UNLIMITED)), "low", True)
SLOTS_AT, COLUMNS_AT, COUNTERS_BYTES = 40960, 303104, 32768
seeded = settings(derandomize=True, deadline=None, database=None, max_examples=150)


def laid_out(size_bytes, *fields):
    data = bytearray(size_bytes)
    for offset, layout, *values in fields:
        struct.pack_into(f"<{layout}", data, offset, *values)
    return data


def grant_version_1(ledger_id=5):
    return laid_out(
        4096 + 2 * 256,
        (0, "8sIIQIIQ", b"VGPUGRNT", 1, 3, ledger_id, 2, 2, 512 << 20),
        (48, "Q", 0xAF63DC4C8601EC8C),  # FNV-1a of "a"
        (256, "3s", b"web"),
        (1024, "3s", b"1,0"),
        (4096, "QQI", 1 << 34, 0, 7),
        (4096 + 128, "10s", ((1 << 76) - 1).to_bytes(10, "little")),
        (4096 + 256, "QQI", (1 << 64) - 1, 0, 9),
    )


def ledger_version_1():
    """Two slots of generation 3, each with 100 bytes on GPU 7."""
    counters = [
        (COLUMNS_AT + kind * COUNTERS_BYTES, "2Q", *[3 << 48 | held_bytes] * 2)
        for kind, held_bytes in enumerate([100, 30, 20, 10])
    ]
    return laid_out(
        COLUMNS_AT + 4 * COUNTERS_BYTES + 4096,
        (0, "8sIIQ", b"VGPULDGR", 1, 2, 5),
        (1536, "I", 7),
        (2048, "QQQQIIQ", 11, 12, 13, 14, 7, 42, 99),
        (SLOTS_AT, "IIQQI20x16s", 3, 41, 99, 1, 1000, b"gone"),
        (SLOTS_AT + 64, "IIQQI4xQ8x16s", 3, 42, 99, 2, 1000, 4096, b"vllm"),
        *counters,
        (COLUMNS_AT + 4 * COUNTERS_BYTES, "3Q", 500, 6, 4),
    )


@contextmanager
def stored(data=b""):
    with tempfile.TemporaryFile(buffering=0) as file:
        file.write(data)
        yield file.fileno()


@contextmanager
def reopened(fd):
    with open(f"/proc/self/fd/{fd}", "rb+") as file:
        yield file.fileno()


@contextmanager
def live_slot(fd, slot):
    with reopened(fd) as owner:
        fcntl.fcntl(owner, fcntl.F_OFD_SETLK, struct.pack("hhqqi4x", fcntl.F_WRLCK, 0, 1 + slot, 1, 0))
        yield


def test_a_version_1_grant_opens_whole():
    with stored(grant_version_1()) as fd:
        assert vgpu_shim.read_grant(fd) == GRANT


def test_a_grant_is_written_as_version_1():
    with stored() as grant_fd, stored() as ledger_fd:
        variables = {"HIP_DEVICE_MEMORY_LIMIT": "a", "ROCR_VISIBLE_DEVICES": "1,0"}
        vgpu_shim.write_slice(grant_fd, ledger_fd, GRANT, variables)
        (ledger_id,) = struct.unpack("<Q", os.pread(ledger_fd, 8, 16))
        assert os.pread(grant_fd, 1 << 20, 0) == grant_version_1(ledger_id)
        assert vgpu_shim.read_ledger(ledger_fd) == ({}, (), ())


def test_a_version_1_ledger_opens_whole_and_counts_only_the_living():
    with stored(ledger_version_1()) as fd, live_slot(fd, 1):
        usage = vgpu_shim.read_ledger(fd)
    use = Use(application_bytes=50, runtime_bytes=30, managed_bytes=20, overdraft_bytes=10)
    assert usage.gpus == {7: (use, 500, 6, 4)}
    assert usage.processes == ((42, 99, 1000, "vllm", 2, {7: use}, 4096),)
    assert usage.recent_refusals == ((11, 7, 42, 99, 12, 13, 14),)


def test_spills_and_shared_buffers_are_read_from_their_places():
    totals_at, holdings_at = COLUMNS_AT + 4 * COUNTERS_BYTES, vgpu_shim.LEDGER_MAPPING_BYTES + 4096
    of_dead, of_live, of_maker = 3 << 48, 3 << 48 | 1 << 36, 1 << 35
    with stored(ledger_version_1()) as fd, live_slot(fd, 1):
        # The holdings' reach, the count of imports, the peak of spills, and two processes' spills in pages.
        os.pwrite(fd, struct.pack("<I4Q", 4, 2, 9000, of_dead | 5, of_live | 2), totals_at + 44)
        with pytest.raises(RegionError, match="truncated"):
            vgpu_shim.read_ledger(fd)
        os.pwrite(
            fd, struct.pack("<6Q", of_dead | of_maker | 7, 0, of_live | 7, 0, of_live | 7, 0), holdings_at
        )
        os.truncate(fd, holdings_at + 516 * 1024)
        (usage,) = vgpu_shim.read_ledger(fd).gpus.values()
    assert (usage.use.application_bytes, usage.use.spilled_bytes) == (50 + 7 * 4096, 2 * 4096)
    assert usage.peak_spilled_bytes == 9000


def test_a_resize_changes_one_limit_in_place():
    with stored(grant_version_1()) as fd:
        vgpu_shim.set_limit(fd, 9, 1 << 30)
        assert vgpu_shim.read_grant(fd).gpus == (GRANT.gpus[0], GpuGrant(9, 1 << 30))
        with pytest.raises(RegionError, match="no GPU with KFD id 8"):
            vgpu_shim.set_limit(fd, 8, 1 << 30)


def test_a_hold_lasts_as_long_as_its_open_file():
    with stored(grant_version_1()) as fd:
        with reopened(fd) as holder:
            assert not vgpu_shim.is_held(fd)
            vgpu_shim.hold(holder)
            assert vgpu_shim.is_held(fd)
        assert not vgpu_shim.is_held(fd)


FORMATS = [(grant_version_1, vgpu_shim.read_grant), (ledger_version_1, vgpu_shim.read_ledger)]


@pytest.mark.parametrize(("make", "read"), FORMATS)
def test_files_that_cannot_be_read_say_why(make, read):
    newer = make()
    newer[8] = 2
    for data, kind, problem in [
        (b"", RegionError, "truncated"),
        (make()[:-1], RegionError, "truncated"),
        (b"#!/bin/sh\n" * 1000, RegionError, "not a file that vgpu wrote"),
        (newer, NewerRegionError, "newer vgpu"),
    ]:
        with stored(data) as fd, pytest.raises(kind, match=problem):
            read(fd)


@pytest.mark.parametrize(("make", "read"), FORMATS)
def test_a_pipe_is_refused_without_waiting(make, read):
    reader, writer = os.pipe()
    with os.fdopen(reader), os.fdopen(writer, "w"), pytest.raises(RegionError):
        read(reader)


@seeded
@given(
    st.lists(
        st.tuples(st.sampled_from([0, 1536, SLOTS_AT, COLUMNS_AT]), st.integers(0, 99), st.integers(0, 255))
    )
)
def test_a_damaged_ledger_is_refused_or_reads_sanely(damage):
    data = ledger_version_1()
    for part, offset, byte in damage:
        data[part + offset] = byte
    with stored(data) as fd, live_slot(fd, 1), suppress(RegionError):
        for gpu in vgpu_shim.read_ledger(fd).gpus.values():
            assert gpu.use.overdraft_bytes <= gpu.use.runtime_bytes <= gpu.use.used_bytes < 1 << 48


@seeded
@given(
    st.text(st.characters(codec="utf-8", exclude_characters="\0"), max_size=60),
    st.lists(
        st.builds(
            GpuGrant,
            st.integers(1, (1 << 32) - 1),
            st.integers(0, 1 << 44) | st.just(UNLIMITED),
            st.none() | st.frozensets(st.integers(0, 1023), min_size=1, max_size=5),
        ),
        max_size=4,
    ),
    st.sampled_from([None, "high", "low"]),
)
def test_any_grant_reads_back_as_written(name, gpus, priority):
    grant = Grant(name, tuple(gpus), priority)
    with stored() as grant_fd, stored() as ledger_fd:
        vgpu_shim.write_slice(grant_fd, ledger_fd, grant, {})
        assert vgpu_shim.read_grant(grant_fd) == grant
