"""JAX and AMD's ROCm 7 plugin in a slice."""

import pytest

from clients.job import BLOCK_BYTES, Job
from clients.stand_ins import build_stand_ins
from support.client import GIB

pytestmark = [pytest.mark.slow, pytest.mark.tree("frameworks")]


@pytest.fixture(scope="module")
def libraries(toolchain, tmp_path_factory):
    folder = tmp_path_factory.mktemp("jax")
    build_stand_ins(toolchain, folder, "jax_plugins", "jax_rocm7_plugin")
    # Debian gives this library another number than AMD does.
    (folder / "librocm_smi64.so.1").symlink_to("/usr/lib/x86_64-linux-gnu/librocm_smi64.so.7")
    return folder


@pytest.fixture
def start_jax(bench, libraries):
    def start(limit_bytes, **variables):
        # Without JAX_PLATFORMS it would go on with the CPU if the plugin failed to load.
        return Job(bench, "jax", limit_bytes, LD_LIBRARY_PATH=libraries, JAX_PLATFORMS="rocm", **variables)

    return start


def assert_recovers(bench, job):
    job.drop()
    assert job.round_trip(BLOCK_BYTES)
    launches = bench.machine.books().gpus[0].launches
    job.compute()
    assert bench.machine.books().gpus[0].launches > launches
    job.assert_ends_well()


def test_pool_is_three_quarters_of_the_slice_and_raises_its_own_error_when_full(bench, start_jax):
    job = start_jax(4 * GIB)
    assert job.pool_bytes() == 3 * GIB
    assert 3 * GIB < bench.used_bytes() < 3 * GIB + GIB // 2
    granted_bytes, error_text = job.fill(BLOCK_BYTES)
    assert 3 * GIB - BLOCK_BYTES < granted_bytes <= 3 * GIB
    assert "RESOURCE_EXHAUSTED" in error_text
    assert "vgpu: out of memory" not in job.client.stderr
    assert_recovers(bench, job)


def test_growing_pool_raises_its_own_error_at_the_limit_and_recovers(bench, start_jax):
    job = start_jax(2 * GIB, XLA_PYTHON_CLIENT_PREALLOCATE="false", XLA_CLIENT_MEM_FRACTION="1")
    assert "RESOURCE_EXHAUSTED" in job.fill_to_the_limit()
    assert_recovers(bench, job)


def test_pool_shrinks_until_it_fits_beside_the_runtime_in_a_small_slice(bench, start_jax):
    job = start_jax(GIB)
    assert GIB // 3 < job.pool_bytes() < GIB * 3 // 4
    assert "vgpu: out of memory on GPU 0: 768 MiB requested" in job.client.stderr
    assert_recovers(bench, job)
