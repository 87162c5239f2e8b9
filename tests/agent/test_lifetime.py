"""The agent is absent, killed, stopped, restarted or doubled, and every guarantee holds."""

import shutil
import signal

import pytest

from agent.programs import ALL, FIRST, FOURTH, KILLED, Program, borrower, entry_of, share_of
from cli.commands import assert_refused, host_of
from support import DEADLINE_SECONDS, wait_for
from support.client import GIB, HIP, OUT_OF_MEMORY, Reply
from usage.scenes import make_slice

pytestmark = pytest.mark.driver_only


def test_with_no_agent_a_slice_keeps_its_guarantee_and_says_so_once(bench, start_agent):
    job = Program(bench, "--cus 76 --max-cores 100 --max-memory 8G").work_once()
    assert job.client.try_allocate(2 * GIB) == OUT_OF_MEMORY
    assert job.cus_ever_given() == FIRST
    assert job.client.stderr.count("no agent is running, so the slice keeps") == 1

    agent = start_agent()
    job.client.allocate(2 * GIB)
    job.work().wait_for_cus(ALL)
    assert agent.stop() == 0
    assert not entry_of(bench, job.name).grant.loans_hold(), "an agent that is told to stop ends its loans"
    job.wait_for_cus(FIRST)
    assert share_of(bench, job.name).borrowed_bytes >= bench.used_bytes() - GIB


def test_a_second_agent_steps_aside(bench, agent, start_agent):
    second = start_agent()
    assert second.process.wait(DEADLINE_SECONDS) == 0
    assert second.log == "vgpu agent: another agent serves these slices, so this one steps aside\n"
    borrower(bench, "job", 10)
    agent.wait_for_log("to job")


def test_a_standby_takes_the_place_of_an_agent_that_ends(bench, agent, start_agent):
    second = start_agent("--standby")
    second.wait_for_log("so this one stands by")
    agent.stop()
    second.wait_for_log("serving")
    assert second.stop() == 0


def test_it_goes_on_after_the_registry_is_removed(bench, agent):
    shutil.rmtree(host_of(bench).registry.folder, ignore_errors=True)
    wait_for(lambda: agent.log.count("serving") == 2)
    borrower(bench, "job", 10)


@pytest.mark.parametrize(("grace", "status"), [("soon", 1), ("11m", 2)])
def test_a_wrong_grace_is_named(bench, grace, status):
    assert_refused(bench.vgpu("agent", f"--grace={grace}"), f"--grace '{grace}'", status=status)


@pytest.mark.slow
def test_a_stopped_agents_loans_lapse_and_it_revives_none_that_others_have_booked(bench, agent, start_agent):
    job = Program(bench, "--cus 76 --max-cores 100 --max-memory 100%")
    block = job.client.allocate(100 * GIB)
    job.work().wait_for_cus(ALL)
    with host_of(bench).transaction():  # so that it is not stopped with the lock in hand
        agent.process.send_signal(signal.SIGSTOP)
    job.wait_for_cus(FIRST)
    job.rest()
    assert_refused(bench.vgpu_run("--memory", "100G", "true"), job.name, "still in use")
    job.client.free(block)
    wait_for(lambda: not share_of(bench, job.name).borrowed_bytes, "the loan to lapse")
    start_agent().wait_for_log("that agent is stopped or stuck")
    owner = bench.run_client("--memory", "190G", "--cus", "152")
    owner.allocate(189 * GIB)

    agent.process.send_signal(signal.SIGCONT)
    job.work().wait_for_cus(ALL - set(range(76, 228)))
    job.rest()
    assert job.client.try_allocate(2 * GIB) == OUT_OF_MEMORY
    assert bench.machine.books().gpus[0].refusals == 0


def test_a_new_agent_finishes_the_recall_that_a_killed_one_began(bench, start_agent):
    first = start_agent("--grace", "600")
    job = borrower(bench, "job", 100)
    job.call("signal", signal.SIGTERM, signal.SIG_IGN)
    owner = bench.run_client("--memory", "100G")
    owner.send(HIP.allocate_command(99 * GIB))
    first.wait_for_log("ending its GPU processes")
    first.kill()
    start_agent("--grace", "0")
    assert Reply.parse(owner.receive()).status == 0
    assert job.finish() == KILLED


def test_a_new_agent_recalls_the_cus_that_a_killed_one_lent(bench, agent, start_agent):
    job = Program(bench, "--cus 76 --max-cores 100").work()
    job.wait_for_cus(ALL)
    agent.kill()
    make_slice(bench, "owner", cus=152)
    start_agent()
    job.wait_for_cus(FIRST | FOURTH)
