"""Lending and recalling memory, judged by what the driver holds. The card can book 191 GiB."""

import json
import signal
import time

import pytest

from agent.programs import KILLED, TERMINATED, borrower, entry_of, share_of
from cli.commands import VGPU_RUN, host_of
from support import unshare, wait_for
from support.bench import Launcher
from support.client import GIB, HIP, OUT_OF_MEMORY, Reply


def test_a_loan_is_made_up_to_the_ceiling_and_returns_when_it_is_freed(bench, agent):
    client = bench.run_client("--name", "job", "--memory", "4G", "--max-memory", "20G")
    assert client.memory_info()[1] == 4 * GIB
    block = client.allocate(16 * GIB)
    assert 16 * GIB <= bench.used_bytes() <= client.memory_info()[1] <= 17 * GIB
    assert client.try_allocate(4 * GIB) == OUT_OF_MEMORY
    client.free(block)
    wait_for(lambda: client.memory_info()[1] == 4 * GIB, "the loan to return")
    assert share_of(bench, "job").borrowed_bytes == 0


@pytest.mark.driver_only
def test_only_memory_that_is_offered_and_unused_is_lent(bench, agent):
    assert bench.vgpu("create", "keeper", "--memory", "90G").returncode == 0
    lender = bench.run_client("--name", "lender", "--memory", "100G", "--lend", "memory")
    lender.allocate(40 * GIB)
    job = borrower(bench, "job", 50)
    assert job.try_allocate(12 * GIB) == OUT_OF_MEMORY
    assert share_of(bench, "keeper").lent_bytes == 0
    assert lender.memory_info()[1] == 100 * GIB
    assert job.finish() == 0
    lender.allocate(59 * GIB)
    assert bench.machine.books().gpus[0].refusals == 0


def test_a_lender_gets_its_memory_back_and_the_borrower_is_told_why_it_ends(bench, agent):
    lender = bench.run_client("--name", "lender", "--memory", "190G", "--lend", "memory")
    job = borrower(bench, "job", 100)
    lender.allocate(180 * GIB)
    assert job.finish() == TERMINATED
    assert "its owner needs it back" in job.stderr
    assert "vgpu-run: " in job.messages[-1]
    agent.wait_for_log("from job for lender")
    assert bench.machine.books().gpus[0].refusals == 0
    (history,) = bench.state.rglob("history-*.jsonl")
    assert json.loads(history.read_text())["end_reason"] == "recalled"


@pytest.mark.driver_only
def test_a_pods_container_lends_memory_once_no_init_container_shares_its_booking(bench, agent):
    bench.run_client("--name", "app", "--memory", "180G", "--lend", "memory").check("hipInit", 0)
    init = bench.run_client("--name", "init", "--memory", "1G")
    with host_of(bench).transaction() as change:
        for entry in change.live:
            change.update(entry, entry.record._replace(group="pod", turn=entry.name))
    job = borrower(bench, "job", 2)
    assert job.try_allocate(100 * GIB) == OUT_OF_MEMORY
    init.finish()
    job.allocate(100 * GIB)


@pytest.mark.driver_only
def test_a_new_booking_ends_as_few_borrowers_as_will_do_lowest_priority_first(bench, agent):
    normal = borrower(bench, "normal", 120)
    small = borrower(bench, "small", 10, "--priority", "low")
    large = borrower(bench, "large", 50, "--priority", "low")
    bench.run_client("--memory", "50G").allocate(49 * GIB)
    assert large.finish() == TERMINATED
    assert [client.finish() for client in (normal, small)] == [0, 0]
    assert bench.machine.books().gpus[0].refusals == 0


@pytest.mark.driver_only
def test_a_borrower_that_ignores_sigterm_stops_growing_and_is_killed_after_the_grace(bench, start_agent):
    agent = start_agent("--grace", "1")
    job = borrower(bench, "job", 100)
    job.call("signal", signal.SIGTERM, signal.SIG_IGN)
    started = time.monotonic()
    owner = bench.run_client("--memory", "100G")
    owner.send(HIP.allocate_command(99 * GIB))
    agent.wait_for_log("ending its GPU processes")
    assert job.try_allocate(GIB) == OUT_OF_MEMORY
    assert Reply.parse(owner.receive()).status == 0
    assert time.monotonic() - started > 1
    assert job.finish() == KILLED


@pytest.mark.driver_only
def test_a_borrower_that_frees_its_loan_within_the_grace_lives_on(bench, agent):
    job = bench.run_client("--name", "job", "--memory", "1G", "--max-memory", "100%")
    job.call("signal", signal.SIGTERM, signal.SIG_IGN)
    block = job.allocate(100 * GIB)
    owner = bench.run_client("--memory", "100G")
    wait_for(lambda: "its owner needs it back" in job.stderr)
    job.free(block)
    owner.allocate(99 * GIB)
    wait_for(lambda: not entry_of(bench, "job").grant.is_recalled)
    job.allocate(50 * GIB)


@pytest.mark.driver_only
def test_a_recall_reaches_a_borrower_in_a_pid_namespace(bench, start_agent):
    agent = start_agent("--grace", "0")
    run = [VGPU_RUN, "--name", "job", "--memory", "4G", "--max-memory", "100%", "--"]
    launcher = [*run, *unshare("--pid", "--fork", "--kill-child", "--mount-proc")]
    job = Launcher(bench, bench.command_environment).client(launcher=launcher)
    job.allocate(100 * GIB)
    bench.run_client("--memory", "100G").allocate(99 * GIB)
    job.wait_until_dead()
    agent.wait_for_log("killed job")  # PID 1 does not get SIGTERM unless it has a handler
