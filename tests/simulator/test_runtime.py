"""The real HIP runtime on the simulated driver."""

from __future__ import annotations

import random
import struct

import pytest

from simulator import kernels
from support.client import GIB, MIB, OUT_OF_MEMORY, ByValue, Client, Out, call_command

TO_DEVICE, TO_HOST, ON_DEVICE = 1, 2, 3
CU_COUNT_ATTRIBUTE = 63


def pattern(size_bytes: int, seed: int = 0) -> bytes:
    return random.Random(seed).randbytes(size_bytes)


def write(client: Client, address: int, data: bytes) -> None:
    client.check("hipMemcpy", address, data, len(data), TO_DEVICE)


def read(client: Client, address: int, size_bytes: int) -> bytes:
    return client.check("hipMemcpy", Out(size_bytes), address, size_bytes, TO_HOST).buffers[0]


def resident_bytes(client: Client) -> int:
    with open(f"/proc/{client.pid}/statm") as file:
        return int(file.read().split()[1]) * 4096


def host_noise(client: Client, size_bytes: int) -> int:
    """A buffer in the client that repeats at no power of two."""
    address = client.call("malloc", size_bytes).result
    done = min(size_bytes, 4099)
    client.call("memcpy", address, pattern(done, size_bytes), done)
    while done < size_bytes:
        client.call("memcpy", address + done, address, min(done, size_bytes - done))
        done *= 2
    return address


