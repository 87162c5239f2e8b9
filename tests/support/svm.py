"""KFD's shared virtual memory, through HSA and by raw ioctls."""

from __future__ import annotations

import struct

from support import hip, wait_for
from support.bench import Bench
from support.client import Client, Out

PREFERRED, PREFETCH, ACCESS, ACCESS_IN_PLACE, NO_ACCESS, SET_FLAGS, CLEAR_FLAGS, GRANULARITY = range(8)
SET, GET = 0, 1
NOWHERE = 0xFFFFFFFF
# A log of a real MI300X has the same size.
MI300X_SAVE_AREA_BYTES = 0xB167000


def anonymous(client: Client, size_bytes: int) -> int:
    return client.call("mmap", 0, size_bytes, 3, 0x4022, -1, 0).result


def call(client: Client, kfd: int, operation: int, address: int, size_bytes: int, *attributes):
    """Returns errno, and the attributes as the driver left them."""
    layout = f"2Q2I{2 * len(attributes)}I"
    words = [word for attribute in attributes for word in attribute]
    request = 0xC0004B20 | struct.calcsize(layout) << 16
    error, fields = client.ioctl(
        kfd, request, layout, address, size_bytes, operation, len(attributes), *words
    )
    return error, list(zip(fields[4::2], fields[5::2], strict=True))


def prefetch(client: Client, address: int, size_bytes: int, gpu: int | None = 0) -> None:
    """To a GPU, or with None to the host. Returns when ROCr's thread has done it."""
    gpus = hip.hsa_gpus(client)
    agent = client.handles("hsa_iterate_agents")[0] if gpu is None else gpus[gpu]
    signal = client.check("hsa_signal_create", 1, 0, None, Out()).value
    client.check("hsa_amd_svm_prefetch_async", address, size_bytes, agent, 0, None, signal)
    wait_for(lambda: client.call("hsa_signal_load_relaxed", signal).result == 0, "the prefetch to end")


def create_queue(client: Client) -> int:
    return client.check("hsa_queue_create", hip.hsa_gpus(client)[0], 64, 0, None, None, -1, -1, Out()).value


def migrated_bytes(bench: Bench, gpu: int = 0) -> int:
    """The VRAM that the driver holds with no allocation behind it."""
    blocks = [block for block in bench.machine.allocations() if block.gpu == gpu and block.kind == "vram"]
    return bench.used_bytes(gpu) - sum(block.size_bytes for block in blocks)
