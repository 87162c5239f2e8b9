"""A slice's owner can write, truncate or replace its files at any moment. The agent and vgpud go on."""

import contextlib
import itertools
import json
import math
import os
import signal
import subprocess
import sys

import pytest

from agent.programs import entry_of
from agent.test_damage import claim_request, decide_once
from cli.commands import folder_of, host_of
from daemon.running import running
from support import DEADLINE_SECONDS, wait_for
from support.client import GIB
from usage.scenes import change_record, holder, make_slice, snapshot_of
from usage.test_damage import DAMAGE, patch, render_everything
from vgpu.registry import record
from vgpu.registry.transaction import Transaction
from vgpu.slices import standing
from vgpu.slices.countdown import Countdown
from vgpu.slices.settle import settle

pytestmark = [pytest.mark.driver_only, pytest.mark.filterwarnings("ignore::RuntimeWarning")]

ELASTIC = {"cus": 8, "max_cores": 100, "max_memory": "100%", "lend": "cores,memory"}
# In a grant. See csrc/core/region.h.
GPU_COUNT_AT, FIRST_GPU_AT = 24, 4096

# A store waits for Python's lock between its check of the file and its write, so truncations fall there.
STORE_BESIDE_TRUNCATION = """
import collections, os, signal, sys, threading
from vgpu_shim import RegionError, changes

grant, outcomes = os.open(sys.argv[1], os.O_RDWR), collections.Counter()
whole = os.pread(grant, 1 << 16, 0)

def truncate():
    while True:
        os.ftruncate(grant, 0)
        os.pwrite(grant, whole, 0)

signal.signal(signal.SIGBUS, lambda *_: print("the program's handler"))
threading.Thread(target=truncate, daemon=True).start()
while min(outcomes["stored"], outcomes["refused"]) < 600:
    try:
        changes.renew_loans(grant, 1)
        outcomes["stored"] += 1
    except RegionError:
        outcomes["refused"] += 1
os.kill(os.getpid(), signal.SIGBUS)
"""


def settle_once(bench):
    with host_of(bench).transaction() as change:
        settle(change)


def is_record(content):
    with contextlib.suppress(record.RecordError):
        return bool(record.decode(content, []))
    return False


@contextlib.contextmanager
def restored(*paths):
    contents = {path: path.read_bytes() for path in paths}
    yield
    for path, content in contents.items():
        path.write_bytes(content)


def test_a_grant_that_is_truncated_during_a_store_gives_an_error_and_no_signal(bench):
    make_slice(bench, "job")
    command = [sys.executable, "-c", STORE_BESIDE_TRUNCATION, folder_of(bench, "job") / "grant"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=DEADLINE_SECONDS)
    assert (done.returncode, done.stdout) == (0, "the program's handler\n"), done.stderr


def test_the_agent_and_vgpud_serve_others_while_files_are_broken_under_them(bench, agent):
    job, route = holder(make_slice(bench, "job", **ELASTIC))
    cases = list(itertools.product(("grant", "ledger", "record.json"), ("empty", "fifo", "folder", "link")))
    for file, kind in cases:
        make_slice(bench, f"{file}-{kind}", **ELASTIC)
    registry = folder_of(bench, "job").parent
    for name in ("queue.1", "claim.1", "wish.1", "agent.1", f"recalls.{os.geteuid()}", "fifo@1"):
        os.mkfifo(registry / name)
    with running(bench) as daemon:
        for file, kind in cases:
            for path in list(folder_of(bench, f"{file}-{kind}").rglob(file)):
                DAMAGE[kind](path)
            assert "job" in daemon.text("/metrics")
        job.allocate(10 * GIB, route)
        renewed_at_ns = entry_of(bench, "job").grant.agent_seen_at_ns
        wait_for(lambda: entry_of(bench, "job").grant.agent_seen_at_ns > renewed_at_ns, "a renewal")
        assert daemon.values("vgpu_unreadable_slices")
    assert agent.stop() == 0


def test_a_folder_in_place_of_the_agents_file_does_not_keep_it_from_starting(bench, start_agent):
    make_slice(bench, "job")
    (folder_of(bench, "job").parent / f"agent.{os.geteuid()}").joinpath(*"too-deep").mkdir(parents=True)
    assert start_agent().stop() == 0


@pytest.mark.parametrize("step", ["open_grant", "reread"])
def test_files_that_are_emptied_at_any_step_of_a_loan_fail_only_their_slice(bench, monkeypatch, step):
    make_slice(bench, "lender", memory="190G", lend="memory")
    holder(make_slice(bench, "job", max_memory="100%"))[0].signal(signal.SIGSTOP)
    claim_request(bench, "job", 101 * GIB)
    paths = {
        name: [folder_of(bench, name) / file for file in ("grant", "record.json")]
        for name in ("lender", "job")
    }
    original = getattr(Transaction, step)

    def empty_first(change, entry):
        if next(calls) == position:
            for path in paths[entry.name]:
                os.truncate(path, 0)
        return original(change, entry)

    monkeypatch.setattr(Transaction, step, empty_first)
    for position in itertools.count():
        calls = itertools.count()
        with restored(*paths["lender"], *paths["job"]):
            decide_once(bench)
            if next(calls) <= position:
                assert entry_of(bench, "job").allocations[0].borrowed_bytes == 100 * GIB
                break
    assert position >= 2


def test_a_wrong_slice_in_a_shared_pool_does_not_stop_the_others_from_following_it(bench):
    for name, cus in {"owner": 76, "one": 8, "two": 8, "extra-gpu": None, "good": None}.items():
        make_slice(bench, name, cus=cus)
    grant = folder_of(bench, "extra-gpu") / "grant"
    patch(grant, FIRST_GPU_AT + 120, bytes(136 + 256))
    patch(grant, GPU_COUNT_AT, b"\x02")
    # Each would take the other's CUs, for ever.
    for name, other in (("one", "two"), ("two", "one")):
        (stored,) = json.loads((folder_of(bench, name) / "record.json").read_text())["gpus"]
        change_record(bench, name, parent=folder_of(bench, other).name, gpus=[{**stored, "shared": True}])
    standing.remove(host_of(bench), "owner")
    settle_once(bench)
    assert entry_of(bench, "good").allocations[0].cus == 304


def test_absurd_values_in_a_record_are_survived(bench):
    holder(make_slice(bench, "bad", max_cores=100, max_memory="100%", lend="memory"))[0].signal(
        signal.SIGSTOP
    )
    claim_request(bench, "bad", 10 * GIB)
    folder = folder_of(bench, "bad")
    fields = json.loads((folder / "record.json").read_text()) | {"idle_timeout_seconds": 1e9}
    (gpu,) = fields["gpus"]
    values = [2**63 - 1, -math.inf, math.nan, "\0\ud800", "0x" + "f" * 256, folder.name]
    changes = [{key: value} for key in fields for value in values]
    changes += [{"gpus": [{**gpu, key: value}]} for key in gpu for value in values]
    changes.append({"gpus": [gpu, gpu]})
    for content in filter(is_record, (json.dumps(fields | change).encode() for change in changes)):
        with restored(folder / "grant"):
            (folder / "record.json").write_bytes(content)
            Countdown(host_of(bench), print).check(entry_of(bench, "bad"))
            render_everything(snapshot_of(bench))
            decide_once(bench)
            settle_once(bench)