@pytest.mark.core
@pytest.mark.parametrize("sdma", ["1", "0"])
def test_copies_and_fills_move_the_right_bytes(bench, sdma):
    client = bench.client(HSA_ENABLE_SDMA=sdma)
    first, second = client.allocate(32 * MIB), client.allocate(32 * MIB)
    for size, offset in [(13, 0), (4097, 1), (70_001, 4), (3 * MIB + 5, 3), (20 * MIB, 0)]:
        expected, result = host_noise(client, size), client.call("malloc", size).result
        client.check("hipMemcpy", first + offset, expected, size, TO_DEVICE)
        client.check("hipMemcpy", second + 16, first + offset, size, ON_DEVICE)
        for value, start, count in [(0xAB, 1, size - 3), (0, 5, size - 9), (7, size // 2, size // 4)]:
            client.check("hipMemcpy", result, second + 16, size, TO_HOST)
            assert client.call("memcmp", result, expected, size).status == 0, (size, value)
            client.check("hipMemset", second + 16 + start, value, count)
            client.call("memset", expected + start, value, count)
        client.check("hipMemcpy", result, second + 16, size, TO_HOST)
        assert client.call("memcmp", result, expected, size).status == 0, size
    client.check("hipMemsetD32", first, 0x01020304, 3)
    assert read(client, first, 12) == b"\4\3\2\1" * 3
    assert client.finish() == 0
    assert client.messages == []
    assert sum(queue.skipped_blits + queue.launches for queue in bench.machine.books().queues) == 0


@pytest.mark.core
def test_rocr_fills_memory_with_its_own_kernel(bench):
    client = bench.client()
    block = client.allocate(4 * MIB)
    client.check("hsa_amd_memory_fill", block + 4, 0x0A0B0C0D, MIB - 2)
    assert read(client, block, 8) == b"\0\0\0\0\x0d\x0c\x0b\x0a"
    assert read(client, block + 4 * MIB - 8, 8) == b"\x0d\x0c\x0b\x0a\0\0\0\0"


def test_libdrm_allocates_maps_and_frees_vram(bench):
    client = bench.client()
    client.check("hipInit", 0)
    render = client.open("/dev/dri/renderD128")
    device = client.check("amdgpu_device_initialize", render, Out(4), Out(4), Out()).values[2]
    request = struct.pack("QQI4xQ", GIB, 4096, 4, 0)
    buffer = client.check("amdgpu_bo_alloc", device, request, Out()).values[1]
    for expected in (b"\0\0\0\0", b"kept"):
        mapping = client.check("amdgpu_bo_cpu_map", buffer, Out()).value
        assert client.load(mapping + GIB - 4, 4) == expected
        client.call("memcpy", mapping + GIB - 4, b"kept", 4)
        client.check("amdgpu_bo_cpu_unmap", buffer)
    assert bench.used_bytes() == GIB
    client.check("amdgpu_bo_free", buffer)
    assert bench.used_bytes() == 0


@pytest.mark.core
def test_pitched_copies_and_fills(make_bench):
    client = make_bench("mi210").client()  # ROCm 6.0 refuses hipMallocPitch on an MI300X
    for width, rows in [(101, 7), (256, 5)]:
        first, pitch = client.check("hipMallocPitch", Out(), Out(), width, rows).values
        second = client.check("hipMallocPitch", Out(), Out(), width, rows).value
        data = pattern(width * rows)
        client.check("hipMemcpy2D", first, pitch, data, width, width, rows, TO_DEVICE)
        client.check("hipMemcpy2D", second, pitch, first, pitch, width, rows, ON_DEVICE)
        client.check("hipMemset2D", second + pitch, pitch, 9, 10, 2)
        expected = bytearray(data)
        expected[width : width + 10] = expected[2 * width : 2 * width + 10] = b"\x09" * 10
        result = client.check("hipMemcpy2D", Out(len(data)), width, second, pitch, width, rows, TO_HOST)
        assert result.buffers[0] == expected

        pinned = client.check("hipHostMalloc", Out(), len(data), 0).value
        client.check("hipMemcpy2D", pinned, width, second, pitch, width, rows, TO_HOST)
        assert client.load(pinned, len(data)) == expected


ON_ROCM_7 = pytest.mark.tree("rocm7")


@pytest.mark.parametrize(
    "model",
    [
        *("mi210", "mi300x-cpx", "mi300a", "mi325x", "rx6900xt", "w7900", "rx7800xt", "r9700", "gfx1151"),
        *(pytest.param(model, marks=ON_ROCM_7) for model in ("mi350p", "mi355x", "mi355x-cpx")),
    ],
)
def test_each_preset_shows_its_card_and_copies(make_bench, model):
    bench = make_bench(model)
    client, gpu = bench.client(), bench.gpus[0]
    assert client.check("hipGetDeviceCount", Out(4)).value == len(bench.gpus)
    assert client.memory_info() == (gpu.memory_bytes, gpu.memory_bytes)
    assert (
        client.check("hipDeviceGetAttribute", Out(4), CU_COUNT_ATTRIBUTE, 0).value
        == gpu.cus // gpu.cus_per_wgp
    )
    block = client.allocate(MIB)
    write(client, block, pattern(999))
    assert read(client, block, 999) == pattern(999)


@pytest.mark.core
def test_a_large_card_costs_the_host_nothing(bench):
    client = bench.client()
    client.check("hipStreamCreate", Out())
    before = resident_bytes(client)
    # Before 6.2, HIP refuses one block that is larger than the host's memory.
    size = 100 * GIB if bench.runtime.version >= (6, 2) else 2 * GIB
    block = client.allocate(size)
    write(client, block + size - 3, b"end")
    client.check("hipMemset", block, 0, size - 1)
    assert read(client, block + size - 3, 3) == b"\0\0d"
    assert bench.used_bytes() >= size
    assert resident_bytes(client) - before < 128 * MIB


@pytest.mark.core
def test_one_tenant_exhausts_the_card_for_another_until_it_dies(bench):
    greedy, other = bench.client(), bench.client()
    assert greedy.fill().error == OUT_OF_MEMORY
    assert bench.used_bytes() > bench.gpus[0].memory_bytes - 2 * MIB
    assert other.try_allocate(GIB) == OUT_OF_MEMORY
    greedy.kill()
    assert other.try_allocate(GIB) == 0
    assert bench.used_bytes() // GIB == 1


def test_every_allocator_is_booked_as_the_driver_sees_it(make_bench):
    bench = make_bench("w7900")
    client = bench.client(DEBUG_HIP_MEM_POOL_VMHEAP="0")  # else ROCm 7 grows a pool by chunks of 32 MiB
    stream = client.check("hipStreamCreate", Out()).value
    client.check("hipStreamSynchronize", 0)
    channel = struct.pack("5i", 8, 8, 8, 8, 1)
    calls = [
        (64, "hipMalloc", Out(), 64 * MIB),
        (64, "hipExtMallocWithFlags", Out(), 64 * MIB, 1),
        (64, "hipMallocPitch", Out(), Out(), MIB, 64),
        (64, "hipMalloc3D", Out(32), ByValue(struct.pack("3Q", MIB, 8, 8))),
        (64, "hipMallocArray", Out(), channel, 4096, 4096, 0),
        (64, "hipMallocAsync", Out(), 64 * MIB, stream),
        (0, "hipHostMalloc", Out(), 64 * MIB, 0),
        (0, "hipMallocManaged", Out(), 64 * MIB, 1),
    ]
    for expected_mib, function, *arguments in calls:
        before = bench.used_bytes()
        client.check(function, *arguments)
        assert expected_mib <= (bench.used_bytes() - before) / MIB <= expected_mib + 4, function
    large = [entry.kind for entry in bench.machine.allocations() if 64 <= entry.size_bytes / MIB <= 68]
    assert sorted(large) == ["userptr"] + ["vram"] * 6


@pytest.mark.parametrize("svm", ["1", "0"])
def test_the_engine_reaches_managed_and_registered_memory(bench, svm):
    client = bench.client(HSA_USE_SVM=svm)
    managed = client.check("hipMallocManaged", Out(), MIB, 1).value
    registered = client.call("calloc", MIB, 1).result
    client.check("hipHostRegister", registered, MIB, 0)
    device = client.allocate(MIB)
    client.check("hipMemset", managed, 5, MIB)
    client.check("hipMemcpy", device, managed, MIB, 4)
    client.check("hipMemcpy", registered, device, MIB, TO_HOST)
    assert client.load(registered + MIB - 100, 100) == b"\5" * 100


def test_virtual_memory_keeps_its_contents_between_mappings(bench):
    client = bench.client()
    client.check("hipStreamSynchronize", 0)
    write(client, client.allocate(MIB), b"warm")
    before, size = bench.used_bytes(), 64 * MIB
    handle = client.check("hipMemCreate", Out(), size, struct.pack("4i16x", 1, 0, 1, 0), 0).value
    base = client.check("hipMemAddressReserve", Out(), 2 * size, 0, None, 0).value
    for address in (base, base + size):
        client.check("hipMemMap", address, size, 0, handle, 0)
        client.check("hipMemSetAccess", address, size, struct.pack("3i", 1, 0, 3), 1)
        if address == base:
            write(client, address + MIB, pattern(5000))
        assert read(client, address + MIB, 5000) == pattern(5000)
        client.check("hipMemUnmap", address, size)
    assert bench.used_bytes() == before + size
    client.check("hipMemRelease", handle)
    assert bench.used_bytes() == before


@pytest.mark.parametrize("legacy", [pytest.param("1", marks=pytest.mark.core), "0"])
def test_ipc_shares_one_buffer_that_outlives_its_creator(bench, legacy):
    owner, peer = (bench.client(HSA_ENABLE_IPC_MODE_LEGACY=legacy) for _ in range(2))
    block = owner.allocate(GIB)
    write(owner, block + 500 * MIB, b"written before the export")
    handle = owner.check("hipIpcGetMemHandle", Out(64), block).buffers[0]
    lazy_peer_access = 1 if bench.runtime.version >= (6,) else 0
    shared = peer.check("hipIpcOpenMemHandle", Out(), ByValue(handle), lazy_peer_access).value
    assert read(peer, shared + 500 * MIB, 7) == b"written"
    write(peer, shared, b"reply")
    assert read(owner, block, 5) == b"reply"
    assert GIB <= bench.used_bytes() < 2 * GIB

    owner.kill()
    assert read(peer, shared, 5) == b"reply"
    held = bench.used_bytes()
    peer.check("hipIpcCloseMemHandle", shared)
    # Old releases do not tell the driver, and 7.2 never closes the GEM handle of a dma-buf.
    if bench.runtime.version < (6, 2) or (bench.runtime.version == (7, 2) and legacy == "0"):
        peer.kill()
    assert bench.used_bytes() <= held - GIB
    assert list((bench.machine.folder / "buffers").iterdir()) == []


@pytest.mark.parametrize("spec", ["mi300x:2", "w7900:2", "mi300x-dpx"])
def test_peers_copy_between_two_gpus(make_bench, spec):
    bench = make_bench(spec)
    client = bench.client()
    first = client.allocate(GIB)
    assert client.check("hipDeviceCanAccessPeer", Out(4), 0, 1).value == 1
    client.check("hipDeviceEnablePeerAccess", 1, 0)
    write(client, first, pattern(20_000))
    client.check("hipSetDevice", 1)
    second = client.allocate(2 * GIB)
    client.check("hipMemcpyPeer", second, 1, first, 0, 4 * MIB)
    client.check("hipDeviceSynchronize")
    assert read(client, second, 20_000) == pattern(20_000)
    assert [gpu.vram_bytes // GIB for gpu in bench.machine.books().gpus] == [1, 2]


@pytest.mark.core
def test_streams_wait_for_each_other_and_events_are_timed(bench):
    client = bench.client()
    first, second = (client.check("hipStreamCreateWithFlags", Out(), 1).value for _ in range(2))
    start, end = (client.check("hipEventCreate", Out()).value for _ in range(2))
    source, target = client.allocate(64 * MIB), client.allocate(64 * MIB)
    client.check("hipEventRecord", start, first)
    client.check("hipMemsetAsync", source, 3, 64 * MIB, first)
    client.check("hipEventRecord", end, first)
    client.check("hipStreamWaitEvent", second, end, 0)
    client.check("hipMemcpyAsync", target, source + 64 * MIB - 16, 16, ON_DEVICE, second)
    client.check("hipStreamSynchronize", second)
    assert read(client, target, 16) == b"\3" * 16
    (milliseconds,) = struct.unpack("f", client.check("hipEventElapsedTime", Out(4), start, end).buffers[0])
    assert 0 < milliseconds < 60_000


def test_a_captured_graph_replays_and_the_device_can_be_reset(bench):
    client = bench.client()
    stream, block = client.check("hipStreamCreate", Out()).value, client.allocate(MIB)
    client.check("hipStreamBeginCapture", stream, 0)
    scratch = client.check("hipMallocAsync", Out(), GIB, stream).value
    client.check("hipMemsetAsync", scratch, 6, MIB, stream)
    client.check("hipMemcpyAsync", block, scratch, MIB, ON_DEVICE, stream)
    client.check("hipFreeAsync", scratch, stream)
    graph = client.check("hipStreamEndCapture", stream, Out()).value
    client.check(
        "hipGraphLaunch", client.check("hipGraphInstantiate", Out(), graph, None, None, 0).value, stream
    )
    client.check("hipStreamSynchronize", stream)
    assert read(client, block + MIB - 4, 4) == b"\6" * 4
    assert bench.peak_bytes() > GIB

    client.check("hipDeviceReset")
    block = client.allocate(MIB)
    write(client, block, b"again")
    assert read(client, block, 5) == b"again"


def test_a_stream_waits_for_a_value_that_another_writes(bench):
    client = bench.client()
    first, second = (client.check("hipStreamCreateWithFlags", Out(), 1).value for _ in range(2))
    flag = client.check("hipExtMallocWithFlags", Out(), 8, 2).value
    client.check("hipStreamWaitValue64", first, flag, 42, 1, -1)
    assert client.call("hipStreamQuery", first).status == 600
    client.check("hipStreamWriteValue64", second, flag, 42, 0)
    client.check("hipStreamSynchronize", first)


@pytest.mark.parametrize("model", ["mi300x", "w7900"])
def test_modules_load_and_launch_with_scratch_and_a_heap(make_bench, model):
    bench = make_bench(model)
    client = bench.client()
    client.check("hipStreamSynchronize", 0)
    write(client, client.allocate(MIB), b"warm")

    before = bench.used_bytes()
    module, function = kernels.load_kernel(client, kernels.with_global(8 * MIB))
    assert bench.used_bytes() >= before + 8 * MIB
    table = client.check("hipModuleGetGlobal", Out(), Out(), module, "table").value
    assert read(client, table, 4) == b"\1\2\3\0"
    assert [kernels.launch(client, function) for _ in range(3)] == [0] * 3

    for source, least_bytes in [(kernels.USES_HEAP, 8 * MIB), (kernels.with_scratch(8192), 512 * MIB)]:
        _, function = kernels.load_kernel(client, source)
        before = bench.used_bytes()
        assert [kernels.launch(client, function) for _ in range(2)] == [0] * 2
        client.check("hipDeviceSynchronize")
        assert bench.peak_bytes() >= before + least_bytes
    assert bench.machine.books().gpus[0].launches == 7
    assert client.stderr == ""


@pytest.mark.core
def test_masks_reach_every_compute_queue(bench):
    client = bench.client(HSA_CU_MASK="0:0-31")
    stream = client.check("hipExtStreamCreateWithCUMask", Out(), 1, struct.pack("I", 0xFF00)).value
    client.check("hipMemsetAsync", client.allocate(MIB), 1, MIB, stream)
    client.check("hipStreamSynchronize", stream)
    assert client.finish() == 0

    queues = bench.machine.books().compute_queues
    granted, narrowed = frozenset(range(32)), frozenset(range(8, 16))
    assert all(queue.masks[0] == granted and not queue.live for queue in queues)
    assert [queue.ran_with for queue in queues if queue.mask == narrowed] == [(narrowed,)]
    assert frozenset().union(*(queue.cus_reached for queue in queues)) <= granted


@pytest.mark.core
def test_a_child_forked_early_has_its_own_books_and_a_late_one_is_refused(bench):
    parent = bench.client()
    early = parent.fork()
    parent.allocate(GIB)
    late = parent.fork()
    early.allocate(2 * GIB)
    assert late.try_allocate(GIB) == OUT_OF_MEMORY
    held = {process.pid: process.vram_bytes[0] // GIB for process in bench.machine.books().processes}
    assert held == {parent.pid: 1, early.pid: 2}


@pytest.mark.core
def test_threads_allocate_and_fill_at_once(bench):
    client = bench.client()
    assert {reply.split()[0] for reply in client.threads(8, call_command("hipMalloc", Out(), GIB))} == {"0"}
    assert bench.used_bytes() // GIB == 8
    block = client.allocate(8 * MIB)
    assert {
        reply.split()[0] for reply in client.threads(8, call_command("hipMemset", block, 1, 8 * MIB))
    } == {"0"}
    assert read(client, block + 8 * MIB - 2, 2) == b"\1\1"


def test_a_hidden_render_node_hides_its_gpu(make_bench):
    bench = make_bench(count=3)
    client = bench.start([bench.program], bench.machine.environment(bench.environment, hidden_gpus=[0, 2]))
    assert client.check("hipGetDeviceCount", Out(4)).value == 1
    client.allocate(GIB)
    assert [gpu.vram_bytes for gpu in bench.machine.books().gpus] == [0, GIB, 0]


def test_a_kernel_of_the_runtime_that_is_not_simulated_is_reported(make_bench):
    bench = make_bench("w7900")
    client = bench.client()
    array = client.check("hipMallocArray", Out(), struct.pack("5i", 8, 8, 8, 8, 1), 16, 16, 0).value
    client.check("hipMemcpy2DToArray", array, 0, 0, client.allocate(MIB), 64, 64, 16, ON_DEVICE)
    client.check("hipDeviceSynchronize")
    assert "copyBufferToImage" in client.stderr
    assert sum(queue.skipped_blits for queue in bench.machine.books().queues) == 1
