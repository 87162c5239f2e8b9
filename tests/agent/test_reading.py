"""The agent reads only what a decision needs, and decides as it would with everything."""

import os
import signal
from pathlib import Path

import pytest

from agent.programs import ALL, FIRST, Program, entry_of
from agent.test_damage import TICK_AT, claim_request
from cli.commands import host_of
from support import need_program
from support.client import GIB
from usage.scenes import holder, ledger_of, make_slice
from usage.test_damage import patch
from vgpu.agent.agent_file import AgentFile
from vgpu.agent.host import AgentHost
from vgpu.agent.log import Log
from vgpu.agent.registry_worker import RegistryWorker
from vgpu.agent.slice_state import SliceState
from vgpu_shim.ledger import TickSummary, read_tick_summary

pytestmark = [pytest.mark.driver_only, pytest.mark.filterwarnings("ignore::RuntimeWarning")]


@pytest.mark.parametrize("bench", ["mi300x:2"], indirect=True)
def test_a_loan_reads_only_its_gpus_slices_and_a_lenders_ledger_only_if_it_must(bench, monkeypatch):
    make_slice(bench, "elsewhere", gpu="1", lend="memory")
    make_slice(bench, "lender", gpu="0", memory="100G", lend="memory")
    holder(make_slice(bench, "job", gpu="0", max_memory="100%"))[0].signal(signal.SIGSTOP)
    host, slices = AgentHost(host_of(bench), log := Log(print)), {}
    for entry in host.scan():
        slices.setdefault(entry.id, SliceState(entry.id)).set_entry(entry)
    worker = RegistryWorker(host, log, AgentFile(host.registry.state), slices, 10)
    open_file = os.open

    def files_read_for(limit_bytes):
        def note(*arguments, **options):
            path = Path(os.readlink(f"/proc/self/fd/{(file := open_file(*arguments, **options))}"))
            found.update((part.partition("@")[0], path.name) for part in path.parent.parts if "@" in part)
            return file

        found = set()
        claim_request(bench, "job", limit_bytes)
        worker.note_request(entry_of(bench, "job").id)
        with monkeypatch.context() as patched:
            patched.setattr(os, "open", note)
            worker._serve_requests()
        assert entry_of(bench, "job").allocations[0].borrowed_bytes == limit_bytes - GIB
        assert {name for name, _ in found} == {"job", "lender"}
        return found

    assert ("lender", "ledger") not in files_read_for(50 * GIB)
    assert ("lender", "ledger") in files_read_for(150 * GIB)


@pytest.mark.parametrize("bench", ["mi300x:2"], indirect=True)
def test_a_loan_leaves_room_for_outsiders_and_keeps_a_users_cap_across_gpus(bench, start_agent):
    admin_file = bench.folder / "admin.toml"
    admin_file.write_text('[each_user]\nmax_memory = "150G"\n')
    bench.command_environment["VGPU_ADMIN_FILE"] = str(admin_file)
    start_agent()
    first, first_route = holder(make_slice(bench, "first", gpu="0", max_memory="140G"))
    second, second_route = holder(make_slice(bench, "second", gpu="1", max_memory="140G"), gpu=1)
    outsider = bench.client()
    outsider.allocate(100 * GIB, bench.open_driver(outsider, 0))
    assert first.try_allocate(100 * GIB, first_route) != 0
    first.allocate(80 * GIB, first_route)
    assert second.try_allocate(80 * GIB, second_route) != 0
    second.allocate(60 * GIB, second_route)
    assert [gpu.refusals for gpu in bench.machine.books().gpus] == [0, 0]


@pytest.mark.parametrize("most_files", [64, 4096])
def test_a_ledger_that_is_removed_ends_its_slices_offer_however_few_files_stay_open(
    bench, start_agent, most_files
):
    start_agent(launcher=[need_program("prlimit"), f"--nofile={most_files}"])
    for name in ("first", "second"):
        make_slice(bench, name, cus=76, lend="cores")
    job = Program(bench, "--cus 152 --max-cores 100").work()
    job.wait_for_cus(ALL)
    ledger_of(bench, "first").unlink()
    job.wait_for_cus(ALL - FIRST)


def test_the_summary_of_ticks_agrees_with_the_whole_ledger(bench):
    launcher, gpu_id = make_slice(bench, "job", max_memory="100%"), bench.gpus[0].gpu_id

    def summary(gpu_id=gpu_id):
        with ledger_of(bench, "job").open("rb") as ledger:
            return read_tick_summary(ledger.fileno(), gpu_id)

    assert summary() == TickSummary(False, True, False, False, 0)
    client = holder(launcher)[0]
    claim_request(bench, "job", 2 * GIB)
    (process,) = launcher.usage().processes
    patch(ledger_of(bench, "job"), TICK_AT + 8, bytes(8))  # it has stopped ticking
    assert summary() == TickSummary(True, False, False, True, process.joined_at_ns)
    assert summary(gpu_id + 1) == TickSummary(True, True, False, False, process.joined_at_ns)
    os.truncate(ledger_of(bench, "job"), TICK_AT)  # as an older shim leaves it
    assert summary() == TickSummary(True, False, False, False, process.joined_at_ns)
    client.signal(signal.SIGKILL)
    client.wait_until_dead()
    assert summary() == TickSummary(False, True, False, False, 0)
