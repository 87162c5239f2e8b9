"""vgpu.enter puts a script in a slice, however it was started, or says why it cannot."""

import contextlib
import os
import select
import signal
import subprocess
import sys
import textwrap

import psutil
import pytest

import vgpu
from cli.commands import VGPU_RUN, booked, host_of
from support import DEADLINE_SECONDS, wait_for
from support.bench import Launcher, changed
from support.client import GIB, MIB
from support.hip import fill_in_python
from vgpu.usage.accounts import read_accounts

pytestmark = pytest.mark.driver_only

IMPORTS = "import os, signal, sys, vgpu\n"
ENTER = "held = vgpu.enter(memory='1G', name='job')\n"
TRY_ENTER = """
def try_enter(**options):
    try:
        return vgpu.enter(**options).name
    except vgpu.VgpuError as error:
        return str(error)
"""


def write(bench, *parts, name="job.py"):
    path = bench.folder / name
    path.parent.mkdir(exist_ok=True)
    path.write_text("".join(map(textwrap.dedent, [IMPORTS, TRY_ENTER, *parts])))
    return path


def output_of(bench, *command, **variables):
    done = Launcher(bench, bench.command_environment).run(*command, **variables)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout.splitlines()


def run(bench, *parts, **variables):
    return output_of(bench, sys.executable, write(bench, *parts), **variables)


def history(bench):
    return list(read_accounts(host_of(bench).registry.state).slices)


@pytest.fixture
def start(bench):
    def start(*parts, **options):
        process = subprocess.Popen(
            [sys.executable, "-u", write(bench, *parts)],
            env=bench.command_environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            start_new_session=True,
            **options,
        )
        bench.cleanup.enter_context(process)
        bench.cleanup.callback(process.kill)
        return process

    return start


def test_the_limit_holds_and_the_slice_is_freed_and_accounted_for(bench, start):
    script = start(
        ENTER,
        fill_in_python(bench),
        "print(fill()); input(); held.resize('2G'); print(fill()); input()\n",
        "print(held.usage()[0].used_bytes); sys.exit(7)",
    )
    for limit_bytes in (GIB, 2 * GIB):
        assert int(script.stdout.readline()) > 0
        assert limit_bytes - 256 * MIB < bench.used_bytes() <= bench.peak_bytes() <= limit_bytes
        assert booked(bench) == ["job"]
        print(file=script.stdin, flush=True)
    assert int(script.stdout.readline()) == bench.peak_bytes()
    assert script.wait(DEADLINE_SECONDS) == 7
    (account,) = history(bench)
    assert (account.name, account.peak_bytes, account.is_end_exact) == ("job", bench.peak_bytes(), True)
    assert booked(bench) == []


def test_the_booking_has_no_gap(bench, start):
    script = start(ENTER, "print('in'); input()")
    registry = host_of(bench).registry
    (first,) = wait_for(lambda: [entry for entry in registry.all_entries() if entry.is_held])
    while not select.select([script.stdout], [], [], 0.001)[0]:
        assert registry.entry(first.id).is_held
    assert script.stdout.readline() == "in\n"
    assert [entry.id for entry in registry.live_entries()] == [first.id]


@pytest.mark.parametrize(
    "words",
    [
        ["pack/job.py"],
        ["-W", "ignore", "-OX", "utf8", "--", "./pack/job.py"],
        ["-Bmpack.job"],
        ["-c", "import vgpu, pack.job"],
    ],
    ids=lambda words: words[0],
)
def test_the_second_run_starts_as_the_first_did(bench, words):
    (bench.folder / "elsewhere").mkdir()
    script = write(bench, name="pack/job.py")
    script.write_text(
        textwrap.dedent("""
        import os, sys
        print(os.getcwd(), sys.argv, sys.flags, sys.prefix, os.environ.pop("WORD"), os.getenv("NEW"))
        os.chdir("elsewhere"); sys.argv.clear(); sys.path.insert(0, "/"); os.environ["NEW"] = "1"
        import vgpu
        print(vgpu.enter(memory="1G", name="job").name, os.path.basename(os.getcwd()))
        """)
    )
    variables = {"WORD": "hi", "PYTHONPATH": "one:/two"}
    first, second, inside = output_of(bench, sys.executable, *words, "a b", "", "-c", **variables)
    assert (second, inside) == (first, "job elsewhere")


