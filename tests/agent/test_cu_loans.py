"""Lending and recalling CUs, judged by the masks that the driver has."""

import signal

import pytest

from agent.programs import ALL, FIRST, FOURTH, SECOND, THIRD, Program, entry_of, queues_of
from cli.commands import host_of
from support import wait_for
from usage.scenes import make_slice
from vgpu.registry import record
from vgpu.simulator.load import workgroups_for


def test_an_idle_owners_cus_are_lent_until_it_wakes(bench, agent):
    owner = Program(bench, "--cus 152 --lend cores", "owner").work_once()
    borrower = Program(bench, "--cus 152 --max-cores 100", "borrower").work()
    borrower.wait_for_cus(ALL)
    owner.work()
    borrower.wait_for_cus(THIRD | FOURTH)
    agent.wait_for_log("GPU 0: recalled 152 CUs from borrower for owner")
    owner.rest()
    borrower.wait_for_cus(ALL)
    assert {mask for queue in owner.queues() for mask in queue.masks} == {FIRST | SECOND}


def test_a_best_effort_slice_runs_on_idle_cus_and_pauses_without_any(bench, agent):
    owner = Program(bench, "--cores 100 --lend cores").work_once()
    job = Program(bench, "--best-effort").work()
    wait_for(lambda: job.rounds)
    assert job.cus() == ALL
    owner.work()
    job.wait_for_cus([])
    rounds = job.rounds
    owner.rest()
    wait_for(lambda: job.rounds > rounds + 2, "the job to go on")
    assert job.cus() == ALL


@pytest.mark.slow
@pytest.mark.driver_only
def test_cus_stay_with_a_slice_that_does_not_lend_or_has_no_tick(bench, agent):
    make_slice(bench, "keeper", cus=76)
    lender = Program(bench, "--cus 76 --lend cores").work_once()
    borrower = Program(bench, "--cus 76 --max-cores 100").work()
    borrower.wait_for_cus(ALL - FIRST)
    lender.client.signal(signal.SIGSTOP)
    borrower.wait_for_cus(THIRD | FOURTH)
    without_tick = Program(bench, "--cus 76 --lend cores --max-cores 100", HSA_ENABLE_INTERRUPT="0")
    without_tick.work_once()
    lender.client.signal(signal.SIGCONT)
    # When these CUs are lent again, the process with no tick has been idle for longer.
    lender.work_once()
    borrower.wait_for_cus(SECOND | THIRD)
    assert without_tick.cus_ever_given() == FOURTH
    assert not borrower.cus_ever_given() & FIRST


@pytest.mark.driver_only
def test_unbooked_cus_are_lent_up_to_the_ceiling_until_they_are_booked(bench, agent):
    borrower = Program(bench, "--cus 76 --max-cores 50", "job").work()
    wait_for(lambda: len(borrower.cus() or ()) == 152)
    assert bench.vgpu("resize", "job", "--max-cores", "100").returncode == 0
    borrower.wait_for_cus(ALL)
    owner = bench.run_client("--memory", "1G", "--cus", "228")
    borrower.wait_for_cus(FIRST)
    owner.finish()
    borrower.wait_for_cus(ALL)


@pytest.mark.driver_only
def test_recalls_from_a_pod_are_counted_for_its_event(bench, agent):
    host, borrower = host_of(bench), Program(bench, "--cus 76 --max-cores 100", "pod")
    with host.transaction() as change:
        entry = entry_of(bench, "pod")
        change.update(entry, entry.record._replace(kind=record.POD))
    borrower.work().wait_for_cus(ALL)
    assert host.registry.cu_recalls(entry.id) == (0, None)
    make_slice(bench, "owner", cus=228)
    borrower.wait_for_cus(FIRST)
    wait_for(lambda: host.registry.cu_recalls(entry.id)[0], "the count")


@pytest.mark.driver_only
def test_borrowers_divide_by_their_guarantees_and_priorities(bench, agent):
    small = Program(bench, "--cus 16 --max-cores 100", "small").work()
    large = Program(bench, "--cus 48 --max-cores 100", "large").work()
    wait_for(lambda: (len(small.cus() or ()), len(large.cus() or ())) == (76, 228), "a quarter and the rest")
    assert small.cus() | large.cus() == ALL
    assert bench.vgpu("resize", "small", "--priority", "high").returncode == 0
    large.wait_for_cus(range(16, 64))
    small.wait_for_cus(ALL - large.cus())


@pytest.mark.driver_only
@pytest.mark.parametrize("bench", ["w7900:2"], indirect=True)
def test_a_radeon_lends_whole_pairs_and_only_where_the_slice_works(bench, agent):
    job = Program(bench, "--gpus 2 --cus 24 --max-cores 49").work()
    job.wait_for_cus(range(46))
    assert bench.machine.books().gpus[1].mask_changes == 0


@pytest.mark.driver_only
def test_the_admins_cap_counts_loans(bench, start_agent):
    (bench.folder / "admin.toml").write_text("[each_user]\nmax_cores = 50")
    start_agent()
    borrower = Program(bench, "--cus 76 --max-cores 100").work()
    wait_for(lambda: len(borrower.cus() or ()) > 76)
    assert len(borrower.cus_ever_given()) == 152


@pytest.mark.slow
@pytest.mark.parametrize("bench", ["mi300x+clock"], indirect=True)
def test_one_long_kernel_is_not_idle(bench, agent):
    owner = bench.run_load("--memory", "1G", "--cus", "8", "--lend", "cores")
    owner.launch(workgroups_for(150, 8))
    Program(bench, "--cus 76 --lend cores").work_once()
    borrower = Program(bench, "--cus 220 --max-cores 100").work()
    # The second lender's last launch was the later one.
    borrower.wait_for_cus(range(8, 304))
    assert borrower.cus_ever_given() == set(range(8, 304))
    assert sum(queue.launches for queue in queues_of(bench, owner.pid)) == 1
