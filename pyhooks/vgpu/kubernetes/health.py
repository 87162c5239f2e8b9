"""Whether a GPU may be given to new containers."""

from __future__ import annotations

import math
import time

from vgpu.hardware.topology import Gpu
from vgpu.hardware.uevents import GpuEvent
from vgpu.slices.host import Host

RECOVERY_SECONDS = 60.0


class Health:
    def __init__(self) -> None:
        self._trusted_at: dict[str | None, float] = {}  # by PCI address

    def note_event(self, event: GpuEvent) -> None:
        """A GPU that the driver reset gets time to hang again. One that it gave up on needs a new start."""
        is_back = event.action in ("add", "bind") and self._trusted_at.get(event.pci_address) == math.inf
        if event.wedged == "none" or is_back:
            self._trusted_at[event.pci_address] = time.monotonic() + RECOVERY_SECONDS
        elif event.is_reset:
            self._trusted_at[event.pci_address] = math.inf

    def trouble(self, host: Host, gpu: Gpu) -> str | None:
        """What is wrong with it, worded to follow its name."""
        if all(present.id != gpu.id for present in host.gpus()):
            return "is lost"
        if (trusted_at := self._trusted_at.get(gpu.pci_address, 0)) > time.monotonic():
            return "has hung" if trusted_at == math.inf else "was just reset"
        if host.policy().excludes(gpu):
            return "is excluded by the admin file"
        return None
