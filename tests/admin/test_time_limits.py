"""--time and --idle-timeout, with a supervisor, the Python API or the agent to keep them."""

import datetime
import math
import os
import signal
import time
from pathlib import Path

import psutil
import pytest

import vgpu
from admin.jobs import Job, end_reasons, listing
from cli.commands import ALICE, User, assert_refused, booked, dry_run, folder_of, host_of
from support import need_program, wait_for
from support.client import GIB
from usage.scenes import change_record
from vgpu.errors import VgpuError
from vgpu.request.durations import parse_duration
from vgpu.slices import countdown

pytestmark = pytest.mark.driver_only


def write_admin_file(bench, text):
    (bench.folder / "admin.toml").write_text(text)
    (bench.folder / "admin.toml").chmod(0o644)


@pytest.mark.parametrize(
    ("value", "seconds"),
    [
        *(
            ("90", 90),
            ("90s", 90),
            ("10m", 600),
            ("8H", 28800),
            ("2d", 172800),
            ("1h30m", 5400),
            ("1.5h", 5400),
        ),
        *((" 10 min ", 600), ("2 hours 5 minutes", 7500), ("08:00:00", 28800), ("1-00:30:00", 88200)),
        *((90, 90), (datetime.timedelta(hours=1), 3600), (datetime.time(8), 28800), ("unlimited", math.inf)),
    ],
)
def test_durations(value, seconds):
    assert parse_duration(value, "--time", 1) == seconds


@pytest.mark.parametrize(
    "value", ["", "8:00", "-1", "1w", "5ms", "1h30", "nan", "0", "99999d", True, [], math.nan]
)
def test_what_is_no_duration(value):
    with pytest.raises(VgpuError, match="bad --time"):
        parse_duration(value, "--time", 1)


def test_the_time_limit_needs_no_agent_and_warns_first(bench):
    client = bench.run_client("--name=job", "--memory=2G", "--time=3")
    client.allocate(GIB)
    assert client.process.wait() == 128 + signal.SIGTERM
    assert client.stderr.splitlines() == [
        "vgpu-run: warning: slice 'job' ends in 1s, at its time limit of 3s (vgpu resize --time extends it)",
        "vgpu-run: slice 'job' was ended at its time limit of 3s",
    ]
    bench.wait_for_use(0)
    (account,) = listing(bench, "ps", "--history")
    assert account["end_reason"] == "time-limit"
    assert account["ended_at"] - account["started_at"] >= 3


@pytest.mark.slow
def test_a_job_that_is_stopped_gets_its_warning_stays_stopped_and_ends(bench):
    job = Job(bench, "--name job --memory 1G --time 4").started()
    supervisor, command = psutil.Process(job.process.pid), psutil.Process(job.pid)
    wait_for(Path(f"/proc/{supervisor.pid}/timers").read_text, "the supervisor's alarm")
    for process in (supervisor, command):
        process.suspend()
    assert "slice 'job' ends in" in job.process.stderr.readline()
    wait_for(lambda: supervisor.status() == command.status() == psutil.STATUS_STOPPED)
    assert job.finish()[0] == 128 + signal.SIGTERM
    assert (booked(bench), end_reasons(bench)) == ([], {"job": "time-limit"})


@pytest.mark.slow
def test_the_agent_frees_a_slice_that_got_its_limit_while_it_was_stopped(bench, start_agent):
    job = Job(bench, "--name job --memory 1G").started()
    for pid in (job.process.pid, job.pid):
        os.kill(pid, signal.SIGSTOP)
    assert bench.vgpu("resize", "job", "--idle-timeout=1").returncode == 0
    start_agent()
    assert job.finish()[0] == 128 + signal.SIGTERM
    wait_for(lambda: end_reasons(bench) == {"job": "idle-timeout"})


