"""The keys of `vgpu top`. They are nvitop's where it has one; views/top.py has the help that lists them."""

from __future__ import annotations

import codecs
import re
import signal
import sys
from collections.abc import Callable

from vgpu.cli.top_kill import Killer, Plan
from vgpu.errors import VgpuError
from vgpu.views.top import Frame
from vgpu.views.top_lists import ORDERS, Settings

_KEY = re.compile(r"\x1b[\[O][0-9;]*.|\x1b[hjkl]|.", re.DOTALL)
_ESCAPE = "\x1b"
_LINE_KEYS = {
    **dict.fromkeys(("j", "\x1bj", "\x1b[B", "\x1bOB"), 1),
    **dict.fromkeys(("k", "\x1bk", "\x1b[A", "\x1bOA"), -1),
    **dict.fromkeys(("g", "\x1b[H", "\x1bOH", "\x1b[1~"), -sys.maxsize),
    **dict.fromkeys(("G", "\x1b[F", "\x1bOF", "\x1b[4~"), sys.maxsize),
}
_SIDEWAYS_KEYS = {
    **dict.fromkeys(("\x1bl", "\x1b[C", "\x1bOC"), 10),
    **dict.fromkeys(("\x1bh", "\x1b[D", "\x1bOD"), -10),
    **dict.fromkeys(("^", "\x01"), -sys.maxsize),
}
_PAGE_KEYS = {" ": 1, "]": 1, "\x1b[6~": 1, "[": -1, "\x1b[5~": -1}
_LIST_KEYS = {"\t": 1, "\x1b[Z": -1}
_ORDER_KEYS = {".": 1, ",": -1}
_FILTER_KEYS = ("\\", "\x1bOS", "\x1b[14~")
_REFRESH_KEYS = ("r", "\x12", "\x1b[15~")
_SIGNAL_KEYS = {"T": signal.SIGTERM, "K": signal.SIGKILL, "I": signal.SIGINT}
_LONGEST_FILTER = 60


class Keyboard:
    def __init__(self, settings: Settings, killer: Killer) -> None:
        self.shows_help = False
        self.message = ""
        """Shown until the next key."""
        self._settings = settings
        self._killer = killer
        self._decoder = codecs.getincrementaldecoder("utf-8")("ignore")
        self._plan: Plan | None = None
        self._edits_filter = self._awaits_order = self._wants_refresh = False

    @property
    def prompt(self) -> str:
        if self._plan:
            return f"y/n: {self._plan.question}"
        if self._edits_filter:
            return f"filter (Enter keeps it, Esc clears it): {self._settings.filter}_"
        if self._awaits_order:
            return " ".join(f"{key}:{order}" for key, order in ORDERS.items())
        return self.message

    def take_refresh(self) -> bool:
        is_wanted, self._wants_refresh = self._wants_refresh, False
        return is_wanted

    def press(self, typed: bytes, draw: Callable[[], Frame]) -> bool:
        """Returns False for a key that quits, and when the terminal has closed.

        Several keys may arrive at once, so one that needs the lists draws them as the last key left them.
        """
        for key in _KEY.findall(self._decoder.decode(typed)):
            self.message = ""
            if self._plan:
                plan, self._plan = self._plan, None
                self.message = self._killer.start(plan) if key in ("y", "Y") else "cancelled"
            elif self.shows_help:
                self.shows_help = False
            elif self._edits_filter:
                self._edit_filter(key)
            elif self._awaits_order:
                self._awaits_order = False
                if order := ORDERS.get(key.lower()):
                    self._sort(order, is_reversed=key.isupper())
            elif key in _SIGNAL_KEYS:
                self._ask(_SIGNAL_KEYS[key], draw())
                break  # what came with this key, as in pasted text, is no answer to a question not yet shown
            elif not self._command(key, draw):
                return False
        return bool(typed)

    def _command(self, key: str, draw: Callable[[], Frame]) -> bool:
        settings = self._settings
        if key in ("q", "Q") or (key == _ESCAPE and settings.selected is None and not settings.filter):
            return False
        if key == _ESCAPE:
            settings.filter = settings.filter if settings.selected is not None else ""
            settings.selected = None
        elif key in _LINE_KEYS:
            self._move(_LINE_KEYS[key], draw())
        elif key in _PAGE_KEYS:
            frame = draw()
            self._move(_PAGE_KEYS[key] * frame.row_counts.get(settings.focus, 0), frame)
        elif key in _SIDEWAYS_KEYS:
            settings.command_offset = max(settings.command_offset + _SIDEWAYS_KEYS[key], 0)
        elif key in _LIST_KEYS:
            self._change_list(_LIST_KEYS[key], draw())
        elif key in _ORDER_KEYS:
            orders = [None, *ORDERS.values()]
            self._sort(orders[(orders.index(settings.order) + _ORDER_KEYS[key]) % len(orders)], False)
        elif key == "/":
            self._sort(settings.order, not settings.is_reversed)
        self.shows_help = key in ("h", "?")
        self._awaits_order = key == "o"
        self._edits_filter = key in _FILTER_KEYS
        self._wants_refresh |= key in _REFRESH_KEYS
        return True

    def _sort(self, order: str | None, is_reversed: bool) -> None:
        self._settings.order, self._settings.is_reversed = order, is_reversed
        self._settings.first_rows.clear()

    def _move(self, step: int, frame: Frame) -> None:
        """A list with nothing to select scrolls."""
        settings = self._settings
        if (pane := frame.panes.get(settings.focus)) is None:
            return
        keys, place = list(pane.items or ()), settings.first_rows[settings.focus]
        if keys:
            place = keys.index(settings.selected) if settings.selected in keys else place - (step > 0)
        place = max(min(place + step, len(pane.rows) - 1), 0)
        if keys:
            settings.selected = keys[place]
        else:
            settings.first_rows[settings.focus] = place

    def _change_list(self, step: int, frame: Frame) -> None:
        settings = self._settings
        # The GPUs have no heading and nothing to select, so they are skipped while all are shown.
        names = [
            name
            for name, pane in frame.panes.items()
            if pane.heading or name == settings.focus or frame.row_counts[name] < len(pane.rows)
        ]
        if settings.focus in names:
            settings.focus = names[(names.index(settings.focus) + step) % len(names)]
            settings.selected = None

    def _edit_filter(self, key: str) -> None:
        settings = self._settings
        self._edits_filter = key not in ("\n", "\r", _ESCAPE)
        if key in (_ESCAPE, "\x15"):
            settings.filter = ""
        elif key in ("\x7f", "\b"):
            settings.filter = settings.filter[:-1]
        elif key.isprintable():
            settings.filter = (settings.filter + key)[:_LONGEST_FILTER]

    def _ask(self, number: signal.Signals, frame: Frame) -> None:
        pane = frame.panes.get(self._settings.focus)
        item = pane.items.get(self._settings.selected) if pane and pane.items else None
        if item is None:
            self.message = "first select a slice or a process, with Up and Down"
            return
        try:
            self._plan = self._killer.plan(item, number)
        except VgpuError as error:
            self.message = str(error)
