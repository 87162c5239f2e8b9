"""vgpu-run stays within what confines it. A folder stands for the dmem cgroup tree."""

import json

import psutil
import pytest

import vgpu_shim
from cli.commands import VGPU_RUN, assert_refused, dry_run, host_of, variable_of
from support import DEADLINE_SECONDS
from support.bench import Launcher
from support.client import GIB, MIB, OUT_OF_MEMORY, Out


def inside(client):
    """The variables that put a command in the same slice as this client."""
    return psutil.Process(client.pid).environ()


def test_nested_slices_divide_the_outer_one(make_bench):
    bench = make_bench("mi300x:2")
    bench.run_client("--gpu", "1", "--cores", "25", "--memory", "1G")
    outer = bench.run_client("--name", "outer", "--gpu", "1", "--cores", "50", "--memory", "8G")
    before = host_of(bench).bookings()
    inner = [bench.run_client("--name", name, "--cores", "50", **inside(outer)) for name in ("a", "b")]
    assert [variable_of(client, "HSA_CU_MASK") for client in inner] == ["0:76-151", "0:152-227"]
    assert host_of(bench).bookings() == before
    assert_refused(bench.vgpu_run("--cores", "10", "true", **inside(outer)), "held by a")
    assert_refused(bench.vgpu_run("--memory", "9G", "true", **inside(outer)), "slice 'outer' allows 8 GiB")
    assert_refused(bench.vgpu("resize", "a", "--memory", "5G"), "held by b", status=1)
    assert_refused(bench.vgpu("create", "web", **inside(outer)), "inside another slice", status=1)

    assert inner[1].memory_info()[1] == 4 * GIB
    inner[1].check("hipStreamCreate", Out())
    masks = {queue.mask for queue in bench.machine.books().compute_queues if queue.pid == inner[1].pid}
    assert masks == {frozenset(range(152, 228))}
    outer.allocate(6 * GIB)
    assert inner[1].try_allocate(3 * GIB) == OUT_OF_MEMORY
    assert bench.used_bytes(0) == 0


def test_cores_inside_the_shared_pool_are_not_passed_off_as_exclusive(bench):
    inner = ["--", VGPU_RUN, "--", VGPU_RUN, "--cores", "25", "true"]
    done = bench.vgpu_run("--name", "outer", "--memory", "8G", *inner)
    assert (done.returncode, done.stderr.count("slice 'outer' shares them")) == (0, 1)
    assert bench.vgpu_run("--cores", "50", *inner).stderr == ""


def test_a_limit_variable_that_has_no_force_is_named(bench):
    assert "HIP_DEVICE_MEMORY_LIMIT=4g" in bench.vgpu_run("true", HIP_DEVICE_MEMORY_LIMIT="4g").stderr
    assert bench.vgpu_run("--memory", "8G", "true", HIP_DEVICE_MEMORY_LIMIT="4g").stderr == ""


def test_an_inner_slice_can_be_raised(bench):
    client = bench.run_client("--memory", "8G", "--", VGPU_RUN, "--name", "inner", "--memory", "1G")
    assert bench.vgpu("resize", "inner", "--memory", "4G").returncode == 0
    client.allocate(3 * GIB)
    assert client.memory_info()[1] == 4 * GIB


def test_nesting_has_a_stated_depth(bench):
    deepest = [VGPU_RUN, "--"] * (vgpu_shim.MAX_NESTING - 1)
    assert_refused(bench.vgpu_run("--", *deepest, VGPU_RUN, "true"), "nest at most 4")


def test_an_ended_enclosing_slice_is_named(bench):
    done = bench.vgpu_run("true", LD_AUDIT=bench.make_slice(GIB).link.parent / "gone" / "vgpu-slice.so")
    assert done.returncode == 125
    assert "has ended" in done.stderr


