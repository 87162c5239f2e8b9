"""Runtimes that could get memory without KFD's allocation call."""

from support.client import GIB
from support.toolchain import SUPPORT

GPU, NPU = 1, 3
OUT_OF_RESOURCES = 0x1008


def start_runtime(bench, client, second_agent):
    library = bench.toolchain.library(
        "libother.so", SUPPORT / "other_runtime.c", f"-DSECOND_AGENT={second_agent}"
    )
    handle = client.call("dlopen", str(library), 2).result
    return client.call(client.call("dlsym", handle, "hsa_init").result).status


def test_a_gpu_that_is_not_reached_through_kfd_is_refused(bench, tenant):
    client = tenant.client(LD_PRELOAD=None)
    assert [start_runtime(bench, client, GPU) for _ in range(2)] == [OUT_OF_RESOURCES] * 2
    assert client.stdout.count("shut down") == 2
    (line,) = client.stderr.splitlines()
    assert line.startswith("vgpu: refusing the GPU: this ROCm does not use /dev/kfd")
    assert client.finish() == 0


def test_without_kfd_a_program_that_uses_no_gpu_runs(bench, tenant):
    client = tenant.client(LD_PRELOAD=None)
    assert (start_runtime(bench, client, NPU), client.stderr) == (0, "")


def test_a_forked_child_of_a_started_runtime_is_not_taken_for_one_without_kfd(tenant):
    parent = tenant.client()
    parent.check("hsa_init")
    assert (parent.fork().call("hsa_init").status, parent.stderr) == (0, "")


def test_an_apus_memory_is_not_taken_from_udmabuf(bench):
    free, held = (launcher.client(HSA_USE_UDMABUF="1") for launcher in (bench, bench.make_slice(GIB)))
    for client in (free, held):
        start_runtime(bench, client, NPU)
    assert (free.stdout, held.stdout) == ("started, udmabuf on\n", "started, udmabuf off\n")
    assert "HSA_USE_UDMABUF" in held.stderr
