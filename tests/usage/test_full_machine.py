"""The views with five GPUs and 30 slices, and the processes that keep a slice booked."""

import functools
import os
import re
import signal

import psutil
import pytest

from admin.jobs import Job, listing
from cli.commands import ALICE, BOB, User, host_of
from daemon.running import running
from support import wait_for
from usage.scenes import full_scene, holder, make_slice
from vgpu.cli.top_keys import Keyboard
from vgpu.usage.observer import Observer
from vgpu.views import page, processes, tables, top
from vgpu.views.top_lists import PROCESSES, SLICES, Settings

pytestmark = pytest.mark.driver_only

DOWN, RIGHT, END, ESCAPE = "\x1b[B", "\x1b[C", "\x1b[F", "\x1b"


class Screen:
    """`vgpu top` on one snapshot, with no terminal."""

    def __init__(self, snapshot, **options):
        self.snapshot, self.settings = snapshot, Settings(**options)
        self._keyboard = Keyboard(self.settings, killer=None)
        self.press()

    def press(self, *keys):
        draw = functools.partial(top.draw, self.snapshot, 80, 22, self.settings)
        if keys:
            assert self._keyboard.press("".join(keys).encode(), draw)
        self.frame = draw()
        return "\n".join(line.plain for line in self.frame.lines)

    def names(self):
        return [slice_.name for slice_ in self.frame.panes[SLICES].items.values()]


def test_a_full_machine_in_top_in_ps_and_on_the_page(make_bench):
    bench = make_bench(count=5)
    clients = full_scene(bench)
    snapshot = Observer(host_of(bench), with_holders=True).take().with_full_names()
    for width, height in ((80, 22), (80, 5), (100, 35), (200, 70)):
        lines = top.draw(snapshot, width, height).lines
        assert (len(lines) <= height, max(line.cell_len for line in lines) <= width) == (True, True)
    kept = tuple(sorted(snapshot.slices, key=lambda one: not one.processes))[:14]
    row_counts = top.draw(snapshot._replace(slices=kept), 80, 22).row_counts
    assert (row_counts[SLICES], row_counts[PROCESSES]) == (14, 3)
    screen = Screen(snapshot)
    for shown in (*(f"GPU {index}" for index in range(5)), "IDLE", "AGE", "PRIO", "ENDS", "LOCK", "COMMAND"):
        assert shown in screen.press()
    assert all(str(client.pid) in screen.press() for client in clients)
    assert ("job-29" in screen.press(), "job-29" in screen.press(END)) == (False, True)
    assert re.search(rf"{ALICE} +15 +120 GiB +0 +0 +240", screen.press("\t", "\t"))

    # The selection stays with its slice.
    screen = Screen(snapshot)
    screen.press(DOWN, "o", "g")
    assert screen.names()[:3] == ["root/train", "job-10", "job-20"]
    assert screen.frame.panes[SLICES].items[screen.settings.selected].name == f"{ALICE}/train"
    for keys, first in (("/", "job-29"), ("ot", "root/train"), ("oT", "job-29"), ("or", f"{BOB}/train")):
        screen.press(*keys)
        assert screen.names()[0] == first
    screen.press("\\", f"TRAIN {BOB}", "\n")
    assert screen.names() == [f"{BOB}/train"]
    screen.press(ESCAPE, "\\", "gpu4", "\n")
    assert screen.names() == [f"job-{number:02}" for number in range(4, 30, 5)]
    assert Screen(snapshot, pids=[clients[1].pid]).names() == ["job-10"]
    assert Screen(snapshot, users=[f"uid {BOB}"], gpu_indexes=[4]).names() == ["job-04", "job-14", "job-24"]

    text = bench.vgpu("ps").stdout
    assert re.search(rf"^{ALICE}/train .* - +8h +yes ", text, re.MULTILINE)
    assert re.search(rf"^{BOB}/train .* high +2h\* +- ", text, re.MULTILINE)
    assert re.search(r"^root +3 +24 GiB +6 GiB +0 +48$", text, re.MULTILINE)

    document = page.render(snapshot, {}, "node")
    assert document.index('id="slices"') < document.index('class="cards"')
    colours = dict(re.findall(r"\.(c\d+) { --colour: (#\w+)", document))
    assert len({colours[name] for name in re.findall(r'key mark (c\d+)"', document)}) == 30
    for shown in (f"{ALICE}/train", "locked", "2h if idle"):
        assert shown in document


def test_ps_names_a_leftover_daemon_and_shows_its_command_line_as_text(bench):
    script = r"""setsid sh -c 'sleep 100; :' "$(printf 'helper\033[2J')" <&- >&- 2>&- & echo $!"""
    job = Job(bench, "--name job", script).started()
    bench.cleanup.callback(os.killpg, job.pid, signal.SIGKILL)
    assert job.finish()[0] == 0
    (child,) = wait_for(psutil.Process(job.pid).children)
    text = bench.vgpu("ps").stdout
    assert re.search(
        rf"^ *{job.pid} +root +sh +job .* sh -c sleep 100; : helper\\x1b\[2J$", text, re.MULTILINE
    )
    (shown,) = listing(bench, "ps")["slices"]
    assert {(one["pid"], one["role"]) for one in shown["holders"]} == {
        (job.pid, "member"),
        (child.pid, "member"),
    }
    assert "processes that you cannot see (root on the host can): job" in User(bench, ALICE).vgpu("ps").stdout


def test_many_workers_do_not_hide_the_one_daemon(bench):
    script = "for n in 1 2 3 4 5 6 7 8; do sleep 100 & done; tail -f /dev/null & echo $!; wait"
    job = Job(bench, "--name job", script).started()
    wait_for(lambda: {one.name() for one in psutil.Process(job.pid).parent().children()} == {"sleep", "tail"})
    snapshot = Observer(host_of(bench), with_holders=True).take()
    rows, notes = processes.shorten(processes.all_rows(snapshot))
    text = "\n".join(line.plain for line in tables.process_table(snapshot, rows, 80))
    assert ("tail -f /dev/null" in text, "(supervisor)" in text) == (True, True)
    assert notes == ["job: 6 more processes hold it: 6 sleep (vgpu ps --all)"]
    screen = Screen(snapshot, focus=PROCESSES, filter="tail")
    assert ("tail -f" in screen.press(), "tail -f" in screen.press(RIGHT)) == (True, False)


def test_vgpud_shows_no_command_line(bench):
    secret = ["bash", "-c", 'exec -a "serve --api-key=s3cret" "$0"']
    holder(make_slice(bench, "web"), launcher=secret)
    holder(bench, launcher=secret)
    assert bench.vgpu("ps").stdout.count("s3cret") == 2
    with running(bench) as vgpud:
        for path in ("/", "/metrics", "/api/v1/snapshot", "/api/v1/slices"):
            answer = vgpud.text(path)
            assert ("web" in answer, "s3cret" in answer) == (True, False)