def test_it_stays_within_rocr_visible_devices(make_bench):
    bench = make_bench(count=3)
    listed = {"ROCR_VISIBLE_DEVICES": "2,1"}
    assert dry_run(bench, "--gpu", "0", **listed)["gpus"][0]["index"] == 2
    assert_refused(bench.vgpu_run("--gpus", "3", "true", **listed), "ROCR_VISIBLE_DEVICES=2,1")
    assert_refused(bench.vgpu_run("true", ROCR_VISIBLE_DEVICES=""), "selects no GPU")
    bench.run_client("--gpu", "1", "--memory", "2G", **listed).allocate(GIB)
    assert [bench.used_bytes(gpu) // GIB for gpu in range(3)] == [0, 1, 0]
    bench.vgpu("create", "web", "--gpu", "0")
    assert_refused(bench.vgpu_run("--slice", "web", "true", **listed), "hides its GPU")


def test_it_stays_within_a_hami_pod_s_variables(make_bench):
    bench = make_bench("mi300x")
    pod = bench.hami(HIP_DEVICE_MEMORY_LIMIT="4096m", HSA_CU_MASK="0:152-303")
    assert_refused(pod.run(VGPU_RUN, "--memory", "5G", "true"), "HIP_DEVICE_MEMORY_LIMIT allows 4 GiB")
    client = pod.client(launcher=[VGPU_RUN, "--cores", "50"])
    assert variable_of(client, "HSA_CU_MASK") == "0:152-227"
    assert client.memory_info()[1] == 2 * GIB
    client.allocate(GIB)
    assert pod.client().try_allocate(3 * GIB) == OUT_OF_MEMORY


def test_a_slurm_shard_is_the_card(make_bench):
    bench = make_bench(count=2)
    shard = {"SLURM_SHARD_MEM_PER_GPU": f"{bench.gpus[1].pci_address}=3072M", "ROCR_VISIBLE_DEVICES": "1"}
    clients = [bench.run_client("--name", name, **shard) for name in ("job", "neighbour")]
    assert clients[0].memory_info()[1] == 3 * GIB
    assert dry_run(bench, "--memory", "50%", **shard)["gpus"][0]["memory_bytes"] == 1536 * MIB
    assert_refused(bench.vgpu_run("--memory", "4G", "true", **shard), "SLURM_SHARD_MEM_PER_GPU allows 3 GiB")
    assert_refused(bench.vgpu("resize", "job", "--memory", "4G"), "3 GiB", status=1)
    assert dry_run(bench, "--gpu", "0", SLURM_SHARD_MEM_PER_GPU="2048")["gpus"][0]["memory_bytes"] == 2 * GIB
    assert_refused(
        bench.vgpu_run("true", SLURM_SHARD_MEM_PER_GPU="x=lots"), "SLURM_SHARD_MEM_PER_GPU", "lots"
    )


@pytest.fixture
def cgroup(bench):
    """The caller's cgroup, /jobs/mine, in a tree under the simulated machine's sysroot."""
    root = bench.sysroot / "sys/fs/cgroup"
    own = root / "jobs/mine"
    own.mkdir(parents=True)
    (bench.sysroot / "proc/self").mkdir(parents=True)
    (bench.sysroot / "proc/self/cgroup").write_text("1:name=systemd:/\n0::/jobs/mine\n")
    (root / "dmem.capacity").write_text(f"{region(bench)} {bench.gpus[0].memory_bytes}\n")
    (own / "dmem.max").write_text(f"{region(bench)} max\n")
    return own


def region(bench):
    return f"drm/{bench.gpus[0].pci_address}/vram"


def test_an_ancestor_s_dmem_max_is_the_card(bench, cgroup):
    (cgroup.parent / "dmem.max").write_text(f"drm/0000:ff:00.0/vram 1\n{region(bench)} {5 * GIB}\n")
    assert bench.run_client().memory_info()[1] == 5 * GIB
    assert_refused(bench.vgpu_run("--memory", "6G", "true"), "dmem.max allows 5 GiB")
    assert not list(cgroup.glob("vgpu-*")), "this cgroup does not offer the controller"


def test_the_backstop_sits_a_little_above_the_limit_and_follows_it(bench, cgroup):
    (cgroup / "cgroup.controllers").write_text("cpu dmem memory\n")
    client = bench.run_client("--name", "job", "--memory", "4G")
    (child,) = cgroup.glob("vgpu-job@*")

    def margin_bytes(limit_bytes):
        name, amount = (child / "dmem.max").read_text().split()
        assert name == region(bench)
        page_table_bytes = (limit_bytes + vgpu_shim.OVERDRAFT_BYTES) // 512
        return int(amount) - limit_bytes - page_table_bytes

    assert int((child / "cgroup.procs").read_text()) == client.process.pid
    assert (cgroup / "cgroup.subtree_control").read_text() == "+dmem\n"
    assert vgpu_shim.OVERDRAFT_BYTES < margin_bytes(4 * GIB) <= 2 * GIB
    margin = margin_bytes(4 * GIB)
    bench.vgpu("resize", "job", "--memory", "8G")
    assert margin_bytes(8 * GIB) == margin
    client.allocate(6 * GIB)
    bench.vgpu("resize", "job", "--memory", "1G")
    assert margin_bytes(bench.used_bytes()) == margin, "the kernel must not evict what the program holds"
    client.finish()
    assert int((cgroup / "cgroup.procs").read_text()) == client.process.pid


def test_the_backstop_outlives_the_command_for_its_children_and_goes_with_the_slice(bench, cgroup):
    (cgroup / "cgroup.controllers").write_text("dmem\n")
    # The kernel would list the child in the cgroup by itself.
    script = 'exec 3<&0; "$0" <&3 & echo $! >>"$(echo "$1"/vgpu-job@*)/cgroup.procs"'
    command = [VGPU_RUN, "--name", "job", "--memory", "1G", "sh", "-c", script, bench.program, cgroup]
    client = bench.start(command, bench.command_environment)
    assert client.process.wait(DEADLINE_SECONDS) == 0
    (child,) = cgroup.glob("vgpu-job@*")
    assert (cgroup / "cgroup.subtree_control").read_text() == "+dmem\n"
    client.kill()
    for path in child.iterdir():  # a real cgroup's files do not keep it from being removed
        path.unlink()
    with host_of(bench).transaction():
        pass
    assert not child.exists()
    assert (cgroup / "cgroup.subtree_control").read_text() == "-dmem\n"


def test_a_record_cannot_aim_a_resize_at_another_cgroup(bench, cgroup):
    bench.run_client("--name", "job", "--memory", "1G")
    (path,) = host_of(bench).registry.folder.glob("job@*/record.json")
    path.write_text(json.dumps({**json.loads(path.read_text()), "cgroup": "jobs/mine"}))
    assert bench.vgpu("resize", "job", "--memory", "2G").returncode == 0
    assert (cgroup / "dmem.max").read_text().endswith("max\n")


def test_joining_the_slice_that_one_is_in_changes_nothing(bench):
    bench.vgpu("create", "web", "--memory", "1G")
    done = Launcher(bench, bench.command_environment).run(
        *[VGPU_RUN, "--slice", "web"] * 2, "printenv", "LD_AUDIT"
    )
    assert done.stdout.count("vgpu-slice.so") == 1
    assert_refused(bench.vgpu_run("--memory", "1G", VGPU_RUN, "--slice", "web", "true"), "in another slice")
