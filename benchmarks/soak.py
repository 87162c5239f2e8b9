"""Run 40 slices and 300 processes on 8 simulated GPUs, under kills, stops, resizes and restarts.

The five slices of one GPU lend and borrow, while their agent is killed and stopped.
"""

from __future__ import annotations

import argparse
import random
import resource
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import soak_checks as checks
from compatibility.install import build_shim, released_source
from soak_daemon import Daemon
from soak_elastic import ElasticSoak
from soak_tenants import CORES, LIMITS_BYTES, SLICES_PER_GPU, Kind, Site, Tenant, Worker
from support import wait_for
from support.bench import Bench
from support.toolchain import Toolchain
from vgpu.errors import VgpuError
from vgpu.host import open_host
from vgpu.simulator.runtime import find_runtime

_GPU_COUNT, _PROCESS_COUNT = 7, 289  # without the elastic slices
_SLICE_COUNT = _GPU_COUNT * SLICES_PER_GPU
_SLICES_IN_A_ROUND = 4
_STALL_SECONDS = 5
_REPORT_SECONDS = 60


def _kinds_in(number: int) -> list[Kind]:
    """A slice has one HIP process. It has the old shim in every eighth, and a light one in every other."""
    count = len(range(number, _PROCESS_COUNT, _SLICE_COUNT))
    return [Kind("hip", is_old=number % 8 == 3), *[Kind()] * (count - 2), Kind(is_old=number % 2 == 1)]


