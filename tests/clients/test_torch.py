"""PyTorch's allocators in a slice. This is its CUDA build on torch_adapter.c, not its ROCm build."""

import importlib.util
import sys
from pathlib import Path

import pytest

from clients.job import BLOCK_BYTES, LIMIT_BYTES, Job
from support import need_module
from support.bench import application_bytes
from support.client import GIB, MIB
from support.devices import CUDA, ROCR

pytestmark = pytest.mark.slow

ALLOCATORS = {
    "native": "",
    "expandable": "expandable_segments:True",
    "cudaMallocAsync": "backend:cudaMallocAsync",
}


@pytest.fixture
def start_torch(bench):
    need_module("torch")
    need_module("triton")
    backends = Path(importlib.util.find_spec("triton").origin).parent / "backends"
    adapter = bench.toolchain.library(
        "libcuda.so.1",
        Path(__file__).parent / "torch_adapter.c",
        *("-Wall", "-Werror", "-Wl,-soname,libcuda.so.1"),
        *(f"-isystem{backends / vendor / 'include'}" for vendor in ("nvidia", "amd")),
        bench.runtime.hip_library,
    )
    # The adapter is also NVIDIA's management library, which PyTorch opens by name.
    for name in ("libcuda.so.1", "libnvidia-ml.so.1"):
        (bench.folder / name).symlink_to(adapter)

    def start(allocator="native", **variables):
        settings = ALLOCATORS[allocator]
        return Job(bench, "torch", LD_LIBRARY_PATH=bench.folder, PYTORCH_ALLOC_CONF=settings, **variables)

    return start


@pytest.mark.parametrize("allocator", ALLOCATORS)
def test_raises_its_own_error_at_the_limit_and_recovers(bench, start_torch, allocator):
    job = start_torch(allocator)
    assert job.total_bytes() == LIMIT_BYTES
    assert "out of memory" in job.fill_to_the_limit()
    assert job.allocator() == allocator

    full_bytes = bench.used_bytes()
    job.drop()
    job.empty_cache()
    assert bench.used_bytes() <= full_bytes - GIB
    assert job.round_trip(GIB)
    job.assert_ends_well()


def test_a_refusal_makes_it_empty_its_cache_and_try_again(bench, start_torch):
    job = start_torch()
    job.fill_to_the_limit()
    job.drop()
    assert bench.used_bytes() > application_bytes(LIMIT_BYTES) - 2 * BLOCK_BYTES
    assert job.round_trip(GIB)
    assert GIB <= bench.used_bytes() < GIB + BLOCK_BYTES
    job.assert_ends_well()


@pytest.mark.parametrize(("start_method", "allocator"), [("fork", "expandable"), ("spawn", "native")])
@pytest.mark.driver_only
def test_data_loader_workers_take_nothing_and_free_nothing(bench, start_torch, start_method, allocator):
    job = start_torch(allocator)
    job.keep(GIB)
    assert job.load(start_method, 8, 8 * MIB) == [list(range(8)), 2]
    assert GIB <= bench.used_bytes() < GIB + BLOCK_BYTES
    # Had a worker's exit refunded its parent's memory, this would pass the limit.
    job.fill_to_the_limit()
    job.drop()
    assert job.round_trip(GIB)
    job.assert_ends_well()


def test_a_tensor_from_a_worker_that_has_exited_stays_charged(bench, start_torch):
    job = start_torch(LD_PRELOAD=bench.toolchain.ipc_exit())
    assert job.take_from_worker(GIB, 7) == 7
    assert GIB <= bench.used_bytes() < GIB + BLOCK_BYTES
    assert job.take_from_worker(GIB, 8) is None

    job.drop()
    # ROCm 7.2 keeps a shared buffer until the process ends, also with no shim.
    if bench.runtime.version != (7, 2):
        assert bench.used_bytes() < BLOCK_BYTES
    job.fill_to_the_limit()
    job.assert_ends_well()


@pytest.mark.parametrize(("name", "expected"), [(CUDA, "[1]"), (ROCR, "[0]")])
def test_accepts_a_launchers_choice_among_the_slices_gpus(make_bench, name, expected):
    """Both builds have the ROCm build's reading of the variables, which is in Python."""
    need_module("torch")
    program = "import torch; torch.version.hip = '7'; print(torch.cuda._parse_visible_devices())"
    done = make_bench(count=3).vgpu_run(
        "--gpu", "2,1", "--", "env", f"{name}=1", sys.executable, "-c", program
    )
    assert done.stdout == f"{expected}\n", done.stderr
