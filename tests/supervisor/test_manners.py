"""vgpu-run is invisible to its command: status, signals, descriptors, environment and reaping."""

import os
import shutil
import signal
import subprocess
import sys

import psutil
import pytest

import vgpu_shim
from cli.commands import VGPU_RUN, assert_refused, booked, host_of
from support import DEADLINE_SECONDS, unshare, wait_for
from support.bench import Launcher
from vgpu.slices.environment import with_static_tls

pytestmark = pytest.mark.driver_only


def start(bench, *command, **options):
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, **options}
    return subprocess.Popen([VGPU_RUN, "--", *command], env=bench.command_environment, **options)


def test_every_exit_code_passes_through():
    program = """
import sys
from vgpu.supervisor.child import Child
for code in range(256):
    child = Child("/bin/sh", ["sh", "-c", f"exit {code}"], {})
    print(child.wait(None, 60).status, file=sys.stderr)
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=120)
    assert done.stderr.split() == [str(code) for code in range(256)]


@pytest.mark.parametrize(("script", "status"), [("exit 0", 0), ("exit 125", 125), ("kill -KILL $$", 137)])
def test_it_prints_nothing_and_leaves_nothing(bench, script, status):
    done = bench.vgpu_run("--memory", "1G", "--", "sh", "-c", f"echo out; echo err >&2; {script}")
    assert (done.returncode, done.stdout, done.stderr) == (status, "out\n", "err\n")
    assert not list(host_of(bench).registry.folder.glob("*@*"))


def test_commands_that_cannot_run_fail_as_in_a_shell(bench):
    (bench.folder / "data").write_text("echo hello\n")
    for name, content in [
        ("crlf", b"#!/bin/sh\r\necho\r\n"),
        ("junk", b"\x01\x00\x02"),
        ("bare", b"echo $1\n"),
    ]:
        (bench.folder / name).write_bytes(content)
        (bench.folder / name).chmod(0o755)
    assert_refused(bench.vgpu_run("no-such-\x1b[31mcommand"), "no-such-\\x1b[31mcommand", status=127)
    assert_refused(bench.vgpu_run("./data"), "chmod +x", status=126)
    assert_refused(bench.vgpu_run("/"), "directory", status=126)
    assert_refused(bench.vgpu_run("./crlf"), "line ending", status=127)
    assert_refused(bench.vgpu_run("./junk"), "format", status=126)
    assert bench.vgpu_run("./bare", "hello").stdout == "hello\n"
    assert booked(bench) == []


def test_arguments_reach_the_command_unchanged(bench):
    words = ["--memory", "--", "", "a b", "$HOME", "\udcff"]
    done = subprocess.run(
        [VGPU_RUN, "--", "printf", "[%s]", *words], env=bench.command_environment, capture_output=True
    )
    assert done.stdout == b"[--memory][--][][a b][$HOME][\xff]"


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_that_ends_the_command_gives_128_plus_its_number(bench, number):
    default = {"preexec_fn": lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)}
    with start(bench, "sh", "-c", "echo; exec sleep 100", **default) as run:
        run.stdout.readline()
        run.send_signal(number)
        assert run.wait(DEADLINE_SECONDS) == 128 + number


@pytest.mark.parametrize("unusual", [False, True])
def test_the_command_gets_the_original_signal_state(bench, unusual):
    def prepare():
        for number in (signal.SIGINT, signal.SIGHUP, signal.SIGCHLD, signal.SIGTTOU):
            signal.signal(number, signal.SIG_IGN if unusual else signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_SETMASK, {signal.SIGUSR1, signal.SIGTERM} if unusual else ())

    show = ["grep", "-E", "^Sig(Blk|Ign)", "/proc/self/status"]
    bare, sliced = (
        subprocess.check_output([*prefix, *show], env=bench.command_environment, preexec_fn=prepare)
        for prefix in ([], [VGPU_RUN])
    )
    assert sliced == bare


def test_descriptors_belong_to_the_command(bench):
    reader, writer = os.pipe()
    script = f"echo extra >&{writer}; ls /proc/$$/fd; exec >&- {writer}>&-; read line; exit 7"
    with start(bench, "bash", "-c", script, pass_fds=[writer]) as run, open(reader) as extra:
        os.close(writer)
        # Both reads end only if the supervisor has let go too.
        assert extra.read() == "extra\n"
        assert set(run.stdout.read().split()) == {"0", "1", "2", str(writer)}
        assert run.poll() is None
    assert run.returncode == 7


def test_it_works_with_no_standard_descriptors(bench):
    script = '"$0" --report -- sh -c "test -e /proc/self/fd/1 || exit 9" <&- >&- 2>&-'
    assert Launcher(bench, bench.command_environment).run("sh", "-c", script, VGPU_RUN).returncode == 9


def test_the_rest_of_the_environment_passes(bench, toolchain):
    (bench.folder / "auditor.c").write_text("unsigned la_version(unsigned version) { return 1; }")
    auditor = toolchain.library("auditor.so", bench.folder / "auditor.c")
    given = {
        "LD_AUDIT": auditor,
        "LD_PRELOAD": "libm.so.6",
        "GLIBC_TUNABLES": "glibc.malloc.perturb=7",
        "X": "a=b",
    }
    locale = {"LANG": "C", "LC_ALL": None, "LC_CTYPE": None}
    done = bench.vgpu_run("--memory", "16G", "--cores", "25", "env", "-0", **given, **locale)
    seen = dict(entry.split("=", 1) for entry in done.stdout.split("\0") if entry)
    assert seen["HIP_DEVICE_MEMORY_LIMIT"] == "16384m"
    assert seen["HSA_CU_MASK"] == f"0:0-{bench.gpus[0].cus // 4 - 1}"
    assert seen["LD_AUDIT"].endswith(f"/vgpu-slice.so:{auditor}")
    assert seen["LD_PRELOAD"].startswith("libm.so.6:")
    assert seen["GLIBC_TUNABLES"] == "glibc.malloc.perturb=7:glibc.rtld.optional_static_tls=4096"
    assert seen["X"] == "a=b"
    assert "LC_CTYPE" not in seen


def test_pythons_variables_reach_the_command_and_not_the_supervisor(bench):
    for name in ("sitecustomize", "encodings", "re", "argparse", "json", "psutil", "vgpu", "vgpu_shim"):
        (bench.folder / f"{name}.py").write_text("raise SystemExit('a module of the workload')")
    given = {
        "PYTHONPATH": str(bench.folder),
        "PYTHONHOME": "/another/python",
        "PYTHONMALLOC": "mimalloc-of-a-later-python",
        "PYTHONUSERBASE": str(bench.folder),
        "PYTHONVERBOSE": "1",
        "PYTHONINSPECT": "1",
    }
    done = bench.vgpu_run("--memory", "1G", "sh", "-c", "env; sleep 0.3; exit 7", **given)
    assert (done.returncode, done.stderr) == (7, "")
    assert {f"{name}={value}" for name, value in given.items()} <= set(done.stdout.splitlines())
    assert "VGPU_HELD_" not in done.stdout


def test_an_install_on_pythonpath_brings_only_vgpu_itself(bench):
    shutil.copytree(vgpu_shim.__path__[0], bench.folder / "vgpu_shim")
    (bench.folder / "argparse.py").write_text("raise SystemExit('a module of the workload')")
    done = bench.vgpu_run("printenv", "PYTHONPATH", "LD_PRELOAD", PYTHONPATH=bench.folder)
    folder, preloads = done.stdout.splitlines()
    assert (folder, done.stderr) == (str(bench.folder), "")
    assert f"{bench.folder}/vgpu_shim/libvgpusim" in preloads


def test_a_link_to_vgpu_run_works_and_a_copy_says_why_not(bench):
    (bench.folder / "link").symlink_to(VGPU_RUN)
    shutil.copy(VGPU_RUN, bench.folder / "copy")
    shell = Launcher(bench, bench.command_environment)
    assert shell.run(bench.folder / "link", "echo", "ran").stdout == "ran\n"
    assert_refused(shell.run(bench.folder / "copy", "echo", "ran"), "link to vgpu-run")


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("sys.modules['psutil'] = None", "the watch for escapes has stopped"),
        ("Lease.note_alive = fail", "the watch for escapes has stopped"),
        ("Lease.usage_by_gpu = fail", "cannot read the slice's use"),
        ("Lease.release = fail", "cannot free the slice"),
    ],
)
def test_no_failure_of_the_supervisor_loses_the_status(bench, fault, words):
    program = f"""
