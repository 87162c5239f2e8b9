"""How this Python process was started, and whether it can be started again in the same way."""

from __future__ import annotations

import builtins
import contextlib
import multiprocessing
import os
import re
import sys
import threading
from pathlib import Path
from typing import Literal, NamedTuple

import vgpu
from vgpu.errors import VgpuError

_PF_FORKNOEXEC = 0x40
_FLAGS_FIELD = 6  # among the fields of /proc/PID/stat that follow the name
_USE_VGPU_RUN = "start it with vgpu-run instead"


class _Source(NamedTuple):
    """What Python was told to run."""

    kind: Literal["file", "module", "code", "stdin"]
    text: str = ""


def check_restart() -> None:
    """Raises VgpuError unless running this process's command line again would lead to the same call."""
    if refusal := _refusal():
        raise VgpuError(f"cannot enter a slice {refusal[0]}", refusal[1])


def first_environment() -> dict[str, str]:
    """Without the script's changes, which it will make again."""
    with contextlib.suppress(OSError):
        entries = os.fsdecode(Path("/proc/self/environ").read_bytes()).split("\0")[:-1]
        # setproctitle writes over them.
        if all(entry.find("=") > 0 for entry in entries):
            return dict(entry.split("=", 1) for entry in reversed(entries))
    return dict(os.environ)


def first_folder() -> str:
    """The working folder at the start. Python keeps no note of it, but has put it in some paths."""
    source, at_import = _source(), vgpu._folder_at_import
    main_file = getattr(sys.modules["__main__"], "__file__", None) or ""
    if source.kind == "file" and not os.path.isabs(source.text) and main_file.endswith(f"/{source.text}"):
        return main_file.removesuffix(source.text)
    is_on_path = source.kind == "module" and not (sys.flags.isolated or getattr(sys.flags, "safe_path", 0))
    if is_on_path and at_import not in sys.path:
        # It stands before PYTHONPATH's folders, and those before the standard library's zip file.
        listed = "" if sys.flags.ignore_environment else first_environment().get("PYTHONPATH", "")
        count = len({os.path.normpath(folder) for folder in listed.split(":")}) if listed else 0
        ends = [
            place for place, folder in enumerate(sys.path) if re.search(r"/python3\w+\.zip$", str(folder))
        ]
        if ends and ends[0] > count:
            return sys.path[ends[0] - count - 1]
    return at_import


def is_worker() -> bool:
    """Whether this process is a fork, or one that multiprocessing started."""
    fields = Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()
    is_fork = bool(int(fields[_FLAGS_FIELD]) & _PF_FORKNOEXEC)
    return is_fork or is_reimporting() or multiprocessing.parent_process() is not None


def is_reimporting() -> bool:
    """Whether multiprocessing is running the top of the parent's script again, in a new child."""
    return getattr(multiprocessing.current_process(), "_inheriting", False)


def _refusal() -> tuple[str, str] | None:
    """Where the call is, and what to do instead."""
    if hasattr(builtins, "__IPYTHON__") or hasattr(sys, "ps1"):
        return (
            "from a notebook or an interactive interpreter",
            "add a kernel with vgpu jupyter install --memory SIZE, or start Python with vgpu-run",
        )
    if is_worker():
        return "from a forked or multiprocessing child", "call vgpu.enter in the parent, before it starts any"
    if threading.current_thread() is not threading.main_thread():
        return "from a thread", "call vgpu.enter in the main thread, at the top of the script"
    if getattr(sys, "frozen", False) or not (sys.executable and sys.orig_argv):
        return "from a frozen or embedded Python", _USE_VGPU_RUN
    if "pytest" in sys.modules and "PYTEST_CURRENT_TEST" in os.environ:
        return "from a test, since all tests would start again", "start pytest with vgpu-run"
    if _has_driver_open():
        return (
            "after the GPU was opened",
            "call vgpu.enter before any use of the GPU, even a question such as torch.cuda.is_available",
        )
    if not os.access(folder := first_folder(), os.X_OK):
        return "because the folder in which the script started has gone", _USE_VGPU_RUN
    if (source := _source()).kind == "stdin":
        return "from a script that was read from stdin", f"save it in a file, or {_USE_VGPU_RUN}"
    if source.kind == "file" and not _can_be_read_again(os.path.join(folder, source.text)):
        return f"because {source.text} cannot be read again", f"save it in a file, or {_USE_VGPU_RUN}"
    return None


def _source() -> _Source:
    """From Python's own command line, since a script may have changed sys.argv."""
    words = iter(sys.orig_argv[1:])
    for word in words:
        if word == "--" or word == "-" or not word.startswith("-"):
            name = next(words, "-") if word == "--" else word
            return _Source("stdin") if name == "-" else _Source("file", name)
        if word == "--check-hash-based-pycs":
            next(words, None)
        elif letter := next((letter for letter in word if letter in "cmWX"), None):
            value = word.partition(letter)[2] or next(words, "")
            if letter in "cm":
                return _Source("code" if letter == "c" else "module", value)
    return _Source("stdin")


def _can_be_read_again(path: str) -> bool:
    """A folder or a zip file may hold the script, and `python <(...)` names a pipe."""
    return os.path.isfile(path) or os.path.isdir(path)


def _has_driver_open() -> bool:
    # A simulated machine has its dev/kfd in a folder of its own.
    return any(os.path.realpath(link).endswith("/dev/kfd") for link in Path("/proc/self/fd").iterdir())
