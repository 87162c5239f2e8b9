"""One slice's files are garbage, or wrong in a way that looks right. The agent and the others go on."""

import os
import random
import signal
import struct
import time

import pytest

import vgpu_shim
from agent.programs import ALL, FIRST, TERMINATED, Program, borrower, entry_of
from cli.commands import folder_of, host_of
from support import wait_for
from support.client import GIB, MIB, OUT_OF_MEMORY
from support.faults import CALLS, KILL, run_with_fault
from usage.scenes import holder, ledger_of, make_slice
from usage.test_damage import COLUMNS_AT, DAMAGE, patch
from vgpu.agent.host import AgentHost
from vgpu.agent.log import Log
from vgpu.agent.memory_loans import MemoryLoans
from vgpu.agent.processes import SliceProcesses, send_signal
from vgpu_shim import changes
from vgpu_shim.ledger import LEDGER_MAPPING_BYTES

# In a ledger, and of its first process. See csrc/core/region.h.
BELL_AT = 44
PID_AT = 40960 + 4
TICK_AT = LEDGER_MAPPING_BYTES + 4096 + vgpu_shim.MAX_GPUS * 516 * 1024

pytestmark = [pytest.mark.driver_only, pytest.mark.filterwarnings("ignore::RuntimeWarning")]


def claim_use(bench, name, size_bytes):
    patch(ledger_of(bench, name), COLUMNS_AT, struct.pack("<Q", 1 << 48 | size_bytes))


def claim_request(bench, name, limit_bytes):
    patch(ledger_of(bench, name), TICK_AT + 16, struct.pack("<QQ", time.time_ns(), limit_bytes))
    (process,) = host_of(bench).registry.usage(entry_of(bench, name).id).processes
    assert process.gpus[bench.gpus[0].gpu_id].tick.wanted_bytes == limit_bytes


def change_grant(bench, name, setter, value):
    with (folder_of(bench, name) / "grant").open("r+b") as file:
        setter(file.fileno(), bench.gpus[0].gpu_id, value)


def decide_once(bench):
    """One of the agent's transactions, in this process."""
    host = AgentHost(host_of(bench), log := Log(print))
    host.scan()
    processes = SliceProcesses(host)
    with host.transaction() as change, processes.reading():
        MemoryLoans(host, log, processes, change, 10).run()
    log.close()


def test_garbage_in_any_file_costs_the_other_slices_nothing(bench, agent):
    elastic = {"cus": 8, "max_cores": 100, "max_memory": "8G", "lend": "cores,memory"}
    clients = []
    for file in ("ledger", "grant", "record.json"):
        for kind in ("random", "missing") if file == "record.json" else DAMAGE:
            clients.append(holder(make_slice(bench, name := f"{file}-{kind}", **elastic))[0])
            clients[-1].signal(signal.SIGSTOP)
            DAMAGE[kind](min(folder_of(bench, name).rglob(file), key=lambda path: len(path.parts)))
    job = Program(bench, "--cus 8 --max-cores 100 --max-memory 100%")
    job.client.allocate(100 * GIB)
    job.work().wait_for_cus(range(8 * len(clients), 304))
    assert agent.stop() == 0


def test_random_changes_to_a_grant_and_a_ledger_end_neither_the_agent_nor_a_borrower(bench, agent):
    rng, job = random.Random(3), borrower(bench, "job", 100, "--cus", "8")
    launcher = make_slice(bench, "bad", cus=8, max_cores=100, max_memory="100%", lend="cores,memory")
    holder(launcher)[0].signal(signal.SIGSTOP)
    grant = folder_of(bench, "bad") / "grant"
    whole = grant.read_bytes()
    spots = [(grant, at) for at in (12, 24, 28, 64, 72, *range(4096, 4352, 8))]
    spots += [(launcher.ledger_path, at) for at in (COLUMNS_AT, *range(TICK_AT + 8, TICK_AT + 64, 8))]
    for _ in range(40):
        path, offset = rng.choice(spots)
        # A guarantee that fits the card counts as a booking, and so may end a borrower.
        bits = rng.choice([6, 64] if offset == 4096 else [6, 37, 64])
        patch(path, offset, struct.pack("<Q", rng.getrandbits(bits)))
        decide_once(bench)
        patch(grant, 0, whole)
    job.allocate(MIB)
    assert not entry_of(bench, "job").record.end_reason
    assert agent.stop() == 0


