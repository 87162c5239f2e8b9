"""Past its limit the runtime overdraws by the slice's share, and past that it spills into host memory."""

import pytest

import vgpu_shim
from simulator import kernels
from support import hip
from support.bench import application_bytes
from support.client import GIB, HIP, MIB, OUT_OF_MEMORY, Out, Reply

ALLOCATE, GEM_CREATE = 0xC0284B16, 0xC0206440
SPILL_WARNING = "so they go to host memory"


def make_slice(bench, limit_bytes, share_bytes):
    held = bench.make_slice(limit_bytes)
    set_share(held, share_bytes)
    return held


def set_share(held, share_bytes):
    with held.grant_path.open("rb+") as file:
        vgpu_shim.set_overdraft(file.fileno(), share_bytes)


def usage_of(held):
    (usage,) = held.usage().gpus.values()
    return usage


def take_as_the_runtime(client, route, size_bytes, count):
    """Allocations with an address, made outside any allocator. Returns the handles that were granted."""
    request = (1 << 32, size_bytes, 0, 0, route.extra & 0xFFFFFFFF, 0xF0000001)
    replies = [client.ioctl(route.extra >> 32, ALLOCATE, "4Q2I", *request) for _ in range(count)]
    return [fields[2] for error, fields in replies if not error]


def instantiate_graphs(client, count):
    """HIP takes VRAM for the kernel arguments of each."""
    host, stream = client.check("hipHostMalloc", Out(), 4096, 0).value, hip.stream(client)
    for _ in range(count):
        client.check("hipStreamBeginCapture", stream, 0)
        client.check("hipMemsetAsync", host, 0, 64, stream)
        graph = client.check("hipStreamEndCapture", stream, Out()).value
        client.check("hipGraphInstantiate", Out(), graph, None, None, 0)


def test_the_share_bounds_the_whole_slice_and_returns(bench):
    held = make_slice(bench, 64 * MIB, 32 * MIB)
    filling, overdrawing, spilling = (held.light_client() for _ in range(3))
    assert len(take_as_the_runtime(*filling, 16 * MIB, 5)) == 4
    assert len(take_as_the_runtime(*overdrawing, 8 * MIB, 4)) == 4
    spills = take_as_the_runtime(*spilling, 8 * MIB, 3)
    in_host = [block.size_bytes for block in bench.machine.allocations() if block.kind == "gtt"]
    usage = usage_of(held)
    assert (usage.use.overdraft_bytes, usage.use.spilled_bytes, usage.refusal_count) == (
        32 * MIB,
        24 * MIB,
        1,
    )
    assert (in_host, spilling[0].stderr.count(SPILL_WARNING)) == ([8 * MIB] * 3, 1)

    spilling[0].free(spills[0], spilling[1])
    overdrawing[0].kill()
    take_as_the_runtime(*spilling, 8 * MIB, 4)
    assert held.ledger_bytes() == bench.used_bytes() == bench.peak_bytes() == 96 * MIB
    assert (usage_of(held).use.spilled_bytes, usage_of(held).peak_spilled_bytes) == (16 * MIB, 24 * MIB)
    set_share(held, 40 * MIB)
    take_as_the_runtime(*spilling, 8 * MIB, 2)
    assert bench.used_bytes() == 104 * MIB


def test_a_small_buffer_made_through_drm_spills_too(bench):
    held = make_slice(bench, 16 * MIB, 0)
    client, _ = held.light_client()
    render_node = client.open(f"/dev/dri/renderD{bench.gpus[0].render_minor}")
    assert not any(client.ioctl(render_node, GEM_CREATE, "4Q", 8 * MIB, 4096, 4, 0)[0] for _ in range(3))
    assert (bench.peak_bytes(), usage_of(held).use.spilled_bytes) == (16 * MIB, 8 * MIB)


@pytest.mark.parametrize(("limit", "share_mib"), [("48896m", 256), ("191g", 512), ("764m", 4)])
def test_a_slice_of_variables_alone_takes_the_share_of_a_default_booking(make_bench, limit, share_mib):
    bench = make_bench("mi300x")
    tenant = bench.hami(HIP_DEVICE_MEMORY_LIMIT=limit)
    client, route = tenant.light_client()
    client.fill(route)
    take_as_the_runtime(client, route, 4 * MIB, 200)
    assert bench.peak_bytes() == vgpu_shim.parse_size(limit) + share_mib * MIB
    assert usage_of(tenant).use.spilled_bytes


