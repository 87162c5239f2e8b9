"""Four quarter slices and a best-effort job, on a machine with a clock.

GPU 0 has fixed slices and GPU 1 has slices that lend. Both get the same work at the same time, so both meet
the same noise. Everything but the owners' latency is read from the simulated driver's books.
"""

from __future__ import annotations

import math
import random
import statistics
import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from comparison import Row, alone
from stage import Options, open_bench, running_agent
from support.bench import Bench
from vgpu.errors import VgpuError
from vgpu.simulator.books import Books
from vgpu.simulator.load import Load, Request, workgroups_for

_OWNERS = 4
_REQUEST_SECONDS = 0.02
_USABLE_CUS = 72  # of a quarter's 76, since its poorest XCD has 9
_JOB_LAUNCH_SECONDS = 0.05
_LEAD_SECONDS = 2.0  # for the first loans to be made
_BUSY_SHARE = 0.3
_WAKE_PERIOD_SECONDS = 1.6
_SEED = 1

Spells = list[tuple[float, float]]


class _Owner(NamedTuple):
    cus: frozenset[int]
    spells: Spells
    requests: list[Request]

    def first_requests(self) -> list[Request]:
        """Those that ended a time of idleness."""
        return [next(one for one in self.requests if one.started_ns >= at * 1e9) for at, _ in self.spells]


class _Outcome(NamedTuple):
    """What happened on one GPU."""

    latencies_ms: list[float]
    first_latencies_ms: list[float]
    recalls_ms: list[float]  # for each wake that found the job on the owner's CUs
    used_idle_percent: float
    changes_per_second: float


def waking_owners(options: Options) -> Iterator[Row]:
    """The owners wake in turn, for one request each."""
    chance, step_seconds = random.Random(_SEED), _WAKE_PERIOD_SECONDS / _OWNERS
    # At random within the step, or every wake would meet the ticks at the same moment.
    starts = [(wake + chance.random() / 4) * step_seconds for wake in range(_OWNERS * (options.rounds + 2))]
    plans = [[(at, at + _REQUEST_SECONDS) for at in starts[owner::_OWNERS]] for owner in range(_OWNERS)]
    fixed, lending = _run(options, plans, starts[-1] + step_seconds)
    if not lending.recalls_ms:
        raise VgpuError("no owner found its CUs on loan when it woke")
    case = "From an owner's wake to no borrower on its CUs, p99"
    yield alone(case, "ms", [_p99(lending.recalls_ms)], 50, f"{max(fixed.recalls_ms, default=0):.0f} ms")
    case = f"  the {len(lending.recalls_ms)} of {len(starts)} wakes that found one there"
    yield alone(case, "ms", lending.recalls_ms, None)
    baseline = f"{statistics.median(fixed.first_latencies_ms):.1f} ms"
    yield alone("  the request that it wakes for (model)", "ms", lending.first_latencies_ms, None, baseline)


def four_quarters(options: Options) -> Iterator[Row]:
    chance, seconds = random.Random(_SEED), max(10, 2 * options.rounds)
    fixed, lending = _run(options, [_spells(chance, seconds) for _ in range(_OWNERS)], seconds)
    case, baseline = "The job's part of the idle CU time (model)", f"{fixed.used_idle_percent:.0f} %"
    yield alone(case, "%", [lending.used_idle_percent], 80, baseline)._replace(is_target_least=True)
    fixed_ms = _p99(fixed.latencies_ms)
    case = f"  the owners' p99 of {len(lending.latencies_ms)} requests (model)"
    yield alone(case, "x", [_p99(lending.latencies_ms) / fixed_ms], 1.05, f"{fixed_ms:.1f} ms")
    case, baseline = "  mask changes and pauses on the GPU", f"{fixed.changes_per_second:.1f} /s"
    yield alone(case, "/s", [lending.changes_per_second], None, baseline)


