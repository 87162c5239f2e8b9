"""Inside a slice, each variable that chooses GPUs counts the slice's."""

import pytest

import vgpu_shim
from shim.test_compute import masks
from shim.test_smi import rocm_smi_view, with_rocm_smi
from support import hip
from support.client import GIB, MIB, OUT_OF_MEMORY
from support.devices import CUDA, HIP, ROCR, hip_devices, with_uuids

DEFAULT = "VGPU_DEFAULT_HIP_VISIBLE_DEVICES"
LIMITS = (GIB, 2 * GIB)
CUS = frozenset(range(8, 24))


@pytest.fixture
def bench(make_bench):
    return make_bench(count=4)


def slice_of(bench, gpus=(3, 1)):
    listed = ",".join(bench.gpus[index].visible_token for index in gpus)
    variables = {ROCR: listed, HIP: "0,1", DEFAULT: "0,1"}
    return bench.make_slice(LIMITS, CUS, gpus=gpus, variables=variables, counts_own_gpus=True)


def client_that_chose(held, variables, is_late):
    if not is_late:
        return held.client(**variables)
    client = held.client()
    for name, value in variables.items():
        client.check("setenv", name, value, 1)
    return client


@pytest.mark.parametrize("is_late", [False, True], ids=["inherited", "setenv"])
@pytest.mark.parametrize(("name", "place"), [(ROCR, 0), (ROCR, 1), (CUDA, 1), (HIP, 1)])
def test_an_index_gives_that_gpu_of_the_slice_with_its_limit_and_mask(bench, name, place, is_late):
    gpu, limit_bytes = (3, 1)[place], LIMITS[place]
    client = client_that_chose(slice_of(bench), {name: str(place)}, is_late)
    assert (hip_devices(bench, client), client.memory_info()[1]) == ([gpu], limit_bytes)
    assert hip.copy_round_trip(client, client.allocate(256 * MIB))
    assert client.messages == []
    assert client.try_allocate(limit_bytes) == OUT_OF_MEMORY
    assert [index for index in range(4) if bench.peak_bytes(index)] == [gpu]
    assert masks(bench, gpu) == {CUS}


@pytest.mark.slow
@pytest.mark.parametrize("is_late", [False, True], ids=["inherited", "setenv"])
@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({CUDA: "{1},{3}"}, [1, 3]),
        ({CUDA: "0,1,2,3"}, [3, 1]),
        ({CUDA: ""}, []),
        ({HIP: "0", CUDA: "1"}, [3]),
        ({ROCR: "1,0", CUDA: "1"}, [3]),
    ],
    ids=str,
)
def test_lists_and_combinations_work_as_on_a_machine_of_those_gpus(bench, variables, expected, is_late):
    client = client_that_chose(slice_of(bench), with_uuids(bench, variables), is_late)
    assert hip_devices(bench, client) == expected


@pytest.mark.core
@pytest.mark.parametrize("earlier", ["1", ""])
def test_a_program_can_replace_its_parents_choice(bench, earlier):
    client = slice_of(bench).client(**{CUDA: earlier})
    client.check("setenv", CUDA, "0,1", 1)
    assert hip_devices(bench, client) == [3, 1]


def test_a_constant_in_the_environment_is_the_programs_own_choice(bench):
    client = slice_of(bench).client()
    page = client.call("mmap", 0, 4096, 3, 0x22, -1, 0).result
    client.call("strcpy", page, f"{HIP}=0,1")
    client.check("mprotect", page, 4096, 1)
    client.check("putenv", page)
    client.check("setenv", CUDA, "1", 1)
    assert hip_devices(bench, client) == [3, 1]


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        ("", "0,1|"),
        (f"{CUDA}=1", "1|1"),
        (f"{CUDA}=", "|"),
        (f"{CUDA}= env {CUDA}=1", "1|1"),
        (f"{CUDA}=1 env {CUDA}=0", "0|0"),
        (f"{CUDA}=1 env -u {CUDA}", "0,1|"),
        (f"{ROCR}=1", "0|"),
        (f"{ROCR}=1 {CUDA}=0,1", "0|0"),
        (f"{HIP}=1 env {CUDA}=0", "1|0"),
        (f"{CUDA}={'9' * 5000} env {CUDA}=1", "1|1"),
    ],
    ids=lambda value: value[:70],
)
def test_a_child_finds_variables_that_agree(bench, script, expected):
    """vLLM raises if HIP's and CUDA's differ, and PyTorch if HIP's is longer than ROCr's."""
    done = slice_of(bench).run("sh", "-c", f"{script} sh -c 'echo \"${HIP}|${CUDA}\"'")
    assert (done.stdout, done.stderr) == (f"{expected}\n", "")


def test_partitions_are_counted_alike_though_exported_by_index(make_bench):
    bench = make_bench("mi300x-cpx")
    held = slice_of(bench, (5, 1))
    for variables, expected in [({}, [5, 1]), ({ROCR: "0"}, [5]), ({ROCR: "5"}, [5]), ({CUDA: "1"}, [1])]:
        assert hip_devices(bench, held.client(**variables)) == expected, variables


def test_smi_follows_a_choice_that_is_made_after_it_started(bench):
    client = with_rocm_smi(bench, slice_of(bench))
    assert [total for _, total, _ in rocm_smi_view(client)] == list(LIMITS)
    client.check("setenv", ROCR, "1", 1)
    assert rocm_smi_view(client) == [(bench.gpus[1].gpu_id, 2 * GIB, 0)]
    assert hip_devices(bench, client) == [1]


@pytest.mark.parametrize(
    ("text", "own", "expected"),
    [
        ("0", [2], [2]),
        ("2", [2], [2]),
        ("1,2", [2], [2]),
        ("3", [2], []),
        ("", [2], []),
        ("0,1,2,3", [3, 1], [3, 1]),
        ("1,0", [1, 0], [1, 0]),
        ("0,1", [1, 0], [1, 0]),
        ("1,3", [3, 1], [1, 3]),
        ("GPU-000000000000000b,0", [3, 1], [1, 3]),
        (None, [3, 1], [3, 1]),
    ],
)
def test_the_machines_indices_count_only_where_they_select_more(text, own, expected):
    assert vgpu_shim.select_visible(text, [10, 11, 12, 13], own) == expected
