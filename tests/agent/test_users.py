"""Root's agent serves every user, and a user's agent that user alone."""

import re
import subprocess

import pytest

from agent.programs import ALL, FIRST, FOURTH, SECOND, TERMINATED, THIRD, Program, borrower
from cli.commands import ALICE, VGPU, assert_refused, become
from support import CHECKOUT, DEADLINE_SECONDS, need_program, need_root
from support.client import GIB, OUT_OF_MEMORY

UNIT = CHECKOUT / "deploy/systemd/vgpu-agent.service"

pytestmark = pytest.mark.driver_only


@pytest.fixture
def roots_agent(start_agent):
    """With no more capabilities than the systemd unit gives it."""
    need_root()
    names = re.search(r"CapabilityBoundingSet=(.*)", UNIT.read_text())[1]
    kept = ",".join(f"+{name.removeprefix('CAP_').lower()}" for name in names.split())
    return start_agent(launcher=[need_program("setpriv"), f"--bounding-set=-all,{kept}"])


def test_systemd_accepts_the_unit_and_finds_it_hardened(tmp_path):
    unit, analyze = tmp_path / UNIT.name, need_program("systemd-analyze")
    unit.write_text(UNIT.read_text().replace("/usr/local/bin/vgpu", str(VGPU)))
    done = subprocess.run([analyze, "verify", unit], capture_output=True, text=True, check=True)
    assert UNIT.name not in done.stderr
    subprocess.run([analyze, "security", "--offline=true", "--threshold=35", unit], check=True)


def test_roots_agent_lends_and_recalls_between_users(bench, roots_agent, alice, bob):
    owner = Program(alice, "--cus 228 --memory 180G --lend cores,memory").work_once()
    job = Program(bob, "--cus 76 --max-cores 100 --max-memory 100%")
    job.client.allocate(100 * GIB)
    job.work().wait_for_cus(ALL)
    job.rest()
    owner.work()
    job.wait_for_cus(FOURTH)
    owner.rest()
    owner.client.allocate(170 * GIB)
    assert job.client.finish() == TERMINATED
    assert "vgpu-run: " in job.client.messages[-1], "its record can still be read"


def test_roots_agent_shrinks_one_users_pool_for_another_and_grows_it_back(bench, roots_agent, alice, bob):
    pooled = Program(alice, "").work_once()
    assert pooled.cus() == ALL
    owner = Program(bob, "--cus 76")
    assert pooled.cus() == ALL - FIRST, "it has left the CUs before their owner starts"
    assert owner.work_once().cus() == FIRST
    assert bob.vgpu("resize", owner.name, "--cus", "152").returncode == 0
    assert (owner.cus(), pooled.cus()) == (FIRST | SECOND, THIRD | FOURTH)
    owner.client.finish()
    pooled.wait_for_cus(ALL)


@pytest.mark.slow
def test_a_users_agent_serves_that_user_alone_and_gives_way_to_roots(bench, start_agent, alice, bob):
    agent = start_agent(launcher=become(ALICE))
    bobs = Program(bob, "--cus 76 --max-cores 100 --memory 100G --max-memory 100% --lend cores,memory")
    assert "no agent is running" in bobs.work_once().client.stderr
    alices = Program(alice, "--cus 76 --max-cores 100").work()
    alices.wait_for_cus(ALL - FIRST)
    job = borrower(alice, "job", 80, "--best-effort")
    assert job.try_allocate(20 * GIB) == OUT_OF_MEMORY
    assert_refused(bob.vgpu_run("--memory", "50G", "--cus", "8", "true"), "job", "still in use")
    assert (alices.cus_ever_given() & FIRST, bobs.cus_ever_given()) == (set(), FIRST)

    start_agent()
    assert agent.process.wait(DEADLINE_SECONDS) == 0
    assert "root's agent serves these slices" in agent.log
    job.allocate(20 * GIB)
