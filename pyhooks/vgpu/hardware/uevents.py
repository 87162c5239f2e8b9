"""The kernel's word that a GPU was reset, added or removed."""

from __future__ import annotations

import contextlib
import re
import threading
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

_KERNEL_GROUP = 1
_RETRY_SECONDS = 1.0
_SUBSYSTEMS = ("drm", "kfd", "pci")
_PLUGGING = ("add", "remove", "bind", "unbind")
_PCI_ADDRESS = re.compile(r"/([0-9a-f]{4,8}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7])(?=/|$)")


class GpuEvent(NamedTuple):
    """Any event is a reason to read the topology again. One with no action stands for lost events."""

    action: str | None = None
    devpath: str = ""
    wedged: str | None = None
    """What it takes to recover a GPU that hung. `none`: the driver has reset it, and it works."""

    @property
    def is_reset(self) -> bool:
        return self.wedged is not None

    @property
    def pci_address(self) -> str | None:
        """As `Gpu.pci_address`, which a card's partitions share. Those before it in the path are bridges."""
        addresses: list[str] = _PCI_ADDRESS.findall(self.devpath)
        return addresses[-1] if addresses else None


def parse_event(message: Mapping[str, Any]) -> GpuEvent | None:
    event = GpuEvent(message.get("ACTION"), message.get("DEVPATH", ""), message.get("WEDGED"))
    is_news = event.is_reset or event.action in _PLUGGING
    return event if is_news and message.get("SUBSYSTEM") in _SUBSYSTEMS else None


class Listener:
    """Calls `on_event` on a thread of its own, which ends with the process."""

    def __init__(self, on_event: Callable[[GpuEvent], None]) -> None:
        self.problem: str | None = None
        """Why it is not listening."""
        self._on_event = on_event
        self._has_tried = threading.Event()

    def start(self) -> bool:
        """False where netlink is not allowed."""
        threading.Thread(target=self._listen, name="uevents", daemon=True).start()
        self._has_tried.wait()
        return self.problem is None

    def _listen(self) -> None:
        # pyroute2 fails in many ways, KeyError among them, and none may stop its caller.
        while True:
            try:
                socket = _open_socket()
            except Exception as error:
                self.problem = str(error) or type(error).__name__
                return
            finally:
                self._has_tried.set()
            with contextlib.suppress(Exception), contextlib.closing(socket):
                while True:
                    for message in socket.get():
                        if event := parse_event(message):
                            self._on_event(event)
            # Most likely a storm of events overran the socket.
            time.sleep(_RETRY_SECONDS)
            self._on_event(GpuEvent())


def _open_socket() -> Any:
    from pyroute2.netlink.uevent import UeventSocket  # type: ignore[import-untyped]

    socket = UeventSocket()
    socket.bind(groups=_KERNEL_GROUP)
    return socket
