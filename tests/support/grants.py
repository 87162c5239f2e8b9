"""Changes a test slice's grant as the control plane and the agent do, and hears what its processes say."""

from __future__ import annotations

import contextlib
import ctypes
import os
import time
from collections.abc import Iterable, Iterator

from support.bench import Slice
from support.client import Client
from vgpu_shim import changes
from vgpu_shim.grant import LOAN_SECONDS
from vgpu_shim.ledger import Activity, Tick

_IN_MODIFY = 2


def bits(cus: Iterable[int]) -> int:
    return sum(1 << cu for cu in set(cus))


class LiveGrant:
    """Of the slice's first GPU."""

    def __init__(self, held: Slice) -> None:
        self.held = held
        self.gpu_id = held.grant.gpus[0].gpu_id

    def change(self, function, *arguments) -> None:
        with self.held.grant_path.open("rb+") as file:
            function(file.fileno(), *arguments)

    def set(self, **fields) -> LiveGrant:
        """Each keyword is a function of vgpu_shim.changes that takes a GPU, without its `set_`."""
        for name, value in fields.items():
            self.change(getattr(changes, f"set_{name}"), self.gpu_id, value)
        return self

    def make_elastic(self) -> LiveGrant:
        self.change(changes.set_elastic, True)
        return self.renew()

    def renew(self, seconds: float = 2 * LOAN_SECONDS - 0.1, recall_seconds: float = 30) -> LiveGrant:
        """Loans then hold for so long. A time in the near future counts, so that is up to twice the usual."""
        seen_at_ns = time.time_ns() + int((seconds - LOAN_SECONDS) * 1e9)
        self.change(changes.renew_loans, seen_at_ns, recall_seconds)
        return self

    def tick(self, client: Client) -> Tick | None:
        (process,) = (one for one in self.held.usage().processes if one.pid == client.pid)
        return process.gpus[self.gpu_id].tick

    def activity(self) -> Activity | None:
        return self.held.usage().gpus[self.gpu_id].activity

    @contextlib.contextmanager
    def bell(self) -> Iterator:
        """Gives a function that tells whether the ledger was rung since its last call."""
        libc = ctypes.CDLL(None)
        with open(libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC), "rb", buffering=0) as events:
            assert libc.inotify_add_watch(events.fileno(), bytes(self.held.ledger_path), _IN_MODIFY) >= 0
            yield lambda: bool(events.read(4096))
