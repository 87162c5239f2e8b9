"""A full slice is not a crash."""

import pytest

from support import hip
from support.bench import application_bytes
from support.client import GIB, MIB, OUT_OF_MEMORY
from vgpu_shim import OVERDRAFT_BYTES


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


def test_the_overdraft_is_bounded_for_the_slice_and_returns(bench):
    held = bench.make_slice(64 * MIB)

    def take_as_the_runtime(size_bytes):
        client, route = held.light_client()
        request = (1 << 32, size_bytes, 0, 0, bench.gpus[0].gpu_id, 0xF0000001)
        for count in range(1000):
            address = request[0] + count * size_bytes
            if client.ioctl(route.extra >> 32, 0xC0284B16, "4Q2I", address, *request[1:])[0]:
                return client
        raise AssertionError("never refused")

    take_as_the_runtime(16 * MIB)
    assert bench.used_bytes() == 64 * MIB
    overdrawn = take_as_the_runtime(8 * MIB)
    take_as_the_runtime(4096)
    assert bench.peak_bytes() == 64 * MIB + OVERDRAFT_BYTES
    overdrawn.kill()
    take_as_the_runtime(8 * MIB)
    assert held.ledger_bytes() == bench.used_bytes() == bench.peak_bytes() == 64 * MIB + OVERDRAFT_BYTES


@pytest.mark.core
def test_the_smallest_slice_runs_a_stream(bench):
    client = bench.make_slice(16 * MIB).client()
    work_on_streams(client, client.allocate(2 * MIB), count=1)
    assert bench.peak_bytes() <= 16 * MIB


def test_an_idle_process_holds_no_scratch_reserve(bench):
    hip.stream(bench.make_slice(16 * GIB).client())
    assert bench.peak_bytes() < 16 * MIB


def test_the_peak_leaves_out_the_dead(bench):
    held = bench.make_slice(4 * GIB)
    (first, route), (second, second_route) = held.light_client(), held.light_client()
    first.allocate(GIB, route)
    first.kill()
    second.allocate(2 * GIB, second_route)
    (usage,) = held.usage().gpus.values()
    assert usage.peak_bytes == bench.peak_bytes() == 2 * GIB
