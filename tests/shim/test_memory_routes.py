"""Every way to get VRAM stops at the limit, by the driver's books."""

import struct

import pytest

from support import hip
from support.bench import application_bytes
from support.client import GIB, MIB, OUT_OF_MEMORY, Out, call_command

BLOCK = 256 * MIB
NOT_SUPPORTED, HSA_OUT_OF_RESOURCES = 801, 0x1008


def assert_stops_at_the_limit(bench, client, allocate, limit_bytes=GIB):
    assert [allocate(client, BLOCK).status for _ in range(4)] == [0, 0, 0, OUT_OF_MEMORY]
    assert client.call("hipGetLastError").status == OUT_OF_MEMORY
    assert 3 * BLOCK <= bench.peak_bytes() <= application_bytes(limit_bytes)


@pytest.mark.core
@pytest.mark.hardware
def test_a_program_sees_and_gets_its_limit(bench, tenant):
    client = tenant.client()
    assert client.memory_info() == (bench.room_bytes(GIB), GIB)
    assert_stops_at_the_limit(bench, client, hip.ALLOCATORS["plain"])
    assert client.finish() == 0
    bench.wait_for_use(0)


@pytest.mark.hardware
@pytest.mark.parametrize("name", hip.ALLOCATORS)
def test_each_allocator_fails_as_on_a_full_card(bench, name):
    held = bench.make_slice(GIB)
    client = held.client()
    assert_stops_at_the_limit(bench, client, hip.ALLOCATORS[name])
    (usage,) = held.usage().gpus.values()
    assert usage.use.used_bytes == bench.used_bytes()
    assert (usage.use.application_bytes, usage.refusal_count) == (3 * BLOCK, 1)
    assert client.finish() == 0


@pytest.mark.parametrize("name", hip.ARRAY_ALLOCATORS)
def test_a_refused_array_does_not_spill_into_host_memory(make_bench, name):
    bench = make_bench("w7900")
    assert_stops_at_the_limit(bench, bench.make_slice(GIB).client(), hip.ARRAY_ALLOCATORS[name])
    assert {block.kind for block in bench.machine.allocations() if block.size_bytes >= BLOCK} == {"vram"}