def test_a_warning_always_has_its_time_and_an_extension_takes_it_back(bench, monkeypatch):
    bench.vgpu("create", "web", "--memory=1G", "--time=1h")
    host, warnings, began = host_of(bench), [], time.time()
    count = countdown.Countdown(host, warnings.append)

    def check_after(seconds):
        with monkeypatch.context() as patch:
            entry = host.registry.entry(folder_of(bench, "web").name)
            patch.setattr(time, "time", lambda: began + seconds)
            return count.check(entry), len(warnings)

    assert [check_after(seconds) for seconds in (3200, 3310, 3500)] == [(None, 0), (None, 1), (None, 1)]
    assert bench.vgpu("resize", "web", "--time=2h").returncode == 0
    assert check_after(3700) == (None, 1)
    # As when the machine has slept through the limit.
    assert [check_after(seconds) for seconds in (9000, 9290, 9301)] == [
        (None, 2),
        (None, 2),
        ("time-limit", 2),
    ]


@pytest.mark.slow
def test_an_idle_slice_ends_but_not_one_that_works_or_runs_one_long_kernel_or_has_no_ticks(make_bench):
    bench = make_bench(clock=True)
    options = ["--memory=1G", "--cores=20", "--idle-timeout=unlimited"]
    # Work in a slice inside counts for the one outside.
    busy = bench.load(["vgpu-run", "--name=busy", *options, "--", "vgpu-run", "--name=inner", "--"])
    long = bench.load(["vgpu-run", "--name=long", "--memory=1G", "--cus=8", "--"])
    busy.start(workgroups=100, rest_seconds=0.2)
    blind = bench.run_client("--name=blind", *options, HSA_ENABLE_INTERRUPT="0")
    stopped = bench.run_client("--name=stopped", *options)
    for client in (blind, stopped):
        client.allocate(GIB // 2)
    wait_for(
        lambda: all(one["idle_seconds"] is not None for one in listing(bench, "ps")["slices"][-1]["gpus"])
    )
    # Last, and the largest grid on the fewest CUs: it takes 200 s, longer than all the deadlines below.
    long.launch(16_000_000)
    stopped.signal(signal.SIGSTOP)
    for name in ("busy", "long", "blind", "stopped"):
        assert bench.vgpu("resize", name, "--idle-timeout=2").returncode == 0
    assert stopped.process.wait() == 128 + signal.SIGTERM
    assert "unless it uses the GPU" in stopped.stderr
    assert stopped.stderr.endswith("slice 'stopped' was ended after 2s with no GPU work\n")
    time.sleep(5)  # every supervisor has seen its new timeout by now
    assert booked(bench) == ["blind", "busy", "inner", "long"]
    assert end_reasons(bench) == {"stopped": "idle-timeout"}


@pytest.mark.usefixtures("_in_this_process")
def test_the_python_api_keeps_the_limit_and_lets_go(bench, capsys):
    with vgpu.reserve(memory="1G", name="job", time=datetime.timedelta(seconds=1)) as reserved:
        assert reserved.run(["sleep", "100"]).returncode == -signal.SIGTERM
        wait_for(lambda: booked(bench) == [])
        assert reserved.end_reason == "time-limit"
    assert "slice 'job' ends in" in capsys.readouterr().err


@pytest.mark.slow
def test_the_agent_ends_what_has_no_supervisor_and_tells_the_owner_s_terminal(bench, alice, start_agent):
    terminals = {uid: os.openpty() for uid in (ALICE, 0)}
    (bench.sysroot / "dev/pts").mkdir()
    for uid, (main, side) in terminals.items():
        os.fchown(side, uid, -1)
        os.set_blocking(main, False)
        (bench.sysroot / f"dev/pts/{uid}").symlink_to(os.ttyname(side))
        bench.cleanup.callback(os.close, main)
        bench.cleanup.callback(os.close, side)
    daemon = Job(
        alice, "--name left --memory 1G --time 3", "setsid sleep 100 <&- >&- 2>&- & echo $!"
    ).started()
    assert daemon.finish()[0] == 0
    done = alice.vgpu("create", "unused", "--memory=1G", "--idle-timeout=1")
    assert "no agent is running" in done.stderr
    start_agent()
    wait_for(lambda: booked(bench) == [])
    told = os.read(terminals[ALICE][0], 4096).decode()
    assert "slice 'left' ends in" in told
    assert "slice 'unused' ends in" in told
    with pytest.raises(BlockingIOError):
        os.read(terminals[0][0], 1)
    wait_for(lambda: end_reasons(bench) == {"left": "time-limit", "unused": "idle-timeout"})


@pytest.mark.slow
def test_a_class_whose_slices_expire_together_takes_the_agent_few_threads(bench, start_agent):
    user = User(bench, 42077)  # no other test's, since the limit counts all of a user's threads
    names = [f"student{number}" for number in range(14)]
    for name in names:
        assert user.vgpu("create", name, "--memory=1G", "--idle-timeout=1").returncode == 0
    # Half of the systemd unit's TasksMax.
    agent = start_agent(launcher=[*user.prefix, need_program("prlimit"), "--nproc=16"])
    wait_for(lambda: agent.process.poll() is not None or len(end_reasons(bench)) == len(names))
    assert end_reasons(bench) == dict.fromkeys(names, "idle-timeout")
    assert agent.process.poll() is None


@pytest.mark.slow
def test_with_no_supervisor_and_no_terminal_the_program_itself_warns(bench, start_agent):
    client = bench.run_client("--name=job", "--memory=1G")
    client.allocate(GIB // 2)
    client.process.kill()
    wait_for(lambda: "busy_ratio" in listing(bench, "ps")["slices"][0]["processes"][0]["gpus"][0], "a tick")
    change_record(bench, "job", created_at=time.time() - 3500, time_limit_seconds=3600)
    start_agent()
    wait_for(lambda: "slice 'job' ends this process in" in client.stderr, "the warning")
    assert client.stderr.count("s, at its time limit") == 1


def test_an_unused_standing_slice_expires_with_no_agent(bench, alice, bob):
    assert alice.vgpu("create", "web", "--time=1").returncode == 0
    wait_for(lambda: booked(bench) == [])
    assert bob.vgpu_run("--cores=100", "--", "true").returncode == 0
    assert_refused(alice.vgpu_run("--slice=web", "--", "true"), "no slice named 'web'")
    (account,) = (one for one in listing(alice, "ps", "--history") if one["name"] == "web")
    assert (account["end_reason"], round(account["ended_at"] - account["started_at"], 3)) == ("time-limit", 1)
    assert alice.vgpu("create", "web").returncode == 0


def test_the_admin_file_gives_defaults_and_maxima(bench, alice):
    write_admin_file(bench, '[each_user]\ntime = "8h"\nmax_time = "2d"\nmax_idle_timeout = "1h"\n')
    offer = dry_run(bench)
    assert (offer["time_limit_seconds"], offer["idle_timeout_seconds"]) == (8 * 3600, 3600)
    assert dry_run(bench, "--time=2d")["time_limit_seconds"] == 2 * 86400
    assert_refused(alice.vgpu_run("--time=3d", "--", "true"), "--time 3d", "2d at most")
    assert_refused(alice.vgpu_run("--idle-timeout=unlimited", "--", "true"), "1h at most")
    assert listing(alice, "create", "own", "--memory=1G")["time_limit_seconds"] == 8 * 3600
    assert_refused(alice.vgpu("resize", "own", "--time=3d"), "2d at most", status=1)
    assert bench.vgpu("resize", "own", "--time=3d").returncode == 0
    given = listing(bench, "create", "given", "--memory=1G", f"--user={ALICE}")
    assert (given["time_limit_seconds"], given["idle_timeout_seconds"]) == (None, None)
    write_admin_file(bench, '[each_user]\ntime = "8:00"\n')
    assert_refused(bench.vgpu_run("--", "true"), "each_user.time", "08:00:00")
