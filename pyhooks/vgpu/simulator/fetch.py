"""Installs conda-forge's build of the ROCm runtime into the user's cache. It needs neither root nor conda."""

from __future__ import annotations

import asyncio
import os
from collections.abc import Callable, Mapping
from pathlib import Path

from vgpu.simulator.errors import NoRuntimeError, SimulatorError
from vgpu.simulator.layout import published
from vgpu.simulator.runtime import FETCHED_VERSION, Runtime, fetched_prefix, runtime_at

DEFAULT_CHANNEL = "conda-forge"
PACKAGE = f"hip-runtime-amd=={'.'.join(map(str, FETCHED_VERSION))}"

Progress = Callable[[int, int], None]
"""Takes the bytes fetched so far, and their total. It is called from other threads."""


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
                asyncio.run(_install(channel, draft, prefix, progress))
                draft.chmod(0o755)
        except OSError as error:
            raise SimulatorError(
                f"cannot write {prefix}: {error.strerror}", "set XDG_CACHE_HOME to a folder with 1 GiB free"
            ) from error
    try:
        return runtime_at(prefix)
    except NoRuntimeError as error:
        raise NoRuntimeError(error.problem, "remove that folder and fetch again") from None


async def _install(channel: str, draft: Path, prefix: Path, progress: Progress) -> None:
    try:
        import rattler
        from rattler.install import InstallerReporter
    except ImportError:
        raise SimulatorError("fetching ROCm needs py-rattler", "pip install 'py-rattler>=0.30'") from None

    sizes: dict[str, int] = {}
    names: list[str] = []
    done: dict[int, int] = {}

    class Reporter(InstallerReporter):
        """Each callback gets the number that the one before it returned."""

        def on_populate_cache_start(self, operation: int, package_name: str) -> int:
            names.append(package_name)
            return names.index(package_name)

        def on_download_start(self, cache_entry: int) -> int:
            return cache_entry

        def on_download_progress(self, download_idx: int, progress: int, total: int | None) -> None:
            report(download_idx, progress)

        def on_populate_cache_complete(self, cache_entry: int) -> None:
            report(cache_entry, sizes.get(names[cache_entry], 0))

    def report(package: int, done_bytes: int) -> None:
        done[package] = done_bytes
        progress(sum(list(done.values())), sum(sizes.values()))

    try:
        records = await rattler.solve([channel], [PACKAGE], virtual_packages=rattler.VirtualPackage.detect())
        sizes.update((record.name.normalized, record.size or 0) for record in records)
        reporter = Reporter()  # type: ignore[abstract]  # the other callbacks do nothing by default
        await rattler.install(records, draft, reporter=reporter, alternative_target_prefix=prefix)
    except Exception as error:  # rattler's errors have no base class of their own
        reason = " ".join(str(error).split())
        raise SimulatorError(
            f"cannot fetch {PACKAGE} from {channel}: {reason}",
            "check the network and the disk, or name a mirror with --channel",
        ) from error
