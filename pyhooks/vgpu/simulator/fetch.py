"""Installs conda-forge's build of the ROCm runtime into the user's cache. It needs neither root nor conda."""

from __future__ import annotations

import importlib.util
import os
import re
import subprocess
import sys
from collections.abc import Callable, Mapping
from pathlib import Path

from vgpu.simulator.errors import NoRuntimeError, SimulatorError
from vgpu.simulator.layout import published
from vgpu.simulator.runtime import FETCHED_VERSION, Runtime, fetched_prefix, runtime_at

DEFAULT_CHANNEL = "conda-forge"
PACKAGE = f"hip-runtime-amd=={'.'.join(map(str, FETCHED_VERSION))}"

Progress = Callable[[int, int], None]
"""Takes the bytes fetched so far, and their total."""


def fetch_runtime(
    environ: Mapping[str, str] = os.environ,
    channel: str = DEFAULT_CHANNEL,
    progress: Progress = lambda done_bytes, total_bytes: None,
) -> Runtime:
    """Does nothing if it is there. An interrupted fetch leaves no prefix that could be taken for whole."""
    prefix = fetched_prefix(environ)
    if not os.path.lexists(prefix):
        try:
            with published(prefix) as draft:
                _install(channel, draft, prefix, progress)
                draft.chmod(0o755)
        except OSError as error:
            raise SimulatorError(
                f"cannot write {prefix}: {error.strerror}", "set XDG_CACHE_HOME to a folder with 1 GiB free"
            ) from error
    try:
        return runtime_at(prefix)
    except NoRuntimeError as error:
        raise NoRuntimeError(error.problem, "remove that folder and fetch again") from None


def _install(channel: str, draft: Path, prefix: Path, progress: Progress) -> None:
    if importlib.util.find_spec("rattler") is None:
        raise SimulatorError("fetching ROCm needs py-rattler", "pip install 'py-rattler>=0.30'")
    script = Path(__file__).with_name("conda_install.py")
    command = [sys.executable, str(script), channel, PACKAGE, str(draft), str(prefix)]
    messages = []
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace"
    ) as installer:
        try:
            for line in installer.stdout or ():
                if numbers := re.fullmatch(r"(\d+) (\d+)\n", line):
                    progress(int(numbers[1]), int(numbers[2]))
                else:
                    messages += line.split()
        except BaseException:
            # It must have stopped writing before the draft is removed.
            installer.kill()
            installer.wait()
            raise
    if installer.returncode != 0:
        reason = " ".join(messages) or f"the installer ended with status {installer.returncode}"
        raise SimulatorError(
            f"cannot fetch {PACKAGE} from {channel}: {reason}",
            "check the network and the disk, or name a mirror with --channel",
        )