def _spells(chance: random.Random, seconds: float) -> Spells:
    """Spells of 2 to 4 seconds at random times, which fill `_BUSY_SHARE` of the run."""

    def parts(count: int, total: float) -> list[float]:
        weights = [chance.uniform(1, 2) for _ in range(count)]
        return [total * weight / sum(weights) for weight in weights]

    count = round(seconds * _BUSY_SHARE / 3)
    rests = parts(count, seconds * (1 - _BUSY_SHARE))
    spells, at = [], -chance.random() * rests[0]
    for rest, busy in zip(rests, parts(count, seconds * _BUSY_SHARE), strict=True):
        spells.append((at + rest, at := at + rest + busy))
    return spells


def _run(options: Options, plans: Sequence[Spells], seconds: float) -> list[_Outcome]:
    with open_bench(options, "mi300x:2+clock") as bench, running_agent(bench):
        # The jobs come first, since a best-effort program cannot even start while no CU is idle.
        jobs = _started([bench.run_load("--gpu", gpu, "--memory", "8G", "--best-effort") for gpu in "01"])
        owners = [_start_owners(bench, "--gpu", "0"), _start_owners(bench, "--gpu", "1", "--lend", "cores")]
        for job in jobs:
            job.start(workgroups_for(_JOB_LAUNCH_SECONDS, bench.gpus[0].cus), launches=4)
        begin = time.monotonic() + _LEAD_SECONDS
        plans = [[(begin + start, begin + end) for start, end in spells] for spells in plans]
        for loads in owners:
            for load, spells in zip(loads, plans, strict=True):
                load.start(workgroups_for(_REQUEST_SECONDS, _USABLE_CUS), spells=spells)
        before, after = (_books_at(bench, moment) for moment in (begin, begin + seconds))
        outcomes = []
        for job, loads in zip(jobs, owners, strict=True):
            results = [
                _Owner(_cus_of(after, load), spells, load.stop())
                for load, spells in zip(loads, plans, strict=True)
            ]
            outcomes.append(_outcome(len(outcomes), job, results, before, after, seconds))
        bench.cleanup.close()  # before the agent ends, or the paused job would warn of that
        return outcomes


def _start_owners(bench: Bench, *options: str) -> list[Load]:
    return _started([bench.run_load("--memory", "8G", "--cores", "25", *options) for _ in range(_OWNERS)])


def _started(loads: list[Load]) -> list[Load]:
    for load in loads:
        load.launch(1)  # the runtime makes its queues at the first
        load.wait()
    return loads


def _books_at(bench: Bench, moment: float) -> Books:
    time.sleep(max(0, moment - time.monotonic()))
    return bench.machine.books()


def _cus_of(books: Books, load: Load) -> frozenset[int]:
    return frozenset().union(*(queue.cus_reached for queue in books.compute_queues if queue.pid == load.pid))


def _outcome(
    gpu: int, job: Load, owners: Sequence[_Owner], before: Books, after: Books, seconds: float
) -> _Outcome:
    def job_cu_seconds(books: Books) -> float:
        return sum(queue.cu_seconds for queue in books.compute_queues if queue.pid == job.pid)

    def changes(books: Books) -> int:
        return books.gpus[gpu].mask_changes + books.gpus[gpu].queue_updates

    recalls_ms = []
    for owner in owners:
        for request in owner.first_requests():
            vacated_ns = after.vacated_at_ns(job.pid, gpu, owner.cus, request.started_ns) or math.inf
            recalls_ms += [(vacated_ns - request.started_ns) / 1e6] if vacated_ns > request.started_ns else []
    busy_cu_seconds = sum(len(one.cus) * (end - start) for one in owners for start, end in one.spells)
    idle_cu_seconds = after.gpus[gpu].cus * seconds - busy_cu_seconds
    return _Outcome(
        [1e3 * request.seconds for owner in owners for request in owner.requests],
        [1e3 * request.seconds for owner in owners for request in owner.first_requests()],
        recalls_ms,
        100 * (job_cu_seconds(after) - job_cu_seconds(before)) / idle_cu_seconds,
        (changes(after) - changes(before)) / seconds,
    )


def _p99(values: Sequence[float]) -> float:
    return sorted(values)[math.ceil(0.99 * len(values)) - 1]
