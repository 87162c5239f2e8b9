"""What a program is told about its GPU's memory."""

import pytest

from support import hip
from support.client import GIB, MIB, OUT_OF_MEMORY, Out

TOTAL_MEMORY = 84


def totals(client, device=0):
    client.check("hipSetDevice", device)
    found = {client.memory_info()[1], client.check("hipDeviceTotalMem", Out(), device).value}
    return found | {total_bytes for total_bytes, _ in hip.properties(client, device)}


@pytest.mark.core
@pytest.mark.hardware
def test_every_query_gives_the_limit(tenant, rocm):
    client = tenant.client()
    assert totals(client) == {GIB}
    assert rocm.version < (6,) or hip.attribute(client, TOTAL_MEMORY) == GIB
    pool = hip.hsa_pool(client)
    assert client.check("hsa_amd_memory_pool_get_info", pool, 2, Out()).value == GIB
    assert client.check("hsa_region_get_info", pool, 2, Out()).value == GIB


@pytest.mark.core
def test_each_gpu_reports_its_own_figures_in_hips_order(make_bench):
    bench = make_bench(count=3)
    held = bench.make_slice([GIB, 2 * GIB, 3 * GIB], variables={"ROCR_VISIBLE_DEVICES": "0,1,2"})
    client = held.client(HIP_VISIBLE_DEVICES="2,0")
    client.allocate(GIB)
    assert (totals(client, 0), client.memory_info()[0]) == ({3 * GIB}, bench.room_bytes(3 * GIB, 2))
    assert (totals(client, 1), client.memory_info()[0]) == ({GIB}, bench.room_bytes(GIB))
    assert bench.used_bytes(2) // GIB == 1


@pytest.mark.core
@pytest.mark.hardware
@pytest.mark.parametrize("is_warm", [False, True])
def test_what_is_free_can_be_allocated(bench, is_warm):
    client = bench.make_slice(GIB + 12345).client()
    if is_warm:
        hip.copy_round_trip(client, client.allocate(12345), hip.stream(client))
    client.allocate(client.memory_info()[0])
    assert client.memory_info()[0] == 0
    assert client.try_allocate(4 * MIB) == OUT_OF_MEMORY
    assert GIB * 0.85 < bench.peak_bytes() <= GIB


@pytest.mark.core
def test_free_follows_siblings_living_and_dead(bench, tenant):
    client, sibling = tenant.client(), tenant.client()
    sibling.allocate(512 * MIB)
    assert client.memory_info()[0] == bench.room_bytes(GIB) < 512 * MIB
    sibling.kill()
    assert client.memory_info()[0] == bench.room_bytes(GIB) > 512 * MIB


def test_no_figure_exceeds_what_the_card_has(make_bench):
    bench = make_bench("w7900@16G")
    client = bench.make_slice(32 * GIB).client()
    assert totals(client) == {16 * GIB}
    bench.client().allocate(2 * GIB)
    assert 13 * GIB < client.memory_info()[0] <= 14 * GIB
    bench.machine.hold_for_graphics(0, 11 * GIB)
    free_bytes = client.memory_info()[0]
    assert 2 * GIB < free_bytes <= 3 * GIB
    client.allocate(free_bytes)


@pytest.mark.core
def test_hsa_refuses_more_than_the_largest_allocation_as_a_card_of_that_size_does(make_bench):
    def statuses(client):
        pool = hip.hsa_pool(client)
        largest = client.check("hsa_amd_memory_pool_get_info", pool, 16, Out()).value
        client.check("hsa_memory_allocate", pool, GIB, Out())
        found = []
        for size_bytes in (largest, largest + 4096):
            found.append(client.call("hsa_amd_memory_pool_allocate", pool, size_bytes, 0, Out()).status)
            found.append(client.call("hsa_memory_allocate", pool, size_bytes, Out()).status)
        return found

    in_slice = statuses(make_bench("mi210").make_slice(4 * GIB).client())
    assert in_slice == statuses(make_bench("mi210@4G").client()) == [0x1008, 0x1008, 0x1003, 0x1003]


def test_a_raised_limit_shows_and_can_be_used_at_once(bench):
    held = bench.make_slice(2 * GIB, variables={"HIP_DEVICE_MEMORY_LIMIT": "2048m"})
    client = held.client()
    assert client.try_allocate(3 * GIB) == OUT_OF_MEMORY
    held.resize(4 * GIB)
    assert totals(client) == totals(held.client()) == {4 * GIB}
    client.allocate(3 * GIB)
    assert bench.used_bytes() == 3 * GIB


def test_without_a_limit_every_figure_is_the_cards(bench):
    bare, shimmed = bench.client(), bench.hami_client(HIP_DEVICE_MEMORY_LIMIT="0")
    assert shimmed.memory_info() == bare.memory_info()
    assert hip.properties(shimmed) == hip.properties(bare)
    assert shimmed.stderr == ""
