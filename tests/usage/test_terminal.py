"""`vgpu ps` and `vgpu top`, the second in tmux."""

import json
import re
import signal
import subprocess

import psutil
import pytest

from admin.jobs import STUBBORN, Job, end_reasons
from cli.commands import ALICE, BOB, assert_refused
from support import DEADLINE_SECONDS, need_program, wait_for
from support.client import GIB
from usage.scenes import full_scene, holder, make_slice, nasty_scene, snapshot_of
from vgpu.views.top import draw


class Terminal:
    """A shell in a tmux of its own."""

    def __init__(self, bench, **variables):
        self._tmux = [need_program("tmux"), "-u", "-f", "/dev/null", "-S", bench.folder / "tmux"]
        self._environment = {**bench.command_environment, "PS1": "ready> ", "LC_ALL": "C.UTF-8", **variables}
        for name in {"NO_COLOR", "TMUX", "COLUMNS", "LINES"} - variables.keys():
            self._environment.pop(name, None)
        self.tmux("new-session", "-d", "-x", "80", "-y", "24", "exec bash --norc --noprofile")

    def tmux(self, *words):
        return subprocess.check_output([*self._tmux, *words], env=self._environment, text=True)

    def type(self, *keys):
        self.tmux("send-keys", *keys)

    def screen(self, *options):
        return self.tmux("capture-pane", "-p", *options)

    def wait_for(self, pattern):
        return wait_for(lambda: re.search(pattern, self.screen(), re.DOTALL), repr(pattern)).string

    def modes(self):
        return self.tmux("display-message", "-p", "#{alternate_on} #{cursor_flag}").strip()

    def program(self):
        return psutil.Process(int(self.tmux("display-message", "-p", "#{pane_pid}"))).children()[0]


@pytest.fixture
def open_terminal(bench):
    terminals = []

    def start(bench=bench, **variables):
        terminals.append(Terminal(bench, **variables))
        return terminals[-1]

    yield start
    for terminal in terminals:
        terminal.tmux("kill-server")


def test_ps_shows_every_part_and_keeps_text_as_text(bench):
    nasty_scene(bench)
    done = bench.vgpu("ps")
    assert (done.returncode, done.stderr) == (0, "")
    gpus, slices, processes = (part.splitlines() for part in done.stdout.split("\n\n"))
    assert re.search(r"1 GiB +96 MiB +32 MiB", gpus[1])
    assert re.search(r"\[red]x\[\|] \\x1b\[2J.* 64 MiB +1 GiB +64 MiB +1 ", slices[1])
    assert ("(no slice)" in processes[1], r"<b>\x1b[2J\n" in processes[2]) == (True, True)
    assert done.stdout.replace("\n", "").isprintable()


def test_top_refuses_a_pipe_and_wrong_options(bench):
    assert_refused(bench.vgpu("top"), "needs a terminal", "vgpu ps", status=2)
    assert_refused(bench.vgpu("top", "--interval", "nan"), "0.1 to 3600", status=2)
    assert_refused(bench.vgpu("top", "--only", "7"), "no GPU 7", status=2)
    assert_refused(bench.vgpu("top", "--user", "no one"), "no user 'no one'", status=2)


def test_top_prints_what_its_filters_leave_as_json(make_bench):
    bench = make_bench("mi210:2")
    for gpu, name in enumerate(("left", "right")):
        make_slice(bench, name, gpu=gpu)
    whole, chosen = (json.loads(bench.vgpu(*words, "--json").stdout) for words in (["ps"], ["top", "-o1"]))
    assert chosen.keys() == whole.keys()
    assert [gpu["index"] for gpu in chosen["gpus"]] == [1]
    assert [(one["name"], one["id"]) for one in chosen["slices"]] == [("right", whole["slices"][1]["id"])]


@pytest.mark.parametrize("spec", ["mi300x", "mi210:8", "w7900"])
def test_a_frame_fits_80_columns(make_bench, spec):
    bench = make_bench(spec)
    nasty_scene(bench)
    make_slice(bench, "x" * 63, memory="10G")
    for height in (22, 60):
        assert max(line.cell_len for line in draw(snapshot_of(bench), 80, height).lines) <= 80


