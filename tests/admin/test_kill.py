"""vgpu kill, and the queue that it cancels from."""

import contextlib
import os
import signal
import subprocess
import sys
import time

import psutil
import pytest

import vgpu
from admin.jobs import STUBBORN, Job, end_reasons, listing
from cli.commands import ALICE, assert_refused, booked, folder_of, host_of
from support import need_program, unshare
from support.client import GIB
from vgpu.registry import queue
from vgpu_shim import GRANT_NAME

pytestmark = pytest.mark.driver_only


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.slow
def test_it_frees_the_card_and_spares_the_neighbour(bench):
    victim = bench.run_client("--name=train", "--memory=2G")
    neighbour = bench.run_client("--name=serve", "--memory=2G")
    neighbour.allocate(GIB)
    neighbours_bytes = bench.used_bytes()
    victim.allocate(GIB)
    victim.signal(signal.SIGSTOP)
    assert bench.vgpu("kill", "train").stdout == "train: ended 1 process\n"
    assert booked(bench) == ["serve"]
    assert victim.process.wait() == 128 + signal.SIGTERM
    assert victim.stderr == "vgpu-run: slice 'train' was ended by vgpu kill\n"
    bench.wait_for_use(neighbours_bytes)
    assert end_reasons(bench) == {"train": "killed"}


@pytest.mark.slow
def test_a_process_that_stays_gets_one_sigterm_and_then_sigkill_also_in_a_nested_slice(bench):
    nested = 'exec vgpu-run --memory 512M -- sh -c "$STUBBORN"'
    job = Job(bench, "--name job --memory 1G", nested, STUBBORN=STUBBORN).started()
    done = bench.vgpu("kill", "job", "--grace", "1")
    assert (done.returncode, done.stderr) == (0, "")
    assert "by SIGKILL" in done.stdout
    assert job.finish()[:2] == (128 + signal.SIGKILL, "term\n")
    assert booked(bench) == []


@pytest.mark.slow
def test_what_a_process_starts_to_save_its_work_has_the_grace(bench):
    script = "trap '(sleep 0.3; echo saved) & exit 0' TERM; echo $$; sleep 100 & wait"
    job = Job(bench, "--name job", script).started()
    assert "SIGKILL" not in bench.vgpu("kill", "job").stdout
    assert job.finish()[:2] == (0, "saved\n")


def test_it_ends_a_leftover_daemon_and_its_child_that_lost_the_shim(bench):
    daemon = "setsid sh -c 'env -i sleep 100 >&- & echo $!; exec >&-; wait' </dev/null 2>/dev/null &"
    job = Job(bench, "--name job", daemon).started()
    assert job.finish()[0] == 0
    assert booked(bench) == ["job"]
    assert bench.vgpu("kill", "job").stdout == "job: ended 2 processes\n"
    assert has_ended(job.pid)
    assert booked(bench) == []


@pytest.mark.slow
def test_it_ends_a_command_that_runs_unenforced(bench):
    command = [need_program("busybox"), "sh", "-c", "echo $$; while :; do :; done"]
    launcher = ["vgpu-run", "--name=static", "--allow-unenforced", "--"]
    with subprocess.Popen(
        [*launcher, *command], env=bench.command_environment, stdout=subprocess.PIPE
    ) as run:
        run.stdout.readline()
        done = bench.vgpu("kill", "static")
        run.terminate()
    assert (done.returncode, booked(bench)) == (0, [])


@pytest.mark.slow
def test_a_standing_slice_stays_and_is_not_marked_once_it_is_used_again(bench):
    bench.vgpu("create", "web", "--memory=1G")
    jobs = [Job(bench, "--slice web").started() for _ in range(2)]
    assert bench.vgpu("kill", "web").stdout == "web: ended 2 processes\n"
    assert all("vgpu kill" in job.finish()[2] for job in jobs)
    assert bench.vgpu("kill", "web").stdout == "web: has no process\n"
    assert bench.vgpu_run("--slice=web", "--", "true").stderr == ""
    bench.vgpu("remove", "web")
    assert end_reasons(bench) == {"web": None}


@pytest.mark.usefixtures("_in_this_process")
def test_a_program_that_only_reserved_the_slice_is_named_and_spared(bench):
    with vgpu.reserve(memory="1G", name="hub") as reserved:
        child = reserved.popen(["sh", "-c", "echo; exec sleep 100"], stdout=subprocess.PIPE)
        child.stdout.readline()
        assert_refused(bench.vgpu("kill", "hub"), f"PID {os.getpid()}", "Python API", status=1)
        assert (child.wait(), reserved.end_reason) == (-signal.SIGTERM, "killed")
        child.stdout.close()


def test_a_process_that_is_writing_the_grant_as_the_agent_does_is_not_in_the_slice(bench):
    job = Job(bench, "--name job --memory 1G").started()
    script = "import mmap; page = mmap.mmap(0, 0); print(flush=True); import time; time.sleep(100)"
    with (folder_of(bench, "job") / GRANT_NAME).open("r+b") as grant:
        writer = subprocess.Popen([sys.executable, "-c", script], stdin=grant, stdout=subprocess.PIPE)
    with writer:
        try:
            writer.stdout.readline()
            assert bench.vgpu("kill", "job").stdout == "job: ended 1 process\n"
            assert writer.poll() is None
        finally:
            writer.kill()
    assert job.finish()[0] == 128 + signal.SIGTERM


