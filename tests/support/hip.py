"""HIP and HSA calls that take more than integers, for a Client."""

from __future__ import annotations

import struct

from support.client import MIB, ByValue, Client, Out, Reply

ROW_BYTES = 16384
DEVICE, HOST = 1, 2
_FLOAT4 = struct.pack("5i", 32, 32, 32, 32, 2)
_FLOAT_FORMAT = 0x20


def stream(client: Client) -> int:
    return client.check("hipStreamCreate", Out()).value


def copy_round_trip(client: Client, block: int, on_stream: int = 0) -> bool:
    data = bytes(range(256)) * 4
    source, target = client.store(data), client.store(bytes(len(data)))
    client.check("hipMemcpyAsync", block, source, len(data), 1, on_stream)
    client.check("hipMemcpyAsync", target, block, len(data), 2, on_stream)
    client.check("hipStreamSynchronize", on_stream)
    return client.load(target, len(data)) == data


CU_COUNT = 63
"""An attribute."""


def attribute(client: Client, number: int, device: int = 0) -> int:
    return client.check("hipDeviceGetAttribute", Out(4), number, device).value


def properties(client: Client, device: int = 0) -> list[tuple[int, int]]:
    """Total bytes and CU count, from each version of hipGetDeviceProperties that the runtime has."""
    found = []
    for suffix, total_at, cus_at in [("", 256, 336), ("R0000", 256, 336), ("R0600", 288, 388)]:
        if client.symbol(name := f"hipGetDeviceProperties{suffix}"):
            answer = client.check(name, Out(2048), device).buffers[0]
            found.append(
                (*struct.unpack_from("Q", answer, total_at), *struct.unpack_from("i", answer, cus_at))
            )
    return found


def create_handle(client: Client, size_bytes: int, device: int = 0, location: int = DEVICE) -> Reply:
    return client.call("hipMemCreate", Out(), size_bytes, handle_properties(device, location), 0)


def handle_properties(device: int = 0, location: int = DEVICE) -> bytes:
    return struct.pack("4i16x", 1, 0, location, device)


def default_pool(client: Client, keep_idle_memory: bool = False) -> int:
    pool = client.check("hipDeviceGetDefaultMemPool", Out(), 0).value
    if keep_idle_memory:
        client.check("hipMemPoolSetAttribute", pool, 4, b"\xff" * 8)
    return pool


def hsa_gpus(client: Client) -> list[int]:
    client.check("hsa_init")
    agents = client.handles("hsa_iterate_agents")
    return [agent for agent in agents if client.check("hsa_agent_get_info", agent, 17, Out(4)).value == 1]


def hsa_pool(client: Client, gpu: int = 0) -> int:
    return client.handles("hsa_amd_agent_iterate_memory_pools", hsa_gpus(client)[gpu])[0]


def _extent(width: int, height: int, depth: int) -> ByValue:
    return ByValue(struct.pack("3Q", width, height, depth))


def _array_3d(size_bytes: int) -> bytes:
    return struct.pack("3Q3I4x", 256, 256, size_bytes // MIB, _FLOAT_FORMAT, 4, 0)


# Each asks for `size` bytes, a multiple of 1 MiB, and keeps what it gets.
ALLOCATORS = {
    "plain": lambda c, size: c.call("hipMalloc", Out(), size),
    "flags": lambda c, size: c.call("hipExtMallocWithFlags", Out(), size, 1),
    "pitch": lambda c, size: c.call("hipMallocPitch", Out(), Out(), ROW_BYTES, size // ROW_BYTES),
    "driver-pitch": lambda c, size: c.call("hipMemAllocPitch", Out(), Out(), ROW_BYTES, size // ROW_BYTES, 4),
    "3d": lambda c, size: c.call("hipMalloc3D", Out(32), _extent(ROW_BYTES, 64, size // MIB)),
    "async": lambda c, size: c.call("hipMallocAsync", Out(), size, 0),
    "pool": lambda c, size: c.call("hipMallocFromPoolAsync", Out(), size, default_pool(c), 0),
    "virtual": create_handle,
}

# For GPUs with image support. Elements are 16 bytes.
ARRAY_ALLOCATORS = {
    "array": lambda c, size: c.call("hipMallocArray", Out(), _FLOAT4, 8192, size // (16 * 8192), 0),
    "3d-array": lambda c, size: c.call("hipMalloc3DArray", Out(), _FLOAT4, _extent(256, 256, size // MIB), 0),
    "driver-array": lambda c, size: c.call(
        "hipArrayCreate", Out(), struct.pack("2Q2I", 8192, size // (16 * 8192), _FLOAT_FORMAT, 4)
    ),
    "driver-3d-array": lambda c, size: c.call("hipArray3DCreate", Out(), _array_3d(size)),
}

MIPMAP_ALLOCATORS = {
    "mipmap": lambda c, size: c.call(
        "hipMallocMipmappedArray", Out(), _FLOAT4, _extent(256, 256, size // MIB), 1, 0
    ),
    "driver-mipmap": lambda c, size: c.call("hipMipmappedArrayCreate", Out(), _array_3d(size), 1),
}


def fill_in_python(bench) -> str:
    """Python source of `fill()`, which takes 64 MiB blocks until HIP refuses, and counts them."""
    return f"""
def fill(most=64):
    import ctypes
    hip, count = ctypes.CDLL({str(min(bench.runtime.library_folder.glob("libamdhip64.so*")))!r}), 0
    while count < most and hip.hipMalloc(ctypes.byref(ctypes.c_void_p()), ctypes.c_size_t(64 << 20)) == 0:
        count += 1
    return count
"""