@pytest.mark.slow
def test_top_follows_the_machine_in_colour_and_gives_the_terminal_back(bench, open_terminal):
    client, route = holder(make_slice(bench, "train", memory="48G", cores=25), 24 * GIB)
    make_slice(bench, "serve", memory="8G", cores=50)
    terminal = open_terminal()
    terminal.type("vgpu top --interval 0.1; echo status $?", "Enter")
    screen = terminal.wait_for(r"A train .* 24 GiB +48 GiB.*q quit")
    assert re.search(r"mem \[A{6,7}-+\.+] 24 GiB / 192 GiB", screen)
    cu_map = "".join(re.findall(r"^  (?:CUs|   ) \[(.*)]", screen, re.MULTILINE))
    assert [cu_map.count(symbol) for symbol in "AB."] == [76, 152, 76]
    assert re.search(r"\x1b\[36mA+\x1b\[33mB+", terminal.screen("-e"))
    assert client.try_allocate(30 * GIB, route)
    terminal.wait_for(rf"REFUSED AT.*train +{client.pid} +0 +30 GiB")
    client.kill()
    terminal.wait_for(r"] 0 / 192 GiB")
    assert terminal.modes() == "1 0"
    terminal.type("q")
    assert "mem [" not in terminal.wait_for("status 0")
    assert terminal.modes() == "0 1"


@pytest.mark.slow
def test_top_without_colour_resizes_stops_and_dies_cleanly(make_bench, open_terminal):
    bench = make_bench(count=8)
    nasty_scene(bench)
    terminal = open_terminal(bench, NO_COLOR="1")
    terminal.type("vgpu top --interval 3600", "Enter")
    assert r"<b>\x1b[2J" in terminal.wait_for(r"GPU 0.*GPU 7.*\(no slice\).*q quit")
    assert not re.search(r"\x1b\[([0-9;]*;)?(3[0-8]|9[0-7])[m;]", terminal.screen("-e"))
    terminal.tmux("resize-window", "-x", "120", "-y", "50")
    terminal.wait_for(r"GPU 7 MI.*\(no slice\)")
    terminal.type("C-z")
    terminal.wait_for("Stopped")
    assert terminal.modes() == "0 1"
    terminal.type("fg; echo status $?", "Enter")
    terminal.wait_for("GPU 0")
    terminal.program().send_signal(signal.SIGTERM)
    terminal.wait_for("status 143")
    assert terminal.modes() == "0 1"


@pytest.mark.slow
def test_top_shows_no_figures_while_it_cannot_read_the_machine(bench, open_terminal):
    holder(make_slice(bench, "train"))
    terminal = open_terminal()
    terminal.type("vgpu top --interval 0.1", "Enter")
    terminal.wait_for("A train")
    usual = terminal.program().rlimit(psutil.RLIMIT_NOFILE)
    terminal.program().rlimit(psutil.RLIMIT_NOFILE, (3, usual[1]))
    assert "GiB" not in terminal.wait_for(r"open\s+files.*trying\s+again.*q quit")
    terminal.program().rlimit(psutil.RLIMIT_NOFILE, usual)
    assert "again" not in terminal.wait_for(r"A train +\S+ +0 +64 MiB")


@pytest.mark.slow
@pytest.mark.driver_only
def test_top_on_a_full_machine_sorts_filters_and_kills(make_bench, open_terminal):
    bench = make_bench(count=5)
    largest, *others = full_scene(bench)
    job = Job(bench, "--name stubborn --memory 1G", STUBBORN).started()
    terminal = open_terminal(bench)
    terminal.type(f"vgpu top --interval 3600 --user root {ALICE} {BOB}; echo status $?", "Enter")
    terminal.wait_for(rf"GPU 4.*SLICE.*PID.*{largest.pid}.*slices 1-\d+/31")
    terminal.type("o", "g", "Tab", "Down", "K")
    terminal.wait_for(f"SIGKILL to PID {largest.pid}")
    terminal.type("n")
    terminal.wait_for("cancelled")
    assert largest.process.poll() is None
    terminal.type("T")
    terminal.wait_for(f"SIGTERM to PID {largest.pid}")
    terminal.type("y")
    assert largest.process.wait(DEADLINE_SECONDS) == -signal.SIGTERM
    terminal.wait_for("sent SIGTERM")

    terminal.type("BTab", "\\", "stubb", "Enter", "Down")
    assert "train" not in terminal.wait_for(r"\[slices 1]")
    terminal.type("Ky")  # pasted text answers no question
    terminal.wait_for("end all processes of slice stubborn")
    assert job.process.poll() is None
    terminal.type("y")
    assert job.finish()[0] == 128 + signal.SIGKILL
    terminal.wait_for("stubborn: ended")
    terminal.type("q")
    terminal.wait_for("status 0")
    assert end_reasons(bench) == {"stubborn": "killed"}
    assert {client.process.poll() for client in others} == {None}


@pytest.mark.slow
def test_ps_fits_a_terminal(bench, open_terminal):
    nasty_scene(bench)
    terminal = open_terminal()
    terminal.type("clear; vgpu ps; echo status $?", "Enter")
    lines = terminal.wait_for("status 0").splitlines()
    assert lines.index("status 0") - ["MODEL" in line for line in lines].index(True) == 9
