"""Requests that wait for room: their order, their deadlines, and who may pass whom."""

import contextlib
import fcntl
import os
import signal
import subprocess
import threading

import pytest

from cli.commands import VGPU_RUN, assert_refused, booked, host_of, kill_supervisor
from support import DEADLINE_SECONDS, wait_for
from vgpu.errors import VgpuError
from vgpu.registry import queue, transaction
from vgpu.request.parse import parse_request
from vgpu.slices import book

pytestmark = pytest.mark.driver_only


@pytest.fixture
def waiter(start):
    def waiter(name, *options):
        run = start("--name", name, *options, "--wait")
        assert "waiting" in run.stderr.readline()
        return run

    return waiter


@pytest.fixture
def holder(start):
    def holder(name, *options):
        run = start("--name", name, *options)
        assert run.stdout.readline()
        return run

    return holder


def claims(bench):
    return [claim.record.name for claim in queue.read_claims(host_of(bench).registry.folder, bench.gpus)]


def overtake_for(bench, seconds, more=""):
    (bench.folder / "admin.toml").write_text(f"overtake_seconds = {seconds}\n{more}")


def test_waiters_start_in_the_order_of_their_arrival(bench, holder, waiter):
    runs = [holder("first"), *(waiter(f"w{number}") for number in range(8))]
    ended = {"first"}
    for number in range(8):
        runs[number].stdin.close()
        assert wait_for(lambda: set(booked(bench)) - ended) == {f"w{number}"}
        ended.add(f"w{number}")


@pytest.mark.slow
def test_stopped_and_killed_waiters_hold_up_nobody(bench, holder, waiter):
    running, stopped, killed, first, _ = holder("job"), *map(waiter, ("stopped", "killed", "first", "second"))
    stopped.send_signal(signal.SIGSTOP)
    killed.kill()
    running.stdin.close()
    assert wait_for(lambda: set(booked(bench)) - {"job"}) == {"first"}
    stopped.send_signal(signal.SIGCONT)
    first.stdin.close()
    assert wait_for(lambda: set(booked(bench)) - {"first"}) == {"stopped"}, "it kept its place"


def test_room_that_nobody_announces_reaches_a_waiter_far_back(bench, holder, waiter):
    holder("lasting", "--cores", "50")
    client = bench.run_client("--name", "job", "--cores", "50")
    for number in range(5):
        waiter(f"large{number}", "--cores", "75")
    small = waiter("small", "--cores", "25")
    kill_supervisor(client)
    client.kill()
    assert small.stdout.readline().startswith("mask")


def test_a_newcomer_queues_behind_a_waiter_that_has_yet_to_see_the_room(bench, monkeypatch):
    monkeypatch.setattr(queue, "SILENCE_SECONDS", DEADLINE_SECONDS)
    host, leases = host_of(bench), []
    with contextlib.closing(queue.Ticket(host.registry.state)) as earlier:
        newcomer = threading.Thread(
            target=lambda: leases.append(book.book(host, parse_request(), book.Description("late"), 60))
        )
        newcomer.start()
        wait_for(earlier.begin_try, "the newcomer to wake the earlier waiter")
        newcomer.join(0.2)
        assert booked(bench) == []
        earlier.sleep(answers_waking=True, most_seconds=0)
        newcomer.join(DEADLINE_SECONDS)
    assert booked(bench) == ["late"]
    leases[0].release(processes_may_remain=False)


def test_room_that_comes_free_after_an_earlier_waiter_s_try_is_offered_to_it_first(bench, monkeypatch):
    host, turns = host_of(bench), []
    with contextlib.closing(queue.Ticket(host.registry.state)) as earlier:

        def wait_for_turn(ticket, deadline):
            turns.append(earlier.begin_try())
            earlier.sleep(turns[-1], most_seconds=0)
            if len(turns) == 1:
                book.book(host, parse_request(), book.Description()).release(False)

        monkeypatch.setattr(queue.Ticket, "wait_for_turn", wait_for_turn)
        book.book(host, parse_request(), book.Description(), DEADLINE_SECONDS).release(False)
    assert turns == [False, True]


def test_a_waiter_outlasts_a_stuck_lock_until_its_own_deadline(bench, monkeypatch):
    monkeypatch.setattr(transaction, "LOCK_WAIT_SECONDS", 0.01)
    monkeypatch.setattr("vgpu.slices.waiting._LOCK_TRY_SECONDS", 0.01)
    host = host_of(bench)
    folder = host.registry.state.open_registry()
    fcntl.flock(folder, fcntl.LOCK_EX)
    with pytest.raises(VgpuError, match=r"after 0\.1 s.* is locked"):
        book.book(host, parse_request(), book.Description(), 0.1)
    threading.Timer(0.3, os.close, [folder]).start()
    book.book(host, parse_request(), book.Description(), DEADLINE_SECONDS).release(False)


