"""A CuPy program."""

import cupy
import numpy
from serving import fill_with, serve

kept = []


def total_bytes():
    assert cupy.cuda.runtime.getDeviceProperties(0)["totalGlobalMem"] == cupy.cuda.Device().mem_info[1]
    return cupy.cuda.Device().mem_info[1]


def _allocate(size_bytes):
    return cupy.empty(size_bytes, cupy.uint8)


def fill(block_bytes):
    return fill_with(_allocate, kept, block_bytes, cupy.cuda.memory.OutOfMemoryError)


def drop():
    """The blocks go to CuPy's pool."""
    kept.clear()


def round_trip(size_bytes):
    """Whether data comes back from the end of a new block of that size."""
    data = numpy.arange(250, dtype=numpy.uint8)
    end = _allocate(size_bytes)[-len(data) :]
    end.set(data)
    return end.get().tolist() == data.tolist()


def compute():
    """Compiles, loads and launches a kernel."""
    kept[0] += 1
    cupy.cuda.Device().synchronize()


if __name__ == "__main__":
    serve(globals())
