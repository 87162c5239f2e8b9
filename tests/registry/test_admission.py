"""Booking: races, refusals, and how long a booking lasts."""

import fcntl
import os

import psutil
import pytest

import vgpu
import vgpu_shim
from cli.commands import (
    VGPU_RUN,
    assert_refused,
    booked,
    dry_run,
    folder_of,
    host_of,
    kill_supervisor,
    variable_of,
)
from support import DEADLINE_SECONDS, hip
from support.client import GIB, OUT_OF_MEMORY
from vgpu.errors import VgpuError
from vgpu.registry import transaction


def test_racers_get_disjoint_grants_and_the_rest_are_refused(bench, start):
    runs = [start("--cores", "25", "--memory", "1G") for _ in range(10)]
    lines = [run.stdout.readline() for run in runs]
    masks = [vgpu_shim.parse_cu_mask(line.split()[1])[0] for line in lines if line]
    assert len(masks) == 4
    assert sorted(cu for mask in masks for cu in mask) == list(range(bench.gpus[0].cus))
    assert [run.wait(DEADLINE_SECONDS) for run, line in zip(runs, lines, strict=True) if not line] == [
        125
    ] * 6


def test_a_refusal_says_what_is_free_and_who_holds_the_rest(make_bench):
    bench = make_bench("mi300x")
    bench.run_client("--name", "train", "--memory", "160G", "--cores", "50")
    done = bench.vgpu_run("--memory", "48G", "echo", "ran")
    assert_refused(done, "48 GiB", "is free", "train", "160 GiB", "--wait")
    assert_refused(
        bench.vgpu_run("--name", "train", "--memory", "1G", "true"), "already has a slice named 'train'"
    )


def test_a_booking_outlives_its_supervisor_and_execs(bench):
    client = bench.run_client("--name", "job", "--memory", "1G")
    kill_supervisor(client)
    for _ in range(5):
        client.send("exec")
        with host_of(bench).transaction() as change:
            assert [entry.name for entry in change.live] == ["job"]
        client.receive()
    assert client.try_allocate(2 * GIB) == OUT_OF_MEMORY
    client.kill()
    assert booked(bench) == []


def test_a_booking_lasts_while_a_descendant_does(bench):
    script = 'exec 3<&0; "$0" <&3 &'
    client = bench.start(
        [VGPU_RUN, "--name", "job", "sh", "-c", script, bench.program], bench.command_environment
    )
    assert client.process.wait(DEADLINE_SECONDS) == 0
    assert_refused(bench.vgpu_run("true"), "job")
    client.kill()
    assert bench.vgpu_run("--name", "job", "true").returncode == 0


def test_a_straggler_of_a_cleared_slice_is_refused_the_gpu(bench):
    client = bench.run_client("--name", "job", "--memory", "1G")
    environment, folder = psutil.Process(client.pid).environ(), folder_of(bench, "job")
    kill_supervisor(client)
    client.kill()
    assert bench.vgpu_run("true").returncode == 0
    straggler = bench.start([bench.program], environment)
    assert straggler.try_allocate(2 * GIB) != 0
    assert "refusing the GPU" in straggler.stderr
    assert bench.used_bytes() == 0

    os.utime(folder, (0, 0))
    bench.vgpu_run("true")
    assert not folder.exists()


def test_the_wait_for_the_lock_is_bounded(bench, monkeypatch):
    monkeypatch.setattr(transaction, "LOCK_WAIT_SECONDS", 0.05)
    host = host_of(bench)
    folder = host.registry.state.open_registry()
    fcntl.flock(folder, fcntl.LOCK_EX)
    with pytest.raises(VgpuError, match="locked"), host.transaction():
        pass
    assert dry_run(bench)["gpus"], "looking needs no lock"
    os.close(folder)
    with host.transaction() as change:
        assert change.live == []


def test_the_admin_file_applies(bench):
    (bench.folder / "admin.toml").write_text('[each_user]\nmemory = "2G"\n')
    assert_refused(bench.vgpu_run("--memory", "3G", "true"), "admin file", "2 GiB")
    (bench.folder / "admin.toml").write_text("nonsense")
    assert_refused(bench.vgpu_run("--memory", "1G", "true"), "admin.toml")


def test_a_relative_admin_file_is_found_from_another_folder(bench):
    (bench.folder / "admin.toml").touch()
    done = bench.vgpu_run("env", "-C", "/", VGPU_RUN, "true", VGPU_ADMIN_FILE="admin.toml")
    assert (done.returncode, done.stderr) == (0, "")


def test_simulated_machines_have_registries_of_their_own(bench):
    bench.run_client("--name", "whole")
    assert dry_run(bench, "--name", "whole", "--simulate", "mi210:2")["name"] == "whole"
    assert (
        dry_run(bench, "--name", "whole", VGPU_SIMULATE=None, VGPU_SYSROOT=bench.sysroot)["name"] == "whole"
    )


def test_variables_mean_the_same_to_python_as_to_the_shim(bench):
    assert_refused(
        bench.vgpu_run("true", HIP_OVERSUBSCRIBE="ture"), "HIP_OVERSUBSCRIBE", "'ture'", "true or false"
    )
    assert_refused(
        bench.vgpu_run("true", AMD_TASK_PRIORITY="high"), "AMD_TASK_PRIORITY", "'high'", "0 for high"
    )
    bench.run_client("--name", "job", HIP_OVERSUBSCRIBE=" Yes ", AMD_TASK_PRIORITY="07")
    (entry,) = host_of(bench).registry.live_entries()
    assert (entry.grant.oversubscribe, entry.grant.priority) == (True, "low")


def test_a_label_s_key_has_no_equals_sign(bench):
    with pytest.raises(VgpuError, match="'a=b' cannot be a label's key"):
        vgpu.reserve(labels={"a=b": "c"})
    bench.run_client("--label", "query=a=b")
    assert host_of(bench).registry.live_entries()[0].record.labels == {"query": "a=b"}


def test_the_choice_of_cu_count_stays_with_a_slice(make_bench):
    bench = make_bench("mi300x")
    (bench.folder / "admin.toml").write_text('card_cus_for = ["libours"]')
    bench.vgpu("create", "web", "--cores", "25", "--report-cus", "card")
    client = bench.run_client("--slice", "web", VGPU_CARD_CUS_FOR="libmine")
    assert variable_of(client, "VGPU_CARD_CUS_FOR") == "libours,libmine"
    assert hip.attribute(client, hip.CU_COUNT) == 304
