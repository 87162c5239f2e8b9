"""What the tests share: the C client and its Python face, test machines, and compilers."""

from __future__ import annotations

import contextlib
import importlib.util
import os
import shutil
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn, TypeVar

import psutil
import pytest

CHECKOUT = Path(__file__).resolve().parents[2]
DEADLINE_SECONDS = 60.0

_T = TypeVar("_T")


def new_public_folder(parent: Path | None = None) -> Path:
    """One that every user can enter, unlike tmp_path. The caller removes it."""
    folder = Path(tempfile.mkdtemp(prefix="vgpu-test-", dir=parent))
    folder.chmod(0o755)
    return folder


def lacking(what: str) -> NoReturn:
    """Skips the test. In CI, which must install everything, fails it."""
    if os.environ.get("CI") == "true":
        pytest.fail(f"needs {what}", pytrace=False)
    pytest.skip(f"needs {what}")


def need_program(name: str) -> str:
    return shutil.which(name) or lacking(f"the program {name}")


def need_module(name: str) -> None:
    if importlib.util.find_spec(name) is None:
        lacking(f"the Python package {name}")


def need_root() -> None:
    if os.geteuid() != 0:
        lacking("root")


def need_prefix(name: str) -> Path:
    """A folder that .ci/fetch.py makes, such as `rocm-smi` or `glibc-2.17`."""
    prefix = (CHECKOUT / ".tools" / name).resolve()  # conda writes the real path into its programs
    return prefix if prefix.is_dir() else lacking(f"{name} (python .ci/fetch.py installs it)")


def wait_for(probe: Callable[[], _T], what: str = "the condition", seconds: float = DEADLINE_SECONDS) -> _T:
    """Polls until `probe` gives a true value, and returns that."""
    deadline = time.monotonic() + seconds
    while not (value := probe()):
        assert time.monotonic() < deadline, f"waited {seconds} s for {what}"
        time.sleep(0.005)
    return value


def kill_descendants(pid: int) -> None:
    for process in psutil.Process(pid).children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):  # some end with an earlier one
            process.kill()


def unshare(*options: str) -> list[str]:
    """The start of a command that runs in new namespaces, where it is root."""
    command = [need_program("unshare"), *options, *([] if os.geteuid() == 0 else ["--map-root-user"])]
    trial = subprocess.run([*command, "true"], capture_output=True, text=True)
    return command if trial.returncode == 0 else lacking(f"namespaces ({trial.stderr.strip()})")


def without_network() -> list[str]:
    """The start of a command that has only a loopback of its own. The command keeps the PID."""
    return [*unshare("--net"), "sh", "-c", '"$0" link set lo up && exec "$@"', need_program("ip")]