@pytest.mark.slow
def test_a_process_that_takes_a_pid_during_the_grace_is_left_alone(bench):
    """In a PID namespace, where the next PID can be chosen."""
    script = """
        mkfifo pids; exec 3<>pids
        vgpu-run --name job -- sh -c 'trap "" TERM; env --default-signal sleep 100 & echo $! >&3; wait
                                      echo >&3; while :; do sleep 1; done' 2>/dev/null &
        read pid <&3; sleep 0.2
        vgpu kill job --grace 2 & killer=$!
        read _ <&3; sleep 0.2
        echo $((pid - 1)) >/proc/sys/kernel/ns_last_pid
        sleep 100 & [ $! = "$pid" ] && echo reused
        wait $killer; kill "$pid"; wait "$pid"; echo $?"""
    done = bench.run(
        *unshare("--pid", "--fork", "--mount-proc", "--kill-child"),
        "sh",
        "-c",
        script,
        **bench.command_environment,
    )
    reused, report, status = done.stdout.splitlines()
    assert (reused, int(status)) == ("reused", 128 + signal.SIGTERM), done.stderr
    assert "by SIGKILL" in report


def test_only_its_owner_and_root_may_and_root_says_whose(bench, alice, bob):
    alices, bobs = (Job(user, "--name train --memory 1G").started() for user in (alice, bob))
    assert_refused(bench.vgpu("kill", "train"), "several users", f"{ALICE}/train", status=1)
    assert_refused(bob.vgpu("kill", f"{ALICE}/train"), "belongs to", status=1)
    assert bob.vgpu("kill", "train").returncode == 0
    assert (bobs.finish()[0], alices.process.poll()) == (128 + signal.SIGTERM, None)
    done = bench.vgpu("kill", "nothing", f"{ALICE}/train")
    assert (done.returncode, alices.finish()[0]) == (1, 128 + signal.SIGTERM)
    assert "no slice named 'nothing'" in done.stderr


def test_the_queue_is_listed_in_order_of_turn_with_high_priority_first(bench):
    assert listing(bench, "queue") == []
    began, running = time.time(), Job(bench, "--name running", "echo $$; read _").started()
    first, second, urgent = (
        Job(bench, f"--wait 10m {options}").waiting()
        for options in ("--name a --memory 100G", "--name b --cores 75", "--name c --priority high --gpu 0")
    )
    waiters = listing(bench, "queue")
    assert [(one["name"], one["pid"], one["wants"]) for one in waiters] == [
        ("c", urgent.process.pid, "all of GPU 0"),
        ("a", first.process.pid, "100 GiB on 1 GPU"),
        ("b", second.process.pid, "75 % of the CUs on 1 GPU"),
    ]
    assert began < waiters[1]["since"] < waiters[2]["since"] < waiters[0]["since"] < time.time()
    assert [line.split()[0] for line in bench.vgpu("queue").stdout.splitlines()] == ["NAME", "c", "a", "b"]
    running.finish()
    urgent.started()
    assert booked(bench) == ["c"]


def test_a_request_that_waits_to_join_a_standing_slice_can_be_cancelled(bench):
    bench.vgpu("create", "web", "--memory=1G")
    with contextlib.closing(
        queue.Ticket(host_of(bench).registry.state, queue.Wish("web", "its room"))
    ) as ticket:
        assert bench.vgpu("kill", "web").stdout == "web: cancelled the request that waited\n"
        ticket.begin_try()
        assert ticket.is_cancelled


def test_a_cancelled_waiter_leaves_at_once_even_if_it_is_stopped(bench, alice, bob):
    Job(bench, "--name running").started()
    waiter = Job(alice, "--name late --wait").waiting()
    assert_refused(bob.vgpu("kill", "late"), "belongs to", status=1)
    waiter.process.send_signal(signal.SIGSTOP)
    assert bench.vgpu("kill", "late").stdout == "late: cancelled the request that waited\n"
    assert listing(bench, "queue") == []
    waiter.process.send_signal(signal.SIGCONT)
    assert waiter.finish() == (125, "", "vgpu-run: vgpu kill cancelled the request while it waited\n")
    assert not list(host_of(bench).registry.folder.glob("wish.*"))


@pytest.mark.parametrize(
    "content", [None, b"", b"[]", b'{"name":1,"wants":"","priority":null,"since":1,"pid":1}']
)
def test_a_waiter_that_says_nothing_readable_is_listed_with_no_name(bench, content):
    host = host_of(bench)
    ticket = queue.Ticket(host.registry.state)
    bench.cleanup.callback(ticket.close)
    if content is not None:
        (host.registry.folder / ticket.name.replace("queue", "wish")).write_bytes(content)
    assert [(one.wish, one.uid) for one in queue.read_queue(host.registry.folder)] == [(None, os.geteuid())]