def test_descriptors_pass_and_the_first_run_s_files_are_closed(bench, start):
    reader, writer = os.pipe()
    script = start(
        "import fcntl; fcntl.flock(lock := open(__file__), fcntl.LOCK_EX | fcntl.LOCK_NB)\n",
        ENTER,
        f"os.write({writer}, input().encode()); os.close({writer}); input()",
        pass_fds=[writer],
    )
    os.close(writer)
    print("hello", file=script.stdin, flush=True)
    with open(reader) as pipe:
        assert pipe.read() == "hello"
    assert script.poll() is None


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL], ids=lambda number: number.name)
def test_a_signal_to_the_first_pid_ends_the_script_and_shows_in_its_status(bench, start, number):
    script = start(ENTER, "print(os.getpid()); input()")
    inside = psutil.Process(int(script.stdout.readline()))
    script.send_signal(number)
    assert script.wait(DEADLINE_SECONDS) == -number
    with contextlib.suppress(psutil.NoSuchProcess):
        wait_for(lambda: inside.status() == psutil.STATUS_ZOMBIE, "the script to end")
    with host_of(bench).transaction() as change:
        assert change.live == []
    assert [account.name for account in history(bench)] == ["job"]


@pytest.mark.slow
def test_a_time_limit_ends_the_script(bench, start):
    script = start("vgpu.enter(memory='1G', time='2s'); input()", stderr=subprocess.PIPE)
    assert script.wait(DEADLINE_SECONDS) == -signal.SIGTERM
    warning, notice = script.stderr.read().splitlines()
    assert ("ends in" in warning, "was ended at its time limit" in notice) == (True, True)
    assert [account.end_reason for account in history(bench)] == ["time-limit"]


def test_a_refusal_can_be_caught_and_the_second_run_takes_the_same_way(bench):
    bench.vgpu("create", "others", "--memory", "90%")
    lines = run(
        bench,
        """
        for size in ("50%", "1G"):
            try:
                held = vgpu.enter(memory=size, name=f"job-{os.getpid()}", wait=0.01)
                break
            except vgpu.NoRoomError as error:
                print(size, error.waiting_helps)
        print(size, held.gpus[0].memory_bytes, vgpu.enter(memory="1G") is held)
        print(try_enter(memory="2G"))
        """,
    )
    assert lines[:3] == ["50% True", "50% True", f"1G {GIB} True"]
    assert "has already entered slice 'job-" in lines[3]


def test_a_choice_of_gpu_above_the_call_and_simulate(make_bench):
    bench = make_bench(count=2)
    lines = run(
        bench,
        "os.environ['CUDA_VISIBLE_DEVICES'] = os.environ['HIP_VISIBLE_DEVICES'] = '1'\n",
        f"held = vgpu.enter(memory='1G', simulate={bench.spec!r})\n",
        fill_in_python(bench),
        "print(held.gpus[0].index, fill(1))",
        VGPU_SIMULATE=None,
    )
    assert lines == ["1 1"]
    assert bench.peak_bytes(0) == 0 < bench.peak_bytes(1) <= GIB


@pytest.mark.slow
def test_multiprocessing_children_stay_in_the_slice(bench):
    lines = run(
        bench,
        """
        import multiprocessing
        held = vgpu.enter(memory=(1 << 30) + os.getpid(), name="job")
        def report():
            print(held.name, "/job@" in open("/proc/self/maps").read(), try_enter(cores=5), flush=True)
        if __name__ == "__main__":
            for method in ("spawn", "forkserver", "fork"):
                (child := multiprocessing.get_context(method).Process(target=report)).start()
                child.join()
        """,
    )
    assert [line.startswith("job True this script has already entered") for line in lines] == [True] * 3


