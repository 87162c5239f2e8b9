"""Job control, in a real interactive bash on a real pseudo-terminal."""

import os
import re
import select
import signal
import subprocess
import sys
import time

import psutil
import pytest

from cli.commands import VGPU_RUN, booked
from support import DEADLINE_SECONDS, kill_descendants, need_program, wait_for

pytestmark = pytest.mark.driver_only

CTRL_C, CTRL_Z = "\x03", "\x1a"


class Terminal:
    def __init__(self, bench, *command):
        self.master, slave = os.openpty()
        environment = {**bench.command_environment, "PS1": "ready> ", "TERM": "dumb", "HISTFILE": ""}

        def defaults():
            for number in (signal.SIGINT, signal.SIGHUP, signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU):
                signal.signal(number, signal.SIG_DFL)

        self.process = subprocess.Popen(
            [need_program("setsid"), "--ctty", *command],
            stdin=slave, stdout=slave, stderr=slave, env=environment, cwd=bench.folder, preexec_fn=defaults,
        )  # fmt: skip
        os.close(slave)
        self.unread = ""

    def type(self, keys):
        os.write(self.master, keys.encode())

    def expect(self, pattern):
        """Returns what came before the match."""
        deadline = time.monotonic() + DEADLINE_SECONDS
        while not (match := re.search(pattern, self.unread)):
            left = max(0, deadline - time.monotonic())
            assert select.select([self.master], [], [], left)[0], f"no {pattern!r} in {self.unread!r}"
            self.unread += os.read(self.master, 4096).decode()
        before, self.unread = self.unread[: match.start()], self.unread[match.end() :]
        return before

    def hang_up(self):
        os.close(self.master)
        self.master = -1

    def close(self):
        if self.process.poll() is None:
            kill_descendants(self.process.pid)
            self.process.kill()
            self.process.wait()
        if self.master >= 0:
            os.close(self.master)


@pytest.fixture
def shell(bench):
    terminal = Terminal(bench, need_program("bash"), "--norc", "-i")
    terminal.expect("ready> ")
    yield terminal
    terminal.close()


def test_ctrl_z_stops_the_job_and_fg_resumes_it(shell):
    shell.type("""vgpu-run -- sh -c 'echo up$((1+1)); read word; echo "got $word"; exit 5'\n""")
    shell.expect("up2")
    for _ in range(2):
        shell.type(CTRL_Z)
        shell.expect(r"Stopped[\s\S]*ready> ")
        job = psutil.Process(shell.process.pid).children(recursive=True)
        job = [process for process in job if process.name() != "signal-witness"]
        assert [process.status() for process in job] == [psutil.STATUS_STOPPED] * 2
        shell.type("fg\n")
        wait_for(lambda job=job: all(process.status() == psutil.STATUS_SLEEPING for process in job))
    shell.type("hello\n")
    shell.expect(r"got hello[\s\S]*ready> ")
    shell.type("echo status=$?\n")
    shell.expect("status=5")


def test_a_command_that_ignores_ctrl_z_keeps_the_terminal(shell):
    shell.type("""vgpu-run -- sh -c 'trap "" TSTP; echo up$((1+1)); read word; echo "got $word"'\n""")
    shell.expect("up2")
    shell.type(CTRL_Z)
    shell.expect(r"\^Z")
    shell.type("hello\n")
    assert "Stopped" not in shell.expect(r"got hello[\s\S]*ready> ")


def test_ctrl_c_arrives_once(shell, bench):
    # A forwarded copy would be sent before the SIGUSR1, which takes the same way.
    (bench.folder / "count.py").write_text("""
import os, signal
waited = {signal.SIGINT, signal.SIGUSR1}
signal.pthread_sigmask(signal.SIG_BLOCK, waited)
os.kill(os.getppid(), signal.SIGSTOP)
print("listening", flush=True)
first = signal.sigwait(waited)
os.kill(os.getppid(), signal.SIGUSR1)
os.kill(os.getppid(), signal.SIGCONT)
print("saw", first.name, signal.sigwait(waited).name)
""")
    shell.type(f"""sh -c 'trap : INT; vgpu-run {sys.executable} count.py; :'\n""")
    shell.expect("listening")
    shell.type(CTRL_C)
    shell.expect(r"saw SIGINT ")
    assert shell.expect(r"\r") == "SIGUSR1"


def test_ctrl_c_ends_a_loop_and_frees_the_slice(shell, bench):
    shell.type("""bash -c 'for n in 1 2; do vgpu-run sh -c "echo up$n; exec sleep 100"; done'\n""")
    shell.expect("up1")
    shell.type(CTRL_C)
    assert "up2" not in shell.expect("ready> |(?<=up2)")
    shell.type("echo status=$?\n")
    shell.expect("status=130")
    assert booked(bench) == []


def test_the_rest_of_a_pipeline_keeps_the_terminal(shell):
    reader = """{ read first; echo "saw$first"; read key </dev/tty; echo "key=$key"; touch done; }"""
    shell.type(f"vgpu-run sh -c 'echo 1; until test -e done; do sleep 0.02; done' | {reader}\n")
    shell.expect("saw1")
    shell.type("q\n")
    assert "Stopped" not in shell.expect(r"key=q[\s\S]*ready> ")


def test_a_background_read_stops_the_job(shell):
    shell.type("set -b; vgpu-run head -n 1 &\n")
    shell.expect("Stopped")
    shell.type("fg; echo status=$?\n")
    job = psutil.Process(shell.process.pid).children(recursive=True)
    wait_for(lambda: all(process.status() == psutil.STATUS_SLEEPING for process in job))
    shell.type("line\n")
    shell.expect("status=0")


def test_an_interactive_shell_runs_inside(shell):
    shell.type("PS1='inner''> ' vgpu-run bash --norc -i\n")
    shell.expect("inner> ")
    shell.type("sh -c 'echo up$((1+1)); exec sleep 100'\n")
    shell.expect("up2")
    shell.type(CTRL_C)
    shell.expect("inner> ")
    shell.type("exit 4\n")
    shell.expect("ready> ")
    shell.type("echo status=$?\n")
    shell.expect("status=4")


def test_as_session_leader_it_passes_on_a_hang_up(bench):
    terminal = Terminal(bench, VGPU_RUN, "sh", "-c", "echo up; exec sleep 100")
    try:
        terminal.expect("up")
        terminal.hang_up()
        assert terminal.process.wait(DEADLINE_SECONDS) == 128 + signal.SIGHUP
    finally:
        terminal.close()
