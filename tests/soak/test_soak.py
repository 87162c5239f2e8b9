import os
import subprocess
import sys

import pytest

from support import CHECKOUT


def run(script, *arguments):
    command = [sys.executable, CHECKOUT / "benchmarks" / script, *arguments]
    environment = {**os.environ, "PYTHONPATH": str(CHECKOUT / "tests")}
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)


@pytest.mark.slow
@pytest.mark.driver_only
def test_forty_slices_keep_their_grants_while_others_lend_and_borrow(rocm):
    # Other tests share the cores, so here only a hang counts as a stall.
    done = run("soak.py", "20", "--seed", "1", "--stall", "60")
    assert done.returncode == 0, done.stderr
    for event in ("refusals", "CU resizes", "CU recalls", "memory loans", "memory recalls", "lapses"):
        assert event in done.stdout.splitlines()[-1]


@pytest.mark.slow
def test_the_benchmark_gives_another_library_a_column(rocm, toolchain, tmp_path):
    (source := tmp_path / "idle.c").write_text("unsigned la_version(unsigned version) { return version; }")
    done = run(
        "bench.py", "--only", "start", "--rounds", "1", "--against", toolchain.library("idle.so", source)
    )
    assert done.returncode == 0, done.stderr
    _, heading, first_row, *_ = done.stdout.splitlines()
    assert heading.split()[-2:] == ["vgpu", "idle.so"]
    assert first_row.count(" x (") == 2


@pytest.mark.slow
@pytest.mark.driver_only
def test_the_benchmark_times_loans_beside_fixed_slices(rocm):
    done = run("bench.py", "--only", "elastic-memory", "--rounds", "1")
    assert done.returncode == 0, done.stderr
    _, heading, loan_row, *_ = done.stdout.splitlines()
    assert heading.split()[-3:] == ["Fixed", "Target", "vgpu"]
    assert loan_row.count(" ms") == 3


def test_the_benchmark_refuses_a_file_that_is_no_library():
    done = run("bench.py", "--against", __file__)
    assert done.returncode == 2
    assert "is no shared library" in done.stderr
