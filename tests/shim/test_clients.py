"""Python's ways into HIP, and what happens when a new ROCm brings new ones."""

import json
import re
import subprocess
import sys

import pytest

from support import need_module, need_program
from support.bench import application_bytes
from support.checks import LIMIT_BYTES
from support.client import MIB, OUT_OF_MEMORY

# Each defines allocate(size), which gives a status, and total(). Its first argument is the HIP library.
CTYPES = """
import ctypes, sys
hip = ctypes.CDLL(sys.argv[1])
def allocate(size):
    return hip.hipMalloc(ctypes.byref(ctypes.c_void_p()), ctypes.c_size_t(size))
def total():
    free, total = ctypes.c_size_t(), ctypes.c_size_t()
    hip.hipMemGetInfo(ctypes.byref(free), ctypes.byref(total))
    return total.value
"""
CFFI = """
import cffi, sys
ffi = cffi.FFI()
ffi.cdef("int hipMalloc(void **, size_t); int hipMemGetInfo(size_t *, size_t *);")
hip = ffi.dlopen(sys.argv[1])
def allocate(size):
    return hip.hipMalloc(ffi.new("void **"), size)
def total():
    figures = ffi.new("size_t[2]")
    hip.hipMemGetInfo(figures, figures + 1)
    return figures[1]
"""
HIP_PYTHON = """
from hip import hip
def allocate(size):
    return int(hip.hipMalloc(size)[0])
def total():
    properties = hip.hipDeviceProp_t()
    hip.hipGetDeviceProperties(properties, 0)
    assert properties.multiProcessorCount == 72, properties.multiProcessorCount
    assert properties.totalGlobalMem == hip.hipMemGetInfo()[2] == hip.hipDeviceTotalMem(0)[1]
    return properties.totalGlobalMem
"""
FILL = f"print([total(), [allocate({64 * MIB}) for _ in range(20)]])"


def assert_fills_the_slice(bench, program, *options):
    command = (sys.executable, "-c", program + FILL, bench.runtime.hip_library)
    done = bench.vgpu_run("--memory", str(LIMIT_BYTES), *options, "--", *command)
    assert done.returncode == 0, done.stderr
    total_bytes, statuses = json.loads(done.stdout)
    granted = statuses.count(0)
    assert (total_bytes, statuses) == (LIMIT_BYTES, [0] * granted + [OUT_OF_MEMORY] * (20 - granted))
    assert granted * 64 * MIB <= bench.peak_bytes() <= application_bytes(LIMIT_BYTES)
    assert bench.peak_bytes() > application_bytes(LIMIT_BYTES) - 64 * MIB


@pytest.mark.core
@pytest.mark.parametrize("program", [CTYPES, CFFI], ids=["ctypes", "cffi"])
def test_foreign_function_interface(bench, program):
    assert_fills_the_slice(bench, program)


def test_amds_own_python_bindings(make_bench, rocm):
    need_module("hip")
    if rocm.version[0] != 6:
        pytest.skip("the hip-python that CI installs is for ROCm 6")
    assert_fills_the_slice(make_bench("mi300x"), HIP_PYTHON, "--cores", "25")


# What a name that takes memory looks like, and what vgpu does about each such name.
TAKES_MEMORY = re.compile(r"[mM]alloc|Alloc|Array(3D)?Create|MemCreate|Managed|Prefetch")
MARKED_AS_THE_APPLICATIONS = {
    *("hipMalloc", "hipExtMallocWithFlags", "hipMallocPitch", "hipMemAllocPitch", "hipMalloc3D"),
    *("hipMallocArray", "hipMalloc3DArray", "hipArrayCreate", "hipArray3DCreate", "hipMallocMipmappedArray"),
    *("hipMipmappedArrayCreate", "hipMallocAsync", "hipMallocFromPoolAsync", "hipMallocManaged"),
}
CHARGED_AT_THE_DRIVER = {"hipMemCreate", "hipGraphAddMemAllocNode"}
HOST_MEMORY = {"hipHostAlloc", "hipHostMalloc", "hipMallocHost", "hipMemAllocHost", "__hipRegisterManagedVar"}
NO_NEW_MEMORY = {
    *("hipGraphMemAllocNodeGetParams", "hipMemGetAllocationGranularity", "hipMemRetainAllocationHandle"),
    *("hipMemGetAllocationPropertiesFromHandle", "hipMemPrefetchAsync", "hipMemPrefetchAsync_v2"),
    *("hipMemPrefetchBatchAsync", "hipMemDiscardAndPrefetchBatchAsync"),
}


@pytest.mark.core
@pytest.mark.hardware
def test_no_allocator_of_this_release_goes_unhooked(bench):
    listing = subprocess.check_output(
        [need_program("nm"), "--dynamic", "--defined-only", bench.runtime.hip_library], text=True
    )
    names = {name for name in re.findall(r" T (_{0,2}hip\w+)", listing) if TAKES_MEMORY.search(name)}
    assert "hipMalloc" in names
    assert not names - MARKED_AS_THE_APPLICATIONS - CHARGED_AT_THE_DRIVER - HOST_MEMORY - NO_NEW_MEMORY

    client = bench.make_slice(LIMIT_BYTES).client()
    addresses = {name: client.symbol(name) for name in names & MARKED_AS_THE_APPLICATIONS}
    with open(f"/proc/{client.pid}/maps") as maps:
        spans = [line.split()[0].split("-") for line in maps if "libamdhip64" in line]
    unhooked = {
        name
        for name, at in addresses.items()
        if any(int(low, 16) <= at < int(high, 16) for low, high in spans)
    }
    assert spans
    assert not unhooked
