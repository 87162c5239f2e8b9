"""CuPy's own ROCm 7 wheel in a slice."""

import pytest

from clients.job import BLOCK_BYTES, LIMIT_BYTES, Job
from clients.stand_ins import build_stand_ins
from support.bench import application_bytes
from support.client import GIB

pytestmark = [pytest.mark.slow, pytest.mark.tree("frameworks")]


@pytest.fixture(scope="module")
def libraries(toolchain, tmp_path_factory):
    folder = tmp_path_factory.mktemp("cupy")
    build_stand_ins(toolchain, folder, "cupy", "cupyx", "cupy_backends")
    return folder


def test_raises_its_own_error_at_the_limit_and_recovers(bench, libraries):
    job = Job(bench, "cupy", LD_LIBRARY_PATH=libraries)
    assert job.total_bytes() == LIMIT_BYTES
    assert "Out of memory allocating" in job.fill_to_the_limit()
    job.compute()
    assert bench.machine.books().gpus[0].launches > 0

    job.drop()
    assert bench.used_bytes() > application_bytes(LIMIT_BYTES) - 2 * BLOCK_BYTES
    # The refusal makes CuPy empty its pool and try again.
    assert job.round_trip(GIB)
    assert GIB <= bench.used_bytes() < GIB + BLOCK_BYTES
    job.assert_ends_well()