def test_waiting_has_bounds_and_leaves_nothing(bench):
    bench.run_client()
    done = bench.vgpu_run("--wait", "0.3", "--", "echo", "ran")
    assert (done.returncode, done.stdout) == (125, "")
    assert "after 0.3 s" in done.stderr
    assert_refused(bench.vgpu_run("--wait", "--memory", "1T", "--", "true"), "1 TiB")
    assert not list(host_of(bench).registry.folder.glob("*queue*"))


def test_small_requests_pass_a_large_one_for_a_while_only(bench, holder, waiter):
    overtake_for(bench, 3600)
    running, large = holder("job", "--cores", "50"), waiter("large", "--cores", "75")
    assert bench.vgpu_run("--cores", "25", "--wait", "--", "true").returncode == 0
    overtake_for(bench, 0)
    wait_for(lambda: claims(bench) == ["large"], "the large request's claim")
    assert_refused(bench.vgpu_run("--cores", "50", "true"), "waiting large", "--wait")
    small = waiter("small", "--cores", "50")
    running.stdin.close()
    assert large.stdout.readline().startswith("mask")
    assert booked(bench) == ["large"]
    large.stdin.close()
    assert small.stdout.readline().startswith("mask")


def test_a_claim_takes_one_gpu_and_ends_with_its_waiter(make_bench):
    bench = make_bench(count=2)
    overtake_for(bench, 0)
    for gpu in "01":
        bench.run_client("--gpu", gpu, "--cores", "50")
    command = [VGPU_RUN, "--name", "large", "--wait", "--", "true"]
    with subprocess.Popen(command, env=bench.command_environment, stderr=subprocess.DEVNULL) as large:
        try:
            wait_for(lambda: claims(bench), "the claim")
            statuses = [bench.vgpu_run("--gpu", gpu, "--cores", "25", "true").returncode for gpu in "01"]
        finally:
            large.kill()
    assert statuses == [0, 125]
    assert bench.vgpu_run("--gpu", "1", "--cores", "25", "true").returncode == 0


@pytest.mark.parametrize("obstacle", ["its user's cap", "a standing slice"])
def test_no_room_is_kept_for_a_waiter_that_it_would_not_help(bench, holder, obstacle, monkeypatch):
    if obstacle == "a standing slice":
        overtake_for(bench, 0)
        bench.vgpu("create", "web", "--cores", "50")
    else:
        overtake_for(bench, 0, "[each_user]\ncores = 80\n")
        holder("job", "--cores", "25")
    seen = []

    def look_at_claims(ticket, *_):
        seen.append(claims(bench))
        raise InterruptedError

    monkeypatch.setattr(queue.Ticket, "sleep", look_at_claims)
    with pytest.raises(VgpuError):
        book.book(host_of(bench), parse_request(cores=75), book.Description(), DEADLINE_SECONDS)
    assert seen == [[]]


def test_a_slice_inside_another_is_not_held_up_by_a_claim_on_the_machine(bench, holder, waiter):
    overtake_for(bench, 0)
    bench.vgpu("create", "web", "--cores", "25")
    holder("job", "--cores", "25")
    waiter("large", "--cores", "75")
    wait_for(lambda: claims(bench), "the claim")
    done = bench.vgpu_run("--slice", "web", VGPU_RUN, "--cores", "50", "--wait", "--", "true")
    assert done.returncode == 0, done.stderr


def test_a_claim_ends_when_a_standing_slice_grows_into_it(bench, holder, waiter):
    overtake_for(bench, 0)
    bench.vgpu("create", "web", "--memory", "10%")
    holder("job", "--memory", "30%")
    waiter("large", "--memory", "80%")
    wait_for(lambda: claims(bench), "the claim")
    assert bench.vgpu("resize", "web", "--memory", "30%").returncode == 0
    wait_for(lambda: not claims(bench), "the claim to end")
    assert bench.vgpu_run("--memory", "1G", "true").returncode == 0


def test_a_waiter_outlasts_a_mistake_in_the_admin_file(bench, monkeypatch):
    host, admin_file = host_of(bench), bench.folder / "admin.toml"
    running = book.book(host, parse_request(), book.Description())

    def mend_and_free(seconds):
        admin_file.write_text("")
        running.release(False)

    monkeypatch.setattr(queue.Ticket, "sleep", lambda *_: admin_file.write_text("overtake_seconds ="))
    monkeypatch.setattr("vgpu.slices.waiting.time.sleep", mend_and_free)
    lease = book.book(host, parse_request(), book.Description("patient"), DEADLINE_SECONDS)
    assert booked(bench) == ["patient"]
    lease.release(False)
