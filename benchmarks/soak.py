"""Run 40 slices and 300 processes on 8 simulated GPUs, under kills, stops, resizes and restarts."""

from __future__ import annotations

import argparse
import random
import resource
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

import soak_checks as checks
from soak_daemon import Daemon
from soak_tenants import LIMITS_BYTES, SLICES_PER_GPU, Tenant, Worker
from support.bench import Bench
from support.toolchain import Toolchain
from vgpu.errors import VgpuError
from vgpu.host import open_host
from vgpu.simulator.runtime import find_runtime

_GPU_COUNT, _PROCESS_COUNT = 8, 300
_SLICES_IN_A_ROUND = 4
_STALL_SECONDS = 5
_REPORT_SECONDS = 60


class Soak:
    """Each round sets all the workers of a few slices allocating, disturbs them, and checks the machine."""

    def __init__(self, bench: Bench, seed: int, cleanup: ExitStack) -> None:
        assert bench.machine
        self._bench, self._machine, self._dice = bench, bench.machine, random.Random(seed)
        self._host = open_host(bench.spec, bench.command_environment)
        program = bench.toolchain.client(Path(__file__).with_name("soak_routes.c"))
        count = _GPU_COUNT * SLICES_PER_GPU
        self._tenants = [
            Tenant(bench, self._host, program, number, len(range(number, _PROCESS_COUNT, count)))
            for number in range(count)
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
        books = self._machine.books()
        held = checks.held_bytes(books, self._tenants)
        checks.check_limits(books, held, self._allowed)
        checks.check_ledgers(held)
        checks.check_masks(books, self._tenants)
        assert set(self._lasting_daemon.scrape()) == {tenant.name for tenant in self._tenants}
        self._allowed = {tenant: max(tenant.limit_bytes, held[tenant]) for tenant in self._tenants}
        self._machine.reset_peaks()


def _summary(soak: Soak) -> str:
    counts = ", ".join(f"{count:,} {name}" for name, count in sorted(soak.counts.items()))
    return f"{counts}; longest call {soak.longest_call_seconds:.2f} s"


def _run(seconds: float, seed: int, stall_seconds: float) -> None:
    most_descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_descriptors, most_descriptors))
    with ExitStack() as cleanup:
        toolchain = Toolchain(Path(cleanup.enter_context(tempfile.TemporaryDirectory())))
        runtime, folder = find_runtime(), Path(tempfile.mkdtemp(prefix="vgpu-soak-", dir="/dev/shm"))
        bench = Bench(f"mi300x:{_GPU_COUNT}", runtime, toolchain, folder)
        cleanup.callback(bench.close)
        # As installed, with bytecode: the soak starts many commands.
        bench.command_environment.pop("PYTHONDONTWRITEBYTECODE", None)
        bench.command_environment["PYTHONPYCACHEPREFIX"] = str(folder / "bytecode")
        print("Starting the slices", flush=True)
        soak = Soak(bench, seed, cleanup)
        started_at = reported_at = time.monotonic()
        warm = None
        while (now := time.monotonic()) < started_at + seconds or not warm:
            soak.run_round()
            assert soak.longest_call_seconds < stall_seconds, f"a call stalled: {_summary(soak)}"
            if not warm and now > started_at + seconds / 4:
                warm = soak.footprints()
            if now > reported_at + _REPORT_SECONDS:
                print(f"{now - started_at:5.0f} s: {_summary(soak)}", flush=True)
                reported_at = now
        for name, after in soak.footprints().items():
            before = warm[name]
            print(
                f"{name}: {before.descriptors} then {after.descriptors} descriptors, "
                f"{before.private_bytes >> 10:,} then {after.private_bytes >> 10:,} KiB"
            )
            checks.check_growth(name, before, after)
        soak.finish()
        print(f"Passed: {_summary(soak)}")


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
