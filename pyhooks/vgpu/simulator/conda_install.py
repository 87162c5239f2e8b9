"""A script: `conda_install.py CHANNEL PACKAGE FOLDER FINAL_PREFIX`. It prints `BYTES TOTAL` as it downloads.

It has a process of its own because py-rattler's threads can crash the interpreter while that shuts down.
"""

from __future__ import annotations

import asyncio
import os
import sys

import rattler
from rattler.install import InstallerReporter


class _Reporter(InstallerReporter):
    """Each callback gets the number that the one before it returned."""

    def __init__(self, sizes: dict[str, int]) -> None:
        self._names = list(sizes)
        self._sizes = list(sizes.values())
        self._done = [0] * len(sizes)

    def on_populate_cache_start(self, operation: int, package_name: str) -> int:
        return self._names.index(package_name)

    def on_download_start(self, cache_entry: int) -> int:
        return cache_entry

    def on_download_progress(self, download_idx: int, progress: int, total: int | None) -> None:
        self._report(download_idx, progress)

    def on_populate_cache_complete(self, cache_entry: int) -> None:
        self._report(cache_entry, self._sizes[cache_entry])

    def _report(self, package: int, done_bytes: int) -> None:
        self._done[package] = done_bytes
        os.write(sys.stdout.fileno(), b"%d %d\n" % (sum(self._done), sum(self._sizes)))


async def _install(channel: str, package: str, folder: str, prefix: str) -> None:
    records = await rattler.solve([channel], [package], virtual_packages=rattler.VirtualPackage.detect())
    sizes = {record.name.normalized: record.size or 0 for record in records}
    reporter = _Reporter(sizes)  # type: ignore[abstract]  # the other callbacks do nothing by default
    await rattler.install(records, folder, reporter=reporter, alternative_target_prefix=prefix)


if __name__ == "__main__":
    try:
        asyncio.run(_install(*sys.argv[1:]))
    except BaseException as error:  # rattler's errors have no base class of their own
        print(error, flush=True)
        os._exit(1)
    os._exit(0)