@pytest.mark.parametrize("count", [4, 40])
def test_greedy_neighbours_leave_the_last_slice_its_limit(make_bench, count):
    bench = make_bench("mi300x@10G")
    limit_bytes, share_bytes = (10 * GIB - 320 * MIB) // count, 320 * MIB // count
    *greedy, last = (make_slice(bench, limit_bytes, share_bytes) for _ in range(count))
    for held in greedy:
        client, route = held.light_client()
        client.fill(route)
        assert len(take_as_the_runtime(client, route, 8 * MIB, 200 // count + 10)) == 200 // count + 10
        assert usage_of(held).use.spilled_bytes
    client = last.client()
    client.allocate(2 * MIB)
    assert client.fill().size_bytes >= application_bytes(limit_bytes) - 4 * MIB
    instantiate_graphs(client, 200)
    assert bench.machine.books().gpus[0].refusals == 0
    assert client.finish() == 0


@pytest.mark.parametrize("share_mib", [0, 25])
def test_a_job_whose_limit_is_lowered_below_its_use_goes_on(bench, share_mib):
    held = make_slice(bench, 12 * GIB, share_mib * MIB)
    client = held.client()
    block = client.allocate(6 * GIB)
    held.resize(4 * GIB)
    instantiate_graphs(client, 600)
    assert all(hip.copy_round_trip(client, block, hip.stream(client)) for _ in range(8))
    for source in (kernels.with_global(MIB), kernels.with_scratch(64)):
        assert kernels.launch(client, kernels.load_kernel(client, source)[1]) == 0
    client.check("hipDeviceSynchronize")
    assert bench.machine.books().gpus[0].launches == 2
    assert held.ledger_bytes() == bench.used_bytes() <= bench.peak_bytes() <= 6 * GIB + share_mib * MIB
    assert client.stderr.count(SPILL_WARNING) == 1
    assert client.finish() == 0


@pytest.mark.parametrize(
    "source", [kernels.with_scratch(16384), kernels.with_global(40 * MIB)], ids=["scratch", "code"]
)
def test_a_lowered_job_still_runs_kernels_that_need_much_of_the_runtime(bench, source):
    held = make_slice(bench, 4 * GIB, 0)
    client = held.client()
    client.allocate(3 * GIB)
    held.resize(GIB)
    assert kernels.launch(client, kernels.load_kernel(client, source)[1]) == 0
    client.check("hipDeviceSynchronize")
    assert (bench.machine.books().gpus[0].launches, bench.peak_bytes()) == (1, 3 * GIB)


def test_the_runtime_survives_a_card_that_outsiders_have_filled(make_bench):
    bench = make_bench("mi300x@2G")
    held = bench.make_slice(GIB)
    client = held.client()
    block = client.allocate(2 * MIB)
    outsider, route = bench.light_client()
    outsider.fill(route, last_bytes=4096)
    assert all(hip.copy_round_trip(client, block, hip.stream(client)) for _ in range(8))
    assert SPILL_WARNING in client.stderr


def test_no_thread_of_the_program_passes_for_the_runtime(bench):
    held = bench.make_slice(64 * MIB)
    client = held.client()
    client.fill()
    replies = [reply for _ in range(3) for reply in client.threads(256, HIP.allocate_command(4 * MIB))]
    assert {Reply.parse(reply).status for reply in replies} == {OUT_OF_MEMORY}
    assert (bench.peak_bytes(), usage_of(held).peak_spilled_bytes) == (application_bytes(64 * MIB), 0)


@pytest.mark.parametrize("count", [4, pytest.param(40, marks=pytest.mark.slow)])
def test_the_shares_that_vgpu_run_gives_fit_in_the_card(make_bench, count):
    bench = make_bench("mi300x")
    for _ in range(count):
        client = bench.run_client("--memory", f"{191 * 1024 // count}M")
        route = bench.open_driver(client)
        client.fill(route)
        assert len(take_as_the_runtime(client, route, 8 * MIB, 90)) == 90
    (card,) = bench.machine.books().gpus
    assert card.refusals == 0
    assert card.vram_bytes >= card.total_bytes - count * 10 * MIB
