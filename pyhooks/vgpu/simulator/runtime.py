"""Finds the ROCm runtime that programs load on a simulated machine."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from vgpu.base.files import xdg_folder
from vgpu.simulator.errors import NoRuntimeError

FETCHED_VERSION = (6, 3, 3)

_HIP = "libamdhip64.so"
_LIBRARY_FOLDERS = ("lib", "lib64", "lib/x86_64-linux-gnu", ".")
_USUAL_PREFIXES = ("/opt/rocm", "/usr", "/usr/local")


class Runtime(NamedTuple):
    prefix: Path
    library_folder: Path
    hip_library: Path
    version: tuple[int, ...]  # major and minor; empty where the library's name does not tell

    @property
    def name(self) -> str:
        return f"ROCm {'.'.join(map(str, self.version))}" if self.version else "ROCm"

    @property
    def is_system_wide(self) -> bool:
        return self.prefix == Path("/usr")

    def is_older_than(self, version: tuple[int, ...]) -> bool:
        return bool(self.version) and self.version < version[: len(self.version)]


def fetched_prefix(environ: Mapping[str, str] = os.environ) -> Path:
    """Where `vgpu sim fetch` puts its runtime."""
    return xdg_folder(environ, "XDG_CACHE_HOME", ".cache") / f"rocm-{'.'.join(map(str, FETCHED_VERSION))}"


def runtime_at(prefix: str | Path) -> Runtime:
    """The runtime under `prefix`, which may also be its library folder."""
    runtime = _look_in(prefix)
    if runtime is None:
        raise NoRuntimeError(f"there is no {_HIP} under {prefix}", "name a ROCm prefix, such as /opt/rocm")
    return runtime


def find_runtime(environ: Mapping[str, str] = os.environ, oldest: tuple[int, ...] = ()) -> Runtime:
    """VGPU_ROCM_PATH, else an installed ROCm, else the fetched one. One older than `oldest` comes last."""
    if chosen := environ.get("VGPU_ROCM_PATH"):
        try:
            return runtime_at(chosen)
        except NoRuntimeError as error:
            raise NoRuntimeError(f"VGPU_ROCM_PATH: {error.problem}", error.hint) from None
    too_old = None
    for runtime in filter(None, map(_look_in, _prefixes(environ))):
        if not runtime.is_older_than(oldest):
            return runtime
        too_old = too_old or runtime
    if too_old is None:
        raise NoRuntimeError("no ROCm runtime is installed", "run vgpu sim fetch, or set VGPU_ROCM_PATH")
    return too_old


def _prefixes(environ: Mapping[str, str]) -> Iterator[str | Path]:
    yield from filter(None, [environ.get("ROCM_PATH"), *_USUAL_PREFIXES])
    yield from filter(None, [environ.get("CONDA_PREFIX"), sys.base_prefix])
    yield fetched_prefix(environ)


def _look_in(prefix: str | Path) -> Runtime | None:
    prefix = Path(os.path.abspath(prefix))
    for folder in (prefix / name for name in _LIBRARY_FOLDERS):
        try:
            names = [
                name for name in os.listdir(folder) if name.startswith(_HIP) and (folder / name).exists()
            ]
        except OSError:
            continue
        if names:
            library = folder / min(names, key=len)
            numbers = re.findall(r"\.(\d+)", library.resolve().name.removeprefix(_HIP))
            return Runtime(prefix, folder, library, tuple(map(int, numbers[:2])))
    return None
