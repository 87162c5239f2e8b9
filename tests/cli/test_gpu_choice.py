"""The caller's choice of GPUs means under vgpu what it means without."""

import sys

import pytest

from cli.commands import VGPU_RUN, assert_refused, booked, dry_run, host_of
from support.bench import Launcher
from support.client import GIB
from support.devices import CUDA, HIP, ROCR, hip_devices, with_uuids
from vgpu.errors import VgpuError
from vgpu.host import open_host
from vgpu.request.parse import parse_request
from vgpu.slices import book, standing
from vgpu.slices.choice import select_gpus

SMALL = ("--memory", "1G")


@pytest.fixture
def bench(make_bench):
    return make_bench(count=4)


def placed(bench, variables, **options):
    host = open_host(bench.spec, bench.command_environment | variables)
    offer = book.preview(host, parse_request(memory="1G", **options), book.Description())
    return [one.gpu.index for one in offer.record.allocations]


@pytest.mark.slow
@pytest.mark.parametrize(
    "variables",
    [
        *({HIP: value} for value in ("3,1,3,0", "1,4,2", "2, 1", "01", "1,,2", "2,", "-1", "", '"2,0"')),
        *({CUDA: value} for value in ("{3},0", "GPU-", "gpu-,1", "NoDevFiles", "")),
        {HIP: "", CUDA: "1"},
        {ROCR: " 0x3 ,01", HIP: "{1},{0},0"},
    ],
    ids=str,
)
def test_the_variables_are_read_as_the_real_runtime_reads_them(bench, variables):
    variables = with_uuids(bench, variables)
    expected = hip_devices(bench, bench.client(**variables))
    assert [gpu.index for gpu in select_gpus(bench.gpus, variables)] == expected


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({CUDA: "2"}, [2]),
        ({HIP: "3,{0}", CUDA: "1"}, [3, 0]),
        ({ROCR: "{2}"}, [2]),
        ({ROCR: "{2},1", HIP: "0,1"}, [2, 1]),
        ({ROCR: "3,1,2", CUDA: "2,0"}, [2, 3]),
    ],
    ids=str,
)
def test_a_command_gets_the_same_gpus_in_the_same_order(bench, variables, expected):
    variables = with_uuids(bench, variables)
    assert hip_devices(bench, bench.client(**variables)) == expected
    client = bench.run_client(*SMALL, **variables)
    assert hip_devices(bench, client) == expected
    assert [booking.allocation.gpu.index for booking in host_of(bench).bookings()] == expected
    assert (client.memory_info()[1], client.messages) == (GIB, [])


@pytest.mark.parametrize(
    ("variables", "options", "expected"),
    [
        ({CUDA: "3,0,2"}, {"gpus": 1}, [3]),
        ({CUDA: "3,0,2"}, {"gpus": 2}, [3, 0]),
        ({CUDA: "3,0,2"}, {"cu_mask": "0:0-7;1:8-15"}, [3, 0]),
        ({CUDA: "3,0,2"}, {"gpu": "2"}, [2]),
        ({CUDA: "0,1,2,3,4,5,6,7"}, {}, [0, 1, 2, 3]),
        ({ROCR: "3,2"}, {}, [3]),
        ({ROCR: "3,2"}, {"gpus": 2}, [3, 2]),
        ({ROCR: "2,3", CUDA: "2,3", "SLURM_STEP_GPUS": "2,3"}, {}, [2]),
        ({ROCR: "2,3"}, {"gpu": "1"}, [3]),
        ({ROCR: "2,3"}, {"gpu": "3"}, [3]),
        ({ROCR: "2,3", HIP: "1"}, {"gpu": "1"}, [3]),
        ({ROCR: "1,2", HIP: "0"}, {"gpu": "1"}, [1]),
    ],
    ids=str,
)
def test_options_choose_among_the_named_gpus(bench, variables, options, expected):
    assert placed(bench, variables, **options) == expected


def test_fewer_gpus_than_are_named_are_those_with_room(bench):
    bench.vgpu("create", "all", "--gpu", "3")
    assert placed(bench, {CUDA: "3,2,1"}, gpus=2) == [2, 1]
    with pytest.raises(VgpuError, match="GPU 3"):
        placed(bench, {CUDA: "3,2"})


@pytest.mark.parametrize(
    ("option", "variables"),
    [
        ("--gpu 1", {CUDA: "2"}),
        ("--gpu 1", {ROCR: "2"}),
        ("--gpu 0", {ROCR: "2,3", HIP: "1"}),
        ("--gpus 3", {HIP: "0,1"}),
        ("--gpus 1", {CUDA: "-1"}),
    ],
    ids=str,
)
def test_a_contradiction_names_both_sides(bench, option, variables):
    done = bench.vgpu_run(*option.split(), "true", **variables)
    assert_refused(done, option, *(f"{name}={value}" for name, value in variables.items()))
    assert booked(bench) == []


