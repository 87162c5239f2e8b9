"""Booking: races, refusals, the queue, and how long a booking lasts."""

import fcntl
import os
import signal
import subprocess
import time
from types import SimpleNamespace

import psutil
import pytest

import vgpu_shim
from cli.commands import VGPU_RUN, assert_refused, booked, dry_run, folder_of, host_of, kill_supervisor
from support import DEADLINE_SECONDS, wait_for
from support.client import GIB, OUT_OF_MEMORY
from vgpu.errors import VgpuError
from vgpu.registry import queue, store
from vgpu.request.parse import parse_request
from vgpu.slices import book as admission


@pytest.fixture
def start(bench):
    """Starts a vgpu-run whose command prints its mask, and lives until its stdin closes."""
    runs = []

    def start(*options):
        command = [VGPU_RUN, *options, "--", "sh", "-c", 'echo "mask $HSA_CU_MASK"; cat']
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        runs.append(subprocess.Popen(command, env=bench.command_environment, text=True, **pipes))
        return runs[-1]

    yield start
    for run in runs:
        with run:
            run.kill()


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
    assert_refused(done, "48 GiB", "is unassigned", "train", "160 GiB", "--wait")
    assert_refused(
        bench.vgpu_run("--name", "train", "--memory", "1G", "true"), "already has a slice named 'train'"
    )


@pytest.mark.slow
def test_waiters_are_served_in_order_and_a_stopped_one_delays_nobody(bench, start):
    holder = start()
    holder.stdout.readline()
    waiters = []
    for name in ("stopped", "first", "second"):
        waiters.append(start("--name", name, "--wait"))
        assert "waiting" in waiters[-1].stderr.readline()
        if name == "stopped":
            with host_of(bench).registry.locked():
                os.kill(waiters[0].pid, signal.SIGSTOP)
    holder.stdin.close()
    assert wait_for(lambda: {"first", "second"} & set(booked(bench))) == {"first"}
    waiters[1].stdin.close()
    wait_for(lambda: booked(bench) == ["second"], "the second waiter's turn")


def test_a_newcomer_queues_behind_a_waiter_that_has_yet_to_see_the_room(bench, monkeypatch):
    monkeypatch.setattr(queue, "_STALE_SECONDS", DEADLINE_SECONDS)
    host = host_of(bench)
    with host.registry.locked():
        earlier = queue.Ticket(host.registry.folder)
    seen = []

    def pause(_seconds):
        seen.append(booked(bench))
        earlier.discard()

    monkeypatch.setattr(admission, "time", SimpleNamespace(**{**vars(time), "sleep": pause}))
    lease = admission.book(host, parse_request(), admission.Description("late"), DEADLINE_SECONDS)
    assert (seen, booked(bench)) == ([[]], ["late"])
    lease.release(processes_may_remain=False)


def test_waiting_has_bounds(bench):
    bench.run_client()
    done = bench.vgpu_run("--wait", "0.3", "--", "echo", "ran")
    assert (done.returncode, done.stdout) == (125, "")
    assert "after 0.3 s" in done.stderr
    assert_refused(bench.vgpu_run("--wait", "--memory", "1T", "--", "true"), "1 TiB")
    assert not list(host_of(bench).registry.folder.glob("waiting*"))


def test_a_booking_outlives_its_supervisor_and_execs(bench):
    client = bench.run_client("--name", "job", "--memory", "1G")
    kill_supervisor(client)
    for _ in range(5):
        client.send("exec")
        with host_of(bench).registry.locked() as live:
            assert [entry.name for entry in live] == ["job"]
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
    monkeypatch.setattr(store, "LOCK_WAIT_SECONDS", 0.05)
    slices = host_of(bench).registry
    folder = slices.state.open_registry()
    fcntl.flock(folder, fcntl.LOCK_EX)
    with pytest.raises(VgpuError, match="locked"), slices.locked():
        pass
    assert dry_run(bench)["gpus"], "looking needs no lock"
    os.close(folder)
    with slices.locked() as live:
        assert live == []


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
