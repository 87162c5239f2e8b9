"""vgpu-run's main job and its command line."""

import re

import pytest

from cli.commands import VGPU_RUN, assert_refused, booked, dry_run, variable_of
from compatibility.install import Install
from placement.machines import Machine, make_gpu
from support.bench import Launcher
from support.client import GIB, MIB, OUT_OF_MEMORY, Out
from vgpu.cli.slice_options import describe_allocation


@pytest.mark.core
def test_a_hip_program_gets_a_smaller_card(bench):
    client = bench.run_client("--memory", "16G", "--cores", "25", "--report")
    assert client.memory_info()[1] == 16 * GIB
    stream = client.check("hipStreamCreate", Out()).value
    client.check("hipMemsetAsync", client.allocate(MIB), 1, MIB, stream)
    client.check("hipStreamSynchronize", stream)
    client.allocate(15 * GIB)
    assert client.try_allocate(GIB) == OUT_OF_MEMORY
    assert 15 * GIB < bench.peak_bytes() <= 16 * GIB
    assert {queue.mask for queue in bench.machine.books().compute_queues} == {
        frozenset(range(bench.gpus[0].cus // 4))
    }
    assert client.finish() == 0
    assert client.stderr.splitlines()[-1].startswith("vgpu-run: GPU 0: peak 15")
    assert client.stderr.endswith(" GiB of 16 GiB, 1 refusal\n")


def test_each_gpu_has_its_own_mask(make_bench):
    bench = make_bench("mi300x:2")
    bench.run_client("--gpu", "0", "--cores", "25")
    client = bench.run_client("--gpu", "1,0", "--cores", "25")
    assert variable_of(client, "HSA_CU_MASK") == "0:0-75;1:76-151"
    for device in (0, 1):
        client.check("hipSetDevice", device)
        client.check("hipStreamCreate", Out())
    masks = {(queue.gpu, queue.mask) for queue in bench.machine.books().compute_queues}
    assert masks == {(1, frozenset(range(76))), (0, frozenset(range(76, 152)))}


@pytest.mark.slow
def test_priority_reaches_the_driver(bench):
    def priorities(*options, **variables):
        client = bench.run_client("--memory", "1G", *options, **variables)
        client.check("hipStreamCreate", Out())
        return {queue.priority for queue in bench.machine.books().compute_queues if queue.pid == client.pid}

    high = priorities("--priority", "high")
    normal = priorities("--priority", "normal", AMD_TASK_PRIORITY="0")
    assert max(priorities("--priority", "low")) < min(normal) <= max(normal) < min(high)
    assert priorities(AMD_TASK_PRIORITY="0") == high


def test_a_dry_run_prints_the_grant_and_needs_no_runtime(bench):
    options = ["--simulate", "mi300x", "--memory", "16G", "--cores", "25", "--dry-run"]
    done = bench.vgpu_run(*options, "--", "touch", "ran", VGPU_ROCM_PATH="/nonexistent")
    lines = done.stdout.splitlines()
    assert lines[0] == "GPU 0 (MI300X): 16 GiB, 76 of 304 CUs (0-75)"
    assert {"HIP_DEVICE_MEMORY_LIMIT=16384m", "HSA_CU_MASK=0:0-75"} < set(lines)
    assert not (bench.folder / "ran").exists()
    assert booked(bench) == []
    assert dry_run(bench, "--limit", "amd.com/gpumem=2048")["gpus"][0]["memory_bytes"] == 2 * GIB


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--memory", "lots"], ["lots", "G"]),
        (["--cores", "0"], ["'0'", "100"]),
        (["--memory", "1T"], ["1 TiB", "lower --memory"]),
        (["--memroy", "1G"], ["--memroy", "--help"]),
        (["--name", "a/b"], ["a/b", "letters"]),
        (["--label", "team"], ["team", "KEY=VALUE"]),
        (["--gpus", "0,1"], ["0,1", "--gpu 0,1"]),
        (["--wait", "-1"], ["-1", "length of time"]),
        (["--slice", "web", "--memory", "1G"], ["--memory", "vgpu resize"]),
        (["--slice", "\x1b[2J"], ["\\x1b[2J"]),
        (["--simulate", "h100"], ["h100", "mi300x"]),
    ],
)
def test_a_bad_request_exits_125_with_the_value_and_the_fix(bench, options, words):
    assert_refused(bench.vgpu_run(*options, "--", "echo", "ran"), *words)


def test_a_grant_on_a_chip_with_no_known_model_or_architecture_says_so():
    machine = Machine()
    machine.gpus = [make_gpu(model=None, gfx=None)]
    assert describe_allocation(machine.book()[0]).startswith("GPU 0 (unknown): ")


def test_a_command_is_required(bench):
    assert_refused(bench.vgpu_run("--memory", "1G", "--"), "no command")
    assert_refused(bench.vgpu_run("--wait", "echo", "ran"), "--wait -- COMMAND")
    assert_refused(bench.vgpu_run("--wait", "python", "-m", "train"), "--wait -- COMMAND")


def test_the_simulator_is_never_chosen_silently(bench):
    done = bench.vgpu_run("echo", "ran", VGPU_SIMULATE=None, VGPU_SYSROOT=bench.folder)
    assert_refused(done, "no AMD GPU", "--simulate")


def test_a_sysroot_alone_adds_no_simulator(bench):
    done = bench.vgpu_run("--memory", "1G", "env", VGPU_SIMULATE=None, VGPU_SYSROOT=bench.sysroot)
    assert "HIP_DEVICE_MEMORY_LIMIT=1024m" in done.stdout
    assert "LD_PRELOAD" not in done.stdout


def test_a_waiter_imports_nothing_of_vgpu_that_an_upgrade_could_replace(bench):
    install = Install(bench, PYTHONPROFILEIMPORTTIME="1")
    install.output("vgpu", "create", "first", "--cores=100")
    with install.background(
        ".vgpu-run.py", "--cores=50", "--time=1h", "--wait", "--", "sleep", "0.5"
    ) as waiter:
        waiter.wait_for_log("waiting: ")
        install.output("vgpu", "remove", "first")
        waiter.assert_succeeds()
        before, _, after = waiter.log_path.read_text().partition("waiting: ")
    assert "vgpu.cli.run" in before
    assert not re.findall(r"\| +(vgpu\S*)", after)


def test_starting_on_a_card_in_use_imports_no_heavy_module(bench):
    client, route = bench.light_client()
    client.allocate(8 * GIB, route)
    bench.machine.refresh_sysfs()
    script = VGPU_RUN.with_name(".vgpu-run.py")
    real = {"VGPU_SIMULATE": None, "VGPU_SYSROOT": bench.sysroot, "PYTHONPROFILEIMPORTTIME": "1"}
    real["VGPU_ADMIN_FILE"] = None  # its parser imports typing
    done = Launcher(bench, bench.command_environment).run(script, "--dry-run", **real)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert {"vgpu.cli.run", "vgpu.slices.census"} <= imported
    assert not imported & {"rich", "psutil", "yaml", "rattler", "dataclasses", "subprocess", "typing"}
