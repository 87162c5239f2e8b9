"""Each signal reaches the command exactly once, however it was addressed."""

import contextlib
import os
import signal
import subprocess
import sys

import psutil
import pytest

from cli.commands import VGPU_RUN
from support import DEADLINE_SECONDS, need_program, wait_for

pytestmark = pytest.mark.driver_only

# The supervisor forwards in order, so a second copy of a signal would come before this one.
LAST = signal.SIGRTMAX
LISTENER = """
import os, signal, sys
signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
if "leaves" in sys.argv:
    os.setpgid(0, 0)
print(os.getpid(), flush=True)
while (number := signal.sigtimedwait(signal.valid_signals(), 60).si_signo) != signal.SIGRTMAX:
    print(number, flush=True)
"""


class Job:
    def __init__(self, bench, *arguments, inside=()):
        self.run = subprocess.Popen(
            [VGPU_RUN, "--memory=1G", "--", *inside, sys.executable, "-c", LISTENER, *arguments],
            env=bench.command_environment,
            stdout=subprocess.PIPE,
            start_new_session=True,
        )
        self.command = psutil.Process(self.heard())
        self.top = psutil.Process(self.run.pid)
        self.processes = [self.top, *self.top.children(recursive=True)]
        self.supervisor = next(one for one in self.processes if one.name() == "vgpu-run")
        wait_for(lambda: sum(one.name() == "signal-witness" for one in self.processes) >= 2, "the witnesses")
        self.witnesses = [one for one in self.processes if one.name() == "signal-witness"]

    def heard(self):
        return int(self.run.stdout.readline())

    def rest(self):
        """Ends the job, and gives the signals that were not yet read."""
        self.supervisor.send_signal(LAST)
        output, _ = self.run.communicate(timeout=DEADLINE_SECONDS)
        assert self.run.returncode == 0
        return [int(line) for line in output.split()]


def pkill(job, number, *options):
    subprocess.run([need_program("pkill"), f"-{number}", "--session", str(job.run.pid), *options], check=True)


WAYS = {
    "supervisor": lambda job, number: job.run.send_signal(number),
    "group": lambda job, number: os.killpg(job.run.pid, number),
    "parents first": lambda job, number: [one.send_signal(number) for one in job.processes],
    "children first": lambda job, number: [one.send_signal(number) for one in reversed(job.processes)],
    "session": pkill,
    "our name": lambda job, number: pkill(job, number, "--full", "vgpu-run"),
    "its words": lambda job, number: pkill(job, number, "--full", "sigtimedwait"),
}


@pytest.mark.parametrize("way", WAYS)
def test_a_signal_arrives_once(bench, way):
    job = Job(bench)
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGRTMIN):
        WAYS[way](job, int(number))
        assert job.heard() == number
    assert job.rest() == []


def test_every_signal_that_can_be_caught_is_forwarded(bench):
    job = Job(bench)
    numbers = signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP, signal.SIGCHLD, signal.SIGCONT, LAST}
    for number in numbers:
        job.run.send_signal(number)
    assert {job.heard() for _ in numbers} == numbers
    job.run.send_signal(signal.SIGCONT)
    assert job.rest() == [signal.SIGCONT]


def test_a_signal_to_the_group_does_not_swallow_one_to_the_supervisor(bench):
    job = Job(bench)
    for way in ("group", "supervisor", "supervisor", "group", "group", "supervisor"):
        WAYS[way](job, signal.SIGRTMIN)
    assert job.rest() == [signal.SIGRTMIN] * 6


@pytest.mark.parametrize("way", ["supervisor", "group", "parents first", "children first"])
def test_a_command_in_a_group_of_its_own_gets_it_once(bench, way):
    job = Job(bench, "leaves")
    WAYS[way](job, signal.SIGRTMIN)
    assert job.rest() == [signal.SIGRTMIN]


@pytest.mark.parametrize("way", ["supervisor", "group", "children first"])
def test_it_arrives_once_through_a_nested_slice(bench, way):
    job = Job(bench, inside=[VGPU_RUN, "--"])
    WAYS[way](job, signal.SIGRTMIN)
    assert job.rest() == [signal.SIGRTMIN]


def test_it_arrives_once_when_the_supervisor_was_stopped_meanwhile(bench):
    job = Job(bench)
    job.supervisor.suspend()
    wait_for(lambda: job.supervisor.status() == psutil.STATUS_STOPPED)
    os.killpg(job.run.pid, signal.SIGTERM)
    assert job.heard() == signal.SIGTERM
    job.supervisor.resume()
    assert job.rest() == [signal.SIGCONT]


def test_signals_are_still_forwarded_when_the_witnesses_are_killed(bench):
    job = Job(bench)
    for witness in job.witnesses:
        witness.kill()
    job.run.terminate()
    assert job.rest() == [signal.SIGTERM]


def test_the_witnesses_end_with_a_killed_supervisor(bench):
    job = Job(bench)
    job.run.kill()
    for witness in job.witnesses:
        with contextlib.suppress(psutil.NoSuchProcess):
            wait_for(lambda witness=witness: witness.status() == psutil.STATUS_ZOMBIE)
    job.command.send_signal(LAST)
    assert job.run.communicate(timeout=DEADLINE_SECONDS)[0] == b""


def test_an_interrupt_of_the_group_ends_a_shells_loop(bench):
    loop = 'for n in 1 2; do "$0" sh -c "echo $n; exec sleep $((100 * (2 - n)))"; done'
    with subprocess.Popen(
        ["bash", "-c", loop, VGPU_RUN],
        env=bench.command_environment,
        stdout=subprocess.PIPE,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as shell:
        assert shell.stdout.readline() == b"1\n"
        os.killpg(shell.pid, signal.SIGINT)
        assert shell.stdout.read() == b""