@pytest.mark.parametrize("variables", [{CUDA: ""}, {HIP: "-1"}, {CUDA: "4"}], ids=str)
def test_a_value_that_hides_every_gpu_still_does_and_is_named(bench, variables):
    client = bench.run_client(*SMALL, **variables)
    assert hip_devices(bench, client) == []
    assert f"warning: {next(iter(variables))}=" in client.stderr


def test_the_callers_hip_variable_still_overrules_a_programs_cuda_variable(bench):
    client = bench.start(
        [VGPU_RUN, *SMALL, "env", f"{CUDA}=1", bench.program], bench.command_environment | {HIP: "2"}
    )
    assert hip_devices(bench, client) == [2]


def test_the_variables_in_the_slice_agree(bench):
    variables = dry_run(bench, *SMALL, **{CUDA: "3,1"})["variables"]
    assert (variables[HIP], variables[CUDA]) == ("0,1", "0,1")
    assert CUDA not in dry_run(bench, *SMALL)["variables"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("variables", "expected"),
    [({}, [3]), ({CUDA: "1,0"}, [1, 3]), ({HIP: "1"}, [1]), ({ROCR: "1"}, [1])],
    ids=str,
)
def test_a_nested_command_counts_the_enclosing_slices_gpus(bench, variables, expected):
    inner = ["env", *(f"{name}={value}" for name, value in variables.items()), VGPU_RUN, *SMALL]
    client = bench.run_client("--gpu", "3,1", "--memory", "4G", "--", *inner)
    assert (hip_devices(bench, client), client.memory_info()[1]) == (expected, GIB)


def test_what_a_pod_exported_is_no_choice(bench):
    pod = bench.hami(HIP_DEVICE_MEMORY_LIMIT="4g", **{ROCR: "3,1", HIP: "0,1"})
    assert hip_devices(bench, pod.client(launcher=[VGPU_RUN, *SMALL, "--"])) == [3]


def test_a_standing_slice_is_made_and_joined_by_the_same_choice(bench):
    assert bench.vgpu("create", "web", *SMALL, **{CUDA: "3,1"}).returncode == 0
    assert [booking.allocation.gpu.index for booking in host_of(bench).bookings()] == [3, 1]
    assert hip_devices(bench, bench.run_client("--slice", "web", **{CUDA: "1"})) == [1]
    assert_refused(bench.vgpu_run("--slice", "web", "true", **{HIP: "2"}), "'web'", f"{HIP}=2")
    assert bench.vgpu("container-args", "web", **{HIP: "2"}).returncode == 0
    for variables, places in [
        ({HIP: "3"}, "0"),
        ({HIP: "0"}, "0"),
        ({HIP: "0,1"}, "0,1"),
        ({CUDA: "1,3"}, "1,0"),
        ({CUDA: "0,1,2,3"}, "1,0"),
        ({ROCR: "1,2,3"}, "1,0"),
    ]:
        host = open_host(bench.spec, bench.command_environment | variables)
        record = standing.preview_join(host, "web").record
        assert host.choice().slice_variables(record, variables)[HIP] == places, variables


@pytest.mark.slow
def test_the_api_books_the_callers_gpus_and_env_chooses_among_them(bench):
    program = """if True:
        import os, sys, vgpu
        with vgpu.reserve(memory="1G") as held:
            changes = dict(word.split("=") for word in sys.argv[1:-1])
            held.run(sys.argv[-1], env={**os.environ, **changes})
    """
    caller = Launcher(bench, bench.command_environment | {CUDA: "3,1"})
    for changes, expected in [([], [3, 1]), ([f"{CUDA}=0"], [3]), ([f"{HIP}=1"], [1]), ([f"{ROCR}=0"], [3])]:
        client = caller.client(launcher=[sys.executable, "-c", program, *changes])
        assert hip_devices(bench, client) == expected, changes


@pytest.mark.slow
def test_the_demo_and_the_doctor_keep_to_the_choice(bench):
    demo = Launcher(bench, bench.command_environment).run(
        sys.executable, "-m", "vgpu.cli.demo", **{CUDA: "2"}
    )
    assert demo.returncode == 0, demo.stderr
    assert [index for index in range(4) if bench.peak_bytes(index)] == [2]
    assert f"{CUDA}=-1 hides every GPU" in bench.vgpu("doctor", **{CUDA: "-1"}).stdout
