"""Memory that kernels bring with them: scratch, code objects and the device heap."""

import struct

import pytest

from simulator import kernels
from support import hip, wait_for
from support.client import GIB, MIB, Out
from support.toolchain import SUPPORT

COOPERATIVE_LAUNCH_TOO_LARGE = 720


def run(client, function):
    assert kernels.launch(client, function) == 0
    client.check("hipDeviceSynchronize")


def test_scratch_steps_down_to_fit_and_is_counted_as_the_runtimes(bench):
    held = bench.make_slice(GIB)
    client = held.client()
    run(client, kernels.load_kernel(client, kernels.with_scratch(8192))[1])
    assert 256 * MIB < bench.peak_bytes() <= GIB
    wait_for(lambda: held.ledger_bytes() == bench.used_bytes(), "the ledger to equal the books")
    (usage,) = held.usage().gpus.values()
    assert (usage.use.application_bytes, usage.peak_bytes) == (0, bench.peak_bytes())


def test_what_the_runtime_took_leaves_less_for_the_program(bench):
    held = bench.make_slice(2 * GIB)
    client = held.client()
    kernels.load_kernel(client, kernels.with_global(40 * MIB))
    client.fill()
    (usage,) = held.usage().gpus.values()
    assert usage.use.runtime_bytes >= 40 * MIB
    assert usage.use.runtime_bytes + usage.use.application_bytes == bench.used_bytes() <= 2 * GIB


@pytest.mark.parametrize("source", [kernels.with_scratch(64), kernels.USES_HEAP], ids=["scratch", "heap"])
def test_a_small_kernel_runs_in_a_full_slice(bench, source):
    client = bench.make_slice(GIB).client()
    client.fill()
    run(client, kernels.load_kernel(client, source)[1])
    assert bench.peak_bytes() <= GIB
    assert bench.machine.books().gpus[0].launches == 1


def test_a_code_object_that_does_not_fit_fails_as_on_a_full_card(make_bench):
    small_card, large_card = make_bench("mi300x@64M"), make_bench("mi300x")
    statuses = []
    for client in (small_card.client(), large_card.make_slice(64 * MIB).client()):
        code = kernels.compile_kernel(client, kernels.with_global(24 * MIB))
        statuses.append([client.call("hipModuleLoadData", Out(), code).status for _ in range(3)])
    assert statuses[1] == statuses[0]
    assert (statuses[1][0], bool(statuses[1][2])) == (0, True)
    assert large_card.peak_bytes() <= 64 * MIB


def test_a_cooperative_launch_is_bounded_by_the_granted_cus(bench):
    client = bench.make_slice(GIB, range(76)).client()
    _, function = kernels.load_kernel(client, kernels.EMPTY)
    per_cu = client.check(
        "hipModuleOccupancyMaxActiveBlocksPerMultiprocessor", Out(4), function, 256, 0
    ).value
    arguments = struct.pack("Q", client.store(bytes(8)))

    def launch(blocks):
        return client.call(
            "hipModuleLaunchCooperativeKernel", function, blocks, 1, 1, 256, 1, 1, 0, 0, arguments
        )

    assert launch(72 * per_cu + 1).status == COOPERATIVE_LAUNCH_TOO_LARGE
    assert launch(72 * per_cu).status == 0
    client.check("hipDeviceSynchronize")
    queues = bench.machine.books().compute_queues
    assert sum(queue.launches for queue in queues) == 1
    assert {queue.mask for queue in queues} == {frozenset(range(76))}


def test_a_hip_that_is_only_a_tracer_does_not_charge_twice(bench):
    tracer = bench.toolchain.library("libtracer.so", SUPPORT / "tracer.c", "-ldl")
    held = bench.make_slice(GIB)
    loading = f"{tracer}:{bench.runtime.hip_library}:{bench.environment['LD_PRELOAD']}"
    client = held.client(LD_PRELOAD=loading)
    assert client.call("allocate_both_kinds", 256 * MIB).status == 0
    assert held.ledger_bytes() - 256 * MIB == bench.used_bytes() == 256 * MIB
    assert hip.attribute(client, 84) == GIB


@pytest.mark.parametrize(("major", "preset", "seen"), [(7, None, "0"), (7, "1", "1"), (6, None, "unset")])
def test_rocm_7_starts_with_chunked_pools_off(bench, major, preset, seen):
    """No ROCm 7 installs here, so a library of its name reads the switch as HIP does."""
    source = bench.folder / "hip7.c"
    source.write_text(
        "#include <stdio.h>\n#include <stdlib.h>\nint hipMalloc(void) { return 0; }\n"
        "__attribute__((constructor)) static void start(void) {"
        'char *value = getenv("DEBUG_HIP_MEM_POOL_VMHEAP");'
        'puts(value ? value : "unset"); fflush(stdout); }'
    )
    library = bench.toolchain.library("hip.so", source, f"-Wl,-soname,libamdhip64.so.{major}")
    held = bench.make_slice(GIB)
    assert held.run("true", LD_PRELOAD=library, DEBUG_HIP_MEM_POOL_VMHEAP=preset).stdout == f"{seen}\n"
    client = held.client(DEBUG_HIP_MEM_POOL_VMHEAP=preset)
    assert client.call("dlopen", str(library), 2).result
    assert client.stdout == f"{seen}\n"
