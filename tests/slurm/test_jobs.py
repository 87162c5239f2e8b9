"""The recipes of docs/slurm.md on a real Slurm, judged by the simulated driver's books."""

import json
import re

import pytest

from cli.commands import booked
from slurm.node import Node
from support import CHECKOUT, hip, wait_for
from support.bench import application_bytes
from support.client import GIB, MIB, OUT_OF_MEMORY
from vgpu.placement.policy import Policy

pytestmark = [pytest.mark.slow, pytest.mark.driver_only, pytest.mark.xdist_group("slurm")]

PAGE = (CHECKOUT / "docs/slurm.md").read_text()
FOUR_SHARDS_EACH = "Name=gpu File=/run/dri/renderD[128-129]\nName=shard Count=8\n"


@pytest.fixture(scope="module")
def started_node(toolchain, rocm):
    with Node("mi300x:2", "gpu:2,shard:8", FOUR_SHARDS_EACH, toolchain, rocm) as node:
        yield node


@pytest.fixture
def node(started_node):
    yield started_node
    started_node.cancel_jobs()


def recipe(line):
    assert f"\n{line}\n" in PAGE
    return line


def part_bytes(node, parts, whole):
    return Policy().bookable_bytes(node.bench.gpus[0]) * parts // whole // MIB * MIB


def assert_has(node, task, limit_bytes, gpu):
    """The task sees a card of this size, and the driver gives it that much of this GPU."""
    assert task.memory_info()[1] == limit_bytes, task.stderr
    assert task.fill(first_bytes=16 * GIB).error == OUT_OF_MEMORY
    (held,) = (one.vram_bytes for one in node.bench.machine.books().processes if one.pid == task.pid)
    assert 0 <= application_bytes(limit_bytes) - held[gpu] <= 4 * MIB
    assert sum(held) == held[gpu]


def cus_of(node, task):
    before = node.bench.machine.books().compute_queues
    hip.stream(task)
    (mask,) = {queue.mask for queue in node.bench.machine.books().compute_queues[len(before) :]}
    return mask


def test_jobs_get_their_shards_on_both_gpus(node):
    line = recipe("srun --gres=shard:1 vgpu-run -- python train.py")
    (three,) = node.submit(line.replace("shard:1", "shard:3"))
    (two,) = node.submit(line.replace("shard:1", "shard:2"))
    ones = [task for _ in range(3) for task in node.submit(line)]
    assert_has(node, three, part_bytes(node, 3, 4), gpu=0)
    assert_has(node, two, part_bytes(node, 2, 4), gpu=1)
    for task in ones:
        assert task.memory_info()[1] == part_bytes(node, 1, 4)
        assert task.fill(first_bytes=16 * GIB).error == OUT_OF_MEMORY
    for gpu in node.bench.machine.books().gpus:
        assert (gpu.refusals, gpu.vram_bytes > 0.98 * gpu.total_bytes) == (0, True)
    node.cancel_jobs()
    wait_for(lambda: booked(node.bench) == [], "the bookings to end with the jobs")
    assert node.bench.used_bytes(0) == node.bench.used_bytes(1) == 0


def test_shards_can_have_cus_of_their_own(node):
    line = recipe("srun --gres=shard:2 vgpu-run --cores 50 -- python train.py")
    tasks = [*node.submit(line), *node.submit(line)]
    first, second = (cus_of(node, task) for task in tasks)
    assert (len(first), len(second), first & second) == (152, 152, set())
    for task in tasks:
        assert task.messages == []
        assert_has(node, task, part_bytes(node, 1, 2), gpu=0)


def test_tasks_divide_their_step_s_shards(node):
    for task in node.submit("srun --gres=shard:1 --ntasks=2 vgpu-run -- python train.py", tasks=2):
        assert_has(node, task, part_bytes(node, 1, 8), gpu=0)


def test_tasks_divide_the_second_gpu(node):
    node.submit("srun --gres=gpu:1 python train.py")
    tasks = node.submit(
        recipe("srun --gres=gpu:1 --ntasks=4 vgpu-run --cores 25 -- python train.py"), tasks=4
    )
    assert set().union(*(cus_of(node, task) for task in tasks)) == set(range(304))
    for task in tasks:
        assert_has(node, task, part_bytes(node, 1, 4), gpu=1)
    assert node.bench.used_bytes(0) == 0


