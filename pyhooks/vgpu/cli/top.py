"""Watch the GPUs, slices, refusals and processes in the terminal.

Keys: q quits; up, down, j, k, Page Up, Page Down and Home scroll. NO_COLOR turns colour off.
"""

from __future__ import annotations

import argparse
import contextlib
import os
import re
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

from vgpu.cli.frame import UsageError, console
from vgpu.errors import VgpuError
from vgpu.host import open_host
from vgpu.usage.observer import Observer
from vgpu.usage.snapshot import Snapshot
from vgpu.views import top

EXAMPLES = """
  vgpu top
  vgpu top --interval 5
"""

_INTERVAL_RANGE_SECONDS = (0.1, 3600)
_KEY = re.compile(rb"\x1b[\[O][0-9;]*.|.", re.DOTALL)
_QUIT_KEYS = (b"q", b"Q", b"\x1b")
_LINE_KEYS = {b"j": 1, b"\x1b[B": 1, b"\x1bOB": 1, b"k": -1, b"\x1b[A": -1, b"\x1bOA": -1}
_PAGE_KEYS = {b" ": 1, b"\x1b[6~": 1, b"\x1b[5~": -1}
_HOME_KEYS = (b"g", b"\x1b[H", b"\x1bOH", b"\x1b[1~")
_ENDING_SIGNALS = (signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--interval", metavar="SECONDS", type=float, default=1.0, help="time between updates (default: 1)"
    )


def run(arguments: argparse.Namespace) -> int:
    shortest, longest = _INTERVAL_RANGE_SECONDS
    if not shortest <= arguments.interval <= longest:
        raise UsageError(f"--interval {arguments.interval:g} is out of range", f"use {shortest} to {longest}")
    host = open_host(arguments.simulate)
    host.require_gpus()
    if not (os.isatty(0) and os.isatty(1)) or console().is_dumb_terminal:
        raise UsageError("vgpu top needs a terminal", "use vgpu ps")
    view = _View(Observer(host), arguments.interval)
    with _signals() as signals:
        while True:
            with _whole_terminal():
                number = view.show_until_stopped(signals)
            if number != signal.SIGTSTP:
                return 128 + number if number else 0
            # The terminal is restored while we are stopped. After `fg`, the loop takes it again.
            os.kill(os.getpid(), signal.SIGSTOP)


class _View:
    def __init__(self, observer: Observer, interval_seconds: float) -> None:
        self._observer = observer
        self._interval_seconds = interval_seconds
        self._first_line = 0

    def show_until_stopped(self, signals: int) -> int:
        """Returns the signal that stopped it, or 0 if a key did."""
        while True:
            snapshot = self._take()
            deadline = time.monotonic() + self._interval_seconds
            while True:
                page_lines = self._paint(console(), snapshot)
                ready = select.select([0, signals], [], [], max(deadline - time.monotonic(), 0))[0]
                if signals in ready and (number := os.read(signals, 1)[0]) != signal.SIGWINCH:
                    return number
                if 0 in ready and not self._press(os.read(0, 1024), page_lines):
                    return 0
                if time.monotonic() >= deadline or not ready:
                    break

    def _take(self) -> Snapshot | str:
        """A snapshot, or why there is none."""
        try:
            return self._observer.take()
        except (VgpuError, OSError) as error:
            return str(error)

    def _press(self, typed: bytes, page_lines: int) -> bool:
        """Returns False for a key that quits, and when the terminal has closed."""
        for key in _KEY.findall(typed):
            if key in _QUIT_KEYS:
                return False
            self._first_line += _LINE_KEYS.get(key, 0) + page_lines * _PAGE_KEYS.get(key, 0)
            self._first_line = 0 if key in _HOME_KEYS else max(self._first_line, 0)
        return bool(typed)

    def _paint(self, terminal: Console, snapshot: Snapshot | str) -> int:
        width, page_lines = terminal.width, max(terminal.height - 2, 1)
        if isinstance(snapshot, str):
            title, lines = Text(" vgpu top".ljust(width), "reverse"), top.draw_failure(snapshot, width)
        else:
            title, lines = top.title(snapshot, width), top.draw(snapshot, width, page_lines)
        self._first_line = min(self._first_line, max(len(lines) - page_lines, 0))
        page = lines[self._first_line :][:page_lines]
        page += [Text()] * (page_lines - len(page))
        frame = [title, *page, top.footer(len(lines) > page_lines)]
        with terminal:
            terminal.control(Control.home())
            terminal.print(Screen(Text("\n", no_wrap=True, overflow="crop").join(frame)), end="")
        return page_lines


@contextlib.contextmanager
def _signals() -> Iterator[int]:
    """A descriptor from which to read the numbers of the signals that concern the screen."""
    reader, writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    numbers = (*_ENDING_SIGNALS, signal.SIGWINCH, signal.SIGTSTP)
    handlers = {number: signal.signal(number, lambda *_: None) for number in numbers}
    earlier = signal.set_wakeup_fd(writer)
    try:
        yield reader
    finally:
        signal.set_wakeup_fd(earlier)
        for number, handler in handlers.items():
            signal.signal(number, handler)
        os.close(reader)
        os.close(writer)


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