import sys
from vgpu.cli.run import Lease, main
def fail(*arguments, **keywords):
    raise MemoryError
{fault}
sys.exit(main())
"""
    command = [sys.executable, "-c", program, "sh", "-c", "sleep 0.3; exit 7"]
    done = Launcher(bench, bench.command_environment).run(*command)
    assert (done.returncode, done.stderr.count(words)) == (7, 1), done.stderr


@pytest.mark.parametrize(
    ("given", "merged"),
    [("", "T=4096"), ("T=512:a=1", "a=1:T=4096"), ("a=1:T=0x2000", "a=1:T=0x2000"), ("T=9000:T=x", "T=4096")],
)
def test_the_tls_tunable_is_only_ever_raised(given, merged):
    name = "glibc.rtld.optional_static_tls"
    assert with_static_tls(given.replace("T", name)) == merged.replace("T", name)


def test_orphans_are_adopted_and_reaped(bench):
    with start(bench, "sh", "-c", "(sleep 100 >/dev/null & echo $!); read line") as run:
        orphan = psutil.Process(int(run.stdout.readline()))
        wait_for(lambda: orphan.ppid() == run.pid, "the adoption")
        orphan.kill()
        wait_for(lambda: not orphan.is_running(), "the zombie to go")
        assert run.poll() is None


def test_as_pid_1_it_reaps_and_takes_sigterm(bench):
    script = "pid=$(true & echo $!); while test -e /proc/$pid; do sleep 0.01; done; echo $PPID; exec sleep 99"
    command = [*unshare("--pid", "--fork", "--mount-proc"), VGPU_RUN, "sh", "-c", script]
    with subprocess.Popen(command, env=bench.command_environment, stdout=subprocess.PIPE) as outer:
        assert outer.stdout.readline() == b"1\n"
        psutil.Process(outer.pid).children()[0].terminate()
        assert outer.wait(DEADLINE_SECONDS) == 128 + signal.SIGTERM


def test_as_pid_1_it_takes_sigterm_while_it_queues(bench):
    bench.run_client()
    command = [*unshare("--pid", "--fork", "--mount-proc"), VGPU_RUN, "--wait", "100", "--", "true"]
    with subprocess.Popen(command, env=bench.command_environment, stderr=subprocess.PIPE) as outer:
        assert b"waiting" in outer.stderr.readline()
        psutil.Process(outer.pid).children()[0].terminate()
        assert outer.wait(DEADLINE_SECONDS) == 128 + signal.SIGTERM


def test_stopping_only_the_command_does_not_stop_the_supervisor(bench):
    with start(bench, "sh", "-c", "echo $$; kill -STOP $$; exit 3", start_new_session=True) as run:
        command = psutil.Process(int(run.stdout.readline()))
        wait_for(lambda: command.status() == psutil.STATUS_STOPPED)
        command.resume()
        assert run.wait(DEADLINE_SECONDS) == 3
