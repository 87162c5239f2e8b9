"""Whether a GPU may be given to new containers."""

from __future__ import annotations

import math
import threading
import time

from vgpu.hardware.health import CardWatch
from vgpu.hardware.readings import SILENCE
from vgpu.hardware.topology import Gpu, is_repartitioned
from vgpu.hardware.uevents import GpuEvent
from vgpu.slices.host import Host

RECOVERY_SECONDS = 60.0
# Callers ask for each GPU or slot in a row, and one look at the cards serves them all.
FRESH_SECONDS = 1.0


class Health:
    """Any thread may call it."""

    def __init__(self) -> None:
        self._trusted_at: dict[str | None, float] = {}  # by PCI address
        self._cards = CardWatch()
        self._stale_at = 0.0
        self._lock = threading.Lock()

    def note_event(self, event: GpuEvent) -> None:
        """A GPU that the driver reset gets time to hang again. One that it gave up on needs a new start."""
        is_back = event.action in ("add", "bind") and self._trusted_at.get(event.pci_address) == math.inf
        if event.wedged == "none" or is_back:
            self._trusted_at[event.pci_address] = time.monotonic() + RECOVERY_SECONDS
        elif event.is_reset:
            self._trusted_at[event.pci_address] = math.inf

    def trouble(self, host: Host, gpu: Gpu) -> str | None:
        """What is wrong with it, worded to follow its name."""
        gpus = host.current_gpus()
        if not any(present.is_same_as(gpu) for present in gpus):
            return "is of an earlier partition mode" if is_repartitioned(gpu, gpus) else "is lost"
        self._watch_cards(host)
        if self._trusted_at.get(gpu.pci_address) == math.inf:
            return "has hung"
        if gpu.pci_address in self._cards.silent:
            return SILENCE
        if self._cards.is_kfd_locked:
            return "takes no new process: a reset has left KFD locked"
        if self._was_just_reset(gpu):
            return "was just reset"
        # The driver resets a whole hive, and names only the card that began it.
        if gpu.hive_id and any(peer.hive_id == gpu.hive_id and self._was_just_reset(peer) for peer in gpus):
            return "was just reset with its xGMI hive"
        if host.policy().excludes(gpu):
            return "is excluded by the admin file"
        return None

    def _was_just_reset(self, gpu: Gpu) -> bool:
        return time.monotonic() < self._trusted_at.get(gpu.pci_address, 0) < math.inf

    def _watch_cards(self, host: Host) -> None:
        with self._lock:
            if time.monotonic() < self._stale_at:
                return
            were_silent = self._cards.silent
            self._cards.update(host.sysroot, host.gpus(), host.driver_environment())
            self._stale_at = time.monotonic() + FRESH_SECONDS
            # Kernels before 6.15 send no event for a reset that worked.
            for address in were_silent - self._cards.silent:
                if self._trusted_at.get(address) != math.inf:
                    self._trusted_at[address] = time.monotonic() + RECOVERY_SECONDS