@pytest.mark.slow
def test_inside_another_slice_it_takes_a_part_of_that(bench):
    write(bench, "print(try_enter(memory='3G')); print(try_enter(memory='1G', name='part'))", name="other.py")
    script = write(
        bench,
        "held = vgpu.enter(memory='2G', name='job')\n",
        "held.run([sys.executable, 'other.py'], check=True)",
    )
    refusal, _, name = output_of(bench, VGPU_RUN, "--memory=4G", "--name=outer", sys.executable, script)
    assert ("slice 'job'" in refusal, name) == (True, "part")
    assert booked(bench) == []


def test_scripts_share_a_standing_slice(bench):
    bench.vgpu("create", "web", "--memory", "1G")
    *_, refusal, name = run(bench, "print(try_enter(slice='web', cores=5)); print(try_enter(slice='web'))")
    assert ("takes no cores=" in refusal, name, booked(bench)) == (True, "web", ["web"])


def test_warnings_name_the_script_s_line_once(bench):
    done = bench.run(
        sys.executable,
        write(bench, "vgpu.enter(cores=25)"),
        **changed(bench.command_environment, {"HIP_DEVICE_MEMORY_LIMIT": "1g"}),
    )
    assert (done.returncode, done.stderr.count("RuntimeWarning")) == (0, 1)
    assert done.stderr.startswith(f"{bench.folder}/job.py:")


CALL = "print(try_enter(memory='1G'), flush=True)"
REFUSALS = {
    "after the GPU was opened": f"{{hip}}\nfill(1); {CALL}",
    "from a thread": f"import threading; threading.Thread(target=lambda: {CALL}).start()",
    "from a forked": f"os.wait() if os.fork() else {CALL}",
    "multiprocessing child": f"""
import multiprocessing
multiprocessing.get_context("spawn").Process().start() if __name__ == "__main__" else {CALL}""",
    "cannot be read again": f"os.remove(__file__); {CALL}",
}


@pytest.mark.parametrize("problem", REFUSALS)
def test_it_says_why_it_cannot(bench, problem):
    script = write(bench, REFUSALS[problem].format(hip=fill_in_python(bench)))
    (line,) = bench.run(sys.executable, script).stdout.splitlines()
    assert line.startswith("cannot enter a slice ")
    assert problem in line
    assert history(bench) == booked(bench) == []


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ('"$0" <job.py', "read from stdin"),
        ('"$0" -u - argument <job.py', "read from stdin"),
        ('"$0" <(cat job.py)', "cannot be read again"),
        ('echo import job | "$0" -i', "vgpu jupyter install"),
    ],
)
def test_a_script_that_is_in_no_file_is_refused(bench, command, words):
    write(bench, CALL)
    assert words in bench.run("bash", "-c", command, sys.executable).stdout


@pytest.mark.usefixtures("_in_this_process")
def test_a_test_cannot_enter():
    with pytest.raises(vgpu.VgpuError, match="start pytest with vgpu-run"):
        vgpu.enter(slice="absent")


def test_a_misspelt_keyword_is_named():
    with pytest.raises(TypeError, match=r"^enter\(\) .* 'memroy' \(did you mean memory\?\)"):
        vgpu.enter(memroy="1G")


def test_it_does_not_return_without_the_shim(bench):
    script = write(
        bench,
        """
        if "LD_AUDIT" in os.environ:  # as a wrapper around Python might
            del os.environ["LD_AUDIT"]
            os.execv(sys.executable, sys.orig_argv)
        """,
        CALL,
    )
    (line,) = output_of(bench, sys.executable, script)
    assert "the shim was not loaded" in line