def test_a_batch_script_and_its_steps_are_sized_and_accounted(node):
    line = recipe('vgpu-run --label job="$SLURM_JOB_ID" --report -- python train.py')
    step = "srun --gres=shard:1 vgpu-run --dry-run"
    (node.folder / "job.sh").write_text(f"#!/bin/sh\n{step}\n{line}\n")
    (task,) = node.submit("sbatch --gres=shard:2 --output=job.out job.sh")
    assert_has(node, task, part_bytes(node, 1, 2), gpu=0)
    job = node.run("squeue", "--noheader", "--format=%i").stdout.strip()
    task.finish()
    output = node.folder / "job.out"
    wait_for(lambda: "peak" in output.read_text(), "the report")
    assert f"HIP_DEVICE_MEMORY_LIMIT={part_bytes(node, 1, 4) // MIB}m" in output.read_text()
    (history,) = node.bench.state.rglob("history*.jsonl")
    assert json.loads(history.read_text().splitlines()[-1])["labels"] == {"job": job}


def test_a_size_past_the_shards_is_given_with_a_warning(node):
    sizes = ("--memory 48G", "--cus 76", "--memory 49G", "--memory 26%", "--cores 50")
    script = "; ".join(f"echo {size} >&2; vgpu-run {size} true" for size in sizes)
    done = node.shell(f"srun --gres=shard:1 sh -ec '{script}'")
    assert done.returncode == 0, done.stderr
    warned = re.findall(
        r"(.*)\n.*warning: this is more memory than the job's 1 shard \(48 GiB\)", done.stderr
    )
    assert tuple(warned) == sizes[2:]


def test_where_no_cus_may_be_shared_a_job_gets_its_share_of_them(node):
    (node.folder / "no-pool.toml").write_text("shared_cores = 0\n")
    (task,) = node.submit(
        f"VGPU_ADMIN_FILE={node.folder}/no-pool.toml srun --gres=shard:1 vgpu-run python train.py"
    )
    assert len(cus_of(node, task)) == 76


def test_each_type_of_gpu_has_its_own_number_of_shards(toolchain, rocm):
    gres_conf = """
        Name=gpu Type=small File=/run/dri/renderD128
        Name=gpu Type=mi300x File=/run/dri/renderD[129-130]
        Name=shard Count=2 File=/run/dri/renderD128
        Name=shard Count=16 File=/run/dri/renderD[129-130]
    """
    with Node("mi300x:3", "gpu:small:1,gpu:mi300x:2,shard:18", gres_conf, toolchain, rocm) as node:
        (half,) = node.submit("srun --gres=shard:1 vgpu-run python train.py")
        (three_eighths,) = node.submit("srun --gres=shard:3 vgpu-run python train.py")
        assert_has(node, half, part_bytes(node, 1, 2), gpu=0)
        assert_has(node, three_eighths, part_bytes(node, 3, 8), gpu=1)


_SAVES_ON_SIGTERM = """import pathlib, signal, sys
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM, signal.SIGUSR1])
log = pathlib.Path(sys.argv[1])
log.touch()
names = [signal.Signals(signal.sigwait([signal.SIGTERM, signal.SIGUSR1])).name]
while again := signal.sigtimedwait([signal.SIGTERM, signal.SIGUSR1], 0.3):
    names.append(signal.Signals(again.si_signo).name)
log.write_text(" ".join(names))
"""


@pytest.mark.parametrize(
    ("start", "options", "name"),
    [
        ("srun --gres=shard:1 {}", [], "SIGTERM"),
        ("sbatch --gres=shard:1 --wrap 'exec {}'", [], "SIGTERM"),
        ("sbatch --gres=shard:1 --wrap 'exec {}'", ["--batch", "--signal=USR1"], "SIGUSR1"),
    ],
)
def test_scancel_s_signal_arrives_once(node, start, options, name):
    (node.folder / "saves.py").write_text(_SAVES_ON_SIGTERM)
    log = node.folder / "signals"
    log.unlink(missing_ok=True)
    node.submit(start.format(f"vgpu-run -- python saves.py {log}"), tasks=0)
    wait_for(log.exists, "the task to start")
    node.run("scancel", *options, "--user=root", check=True)
    assert wait_for(log.read_text, "the task to save") == name
