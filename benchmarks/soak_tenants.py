"""The soak's slices: each is started by vgpu-run, and its first process forks the workers."""

from __future__ import annotations

import random
import signal
from pathlib import Path

import psutil

import vgpu_shim
from support import hip, wait_for
from support.bench import SCRIPTS, Bench, Launcher
from support.client import GIB, HIP, MIB, Churned, Client, Route
from vgpu.slices.host import Host

SLICES_PER_GPU = 5
LIMITS_BYTES = (GIB // 2, GIB, 2 * GIB, 6 * GIB)  # the last has room for a queue's save area
_LARGEST_BLOCKS_BYTES = (MIB, 16 * MIB, 256 * MIB)
_STEPS = 150


class Worker:
    """One process. A light one sends the driver's ioctls itself; the other kind runs all of HIP."""

    def __init__(self, tenant: Tenant, uses_hip: bool) -> None:
        self.tenant, self.uses_hip = tenant, uses_hip
        self.client = tenant.root.fork()
        self.is_busy = self.is_stopped = self._was_stopped = False
        if uses_hip:
            self._routes = [
                HIP,
                Route("hipExtMallocWithFlags", "hipFree", 1),
                Route("hipMallocManaged", "hipFree", 1),
                Route("hipMallocAsync", "hipFreeAsync", hip.stream(self.client)),
                Route("allocate_pitched", "hipFree"),
                Route("allocate_virtual", "hipMemRelease"),
                Route("allocate_by_hsa", "hsa_amd_memory_pool_free", hip.hsa_pool(self.client)),
            ]
        else:
            self._routes = [tenant.bench.open_driver(self.client, tenant.gpu)]
        self._route = self._routes[0]

    def start_churning(self, dice: random.Random) -> None:
        self.client.release(self._route)
        self._route = dice.choice(self._routes)
        largest_bytes = dice.choice(_LARGEST_BLOCKS_BYTES)
        self.client.send(self._route.churn_command(dice.randrange(1 << 30), largest_bytes, _STEPS))
        self.is_busy, self._was_stopped = True, False

    def finish_churning(self) -> Churned:
        result = Churned.parse(self.client.receive())
        self.is_busy = False
        if self.uses_hip:
            self.client.check("hipDeviceSynchronize")
        # The time that it stood still is no stall.
        return result._replace(longest_us=0) if self._was_stopped else result

    def set_stopped(self, is_stopped: bool) -> None:
        self.client.signal(signal.SIGSTOP if is_stopped else signal.SIGCONT)
        self.is_stopped, self._was_stopped = is_stopped, True
        if is_stopped:
            status = psutil.Process(self.client.pid).status
            wait_for(lambda: status() == psutil.STATUS_STOPPED, "a worker to stop")


class Tenant:
    def __init__(self, bench: Bench, host: Host, program: Path, number: int, worker_count: int) -> None:
        self.bench, self.name = bench, f"soak-{number}"
        self.gpu = number // SLICES_PER_GPU
        self._host, self._program, self._worker_count = host, program, worker_count
        self.start()

    def start(self) -> None:
        self.limit_bytes = GIB
        options = ["--name", self.name, "--gpu", str(self.gpu), "--memory", "1G", "--cores", "19"]
        launcher = [str(SCRIPTS / "vgpu-run"), *options, "--"]
        # The launcher's log of refusals is of no interest, and would grow without end.
        self.root: Client = Launcher(self.bench, self.bench.command_environment).client(
            launcher=launcher, program=self._program, LIBHIP_LOG_LEVEL="1"
        )
        self.root.call("signal", signal.SIGCHLD, signal.SIG_IGN)
        self.root.symbol("hipInit")
        registry = self._host.registry
        (entry,) = (entry for entry in registry.live_entries() if entry.name == self.name)
        assert entry.grant
        self._id, self.cus = entry.id, entry.grant.gpus[0].cus or frozenset()
        self.workers = [Worker(self, uses_hip=number == 0) for number in range(self._worker_count)]

    def replace(self, worker: Worker) -> None:
        worker.client.kill()
        self.workers[self.workers.index(worker)] = Worker(self, worker.uses_hip)

    def kill_supervisor(self) -> None:
        assert self.root.process
        self.root.process.kill()
        self.root.process.wait()

    def end(self) -> None:
        self.root.close()
        entries = self._host.registry.live_entries
        wait_for(lambda: all(entry.id != self._id for entry in entries()), f"{self.name} to be freed")

    def resize(self, limit_bytes: int) -> None:
        done = self.bench.vgpu("resize", self.name, "--memory", str(limit_bytes))
        assert done.returncode == 0, done.stderr
        self.limit_bytes = limit_bytes

    def ledger_use(self) -> vgpu_shim.Use:
        usage = self._host.registry.usage(self._id)
        assert usage is not None, f"the ledger of {self.name} cannot be read"
        return next(iter(usage.gpus.values())).use
