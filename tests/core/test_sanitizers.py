"""csrc/core under ASan, UBSan and TSan."""

import subprocess

import pytest

from support import need_program
from support.fuzz import FIXED_ADDRESSES, build_target, build_with_core, fuzz_command

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def _clang():
    need_program("clang")


def run(command):
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=300)
    assert done.returncode == 0, done.stderr[-4000:]
    return done


@pytest.mark.parametrize("sanitizers", ["address,undefined", "thread"])
def test_threads_share_a_ledger_cleanly(toolchain, tmp_path, sanitizers):
    program = build_with_core(toolchain, "ledger_threads.c", sanitizers)
    grants, refusals = map(int, run([*FIXED_ADDRESSES, program, tmp_path / "ledger"]).stdout.split())
    assert grants > 1000
    assert refusals > 1000


def test_parsers_survive_seeded_fuzzing(toolchain, tmp_path):
    done = run(fuzz_command(build_target(toolchain), tmp_path, "-seed=1", "-runs=50000"))
    assert "Done 50000 runs" in done.stderr