def test_a_slice_that_claims_too_much_gets_no_other_borrower_ended(bench, agent):
    lender = bench.run_client("--name", "lender", "--memory", "50G", "--lend", "memory")
    borrower(bench, "job", 160, "--priority", "low")
    borrower(bench, "liar", 2, "--priority", "high").signal(signal.SIGSTOP)
    for lie in (
        lambda: claim_request(bench, "liar", 150 * GIB),
        lambda: change_grant(bench, "liar", changes.set_borrowed_bytes, 150 * GIB),
        lambda: claim_use(bench, "liar", 150 * GIB),
        lambda: change_grant(bench, "liar", changes.set_limit, 150 * GIB),
    ):
        lie()
        decide_once(bench)
        assert not entry_of(bench, "job").record.end_reason
    lender.allocate(49 * GIB)


def test_a_lender_whose_ledger_hides_its_use_lends_no_more_than_the_driver_shows_unused(bench, agent):
    bench.run_client("--name", "lender", "--memory", "190G", "--lend", "memory").allocate(150 * GIB)
    job = borrower(bench, "job", 30)
    claim_use(bench, "lender", 0)
    assert job.try_allocate(30 * GIB) == OUT_OF_MEMORY
    assert bench.machine.books().gpus[0].refusals == 0


def test_a_recall_ends_the_real_borrower_whatever_its_ledger_says(bench, agent):
    bystander, _ = holder(make_slice(bench, "bystander"))
    lender = bench.run_client("--memory", "180G", "--lend", "memory")
    job = borrower(bench, "job", 100)
    claim_use(bench, "job", 0)
    patch(ledger_of(bench, "job"), PID_AT, struct.pack("<I", bystander.pid))
    # As if the borrower had exited, and its PID had gone to another process.
    assert not send_signal(entry_of(bench, "job"), bystander.pid, signal.SIGKILL)
    decide_once(bench)
    lender.allocate(170 * GIB)
    assert job.finish() == TERMINATED
    assert bystander.finish() == 0


def test_cus_that_a_grant_claims_as_a_loan_are_taken_back(bench, agent):
    make_slice(bench, "owner", cus=76)
    job = Program(bench, "--cus 76 --max-cores 100").work()
    job.wait_for_cus(ALL - FIRST)
    change_grant(bench, job.name, changes.set_borrowed_cus, (1 << 512) - 1)
    agent.wait_for_log(f"from {job.name}")
    job.wait_for_cus(ALL - FIRST)


def test_a_ledger_that_rings_all_the_time_holds_up_no_recall(bench, agent):
    owner = Program(bench, "--cus 76 --lend cores")
    job = Program(bench, "--cus 76 --max-cores 100").work()
    noisy = make_slice(bench, "noisy", cus=8, max_cores=100, lend="cores")
    job.wait_for_cus(ALL)
    owner.work()
    with noisy.ledger_path.open("r+b", buffering=0) as ledger:

        def ring():
            for _ in range(200):
                os.pwrite(ledger.fileno(), b"\0", BELL_AT)
            return f"for {owner.name}" in agent.log

        wait_for(ring, "the recall")
    wait_for(lambda: not (job.cus() or ALL) & FIRST)


def test_a_kill_at_any_step_of_a_loan_leaves_nothing_overbooked(bench, monkeypatch):
    # A kill at any other call leaves what a kill at the next of these does.
    steps = {number: name for number, name in CALLS[KILL].items() if name in ("renameat", "munmap")}
    monkeypatch.setitem(CALLS, KILL, steps)
    make_slice(bench, "lender", memory="190G", lend="memory")
    holder(make_slice(bench, "job", max_memory="100%"))
    claim_request(bench, "job", 101 * GIB)
    paths = [folder_of(bench, name) / file for name in ("lender", "job") for file in ("grant", "record.json")]
    contents, outcomes = {path: path.read_bytes() for path in paths}, set()
    host = AgentHost(host_of(bench), log := Log(print))
    host.scan()

    def limits_gib():
        granted = [entry_of(bench, name).grant.gpus[0] for name in ("lender", "job")]
        return tuple(
            (one.limit_bytes + one.loans.borrowed_bytes - one.loans.lent_bytes) / GIB for one in granted
        )

    def lend():
        with host.transaction() as change:
            MemoryLoans(host, log, SliceProcesses(host), change, 10).run()

    for position in range(10_000):
        for path, content in contents.items():
            path.write_bytes(content)
        outcome, _ = run_with_fault(lend, KILL, position)
        outcomes.add(limits_gib())
        if outcome != "killed":
            break
    assert outcome == "done"
    assert outcomes == {(190, 1), (90, 1), (90, 101)}
