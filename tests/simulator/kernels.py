"""Real GPU kernels, compiled by the runtime under test. The simulator launches them but runs no code."""

from __future__ import annotations

import struct

from support.client import Client, Out

EMPTY = 'extern "C" __global__ void kernel(int *out) {}'
USES_HEAP = 'extern "C" __global__ void kernel(int *out) { *(void **)out = malloc(64); }'


def with_scratch(bytes_per_thread: int) -> str:
    """8192 bytes make an MI300X ask for 5 GiB of scratch; 64 fit in the runtime's reserve."""
    count = bytes_per_thread // 4
    return f"""extern "C" __global__ void kernel(int *out) {{
        volatile int local[{count}];
        for (int i = 0; i < {count}; i++) local[i] = i;
        out[0] = local[out[1]];
    }}"""


def with_global(size_bytes: int) -> str:
    """Its code object takes that much VRAM. The variable `table` starts with 1, 2, 3."""
    return f"""__device__ char table[{size_bytes}] = {{1, 2, 3}};
        extern "C" __global__ void kernel(int *out) {{ out[0] = table[out[1]]; }}"""


def compile_kernel(client: Client, source: str) -> int:
    """The address, in the client, of a code object for its current device. It takes no VRAM yet."""
    client.check("hipInit", 0)
    program = client.check("hiprtcCreateProgram", Out(), source, "kernel.hip", 0, None, None).value
    client.check("hiprtcCompileProgram", program, 0, None)
    code = client.call("malloc", client.check("hiprtcGetCodeSize", program, Out()).value).result
    client.check("hiprtcGetCode", program, code)
    return code


def load_kernel(client: Client, source: str) -> tuple[int, int]:
    """The module and its function."""
    module = client.check("hipModuleLoadData", Out(), compile_kernel(client, source)).value
    return module, client.check("hipModuleGetFunction", Out(), module, "kernel").value


def launch(client: Client, function: int, stream: int = 0, blocks: int = 1024) -> int:
    """Returns the status of the launch; the caller synchronises."""
    arguments = struct.pack("Q", client.store(bytes(8)))
    grid, block = (blocks, 1, 1), (256, 1, 1)
    return client.call("hipModuleLaunchKernel", function, *grid, *block, 0, stream, arguments, None).status
