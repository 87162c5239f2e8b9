"""Follows a guide as its reader would, in one shell, and compares what is printed with what the guide shows.

A `console` block has commands, each followed by its output. A block whose first line is `# PATH` is a file to
save. In shown output, `...` stands for any text, or alone for any lines, and a table may leave out columns.
A number with a fraction may be 2 % off, since the runtime's own memory differs between ROCm releases.
"""

import contextlib
import math
import re
import shlex
import subprocess
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from docs.pages import blocks_of
from support import DEADLINE_SECONDS, kill_descendants, wait_for

STAND_INS = ("train.py", "batch.py", "evaluate.py", "serve.py", "send_requests.py")
CHANGES_THE_MACHINE = r"\bvgpu setup\b(?!.* --dry-run)"
PROMPT = re.compile(r"(?:(?P<user>[a-z]*)\$|#) (?P<command>.*)")
# These change nothing, so they are run again until what happens in the background shows in them.
_LISTINGS = re.compile(r"(cat|vgpu (ps|queue|devices|report))\b")
_CELL = re.compile(r"\S+(?: \S+)*")
_FRACTION = re.compile(r"\d+\.\d+")
_DONE = "\0"


class Step(NamedTuple):
    command: str
    user: str | None
    """From a prompt such as `alice$`."""
    shown: list[str]


def steps_of(text):
    for block in blocks_of(text):
        lines = block.content.splitlines()
        if block.info == "console":
            starts = [at for at, line in enumerate(lines) if PROMPT.fullmatch(line)]
            for start, end in zip(starts, [*starts[1:], None], strict=True):
                prompt = PROMPT.fullmatch(lines[start])
                yield Step(prompt["command"], prompt["user"] or None, lines[start + 1 : end])
        elif path := re.fullmatch(r"# (\S+)", lines[0]):
            yield Step(f"printf %s {shlex.quote(block.content)} > {path[1]}", None, [])
        else:
            raise AssertionError(f"the test cannot follow this block:\n{block.content}")


def put_stand_ins(folder):
    for name in STAND_INS:
        (folder / name).write_text(Path(__file__).with_name("stand_in.py").read_text())


def is_shown(shown, printed):
    """Tables are compared by their cells. Other lines may come in any order, as from several programs."""
    shown_tables, shown_lines = _split(shown)
    tables, lines = _split(printed)
    if "..." in shown_lines:
        shown_lines = [line for line in shown_lines if line != "..."]
        shown_lines += ["..."] * (len(lines) - len(shown_lines))
    return _pair_off(shown_lines, lines, _is_same_text) and all(
        any(_is_same_table(one, table) for table in tables) for one in shown_tables
    )


def _split(lines):
    """Into tables and other lines. A table runs from a heading in capitals to an empty line."""
    tables, others, columns = [], [], None
    for line in lines:
        cells = list(_CELL.finditer(line))
        if len(cells) > 1 and columns is None and line.isupper():
            columns = cells
            tables.append([])
        elif len(cells) > 1 and columns:
            tables[-1].append({column[0]: _cell_under(column, cells) for column in columns})
        else:
            columns = None
            others += [line] * bool(cells)
    return tables, others


def _cell_under(column, cells):
    return next(
        (cell[0] for cell in cells if cell.start() < column.end() and column.start() < cell.end()), ""
    )


def _is_same_table(shown, printed):
    def is_same_row(shown_row, row):
        return all(name in row and _is_same_text(cell, row[name]) for name, cell in shown_row.items())

    return _pair_off(shown, printed, is_same_row)


def _is_same_text(shown, printed):
    pattern = ".*".join(
        r"([\d.]+)".join(map(re.escape, _FRACTION.split(part))) for part in shown.split("...")
    )
    match = re.fullmatch(pattern, printed)
    return match is not None and all(
        math.isclose(float(one), float(other), rel_tol=0.02)
        for one, other in zip(_FRACTION.findall(shown), match.groups(), strict=True)
    )


def _pair_off(shown, printed, is_same):
    left = list(printed)
    for one in shown:
        if (match := next((other for other in left if is_same(one, other)), None)) is None:
            return False
        left.remove(match)
    return not left


class Reader:
    """A shell, started by `launcher`. `as_user(name, command)` words a command for another user's prompt."""

    def __init__(self, environment, folder, launcher=(), as_user=None):
        self._as_user, self._is_on_this_machine = as_user, not launcher
        self._terminal = tempfile.TemporaryFile("a+")  # noqa: SIM115
        self._seen = 0
        self._shell = subprocess.Popen(
            [*launcher, "bash", "--norc"],
            env=environment,
            cwd=folder,
            stdin=subprocess.PIPE,
            stdout=self._terminal,
            stderr=self._terminal,
            text=True,
            start_new_session=True,
        )

    def close(self):
        with contextlib.closing(self._terminal), self._shell:
            kill_descendants(self._shell.pid)
            self._shell.kill()

    def follow(self, text):
        """Yields each command once its output is as shown."""
        for step in steps_of(text):
            deadline = time.monotonic() + DEADLINE_SECONDS
            self._type(step)
            while not is_shown(step.shown, (printed := self._unseen()).replace(_DONE, "").splitlines()):
                assert time.monotonic() < deadline, f"$ {step.command}\n{printed}\nis not as the guide shows"
                time.sleep(0.5)
                if _LISTINGS.match(step.command):
                    self._seen += len(printed)
                    self._type(step)
            self._seen += len(printed)
            yield step.command

    def _type(self, step):
        command = step.command.removesuffix(" &")
        assert not (self._is_on_this_machine and re.search(CHANGES_THE_MACHINE, command))
        line = self._as_user(step.user, command) if step.user else command
        end = "&" if command != step.command else ";"
        self._shell.stdin.write(f"{{ {line}\n}} </dev/null {end} printf '\\0'\n")
        self._shell.stdin.flush()
        wait_for(lambda: _DONE in self._unseen(), f"{step.command} to return")

    def _unseen(self):
        return Path(f"/proc/self/fd/{self._terminal.fileno()}").read_text()[self._seen :]
