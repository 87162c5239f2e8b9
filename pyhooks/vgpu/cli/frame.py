"""What every command line shares: parsing, one error handler, and output that keeps users' text as text."""

from __future__ import annotations

import argparse
import codecs
import contextlib
import io
import json
import os
import signal
import sys
from collections.abc import Callable, Sequence

from vgpu.base.options import named_as_flags
from vgpu.base.text import plain as plain
from vgpu.errors import VgpuError
from vgpu_shim.tuples import TYPE_CHECKING

if TYPE_CHECKING:
    from typing import Any, NoReturn, TextIO

    from rich.console import Console
    from rich.text import Text


# vgpu speaks English only, and argparse's search for translations would slow every start.
vars(argparse)["_"] = lambda text: text


class UsageError(VgpuError):
    """The command line itself is wrong."""


class Parser(argparse.ArgumentParser):
    """An argument parser that raises instead of exiting, so that each program picks its own status."""

    def __init__(
        self, prog: str, description: str | None = None, examples: str | None = None, **options: Any
    ) -> None:
        super().__init__(
            prog=prog,
            description=description,
            epilog=f"examples:\n{examples.strip(chr(10))}" if examples else None,
            formatter_class=_Formatter,
            # An abbreviation that works today would break when a flag is added.
            allow_abbrev=False,
            **options,
        )

    def error(self, message: str) -> NoReturn:
        raise UsageError(message, f"see {self.prog} --help")


class _Formatter(argparse.RawDescriptionHelpFormatter):
    """Finds the width without shutil, which argparse would import on every start."""

    def __init__(self, prog: str) -> None:
        try:
            columns = os.get_terminal_size().columns
        except OSError:
            columns = 100
        super().__init__(prog, max_help_position=30, width=min(max(columns, 60), 110) - 2)


def add_simulate_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--simulate",
        metavar="MODEL[:COUNT]",
        help="use a simulated machine, such as mi300x:2, or a recorded one (default: $VGPU_SIMULATE)",
    )


def add_json_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON")


def say(program: str, text: object) -> None:
    """One line on stderr. A closed stderr must not stop a supervisor."""
    with contextlib.suppress(OSError, ValueError):
        sys.stderr.write(f"{program}: {plain(text)}\n")
        sys.stderr.flush()


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2))


def print_version(program: str) -> int:
    from importlib import metadata

    try:
        print(program, metadata.version("vgpu"))
    except metadata.PackageNotFoundError:
        print(program, "(not installed, so its version is unknown)")
    return 0


def console() -> Console:
    """A rich console that reads no markup or emoji codes in strings. Style with `rich.text.Text`."""
    from rich.console import Console

    return Console(markup=False, emoji=False, highlight=False, width=None if sys.stdout.isatty() else 200)


def terminal_width() -> int | None:
    """None where the output is no terminal, so that nothing is cut."""
    return console().width if sys.stdout.isatty() else None


def print_lines(lines: Sequence[Text]) -> None:
    from rich.text import Text

    if sys.stdout.isatty():
        console().print(Text("\n").join(lines), soft_wrap=True)
    else:
        print("\n".join(line.plain for line in lines))


def guarded(program: str, action: Callable[[], int], failure_status: int, usage_status: int) -> int:
    """Run a command, turning expected failures into one line and a status. VGPU_DEBUG shows tracebacks."""
    _prepare_streams()
    try:
        try:
            with named_as_flags():
                return action()
        finally:
            # Also after --help, which leaves by SystemExit.
            if failure := _flush(sys.stdout):
                is_unread = isinstance(failure, BrokenPipeError)
                raise failure if is_unread else VgpuError(f"cannot write the output: {failure.strerror}")
    except BrokenPipeError:  # the reader has gone, as with `| head`
        return 128 + signal.SIGPIPE
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except (VgpuError, OSError, ImportError) as error:  # a late import fails when descriptors run out
        if os.environ.get("VGPU_DEBUG"):
            raise
        say(program, error)
        return usage_status if isinstance(error, UsageError) else failure_status
    finally:
        _flush(sys.stderr)


def _prepare_streams() -> None:
    """Make the standard streams usable, whether or not they are open and whatever their encoding."""
    codecs.register_error("vgpu", _spell_out)
    for name, mode, errors in (
        ("stdin", "r", "surrogateescape"),
        ("stdout", "w", "vgpu"),
        ("stderr", "w", "vgpu"),
    ):
        stream = getattr(sys, name)
        if stream is None:
            # It takes the closed number, so that no file of ours does. A command still inherits it closed.
            setattr(sys, name, open(os.devnull, mode, errors=errors))  # noqa: SIM115
        elif isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors=errors)


def _spell_out(error: UnicodeError) -> tuple[str | bytes, int]:
    """A character that the locale lacks becomes JSON's escape. An undecoded byte of a path stays itself."""
    assert isinstance(error, UnicodeEncodeError)
    character = error.object[error.start]
    is_byte = "\udc80" <= character <= "\udcff"
    return os.fsencode(character) if is_byte else json.dumps(character)[1:-1], error.start + 1


def _flush(stream: TextIO) -> OSError | None:
    """Drops what cannot be written, or the interpreter would try again at exit, complain and return 120."""
    try:
        stream.flush()
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        return error
    return None
