"""Live resizing and standing slices, judged by the program and the driver."""

import json
import shutil

import pytest

from cli.commands import assert_refused, booked, dry_run, folder_of, host_of, variable_of
from support.client import GIB, OUT_OF_MEMORY


def free_bytes(bench):
    return json.loads(bench.vgpu("devices", "--json").stdout)[0]["free_memory_bytes"]


@pytest.mark.core
def test_raising_reaches_the_running_program(bench):
    client = bench.run_client("--name", "job", "--memory", "2G", "--report")
    assert client.try_allocate(3 * GIB) == OUT_OF_MEMORY
    assert bench.vgpu("resize", "job", "--memory", "4G").stdout == "job: GPU 0: 4 GiB\n"
    client.allocate(3 * GIB)
    assert client.memory_info()[1] == 4 * GIB
    assert 3 * GIB <= bench.used_bytes() <= 4 * GIB
    client.exec()
    assert client.memory_info()[1] == 4 * GIB
    assert client.finish() == 0
    assert "of 4 GiB, 1 refusal" in client.stderr


def test_lowering_stops_growth_and_frees_the_room_only_when_the_program_does(bench):
    whole_bytes = free_bytes(bench)
    client = bench.run_client("--name", "job", "--memory", "8G")
    block = client.allocate(6 * GIB)
    assert "stays booked" in bench.vgpu("resize", "job", "--memory", "2G").stdout
    assert client.try_allocate(GIB) == OUT_OF_MEMORY
    assert client.memory_info() == (0, 2 * GIB)
    assert whole_bytes - 7 * GIB < free_bytes(bench) <= whole_bytes - 6 * GIB
    assert_refused(bench.vgpu_run("--memory", str(whole_bytes - 4 * GIB), "true"), "still in use")
    client.free(block)
    assert free_bytes(bench) == whole_bytes - 2 * GIB
    client.allocate(GIB)


def test_a_resize_that_cannot_be_done_changes_nothing(bench):
    client = bench.run_client("--name", "job", "--memory", "2G")
    bench.run_client("--name", "rival", "--memory", "75%")
    assert_refused(bench.vgpu("resize", "job", "--memory", "50%"), "rival", status=1)
    assert_refused(bench.vgpu("resize", "job", "--memory", "lots"), "lots", status=1)
    assert_refused(bench.vgpu("resize", "jbo", "--memory", "1G"), "job, rival", status=1)
    assert_refused(bench.vgpu("remove", "job"), "not a standing slice", status=1)
    assert_refused(bench.vgpu_run("--slice", "job", "true"), "not a standing slice")
    assert client.memory_info()[1] == 2 * GIB


def test_every_gpu_of_a_slice_is_resized(make_bench):
    bench = make_bench(count=2)
    client = bench.run_client("--name", "job", "--gpu", "1,0", "--memory", "1G")
    bench.vgpu("resize", "job", "--memory", "3G")
    client.allocate(2 * GIB)
    client.check("hipSetDevice", 1)
    client.allocate(GIB)
    assert [bench.used_bytes(gpu) // GIB for gpu in (0, 1)] == [1, 2]


def test_commands_that_join_a_standing_slice_share_its_limit(bench):
    made = json.loads(bench.vgpu("create", "web", "--memory", "2G", "--cores", "25", "--json").stdout)
    assert dry_run(bench, "--slice", "web")["gpus"] == made["gpus"]
    first, second = (bench.run_client("--slice", "web") for _ in range(2))
    first.allocate(GIB)
    assert second.try_allocate(GIB) == OUT_OF_MEMORY

    # One that joins between two resizes follows the second too.
    bench.vgpu("resize", "web", "--memory", "3G")
    third = bench.run_client("--slice", "web")
    bench.vgpu("resize", "web", "--memory", "4G")
    assert third.memory_info()[1] == 4 * GIB
    assert [client.finish() for client in (first, second, third)] == [0, 0, 0]

    assert booked(bench) == ["web"]
    later = bench.run_client("--slice", "web")
    assert variable_of(later, "HIP_DEVICE_MEMORY_LIMIT") == "4096m"
    assert "in use" in bench.vgpu("remove", "web").stderr
    assert later.try_allocate(5 * GIB) == OUT_OF_MEMORY
    assert booked(bench) == ["web"]
    later.finish()
    assert booked(bench) == []


def test_a_standing_slice_survives_the_loss_of_the_registry(bench):
    bench.vgpu("create", "web", "--memory", "2G", "--cores", "25", "--label", "team=vision")
    before = dry_run(bench, "--cores", "25")["gpus"]
    shutil.rmtree(host_of(bench).registry.folder)
    assert dry_run(bench, "--cores", "25")["gpus"] == before
    assert_refused(bench.vgpu("create", "web", "--memory", "1G"), "already", status=1)
    assert bench.vgpu("resize", "web", "--memory", "3G").returncode == 0
    client = bench.run_client("--slice", "web")
    assert client.memory_info()[1] == 3 * GIB
    assert variable_of(client, "HSA_CU_MASK").startswith("0:0-")
    assert json.loads((folder_of(bench, "web") / "record.json").read_text())["labels"] == {"team": "vision"}
    client.finish()

    shutil.rmtree(host_of(bench).registry.folder)
    done = bench.vgpu("remove", "web")
    assert (done.returncode, done.stderr, booked(bench)) == (0, "", [])


def test_joining_mends_a_link_that_an_upgrade_broke(bench):
    bench.vgpu("create", "web", "--memory", "1G")
    assert bench.vgpu_run("--slice", "web", "true").returncode == 0
    (link,) = folder_of(bench, "web").glob("**/vgpu-slice.s*")
    link.unlink()
    link.symlink_to("/uninstalled/libvgpu.so")
    assert bench.run_client("--slice", "web").try_allocate(2 * GIB) == OUT_OF_MEMORY
