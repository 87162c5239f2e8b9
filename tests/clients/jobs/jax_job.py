"""A JAX program."""

import jax
import jax.numpy as jnp
import numpy
from serving import fill_with, serve

kept = []


def _allocate(size_bytes):
    return jnp.zeros(size_bytes, jnp.uint8).block_until_ready()


def pool_bytes():
    """JAX makes its pool at the first operation."""
    _allocate(1)
    return jax.devices("rocm")[0].memory_stats()["pool_bytes"]


def fill(block_bytes):
    return fill_with(_allocate, kept, block_bytes, jax.errors.JaxRuntimeError)


def drop():
    kept.clear()


def round_trip(size_bytes):
    """Whether data comes back from a new block of that size."""
    data = numpy.resize(numpy.arange(250, dtype=numpy.uint8), size_bytes)
    return numpy.array_equal(jax.device_put(data), data)


def compute():
    """Launches kernels that XLA compiles, and a triangular solve, which is rocBLAS's."""
    matrix = jnp.ones((256, 256))
    jax.lax.linalg.triangular_solve(matrix, matrix + 1).block_until_ready()


if __name__ == "__main__":
    serve(globals())