class Soak:
    """Each round sets all the workers of a few slices allocating, disturbs them, and checks the machine."""

    def __init__(self, site: Site, seed: int, stall_seconds: float, cleanup: ExitStack) -> None:
        bench = site.bench
        assert bench.machine
        self._host, self._machine, self._dice = site.host, bench.machine, random.Random(seed)
        self._stall_seconds = stall_seconds
        options = f"--memory 1G --cores {CORES[0]}"
        self._tenants = [
            Tenant(site, f"soak-{number}", number // SLICES_PER_GPU, options, _kinds_in(number))
            for number in range(_SLICE_COUNT)
        ]
        self._restarted_daemon, self._lasting_daemon = (Daemon(bench.command_environment) for _ in range(2))
        cleanup.callback(self._restarted_daemon.kill)
        cleanup.callback(self._lasting_daemon.kill)
        self._allowed = {tenant: tenant.limit_bytes for tenant in self._tenants}
        self.counts: Counter[str] = Counter()
        self.longest_call_seconds = 0.0

    def footprints(self) -> dict[str, checks.Footprint]:
        """Of the processes that are never killed."""
        veteran = self._tenants[0]
        assert veteran.root.process
        pids = {
            "vgpu-run": veteran.root.process.pid,
            "a HIP process": veteran.workers[0].client.pid,
            "a light process": veteran.workers[1].client.pid,
            "vgpud": self._lasting_daemon.process.pid,
        }
        return {name: checks.Footprint.of(pid) for name, pid in pids.items()}

    def run_round(self) -> None:
        active = [self._tenants[0], *self._dice.sample(self._tenants[1:], _SLICES_IN_A_ROUND - 1)]
        stopped = [worker for worker in self._workers() if worker.is_stopped]
        for worker in (worker for tenant in active for worker in tenant.workers if not worker.is_stopped):
            worker.start_churning(self._dice)
        for tenant in active[1:]:
            self._disturb(tenant)
        self._restarted_daemon.scrape()
        self._collect()
        for worker in (worker for worker in self._workers() if worker in stopped):
            worker.set_stopped(False)
        self._collect()
        self._check()
        self.counts["rounds"] += 1

    def finish(self) -> None:
        for tenant in self._tenants:
            tenant.end()
        with self._host.transaction() as change:
            assert not change.live, f"{len(change.live)} slices are still booked"
        checks.check_nothing_is_left(self._machine.books(), self._host.registry.folder)

    def _workers(self) -> list[Worker]:
        return [worker for tenant in self._tenants for worker in tenant.workers]

    def _disturb(self, tenant: Tenant) -> None:
        worker = self._dice.choice(tenant.workers)

        def restart_slice() -> None:
            tenant.end()
            tenant.start()

        events: dict[str, tuple[int, Callable[[], object]]] = {
            "kills": (10, lambda: tenant.replace(worker)),
            "stops": (5, lambda: worker.set_stopped(True)),
            "resizes": (3, lambda: tenant.resize(self._dice.choice(LIMITS_BYTES))),
            "CU resizes": (3, lambda: tenant.resize_cus(self._dice.choice(CORES))),
            "supervisor kills": (1, tenant.kill_supervisor),
            "slice restarts": (1, restart_slice),
            "daemon restarts": (1, self._restarted_daemon.restart),
        }
        (name,) = self._dice.choices(list(events), [weight for weight, _ in events.values()])
        events[name][1]()
        self.counts[name] += 1
        self._allowed[tenant] = max(self._allowed[tenant], tenant.limit_bytes)

    def _collect(self) -> None:
        for worker in self._workers():
            if worker.is_busy and not worker.is_stopped:
                result = worker.finish_churning()
                assert not result.errors, f"a call failed in {worker.tenant.name}: {worker.client.stderr}"
                self.counts.update({"grants": result.grants, "refusals": result.refusals})
                self.longest_call_seconds = max(self.longest_call_seconds, result.longest_us / 1e6)

    def _check(self) -> None:
        wait_for(
            lambda: checks.has_followed(self._machine.books(), self._tenants),
            "every queue to have its slice's CUs",
            self._stall_seconds,
        )
        books = self._machine.books()
        held = checks.held_bytes(books, self._tenants)
        checks.check_limits(books, held, self._allowed)
        checks.check_ledgers(held)
        checks.check_masks(books, self._tenants)
        checks.check_cus_were_never_shared(books, self._tenants)
        assert set(self._lasting_daemon.scrape()) == {tenant.name for tenant in self._tenants}
        self._allowed = {tenant: max(tenant.limit_bytes, held[tenant]) for tenant in self._tenants}
        self._machine.reset_peaks()


def _summary(soak: Soak, elastic: ElasticSoak) -> str:
    counts = ", ".join(f"{count:,} {name}" for name, count in sorted((soak.counts + elastic.counts).items()))
    return f"{counts}; longest call {soak.longest_call_seconds:.2f} s"


def _make_sites(cleanup: ExitStack, *specs: str) -> list[Site]:
    scratch = Path(cleanup.enter_context(tempfile.TemporaryDirectory()))
    toolchain, runtime = Toolchain(scratch), find_runtime()
    program = toolchain.client(Path(__file__).with_name("soak_routes.c"))
    old_shim = build_shim(released_source(scratch))
    sites = []
    for spec in specs:
        bench = Bench(spec, runtime, toolchain, Path(tempfile.mkdtemp(prefix="vgpu-soak-", dir="/dev/shm")))
        cleanup.callback(bench.close)
        # As installed, with bytecode: the soak starts many commands.
        bench.command_environment.pop("PYTHONDONTWRITEBYTECODE", None)
        bench.command_environment["PYTHONPYCACHEPREFIX"] = str(scratch / "bytecode")
        sites.append(Site(bench, open_host(spec, bench.command_environment), program, old_shim))
    return sites


def _run(seconds: float, seed: int, stall_seconds: float) -> None:
    most_descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_descriptors, most_descriptors))
    with ExitStack() as cleanup:
        fixed_site, elastic_site = _make_sites(cleanup, f"mi300x:{_GPU_COUNT}", "mi300x")
        print("Starting the slices", flush=True)
        # Elastic slices mostly wait, for idleness or for a loan to lapse, so they run beside the others.
        elastic = ElasticSoak(elastic_site, seed, stall_seconds, cleanup)
        has_begun, is_over = threading.Event(), threading.Event()
        elastic_run = cleanup.enter_context(ThreadPoolExecutor(1)).submit(elastic.run, has_begun, is_over)
        cleanup.callback(has_begun.set)
        cleanup.callback(is_over.set)
        soak = Soak(fixed_site, seed, stall_seconds, cleanup)
        has_begun.set()
        started_at = reported_at = time.monotonic()
        warm = None
        while (now := time.monotonic()) < started_at + seconds or not warm:
            soak.run_round()
            assert soak.longest_call_seconds < stall_seconds, f"a call stalled: {_summary(soak, elastic)}"
            if elastic_run.done():
                elastic_run.result()
            if not warm and now > started_at + seconds / 4:
                warm = soak.footprints()
            if now > reported_at + _REPORT_SECONDS:
                print(f"{now - started_at:5.0f} s: {_summary(soak, elastic)}", flush=True)
                reported_at = now
        is_over.set()
        for name, after in soak.footprints().items():
            before = warm[name]
            print(
                f"{name}: {before.descriptors} then {after.descriptors} descriptors, "
                f"{before.private_bytes >> 10:,} then {after.private_bytes >> 10:,} KiB"
            )
            checks.check_growth(name, before, after)
        soak.finish()
        elastic_run.result()
        print(f"Passed: {_summary(soak, elastic)}")


def main() -> int:
    parser = argparse.ArgumentParser("./build.sh soak", description=__doc__)
    parser.add_argument("seconds", type=float, nargs="?", default=60, help="after set-up (default: 60)")
    parser.add_argument("--seed", type=int, default=1, help="decides the events, but not their timing")
    parser.add_argument(
        "--stall",
        type=float,
        default=_STALL_SECONDS,
        metavar="SECONDS",
        help="the longest call allowed (default: 5)",
    )
    arguments = parser.parse_args()
    if not arguments.seconds > 0:
        parser.error(f"{arguments.seconds:g} seconds is too short (give more than 0)")
    try:
        _run(arguments.seconds, arguments.seed, arguments.stall)
    except (AssertionError, VgpuError) as error:
        print(f"soak: failed with seed {arguments.seed}: {error}", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
