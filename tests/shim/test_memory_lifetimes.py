"""A charge lasts exactly as long as the memory."""

import errno
import json
import struct

import pytest

from support import hip
from support.client import GIB, MIB, OUT_OF_MEMORY, Out

BLOCK = 600 * MIB
EXPORT_DMABUF, IMPORT_DMABUF = 0xC0104B24, 0xC0184B1D
FD_TO_HANDLE, HANDLE_TO_FD, GEM_CLOSE, GEM_CREATE = 0xC00C642E, 0xC00C642D, 0x40086409, 0xC0206440


def assert_holds(bench, held, block_count):
    assert held.ledger_bytes() == bench.used_bytes()
    assert bench.used_bytes() // BLOCK == block_count


@pytest.mark.hardware
def test_an_idle_pool_stays_charged_until_it_is_trimmed(bench):
    held = bench.make_slice(GIB)
    client, sibling = held.client(), held.client()
    pool = hip.default_pool(client, keep_idle_memory=True)
    client.check("hipFreeAsync", client.check("hipMallocAsync", Out(), BLOCK, 0).value, 0)
    client.check("hipDeviceSynchronize")
    assert_holds(bench, held, 1)
    assert sibling.try_allocate(BLOCK) == OUT_OF_MEMORY
    client.check("hipMemPoolTrimTo", pool, 0)
    assert_holds(bench, held, 0)
    sibling.allocate(BLOCK)


def test_ten_thousand_asynchronous_pairs_never_run_out(bench):
    held = bench.make_slice(GIB)
    client = held.client()
    stream = hip.stream(client)
    for _ in range(10_000):
        client.check("hipFreeAsync", client.check("hipMallocAsync", Out(), 100 * MIB, stream).value, stream)
    client.check("hipStreamSynchronize", stream)
    assert_holds(bench, held, 0)


def test_a_released_handle_stays_charged_while_it_is_mapped(bench):
    held = bench.make_slice(GIB)
    client = held.client()
    address = client.check("hipMemAddressReserve", Out(), BLOCK, 0, None, 0).value
    handle = hip.create_handle(client, BLOCK).value
    client.check("hipMemMap", address, BLOCK, 0, handle, 0)
    client.check("hipMemSetAccess", address, BLOCK, struct.pack("3i", hip.DEVICE, 0, 3), 1)
    client.check("hipMemRelease", handle)
    assert_holds(bench, held, 1)
    assert client.try_allocate(BLOCK) == OUT_OF_MEMORY
    client.check("hipMemUnmap", address, BLOCK)
    assert_holds(bench, held, 0)


@pytest.mark.parametrize("legacy", ["0", "1"])
def test_an_import_is_charged_to_its_maker_alone(bench, legacy):
    maker, importer = bench.make_slice(GIB), bench.make_slice(64 * MIB)
    making, importing = (held.client(HSA_ENABLE_IPC_MODE_LEGACY=legacy) for held in (maker, importer))
    block = making.allocate(BLOCK)
    token = making.check("hipIpcGetMemHandle", Out(64), block).buffers[0]
    imported = importing.check("hipIpcOpenMemHandle", Out(), hip.ByValue(token), 1).value
    assert importer.ledger_bytes() < 16 * MIB
    importing.check("hipIpcCloseMemHandle", imported)
    assert maker.ledger_bytes() + importer.ledger_bytes() == bench.used_bytes() >= BLOCK
    making.free(block)
    assert maker.ledger_bytes() + importer.ledger_bytes() == bench.used_bytes()


@pytest.mark.core
@pytest.mark.hardware
def test_pinned_host_memory_is_reported_and_not_charged(bench):
    client = bench.run_client("--memory", "64M")

    def pinned_bytes():
        ((process,),) = (
            found["processes"] for found in json.loads(bench.vgpu("ps", "--json").stdout)["slices"]
        )
        assert sum(gpu["used_bytes"] for gpu in process["gpus"]) == bench.used_bytes() < 16 * MIB
        return process["pinned_host_bytes"]

    block = client.check("hipHostMalloc", Out(), 128 * MIB, 0).value
    assert pinned_bytes() >= 128 * MIB
    client.check("hipHostFree", block)
    if bench.machine:
        pinned = [block for block in bench.machine.allocations() if block.kind in ("gtt", "userptr")]
        assert pinned_bytes() == sum(block.size_bytes for block in pinned)


class Buffer:
    """One buffer and the references to it, made by raw ioctls as the newest ROCr makes them."""

    def __init__(self, bench, client):
        self.client, self.gpu_id = client, bench.gpus[0].gpu_id
        self.route = bench.open_driver(client)
        self.kfd = self.route.extra >> 32
        self.render_node = client.open(f"/dev/dri/renderD{bench.gpus[0].render_minor}")

    def send(self, fd, request, layout, *fields):
        error, fields = self.client.ioctl(fd, request, layout, *fields)
        assert error == 0
        return fields

    def allocate(self):
        self.handle = self.client.allocate(BLOCK, self.route)

    def create_gem(self):
        self.gem = self.send(self.render_node, GEM_CREATE, "4Q", BLOCK, 4096, 4, 0)[0] & 0xFFFFFFFF

    def export(self):
        self.dmabuf = self.send(self.kfd, EXPORT_DMABUF, "QIi", self.handle, 0, 0)[2]

    def export_gem(self):
        self.dmabuf = self.send(self.render_node, HANDLE_TO_FD, "IIi", self.gem, 0, 0)[2]

    def import_gem(self):
        self.gem = self.send(self.render_node, FD_TO_HANDLE, "IIi", 0, 0, self.dmabuf)[0]

    def import_kfd(self):
        self.handle = self.send(self.kfd, IMPORT_DMABUF, "QQIi", 0, 0, self.gpu_id, self.dmabuf)[1]

    def close_fd(self):
        self.client.check("close", self.dmabuf)

    def free(self):
        self.client.free(self.handle, self.route)

    def close_gem(self):
        self.send(self.render_node, GEM_CLOSE, "II", self.gem, 0)


