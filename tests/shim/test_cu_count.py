"""The CU count that each caller is told, and the cooperative grids that follow from it."""

import os
import random
import re
import shutil
import struct
from collections import Counter

import pytest

from simulator import kernels
from support import hip
from support.client import GIB, Out
from support.hip import CU_COUNT
from support.toolchain import SUPPORT

QUARTER = range(76)
COOPERATIVE_LAUNCH, PHYSICAL_CU_COUNT = 10, 10015
HSA_CU_COUNT, HSA_COOPERATIVE_CU_COUNT = 0xA002, 0xA014
TOO_LARGE = 720
BLOCK_THREADS = 1024


def counts(client):
    return {hip.attribute(client, CU_COUNT), *(count for _, count in hip.properties(client))}


class Library:
    """A library of this name, loaded into the client."""

    def __init__(self, bench, client, name):
        path = bench.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if not path.exists():
            shutil.copy(bench.toolchain.library("libcaller.so", SUPPORT / "caller.c"), path)
        self.client = client
        self.handle = client.call("dlopen", str(path), os.RTLD_NOW).result
        self.caller = client.call("dlsym", self.handle, "call_from_here").result

    def ask(self, function, *arguments):
        return self.client.check(self.caller, self.client.symbol(function), *arguments)

    def counts(self):
        properties = self.ask("hipGetDevicePropertiesR0600", Out(2048), 0).buffers[0]
        attributes = {
            self.ask("hipDeviceGetAttribute", Out(4), n, 0).value for n in (CU_COUNT, PHYSICAL_CU_COUNT)
        }
        by_hsa = self.ask("hsa_agent_get_info", hip.hsa_gpus(self.client)[0], HSA_CU_COUNT, Out(4)).value
        return {*struct.unpack_from("i", properties, 388), *attributes, by_hsa}


