"""Watch the GPUs, slices, refusals and processes in the terminal.

Arrows select, Tab goes to the next list, comma and full stop sort, a backslash filters, and T and K end a
slice or a process after asking. h lists all keys, and q quits. NO_COLOR turns colour off.
"""

from __future__ import annotations

import argparse
import contextlib
import functools
import os
import select
import signal
import sys
import termios
import time
import tty
from collections.abc import Iterator

from rich.console import Console
from rich.control import Control
from rich.screen import Screen
from rich.text import Text

from vgpu.base.signals import signal_descriptor
from vgpu.base.users import find_uid, owner_name
from vgpu.cli.frame import UsageError, console, print_json
from vgpu.cli.top_keys import Keyboard
from vgpu.cli.top_kill import Killer
from vgpu.errors import VgpuError
from vgpu.host import open_host
from vgpu.usage.observer import Observer
from vgpu.usage.snapshot import Snapshot
from vgpu.views import top
from vgpu.views.top_lists import Settings, choose, chosen_gpus

EXAMPLES = """
  vgpu top
  vgpu top --user alice bob --only 0 1
  vgpu top --interval 5
"""

_INTERVAL_RANGE_SECONDS = (0.1, 3600)
_ENDING_SIGNALS = (signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--interval", metavar="SECONDS", type=float, default=1.0, help="time between updates (default: 1)"
    )
    add = parser.add_argument
    add("-u", "--user", nargs="*", help="list only these users' slices and processes (no name: your own)")
    add("-o", "--only", nargs="+", type=int, default=[], metavar="INDEX", help="show only these GPUs")
    add("-p", "--pid", nargs="+", type=int, default=[], help="list only these processes and their slices")
    add("--json", action="store_true", help="print those as vgpu ps --json does, once")


def run(arguments: argparse.Namespace) -> int:
    shortest, longest = _INTERVAL_RANGE_SECONDS
    if not shortest <= arguments.interval <= longest:
        raise UsageError(f"--interval {arguments.interval:g} is out of range", f"use {shortest} to {longest}")
    host = open_host(arguments.simulate)
    host.require_gpus()
    settings = _settings(arguments, [gpu.index for gpu in host.gpus()])
    if arguments.json:
        shown, _ = choose(Observer(host, with_holders=True).take(), settings)
        print_json(shown._replace(gpus=chosen_gpus(shown, settings)).to_json())
        return 0
    if not (os.isatty(0) and os.isatty(1)) or console().is_dumb_terminal:
        raise UsageError("vgpu top needs a terminal", "add --json, or use vgpu ps")
    with (
        contextlib.closing(Killer(arguments.simulate)) as killer,
        signal_descriptor(*_ENDING_SIGNALS, signal.SIGWINCH, signal.SIGTSTP) as signals,
    ):
        view = _View(Observer(host, with_holders=True), arguments.interval, settings, killer)
        while True:
            with _whole_terminal():
                number = view.show_until_stopped(signals)
            if number != signal.SIGTSTP:
                return 128 + number if number else 0
            # The terminal is restored while we are stopped. After `fg`, the loop takes it again.
            os.kill(os.getpid(), signal.SIGSTOP)


def _settings(arguments: argparse.Namespace, indexes: list[int]) -> Settings:
    if unknown := [index for index in arguments.only if index not in indexes]:
        raise UsageError(f"there is no GPU {unknown[0]}", "vgpu devices lists them")
    users = []
    for user in [str(os.geteuid())] if arguments.user == [] else arguments.user or ():
        if (uid := find_uid(user)) is None:
            raise UsageError(f"there is no user {user[:80]!r}", "give a user name or a numeric uid")
        users.append(owner_name(uid))
    return Settings(users=users, gpu_indexes=arguments.only, pids=arguments.pid)


class _View:
    def __init__(
        self, observer: Observer, interval_seconds: float, settings: Settings, killer: Killer
    ) -> None:
        self._observer = observer
        self._interval_seconds = interval_seconds
        self._killer = killer
        self._settings = settings
        self._keyboard = Keyboard(self._settings, killer)

    def show_until_stopped(self, signals: int) -> int:
        """Returns the signal that stopped it, or 0 if a key did."""
        watched = [0, signals, self._killer.finished]
        while True:
            snapshot = self._take()
            draw = functools.partial(self._draw, console(), snapshot)
            deadline = time.monotonic() + self._interval_seconds
            while True:
                self._paint(console(), snapshot)
                ready = select.select(watched, [], [], max(deadline - time.monotonic(), 0))[0]
                if signals in ready and (number := os.read(signals, 1)[0]) != signal.SIGWINCH:
                    return number
                if 0 in ready and not self._keyboard.press(os.read(0, 1024), draw):
                    return 0
                if self._killer.finished in ready:
                    self._keyboard.message = self._killer.take_result()
                    break
                if self._keyboard.take_refresh():
                    break
                if time.monotonic() >= deadline or not ready:
                    break

    def _take(self) -> Snapshot | str:
        """A snapshot, or why there is none."""
        try:
            return self._observer.take().with_full_names()
        except (VgpuError, OSError) as error:
            return str(error)

    def _draw(self, terminal: Console, snapshot: Snapshot | str) -> top.Frame:
        if isinstance(snapshot, str):
            return top.draw_failure(snapshot, terminal.width)
        return top.draw(snapshot, terminal.width, _page_lines(terminal), self._settings)

    def _paint(self, terminal: Console, snapshot: Snapshot | str) -> None:
        frame, width, page_lines = self._draw(terminal, snapshot), terminal.width, _page_lines(terminal)
        if isinstance(snapshot, str):
            title = Text(" vgpu top".ljust(width), "reverse")
        else:
            title = top.title(snapshot, width, self._settings)
        page = (top.draw_help() if self._keyboard.shows_help else frame.lines)[:page_lines]
        page += [Text()] * (page_lines - len(page))
        footer = top.footer(frame, self._settings, width, self._keyboard.prompt)
        with terminal:
            terminal.control(Control.home())
            lines = Text("\n", no_wrap=True, overflow="crop").join([title, *page, footer])
            terminal.print(Screen(lines), end="")


def _page_lines(terminal: Console) -> int:
    """Those between the title and the footer."""
    return max(terminal.height - 2, 1)


@contextlib.contextmanager
def _whole_terminal() -> Iterator[None]:
    modes = termios.tcgetattr(sys.stdin)
    tty.setcbreak(sys.stdin)
    try:
        with console().screen(hide_cursor=True):
            yield
    finally:
        with contextlib.suppress(termios.error):  # the terminal has closed
            termios.tcsetattr(sys.stdin, termios.TCSAFLUSH, modes)
