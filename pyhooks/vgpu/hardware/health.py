"""Watches for cards that a failed reset has left dead, of which the kernel sends no word."""

from __future__ import annotations

import errno
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from vgpu.hardware import sysfs
from vgpu.hardware.readings import is_silent
from vgpu.hardware.topology import Gpu

_USUAL_SLEEP_DELAY_MS = 5000  # amdgpu's
_SLEEP_DELAYS_BETWEEN_READS = 4
_OPEN_SECONDS = 10.0
_TRY_TO_OPEN = """
import os, sys
try:
    os.open(sys.argv[1], os.O_RDWR)
except OSError as error:
    sys.exit(error.errno)
"""


class CardWatch:
    """For a daemon. It opens no device while every card answers."""

    def __init__(self) -> None:
        self.silent: frozenset[str | None] = frozenset()
        """The PCI addresses of the cards that do not answer."""
        self.is_kfd_locked = False
        self._ask_at: dict[str | None, float] = {}

    def update(self, sysroot: Path, gpus: Sequence[Gpu], environment: Mapping[str, str]) -> None:
        """`environment` is for `is_kfd_locked`."""
        now, cards = time.monotonic(), {gpu.pci_address: gpu for gpu in gpus}
        due = {address: gpu for address, gpu in cards.items() if now >= self._ask_at.get(address, 0)}
        self._ask_at |= {address: now + _pause_seconds(sysroot, gpu) for address, gpu in due.items()}
        silent = {address for address, gpu in due.items() if is_silent(sysroot, gpu)}
        # Also just after a silence, since a reset can fail once the sensors are back.
        if silent or self.silent or self.is_kfd_locked:
            self.is_kfd_locked = is_kfd_locked(sysroot, environment)
        self.silent = (self.silent & (cards.keys() - due.keys())) | silent


def is_kfd_locked(sysroot: Path, environment: Mapping[str, str]) -> bool:
    """A failed reset of one card can leave KFD refusing new processes on all of them.

    A child asks, since KFD counts a process until its exit and switches no partition meanwhile.
    """
    command = [sys.executable, "-I", "-S", "-c", _TRY_TO_OPEN, str(sysroot / "dev/kfd")]
    try:
        done = subprocess.run(command, env=environment, capture_output=True, timeout=_OPEN_SECONDS)
    except (OSError, subprocess.TimeoutExpired):
        return False
    return done.returncode == errno.EINVAL


def _pause_seconds(sysroot: Path, gpu: Gpu) -> float:
    """Each read of a sensor restarts the card's countdown to sleep, so one that may sleep is asked seldom."""
    folder = f"{sysroot}/{sysfs.PCI_DEVICES}/{gpu.pci_address}/power"
    if sysfs.read_text(f"{folder}/control") != "auto":
        return 0
    delay_ms = max(sysfs.read_number(f"{folder}/autosuspend_delay_ms") or 0, _USUAL_SLEEP_DELAY_MS)
    return _SLEEP_DELAYS_BETWEEN_READS * delay_ms / 1000
