"""The Python API does what the commands do."""

import os
import re
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import vgpu
from cli.commands import booked
from support import CHECKOUT
from support.bench import Launcher
from support.client import GIB, OUT_OF_MEMORY

pytestmark = pytest.mark.usefixtures("_in_this_process")


def test_reserve_limits_resizes_and_reports(bench):
    (idle,) = vgpu.devices()
    with vgpu.reserve(memory="2G", cores=25, name="job") as held:
        assert held.gpus == [vgpu.SliceGpu(0, idle.id, 2 * GIB, frozenset(range(idle.cus // 4)), False)]
        assert vgpu.devices()[0].free_memory_bytes == idle.free_memory_bytes - 2 * GIB
        client = bench.start([bench.program], held.environment())
        assert client.try_allocate(3 * GIB) == OUT_OF_MEMORY
        held.resize("4G")
        client.allocate(3 * GIB)
        assert held.usage() == [vgpu.Usage(bench.used_bytes(), bench.peak_bytes(), 1)]
        vgpu.resize("job", 5 * GIB)
        assert held.gpus[0].memory_bytes == 5 * GIB
    assert booked(bench) == ["job"], "its process lives on"
    client.finish()
    assert vgpu.devices() == [idle]
    with pytest.raises(vgpu.VgpuError, match="closed"):
        held.run(["true"])


def test_run_and_popen_take_subprocess_s_options(bench):
    (bench.folder / "show").write_text('#!/bin/sh\necho "$HIP_DEVICE_MEMORY_LIMIT $WORD"\n')
    (bench.folder / "show").chmod(0o755)
    with vgpu.reserve(memory="16G") as held:
        done = held.run(["./show"], cwd=bench.folder, env={"WORD": "hi"}, capture_output=True, text=True)
        assert done.stdout == "16384m hi\n"
        assert held.run("exit 3", shell=True).returncode == 3
        with held.popen(bench.folder / "show", stdout=subprocess.PIPE) as process:
            assert process.stdout.read() == b"16384m \n"
        with pytest.raises(vgpu.VgpuError, match="not found"):
            held.run(["no-such-command"])
        (bench.folder / "show").rename(bench.folder / "docker")
        with pytest.raises(vgpu.VgpuError, match="container"):
            held.run([bench.folder / "docker", "run"])
        assert held.run([bench.folder / "docker", "run"], allow_unenforced=True).returncode == 0
    assert booked(bench) == []


def test_refusals_are_typed_and_wait_queues(bench):
    with pytest.raises(vgpu.VgpuError, match="lots"):
        vgpu.reserve(memory="lots")
    with pytest.raises(vgpu.VgpuError, match="priority"):
        vgpu.reserve(priority="urgent")
    whole = vgpu.reserve()
    with pytest.raises(vgpu.NoRoomError) as refusal:
        vgpu.reserve(cores=25, wait=0.01)
    assert refusal.value.waiting_helps
    threading.Timer(0.05, whole.close).start()
    with vgpu.reserve(cores=25, wait=True) as held:
        assert booked(bench) == [held.name]


def test_threads_get_disjoint_slices(bench):
    with ThreadPoolExecutor(4) as pool:
        slices = list(pool.map(lambda _: vgpu.reserve(cores=25), range(4)))
    assert sorted(cu for held in slices for cu in held.gpus[0].cus) == list(range(bench.gpus[0].cus))
    for held in slices:
        held.close()


def test_a_fork_that_closes_the_slice_does_not_end_it(bench):
    with vgpu.reserve(name="job") as held:
        if (pid := os.fork()) == 0:
            try:
                held.close()
            finally:
                os._exit(0)
        os.waitpid(pid, 0)
        assert booked(bench) == ["job"]


def test_standing_slices(bench):
    made = vgpu.create("web", limits={"amd.com/gpumem": 2048}, labels={"team": "vision"})
    with vgpu.join("web") as held:
        assert held.gpus == made
    assert booked(bench) == ["web"]
    vgpu.remove("web")
    assert booked(bench) == []


def test_the_manual_covers_the_api_and_its_example_runs(bench):
    page = (CHECKOUT / "docs/python-api.md").read_text()
    members = [name for name in vars(vgpu.Slice) if not name.startswith("_")]
    assert [name for name in [*vgpu.__all__, *members] if not re.search(rf"`{name}\b", page)] == []
    example = re.search(r"```python\n(.*?)```", page, re.DOTALL)[1]
    done = Launcher(bench, bench.command_environment).run(sys.executable, "-c", example)
    assert (done.returncode, done.stderr) == (0, "")
    assert "limit      live" in done.stdout
