"""The soak's slices: each is started by vgpu-run, and its first process forks the workers."""

from __future__ import annotations

import random
import signal
from collections.abc import Sequence
from pathlib import Path
from typing import Literal, NamedTuple

import psutil

import vgpu_shim
from support import hip, wait_for
from support.bench import SCRIPTS, Bench, Launcher
from support.client import GIB, HIP, MIB, Churned, Client, Route
from vgpu.base.units import cus_of
from vgpu.registry.entry import Entry
from vgpu.registry.folder import link_shim
from vgpu.slices.host import Host

SLICES_PER_GPU = 5
LIMITS_BYTES = (GIB // 2, GIB, 2 * GIB, 6 * GIB)  # the last has room for a queue's save area
CORES = (19, 15, 10)  # the first is at the start
_LARGEST_BLOCKS_BYTES = (MIB, 16 * MIB, 256 * MIB)
_STEPS = 150


class Site(NamedTuple):
    """A simulated machine, and what runs on it."""

    bench: Bench
    host: Host
    program: Path
    old_shim: Path


class Kind(NamedTuple):
    runtime: Literal["hip", "hsa", None] = None
    """With none it is light: it sends the driver's ioctls itself, and has no tick. HIP is slow to start."""
    is_old: bool = False
    """It has the released shim, as after an upgrade under running work."""


class Worker:
    """One process."""

    def __init__(self, tenant: Tenant, kind: Kind) -> None:
        self.tenant, self.kind = tenant, kind
        self.client = tenant.fork(kind.is_old)
        self.first_cus = tenant.cus
        self.is_busy = self.is_stopped = self._was_stopped = False
        if kind.runtime == "hip":
            self._routes = [
                HIP,
                Route("hipExtMallocWithFlags", "hipFree", 1),
                Route("hipMallocManaged", "hipFree", 1),
                Route("hipMallocAsync", "hipFreeAsync", hip.stream(self.client)),
                Route("allocate_pitched", "hipFree"),
                Route("allocate_virtual", "hipMemRelease"),
                self._hsa_route(),
            ]
        elif kind.runtime == "hsa":
            self._routes = [self._hsa_route()]
        else:
            self._routes = [tenant.bench.open_driver(self.client, tenant.gpu)]
        self._route = self._routes[0]

    def allocate(self, size_bytes: int) -> int:
        return self.client.allocate(size_bytes, self._route)

    def release(self) -> None:
        self.client.release(self._route)

    def take(self, size_bytes: int) -> bool:
        """Keeps the memory until `release`."""
        return self.client.fill(self._route, size_bytes, size_bytes, most_blocks=1).blocks == 1

    def start_churning(self, dice: random.Random) -> None:
        """By any route, and with any of the usual sizes."""
        self.release()
        self._route = dice.choice(self._routes)
        self.start_churning_up_to(dice.choice(_LARGEST_BLOCKS_BYTES), dice)

    def start_churning_up_to(self, largest_bytes: int, dice: random.Random) -> None:
        self.client.send(self._route.churn_command(dice.randrange(1 << 30), largest_bytes, _STEPS))
        self.is_busy, self._was_stopped = True, False

    def finish_churning(self) -> Churned:
        result = Churned.parse(self.client.receive())
        self.is_busy = False
        if self.kind.runtime == "hip":
            self.client.check("hipDeviceSynchronize")
        # The time that it stood still is no stall.
        return result._replace(longest_us=0) if self._was_stopped else result

    def set_stopped(self, is_stopped: bool) -> None:
        self.client.signal(signal.SIGSTOP if is_stopped else signal.SIGCONT)
        self.is_stopped, self._was_stopped = is_stopped, True
        if is_stopped:
            status = psutil.Process(self.client.pid).status
            wait_for(lambda: status() == psutil.STATUS_STOPPED, "a worker to stop")

    def _hsa_route(self) -> Route:
        return Route("allocate_by_hsa", "hsa_amd_memory_pool_free", hip.hsa_pool(self.client))


class Tenant:
    def __init__(self, site: Site, name: str, gpu: int, options: str, kinds: Sequence[Kind]) -> None:
        self.bench, self.name, self.gpu = site.bench, name, gpu
        self._site, self._registry, self._options, self._kinds = site, site.host.registry, options, kinds
        self.start()

    def start(self) -> None:
        options = ["--name", self.name, "--gpu", str(self.gpu), *self._options.split()]
        launcher = [str(SCRIPTS / "vgpu-run"), *options, "--"]
        # The launcher's log of refusals is of no interest, and would grow without end.
        self.root: Client = Launcher(self.bench, self.bench.command_environment).client(
            launcher=launcher, program=self._site.program, LIBHIP_LOG_LEVEL="1"
        )
        self.root.call("signal", signal.SIGCHLD, signal.SIG_IGN)
        self.root.symbol("hipInit")
        (self._id,) = (entry.id for entry in self._registry.live_entries() if entry.name == self.name)
        self._read_guarantee()
        self.workers = [Worker(self, kind) for kind in self._kinds]

    def fork(self, is_old: bool) -> Client:
        child = self.root.fork()
        if is_old:
            with self._registry.opened(self._id) as folder:
                link_shim(folder, self._site.old_shim)
                child.exec()
                link_shim(folder, vgpu_shim.shim_path())
            assert str(self._site.old_shim) in Path(f"/proc/{child.pid}/maps").read_text()
            # That shim does not count queues' save areas. This keeps them out of VRAM.
            child.check("setenv", "HSA_USE_SVM", "0", 1)
        return child

    def replace(self, worker: Worker) -> None:
        worker.client.kill()
        self.workers[self.workers.index(worker)] = Worker(self, worker.kind)

    def kill_supervisor(self) -> None:
        assert self.root.process
        self.root.process.kill()
        self.root.process.wait()

    def end(self) -> None:
        self.root.close()
        entries = self._registry.live_entries
        wait_for(lambda: all(entry.id != self._id for entry in entries()), f"{self.name} to be freed")

    def resize(self, limit_bytes: int) -> None:
        done = self.bench.vgpu("resize", self.name, "--memory", str(limit_bytes))
        assert done.returncode == 0, done.stderr
        self.limit_bytes = limit_bytes

    def resize_cus(self, cores: int) -> None:
        done = self.bench.vgpu("resize", self.name, "--cores", str(cores))
        assert done.returncode == 0, done.stderr
        self._read_guarantee()
        assert len(self.cus) == self.bench.gpus[self.gpu].cus * cores // 100, done.stdout

    def entry(self) -> Entry:
        entry = self._registry.entry(self._id)
        assert entry, f"{self.name} is no longer booked"
        return entry

    def ledger_use(self) -> vgpu_shim.Use:
        usage = self._registry.usage(self._id)
        assert usage is not None, f"the ledger of {self.name} cannot be read"
        return next(iter(usage.gpus.values())).use

    def _read_guarantee(self) -> None:
        (allocation,) = self.entry().allocations
        self.limit_bytes, self.cus = allocation.memory_bytes, cus_of(allocation.cu_mask)
