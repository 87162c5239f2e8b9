"""Keeps grants and ledgers open between checks, since opening them would be half of a check's cost."""

from __future__ import annotations

import contextlib
import os
import resource
from collections.abc import Callable

from vgpu.registry import folder as slice_folder
from vgpu.registry.store import Registry
from vgpu_shim import GRANT_NAME, LEDGER_NAME

_SPARE_DESCRIPTORS = 256


class SliceFiles:
    """For the main loop alone. A descriptor is good until the next call."""

    def __init__(self, registry: Registry) -> None:
        self._registry = registry
        self._files: dict[tuple[str, str], int] = {}
        _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
        with contextlib.suppress(OSError, ValueError):  # a sandbox may forbid it
            resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
        self._most = max(1, resource.getrlimit(resource.RLIMIT_NOFILE)[0] - _SPARE_DESCRIPTORS)

    def grant(self, slice_id: str) -> int:
        return self._open(slice_id, GRANT_NAME, lambda folder: slice_folder.open_grant(folder, os.O_RDWR))

    def ledger(self, slice_id: str) -> int:
        return self._open(slice_id, LEDGER_NAME, slice_folder.open_ledger)

    def forget(self, slice_id: str) -> None:
        """Call it whenever they may have been replaced or removed."""
        for name in (GRANT_NAME, LEDGER_NAME):
            if (file := self._files.pop((slice_id, name), None)) is not None:
                os.close(file)

    def close(self) -> None:
        while self._files:
            os.close(self._files.popitem()[1])

    def _open(self, slice_id: str, name: str, open_in: Callable[[int], int]) -> int:
        if (slice_id, name) not in self._files:
            if len(self._files) >= self._most:
                os.close(self._files.popitem()[1])  # the newest, so that the rest stay open
            with self._registry.opened(slice_id) as folder:
                self._files[slice_id, name] = open_in(folder)
        return self._files[slice_id, name]
