"""A booked slice keeps its limit and its GPU, whatever happens to the install or the file system."""

import os
import shutil
import subprocess
import sys
from pathlib import Path
from subprocess import PIPE

import pytest

import vgpu
import vgpu_shim
from cli.commands import (
    ALICE,
    BOB,
    VGPU,
    VGPU_RUN,
    User,
    become,
    booked,
    folder_of,
    host_of,
    kill_supervisor,
    variable_of,
)
from support import DEADLINE_SECONDS, need_root, unshare
from support.bench import Launcher
from support.client import GIB, MIB, OUT_OF_MEMORY
from vgpu.request.parse import parse_request
from vgpu.slices import book


@pytest.fixture
def second_install(bench):
    """A copy of vgpu in a folder that only its owner can enter, to put on PYTHONPATH."""
    folder = bench.folder / "install"
    folder.mkdir(0o700)
    for package in (vgpu, vgpu_shim):
        shutil.copytree(Path(package.__file__).parent, folder / package.__name__)
    return folder


def test_a_job_stays_limited_when_an_install_that_joined_its_slice_is_deleted(bench, second_install):
    with open(second_install / "vgpu_shim" / vgpu_shim.shim_path().name, "ab") as shim:
        shim.write(b"another build")
    bench.vgpu("create", "web", "--memory", "1G")
    client = bench.run_client("--slice", "web")
    assert bench.vgpu_run("--slice", "web", "true", PYTHONPATH=second_install).returncode == 0
    shutil.rmtree(second_install)
    assert Path(variable_of(client, "LD_AUDIT")).read_bytes().endswith(b"another build")
    client.send("exec")
    client.receive()
    assert client.try_allocate(2 * GIB) == OUT_OF_MEMORY
    assert bench.used_bytes() <= GIB


@pytest.mark.parametrize("is_copy_deleted_too", [False, True])
def test_a_job_whose_install_goes_while_it_waits_is_limited_or_refused(
    bench, second_install, is_copy_deleted_too
):
    running = bench.run_client()
    command = [VGPU_RUN, "--memory", "1G", "--wait", "--", "cat", "/proc/self/maps"]
    environment = {**bench.command_environment, "PYTHONPATH": str(second_install)}
    with subprocess.Popen(command, env=environment, stdout=PIPE, stderr=PIPE, text=True) as waiter:
        assert "waiting" in waiter.stderr.readline()
        (second_install / "vgpu_shim" / vgpu_shim.shim_path().name).unlink()
        if is_copy_deleted_too:
            next(host_of(bench).registry.folder.glob("shim-*")).unlink()
        running.finish()
        maps, complaint = waiter.communicate(timeout=DEADLINE_SECONDS)
    if is_copy_deleted_too:
        assert (waiter.returncode, maps, "has gone" in complaint) == (125, "", True)
    else:
        assert f"/{vgpu_shim.GRANT_NAME}" in maps


def test_a_damaged_install_does_not_replace_the_shim_of_a_running_slice(bench, second_install):
    os.truncate(second_install / "vgpu_shim" / vgpu_shim.shim_path().name, 1000)
    bench.vgpu("create", "web", "--memory", "1G")
    client = bench.run_client("--slice", "web")
    done = bench.vgpu_run("--slice", "web", "--allow-unenforced", "true", PYTHONPATH=second_install)
    assert done.returncode == 0
    assert Path(variable_of(client, "LD_AUDIT")).read_bytes() == vgpu_shim.shim_path().read_bytes()


def test_a_job_that_drops_to_another_user_can_load_a_private_install_s_shim(bench, second_install):
    dropped = become(ALICE, reads_anything=False)
    done = bench.vgpu_run("--memory", "1G", *dropped, "cat", "/proc/self/maps", PYTHONPATH=second_install)
    assert "audit interface" not in done.stderr
    assert f"/{vgpu_shim.GRANT_NAME}" in done.stdout