@pytest.mark.parametrize(
    "steps",
    [
        "allocate export import_gem close_fd free close_gem",
        "allocate export free import_gem close_fd close_gem",
        "allocate export import_gem import_gem close_fd close_gem free",
        "allocate export close_fd export import_gem free close_gem close_fd",
        "allocate export free import_kfd close_fd free",
        "create_gem export_gem import_kfd close_fd close_gem free",
    ],
)
def test_an_exported_buffer_stays_charged_until_its_last_reference_goes(bench, steps):
    held = bench.make_slice(GIB)
    buffer = Buffer(bench, held.client())
    *keeping, last = steps.split()
    for step in keeping:
        getattr(buffer, step)()
        assert_holds(bench, held, 1)
        assert buffer.client.try_allocate(BLOCK, buffer.route) == OUT_OF_MEMORY
    getattr(buffer, last)()
    if last != "close_fd":
        assert_holds(bench, held, 0)
    buffer.allocate()
    assert_holds(bench, held, 1)


@pytest.mark.parametrize(
    "call", ["ALLOC_MEMORY_OF_GPU", "MAP_MEMORY_TO_GPU", "UNMAP_MEMORY_FROM_GPU", "FREE_MEMORY_OF_GPU"]
)
def test_a_failing_driver_call_leaves_the_count_right(bench, call):
    held = bench.make_slice(4 * GIB)
    client = held.client()
    client.check("hipInit", 0)
    bench.machine.fail_next(call, errno.EINVAL, count=2)
    for _ in range(3):
        client.call("hipFree", client.call("hipMalloc", Out(), BLOCK).value)
        assert held.ledger_bytes() == bench.used_bytes()


def test_one_gpu_has_one_budget_however_each_process_numbers_it(make_bench):
    bench = make_bench(count=3)
    tenant = bench.hami(
        ROCR_VISIBLE_DEVICES="2,0", HIP_DEVICE_MEMORY_LIMIT="2g", HIP_DEVICE_MEMORY_LIMIT_1="1g"
    )
    tenant.client().check("hipInit", 0)
    first = tenant.client(HIP_VISIBLE_DEVICES="1")
    first.allocate(BLOCK)
    for variables in [
        {"HIP_VISIBLE_DEVICES": "1,0"},
        {"ROCR_VISIBLE_DEVICES": "0,2"},
        {"ROCR_VISIBLE_DEVICES": bench.gpus[0].visible_token},
        {"ROCR_VISIBLE_DEVICES": None, "CUDA_VISIBLE_DEVICES": "1"},
    ]:
        other = tenant.client(**variables)
        assert other.memory_info()[1] == GIB
        assert other.try_allocate(BLOCK) == OUT_OF_MEMORY
    assert [bench.peak_bytes(gpu) for gpu in range(3)] == [BLOCK, 0, 0]


@pytest.mark.core
def test_a_refund_goes_to_the_gpu_that_was_charged(make_bench):
    bench = make_bench(count=2)
    held = bench.make_slice([GIB, 2 * GIB])
    client = held.client()
    stream = hip.stream(client)
    plain, managed = client.allocate(BLOCK), client.check("hipMallocManaged", Out(), 100 * MIB, 1).value
    client.check("hipSetDevice", 1)
    client.free(plain)
    client.free(managed)
    assert_holds(bench, held, 0)
    client.check("hipMallocAsync", Out(), BLOCK, stream)
    assert_holds(bench, held, 1)
    assert held.ledger_bytes(1) == bench.used_bytes(1) < 16 * MIB


def test_two_gpus_of_a_slice_copy_to_each_other(make_bench):
    bench = make_bench(count=3)
    held = bench.make_slice([GIB, GIB], range(76), gpus=[2, 0], variables={"ROCR_VISIBLE_DEVICES": "2,0"})
    client = held.client()
    source = client.allocate(BLOCK)
    assert hip.copy_round_trip(client, source)
    client.check("hipDeviceEnablePeerAccess", 1, 0)
    client.check("hipSetDevice", 1)
    target = client.allocate(BLOCK)
    client.check("hipMemcpyPeer", target, 1, source, 0, 256)
    assert client.check("hipMemcpy", Out(256), target, 256, 2).buffers[0] == bytes(range(256))
    assert [held.ledger_bytes(0), held.ledger_bytes(1)] == [bench.used_bytes(2), bench.used_bytes(0)]
    assert bench.peak_bytes(1) == 0