@pytest.mark.parametrize("name", hip.MIPMAP_ALLOCATORS)
def test_mipmaps_are_limited_where_the_runtime_has_them(make_bench, name):
    bench, allocate = make_bench("w7900"), hip.MIPMAP_ALLOCATORS[name]
    unlimited_status = allocate(bench.client(), 2 * MIB).status
    status = allocate(bench.make_slice(BLOCK // 2).client(), BLOCK).status
    assert unlimited_status in (0, NOT_SUPPORTED)
    assert status == (unlimited_status or OUT_OF_MEMORY)
    assert bench.peak_bytes() < BLOCK


def test_no_allocator_crashes_as_the_first_call_on_a_full_slice(make_bench):
    bench = make_bench("w7900")
    held = bench.make_slice(GIB)
    held.client().fill()
    for allocate in {**hip.ALLOCATORS, **hip.ARRAY_ALLOCATORS}.values():
        client = held.client()
        assert allocate(client, 2 * MIB).status == OUT_OF_MEMORY
        assert client.finish() == 0
    assert bench.peak_bytes() <= GIB


@pytest.mark.core
@pytest.mark.parametrize("free", ["hipFree", "hipHostFree", "hipFreeAsync"])
def test_managed_memory_shares_the_limit_until_it_is_freed(bench, free):
    client = bench.make_slice(GIB).client()
    managed = client.check("hipMallocManaged", Out(), 2 * BLOCK, 1).value
    client.allocate(BLOCK)
    assert client.try_allocate(BLOCK) == OUT_OF_MEMORY
    refused = client.call("hipMallocManaged", b"\xff" * 8, BLOCK, 1)
    assert (refused.status, refused.value) == (OUT_OF_MEMORY, 0)
    assert client.call("hipGetLastError").status == OUT_OF_MEMORY
    if client.call(free, managed, 0).status != 0:
        assert client.try_allocate(BLOCK) == OUT_OF_MEMORY
        client.free(managed)
    client.allocate(2 * BLOCK)
    assert 3 * BLOCK <= bench.used_bytes() <= GIB


@pytest.mark.parametrize("count", [1, 2])
def test_a_reset_refunds_what_it_really_frees(make_bench, count):
    bench = make_bench(count=count)
    held = bench.make_slice([GIB] * count)
    client = held.client()
    managed = client.check("hipMallocManaged", Out(), BLOCK, 1).value
    client.allocate(BLOCK)
    client.check("hipDeviceReset")
    is_still_mapped = client.call("msync", managed, 4096, 1).status == 0
    assert bench.used_bytes() < BLOCK
    assert held.ledger_bytes() == bench.used_bytes() + BLOCK * is_still_mapped


@pytest.mark.core
@pytest.mark.parametrize("function", ["hsa_amd_memory_pool_allocate", "hsa_memory_allocate"])
def test_direct_hsa_stops_short_of_the_reserve(bench, function):
    client = bench.make_slice(64 * MIB).client()
    flags = [0] if "pool" in function else []
    pool = hip.hsa_pool(client)
    statuses = [client.call(function, pool, 4 * MIB, *flags, Out()).status for _ in range(16)]
    assert statuses == [0] * 14 + [HSA_OUT_OF_RESOURCES] * 2
    assert bench.peak_bytes() == application_bytes(64 * MIB)


def test_graph_nodes_stop_short_of_the_reserve(bench):
    client = bench.make_slice(GIB).client()
    stream = hip.stream(client)
    client.check("hipStreamBeginCapture", stream, 0)
    for _ in range(5):
        client.check("hipMallocAsync", Out(), 200 * MIB, stream)
    graph = client.check("hipStreamEndCapture", stream, Out()).value
    runnable = client.check("hipGraphInstantiate", Out(), graph, None, None, 0).value
    client.call("hipGraphLaunch", runnable, stream)
    client.call("hipStreamSynchronize", stream)
    assert 800 * MIB <= bench.peak_bytes() <= application_bytes(GIB)


@pytest.mark.parametrize("stream", [0, 2], ids=["null", "per-thread"])
def test_a_default_stream_can_still_be_made_inside_a_refused_call(bench, stream):
    client = bench.make_slice(GIB).client()
    client.fill()
    assert client.call("hipMallocAsync", Out(), BLOCK, stream).status == OUT_OF_MEMORY
    client.check("hipStreamSynchronize", stream)
    assert bench.peak_bytes() <= GIB


@pytest.mark.parametrize("per_thread", [False, True])
def test_a_capture_is_not_disturbed(bench, per_thread):
    """A synchronising call of the shim's would end it with an error."""
    client = bench.make_slice(GIB, range(76)).client()
    stream = 2 if per_thread else hip.stream(client)
    client.check("hipStreamBeginCapture", stream, 0)
    block = client.check("hipMallocAsync", Out(), BLOCK, stream).value
    client.memory_info()
    hip.properties(client)
    client.check("hipFreeAsync", block, stream)
    graph = client.check("hipStreamEndCapture", stream, Out()).value
    assert client.check("hipGraphGetNodes", graph, None, Out()).value == 2


def test_virtual_memory_from_a_new_thread_is_charged_where_it_lies(make_bench):
    bench = make_bench(count=2)
    held = bench.make_slice([GIB, GIB])
    client = held.client()
    # ROCm 7.2 takes VRAM on the thread's current GPU, whatever is asked for. ROCm 6 refuses the host.
    totals = [[BLOCK, 0], [2 * BLOCK, 0]] if bench.runtime.version >= (7,) else [[0, BLOCK]] * 2
    for location, expected in zip((hip.DEVICE, hip.HOST), totals, strict=True):
        client.threads(1, call_command("hipMemCreate", Out(), BLOCK, hip.handle_properties(1, location), 0))
        assert [held.ledger_bytes(0), held.ledger_bytes(1)] == expected
        assert [bench.used_bytes(0), bench.used_bytes(1)] == expected


@pytest.mark.core
def test_wrong_calls_get_the_runtimes_own_answers(bench):
    calls = [
        ("hipFree", 0x12345000),
        ("hipFree", None),
        ("hipMalloc", None, MIB),
        ("hipMalloc", Out(), 0),
        ("hipMalloc", Out(), -1),
        ("hipMallocManaged", None, MIB, 1),
        ("hipMallocManaged", Out(), MIB, 99),
        ("hipDeviceTotalMem", Out(), 7),
        ("hipDeviceTotalMem", None, 0),
        ("hipDeviceGetAttribute", Out(), 84, -1),
    ]
    held = bench.make_slice(GIB)
    bare, limited = bench.client(), held.client()
    assert [limited.call(*call).status for call in calls] == [bare.call(*call).status for call in calls]
    bare.kill()
    assert held.ledger_bytes() == bench.used_bytes() < 16 * MIB


def test_vram_taken_through_libdrm_is_limited(bench):
    held = bench.make_slice(GIB)
    client = held.client()
    client.check("hipInit", 0)
    render_node = client.open(f"/dev/dri/renderD{bench.gpus[0].render_minor}")
    device = client.check("amdgpu_device_initialize", render_node, Out(4), Out(4), Out()).values[2]

    def allocate(domain):
        return client.call(
            "amdgpu_bo_alloc", device, struct.pack("QQI4xQ", 600 * MIB, 4096, domain, 0), Out()
        )

    in_vram, refused, in_host_memory = allocate(4), allocate(4), allocate(2)
    assert (in_vram.status, refused.status, in_host_memory.status) == (0, -12, 0)
    assert held.ledger_bytes() == bench.used_bytes() == 600 * MIB
    client.check("amdgpu_bo_free", in_vram.values[1])
    assert held.ledger_bytes() == bench.used_bytes() == 0


def test_an_apu_meets_its_limit(make_bench):
    bench = make_bench("mi300a")
    client = bench.make_slice(GIB).client()
    assert client.memory_info() == (application_bytes(GIB), GIB)
    assert_stops_at_the_limit(bench, client, hip.ALLOCATORS["plain"])


def test_oversubscription_passes_the_card_and_still_binds(make_bench):
    bench = make_bench("mi300x@1G")
    tenant = bench.hami(HIP_DEVICE_MEMORY_LIMIT="2g", HIP_OVERSUBSCRIBE="true")
    client = tenant.client()
    blocks = [client.allocate(768 * MIB) for _ in range(2)]
    assert client.memory_info() == (application_bytes(2 * GIB) - 1536 * MIB, 2 * GIB)
    assert client.try_allocate(768 * MIB) == OUT_OF_MEMORY
    assert hip.copy_round_trip(client, blocks[1])
    assert bench.peak_bytes() < 16 * MIB
    assert client.try_allocate(0) == 0
    client.free(blocks[0])
    client.allocate(768 * MIB)