def on_own_tmpfs(bench, options, script):
    """Runs a shell script with the registry on a file system of its own, which $1 names."""
    registry = host_of(bench).registry.folder
    registry.mkdir(exist_ok=True)
    mounted = f'mount -t tmpfs -o mode=1777,{options} tmpfs "$1"; {script}'
    command = [*unshare("--mount"), "sh", "-ec", mounted, "sh", registry, VGPU, VGPU_RUN, bench.program]
    return bench.start(command, bench.command_environment)


def test_the_shim_s_copy_avoids_a_registry_that_forbids_execution(bench):
    client = on_own_tmpfs(bench, "noexec", 'exec "$3" --memory 1G "$4"')
    assert client.try_allocate(2 * GIB) == OUT_OF_MEMORY


def test_with_no_folder_for_a_copy_the_installed_shim_serves(bench):
    script = 'mkdir -p "$VGPU_STATE_DIR/standing"; '
    script += 'mount -t tmpfs -o ro tmpfs "$VGPU_STATE_DIR/standing"; '
    client = on_own_tmpfs(bench, "noexec", script + 'XDG_DATA_HOME=/dev/null exec "$3" --memory 1G "$4"')
    assert client.try_allocate(2 * GIB) == OUT_OF_MEMORY


def test_a_full_file_system_takes_no_gpu_from_a_booked_slice_and_blocks_no_removal(bench):
    script = """
        for name in web idle busy; do "$2" create $name --memory 2G >/dev/null; done
        "$2" resize web --memory 1G >/dev/null
        fill() { cat /dev/zero >>"$1/fill" 2>/dev/null || true; }
        fill "$1"; "$2" remove idle
        fill "$1"; "$3" --slice busy "$2" remove busy
        ! "$2" ps --json | grep -E '"(idle|busy)"'
        fill "$1"; exec "$3" --slice web "$4"
    """
    client = on_own_tmpfs(bench, "size=4m", script)
    client.allocate(512 * MIB)
    assert client.try_allocate(GIB) == OUT_OF_MEMORY
    assert 512 * MIB <= bench.used_bytes() <= GIB


def test_an_ld_audit_given_to_the_api_does_not_leave_the_enclosing_slice(bench):
    program = (
        "import os, sys, vgpu\n"
        "with vgpu.reserve() as inner:\n"
        "    inner.run(sys.argv[1], env={**os.environ, 'LD_AUDIT': ''})"
    )
    command = [VGPU_RUN, "--name", "outer", "--memory", "2G", sys.executable, "-c", program, bench.program]
    client = bench.start(command, bench.command_environment)
    client.allocate(GIB)
    assert bench.vgpu("resize", "outer", "--memory", "1G").returncode == 0
    assert client.try_allocate(512 * MIB) == OUT_OF_MEMORY
    assert bench.used_bytes() < GIB + 512 * MIB


def test_another_user_s_crashed_slice_is_waited_for_only_once(bench):
    need_root()
    client = User(bench, ALICE).run_client("--name", "crashed")
    kill_supervisor(client)
    client.kill()
    program = (
        "import sys, vgpu; from vgpu.registry import store\n"
        "store.probe_times = lambda: print('waits') or [None]\n"
        "for _ in range(3): vgpu.reserve(simulate=sys.argv[1]).close()"
    )
    done = Launcher(bench, bench.command_environment).run(
        *become(BOB), sys.executable, "-c", program, bench.spec
    )
    assert (done.returncode, done.stdout) == (0, "waits\n"), done.stderr


def test_a_slice_whose_files_are_hidden_still_counts_or_is_named(bench):
    need_root()
    User(bench, ALICE).run_client("--name", "shy")
    folder, host = folder_of(bench, "shy"), host_of(bench)

    def as_bob(question):
        if (pid := os.fork()) == 0:
            try:
                os.setuid(BOB)
                os._exit(0 if question() else 1)
            finally:
                os._exit(2)
        return os.waitpid(pid, 0)[1] == 0

    (folder / vgpu_shim.GRANT_NAME).chmod(0o600)
    assert as_bob(lambda: [one.slice_name for one in host.bookings()] == ["shy"])
    folder.chmod(0o700)
    assert as_bob(lambda: "'shy'" in book.preview(host, parse_request(), book.Description()).warnings[0])
    assert booked(bench) == ["shy"]
