"""A full slice is not a crash."""

import signal
from pathlib import Path

import psutil
import pytest

from support import hip, wait_for
from support.bench import application_bytes
from support.client import GIB, MIB, OUT_OF_MEMORY, Reply
from support.toolchain import SUPPORT
from vgpu_shim import LEDGER_MAPPING_BYTES, OVERDRAFT_BYTES


def mappings(client, path):
    for line in Path(f"/proc/{client.pid}/maps").read_text().splitlines():
        if line.endswith(str(path)):
            start, end = (int(address, 16) for address in line.split()[0].split("-"))
            yield start, end - start


def work_on_streams(client, block, count=16):
    assert all(hip.copy_round_trip(client, block, hip.stream(client)) for _ in range(count))


@pytest.mark.core
@pytest.mark.hardware
def test_a_full_slice_still_makes_streams_within_its_limit(bench):
    held = bench.make_slice(4 * GIB)
    client = held.client()
    block = client.allocate(2 * MIB)
    filled = client.fill(last_bytes=4096)
    assert filled.error == OUT_OF_MEMORY
    assert filled.size_bytes >= 0.96 * 4 * GIB
    work_on_streams(client, block)
    assert held.ledger_bytes() == bench.used_bytes() <= bench.peak_bytes() <= 4 * GIB
    assert client.finish() == 0


def test_eight_processes_in_a_full_slice_overdraw_instead_of_crashing(bench):
    held = bench.make_slice(4 * GIB)
    clients = [held.client() for _ in range(8)]
    blocks = [client.allocate(2 * MIB) for client in clients]
    clients[0].fill()
    for client, block in zip(clients, blocks, strict=True):
        work_on_streams(client, block)
    (usage,) = held.usage().gpus.values()
    assert usage.use.used_bytes == bench.used_bytes()
    assert usage.peak_bytes == bench.peak_bytes() <= 4 * GIB + OVERDRAFT_BYTES
    assert usage.peak_overdraft_bytes == max(0, bench.peak_bytes() - 4 * GIB)
    assert usage.use.application_bytes == application_bytes(4 * GIB)
    assert [client.finish() for client in clients] == [0] * 8


@pytest.mark.core
def test_a_limit_below_use_stops_growth_and_nothing_else(bench):
    held = bench.make_slice(4 * GIB)
    client = held.client()
    block = client.allocate(3 * GIB)
    held.resize(GIB)
    assert client.memory_info() == (0, GIB)
    assert client.try_allocate(2 * MIB) == OUT_OF_MEMORY
    work_on_streams(client, block)
    client.free(block)
    assert held.ledger_bytes() == bench.used_bytes() < 128 * MIB
    client.allocate(512 * MIB)


def test_a_resize_between_reading_the_limit_and_charging_is_obeyed(bench):
    held = bench.make_slice(160 * GIB)
    client, route = held.light_client()
    client.allocate(2 * MIB, route)
    library = bench.toolchain.library("libstop.so", SUPPORT / "stop_at_write.c")
    stop_at_write = client.call(
        "dlsym", client.call("dlopen", str(library), 2).result, "stop_at_write"
    ).result
    (ledger,) = (
        start
        for start, size_bytes in mappings(client, held.ledger_path)
        if size_bytes == LEDGER_MAPPING_BYTES
    )
    client.check(stop_at_write, ledger, LEDGER_MAPPING_BYTES)

    client.send(route.allocate_command(150 * GIB))
    wait_for(lambda: psutil.Process(client.pid).status() == psutil.STATUS_STOPPED, "the charge to begin")
    held.resize(GIB)
    assert held.ledger_bytes() == 2 * MIB  # so a resize would book the rest to others
    client.signal(signal.SIGCONT)
    assert Reply.parse(client.receive()).status == OUT_OF_MEMORY
    assert held.ledger_bytes() == bench.peak_bytes() == 2 * MIB


@pytest.mark.core
def test_the_smallest_slice_runs_a_stream(bench):
    client = bench.make_slice(16 * MIB).client()
    work_on_streams(client, client.allocate(2 * MIB), count=1)
    assert bench.peak_bytes() <= 16 * MIB


def test_an_idle_process_holds_no_scratch_reserve(bench):
    hip.stream(bench.make_slice(4 * GIB).client())
    assert bench.peak_bytes() < 16 * MIB


def test_the_peak_leaves_out_the_dead(bench):
    held = bench.make_slice(4 * GIB)
    (first, route), (second, second_route) = held.light_client(), held.light_client()
    first.allocate(GIB, route)
    first.kill()
    second.allocate(2 * GIB, second_route)
    (usage,) = held.usage().gpus.values()
    assert usage.peak_bytes == bench.peak_bytes() == 2 * GIB