@pytest.mark.core
@pytest.mark.hardware
def test_hip_reports_the_granted_cus_unless_told_not_to(bench):
    held, gpu = bench.make_slice(GIB, range(16)), bench.gpus[0]
    for variables, cus in [
        ({}, 16),
        ({"VGPU_REPORT_CUS": "card"}, gpu.cus),
        ({"VGPU_REPORT_ALL_CUS": "1"}, gpu.cus),
        ({"VGPU_REPORT_ALL_CUS": "1", "VGPU_REPORT_CUS": "slice"}, 16),
    ]:
        assert counts(held.client(**variables)) == {cus // gpu.cus_per_wgp}


@pytest.mark.parametrize(
    ("cus", "count"), [(QUARTER, 72), (range(76, 304), 224), ([*range(8), *range(8, 304, 8)], 8)], ids=str
)
def test_the_poorest_xcd_decides_the_count(bench, cus, count):
    client = bench.make_slice(GIB, cus).client()
    (agent,) = hip.hsa_gpus(client)
    for attribute in (HSA_CU_COUNT, HSA_COOPERATIVE_CU_COUNT):
        assert client.check("hsa_agent_get_info", agent, attribute, Out(4)).value == count
    assert counts(client) == {count}


def test_the_cards_count_on_a_radeon_is_in_hips_units(make_bench):
    bench = make_bench("r9700")
    held = bench.make_slice(GIB, range(16))
    for mode in (None, "0"):
        told = held.client(GPU_ENABLE_WGP_MODE=mode, VGPU_REPORT_CUS="card")
        assert counts(told) == counts(bench.client(GPU_ENABLE_WGP_MODE=mode)) == {64 if mode else 32}


def test_only_the_libraries_of_the_table_get_the_cards_count(bench):
    client = bench.make_slice(GIB, QUARTER).client(VGPU_CARD_CUS_FOR=" libmine , ,other")
    told = {
        "libmigraphx_gpu.so.2015000": 304,
        "module_fmha_v3_fwd.so": 304,
        "libmine.so.1": 304,
        "migraphx/libhipblaslt.so.1": 72,
    }
    libraries = {name: Library(bench, client, name) for name in told}
    assert {name: library.counts() for name, library in libraries.items()} == {
        n: {c} for n, c in told.items()
    }
    assert counts(client) == {72}

    client.check("dlclose", libraries["libmine.so.1"].handle)
    assert Library(bench, client, "libnext.so").counts() == {72}


def test_a_program_can_be_named_too_and_the_override_wins(bench):
    held = bench.make_slice(GIB, QUARTER)
    assert counts(held.client(VGPU_CARD_CUS_FOR=bench.program.name)) == {304}
    client = held.client(VGPU_REPORT_CUS="slice", VGPU_CARD_CUS_FOR=bench.program.name)
    assert counts(client) == Library(bench, client, "libmigraphx_gpu.so").counts() == {72}


@pytest.mark.parametrize(
    ("name", "value"), [("VGPU_REPORT_CUS", "all"), ("VGPU_CARD_CUS_FOR", "x" * 1024)], ids=["word", "length"]
)
def test_a_wrong_setting_refuses_the_gpu_and_is_named(bench, name, value):
    client = bench.make_slice(GIB, QUARTER).client(**{name: value})
    assert client.call("hipInit", 0).status != 0
    assert f"vgpu: refusing the GPU: {name}" in client.stderr


@pytest.mark.tree("rocm7")
@pytest.mark.parametrize(
    ("first", "variables", "count"),
    [
        ("aiter", {}, 304),
        ("aiter", {"VGPU_ROCMINFO_CUS": "slice"}, 304),
        ("torch", {}, 72),
        ("torch", {"VLLM_ROCM_USE_AITER": "1"}, 304),
        ("torch", {"VGPU_CARD_CUS_FOR": "libtorch_hip"}, 304),
    ],
    ids=str,
)
def test_aiters_three_sources_of_the_count_agree(bench, first, variables, count):
    client = bench.make_slice(GIB, QUARTER).client(**variables)
    torch = Library(bench, client, "torch/lib/libtorch_hip.so")
    kept_by_torch = torch.counts() if first == "torch" else {count}
    Library(bench, client, "jit/module_aiter_core.so")
    metadata = Library(bench, client, "jit/module_mla_metadata.so")
    client.check("system", "rocminfo")
    gpu_section = client.stdout[re.search(r"Device Type: +GPU", client.stdout).end() :]
    by_rocminfo = int(re.search(r"Compute Unit: +(\d+)", gpu_section)[1])

    assert kept_by_torch == torch.counts() == metadata.counts() == {by_rocminfo} == {count}
    assert ("AITER will not find its tuned kernels" in client.stderr) == (count == 72)
    assert Library(bench, client, "jit/module_mha_fwd.so").counts() == {304}
    assert counts(client) == {72}


def launch_cooperatively(client, function, blocks):
    arguments = struct.pack("Q", client.store(bytes(8)))
    shape = (blocks, 1, 1, BLOCK_THREADS, 1, 1)
    return client.call("hipModuleLaunchCooperativeKernel", function, *shape, 0, 0, arguments).status


def blocks_that_fit(bench, client, function):
    """On the CUs that the driver gave the cooperative queue, which is the newest."""
    client.check("hipDeviceSynchronize")
    occupancy = "hipModuleOccupancyMaxActiveBlocksPerMultiprocessor"
    per_cu = client.check(occupancy, Out(4), function, BLOCK_THREADS, 0).value
    per_xcd = Counter(cu % 8 for cu in bench.machine.books().compute_queues[-1].cus_reached)
    return per_cu * min(per_xcd.values()) * 8


@pytest.mark.parametrize(
    "variables",
    [{}, {"VGPU_REPORT_CUS": "card"}, {"ROC_GLOBAL_CU_MASK": "0xffff"}],
    ids=["slice", "card", "global-mask"],
)
def test_a_cooperative_grid_that_would_overfill_an_xcd_gets_an_error(bench, variables):
    client = bench.make_slice(GIB, QUARTER).client(**variables)
    _, function = kernels.load_kernel(client, kernels.EMPTY)
    assert launch_cooperatively(client, function, 1) == 0
    most = blocks_that_fit(bench, client, function)
    assert launch_cooperatively(client, function, most) == 0
    assert launch_cooperatively(client, function, most + 1) == TOO_LARGE
    client.check("hipDeviceSynchronize")


def test_cooperative_launches_are_off_where_a_global_mask_misleads_hip(bench):
    client = bench.make_slice(GIB, range(30)).client(ROC_GLOBAL_CU_MASK="0xffffffff")
    _, function = kernels.load_kernel(client, kernels.EMPTY)
    assert (counts(client), hip.attribute(client, COOPERATIVE_LAUNCH)) == ({24}, 0)
    assert launch_cooperatively(client, function, 64) != 0
    assert "cooperative launches are off on GPU 0" in client.stderr


def global_mask_cases():
    yield from [
        ("mi300x", 30, 0xFF),
        ("r9700", 24, 0xFF),
        ("mi300x", 104, 2**304 - 1),
        ("mi300x", 76, 2**304 - 1),
    ]
    chance = random.Random(10)
    for _ in range(8):
        bits = chance.getrandbits(chance.choice([8, 32, 80, 304])) << chance.choice([0, 0, 20, 70])
        yield "mi300x", chance.randrange(8, 200), bits


@pytest.mark.parametrize(
    ("model", "cu_count", "bits"), list(global_mask_cases()), ids=lambda case: str(case)[:8]
)
def test_hip_starts_with_any_global_mask_and_promises_no_more_than_fits(make_bench, model, cu_count, bits):
    bench = make_bench(model)
    gpu = bench.gpus[0]
    client = bench.make_slice(GIB, range(cu_count)).client(ROC_GLOBAL_CU_MASK=hex(bits))
    hip.stream(client)
    reached = bench.machine.books().compute_queues[-1].mask
    assert reached <= set(range(cu_count))
    xcd_count = 8 if model == "mi300x" else 1
    fillable = min(Counter(cu % xcd_count for cu in reached).values()) * xcd_count
    (count,) = counts(client)
    assert 0 < count * gpu.cus_per_wgp <= fillable
    if hip.attribute(client, COOPERATIVE_LAUNCH) and model == "mi300x":
        # HIP's own count, by which it bounds a grid, shows in the grid that it suggests.
        _, function = kernels.load_kernel(client, kernels.EMPTY)
        suggest = "hipModuleOccupancyMaxPotentialBlockSize"
        grid, _ = client.check(suggest, Out(4), Out(4), function, 0, BLOCK_THREADS).values
        assert grid <= 2 * fillable
