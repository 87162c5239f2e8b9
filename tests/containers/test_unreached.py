"""Ways to start a container that a slice does not reach. A script of the same name stands in for each."""

import pytest

from cli.commands import assert_refused
from support import unshare, wait_for


@pytest.fixture
def programs(bench):
    for name in ("enroot", "apptainer", "run-singularity"):
        (bench.folder / name).write_text('#!/bin/bash\nshift\n"$@"\nexit\n')
        (bench.folder / name).chmod(0o755)
    (bench.folder / "image").write_text("#!/usr/bin/env run-singularity\n")
    (bench.folder / "image").chmod(0o755)
    return {"PATH": f"{bench.folder}:{bench.command_environment['PATH']}"}


@pytest.mark.parametrize(
    ("command", "hint"),
    [
        (["enroot", "start", "--rw", "pytorch"], "inside the container"),
        (["apptainer", "instance", "start", "a.sif", "a"], "no instance"),
        (["apptainer", "shell", "instance://a"], "no instance"),
        (["sh", "-c", "cd data && apptainer exec a.sif true"], "right before apptainer"),
        (["./image"], "right before apptainer"),
    ],
)
def test_it_is_refused_with_a_way_out(bench, programs, command, hint):
    assert_refused(bench.vgpu_run(*command, **programs), "starts a container", hint, "--allow-unenforced")


def test_other_verbs_run(bench, programs):
    done = bench.vgpu_run("sh", "-c", "enroot list true && apptainer pull true", **programs)
    assert (done.returncode, done.stderr) == (0, "")


def test_the_watch_reports_enroot(bench, programs):
    (bench.folder / "job").write_text('enroot start "$@"\n')
    launcher = ["vgpu-run", "sh", "job", bench.program]
    client = bench.start(launcher, {**bench.command_environment, **programs})
    wait_for(lambda: "(enroot) escaped" in client.stderr, "the report")


def test_the_watch_names_a_container_whose_launcher_is_gone(bench):
    launcher = ["vgpu-run", *unshare("--mount"), "env", "-u", "LD_AUDIT", bench.program]
    client = bench.start(launcher, bench.command_environment)
    bench.open_driver(client)
    wait_for(lambda: "without the shim, in a container" in client.stderr, "the report")
