"""HIP programs that work or idle as a test says, and what the driver's books show of them."""

import contextlib
import itertools
import signal
import threading
import time

from cli.commands import host_of
from support import wait_for
from support.client import GIB, MIB, ClientError
from vgpu.registry.entry import find_entry

ALL = frozenset(range(304))
FIRST, SECOND, THIRD, FOURTH = (frozenset(range(at, at + 76)) for at in range(0, 304, 76))
KILLED, TERMINATED = 128 + signal.SIGKILL, 128 + signal.SIGTERM
_BLOCKING_SYNC = 4
_NUMBERS = itertools.count()


class Program:
    """A client under `vgpu-run OPTIONS`. `user` is the bench, or one of its users."""

    def __init__(self, user, options, name=None, **variables):
        self.bench, self.name = user.bench, name or f"program{next(_NUMBERS)}"
        memory = [] if "--memory" in options.split() else ["--memory", "1G"]
        self.client = user.run_client("--name", self.name, *memory, *options.split(), **variables)
        self.client.check("hipSetDeviceFlags", _BLOCKING_SYNC)
        self.rounds = 0
        self._block = None
        self._is_resting = threading.Event()
        self._thread = None

    def work_once(self):
        self._block = self._block or self.client.allocate(MIB)
        self.client.check("hipMemset", self._block, 7, MIB)
        self.client.check("hipDeviceSynchronize")
        self.rounds += 1
        return self

    def work(self):
        """Until `rest`, or the end of the test."""
        self._is_resting.clear()
        self._thread = threading.Thread(target=self._repeat, daemon=True)
        self._thread.start()
        return self

    def rest(self):
        self._is_resting.set()
        self._thread.join()

    def queues(self):
        return queues_of(self.bench, self.client.pid)

    def cus(self):
        time.sleep(0.02)  # tests poll this, and the books take a while to parse
        return cus_of_process(self.bench, self.client.pid)

    def wait_for_cus(self, cus):
        cus = frozenset(cus)
        wait_for(lambda: self.cus() == cus, f"its queues to be on {len(cus)} CUs")

    def cus_ever_given(self):
        return frozenset().union(*(mask for queue in self.queues() for mask in queue.masks))

    def _repeat(self):
        with contextlib.suppress(ClientError, OSError, ValueError):  # the client has been ended
            while not self._is_resting.wait(0.05):
                self.work_once()


def queues_of(bench, pid):
    return [one for one in bench.machine.books().compute_queues if one.pid == pid and one.live]


def cus_of_process(bench, pid):
    """Those that its queues run on: none if they are paused. None unless it has queues, and all agree."""
    masks = {frozenset() if one.paused else one.mask or ALL for one in queues_of(bench, pid)}
    return masks.pop() if len(masks) == 1 else None


def borrower(user, name, gib, *options):
    """It has a guarantee of 1 GiB, and holds `gib`."""
    client = user.run_client("--name", name, "--memory", "1G", "--max-memory", "100%", *options)
    client.allocate(gib * GIB)
    return client


def share_of(bench, name):
    return entry_of(bench, name).allocations[0]


def entry_of(bench, name):
    return find_entry(host_of(bench).registry.all_entries(), name)
