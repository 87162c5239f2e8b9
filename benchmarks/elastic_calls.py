"""What an elastic slice costs a process: its allocations and its ticks."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Iterator

from comparison import BASELINE, OURS, Row, alone, compare, interleave
from shim_calls import timed_pairs
from stage import TIMING_LOOPS, Options, open_bench, processor_seconds, running_agent
from support.bench import SCRIPTS, Bench, Launcher
from support.client import GIB, HIP, MIB, Client
from vgpu.errors import VgpuError

_GUARANTEE_BYTES = 4 * GIB
_LOAN_BYTES = GIB
_MOST_LOANS = 100
_REST_SECONDS = 0.1  # so that each request finds the agent asleep
_PROCESSES = 3
_TICK_WINDOW_SECONDS = 0.3


def allocations(options: Options) -> Iterator[Row]:
    with open_bench(options, "mi300x:2") as bench, running_agent(bench):
        clients = {
            BASELINE: _timing_client(bench, "--gpu", "0", "--memory", "160G"),
            OURS: _timing_client(
                bench, "--gpu", "1", f"--memory={_GUARANTEE_BYTES // GIB}G", "--max-memory=160G"
            ),
        }
        within_guarantee = _pairs_row("  one within the guarantee, with its free", clients, options.rounds)
        for client in clients.values():
            client.allocate(_GUARANTEE_BYTES)
        timers = {column: _next_allocation(client) for column, client in clients.items()}
        samples_ms = interleave(timers, min(options.rounds, _MOST_LOANS))
        if bench.used_bytes(1) < _GUARANTEE_BYTES + len(samples_ms[OURS]) * _LOAN_BYTES:
            raise VgpuError("the driver does not hold the memory that was lent")
        baseline = f"{statistics.median(samples_ms[BASELINE]):.1f} ms"
        yield alone("An allocation that needs a loan of free memory", "ms", samples_ms[OURS], 20, baseline)
        yield within_guarantee
        yield _pairs_row("  one within a loan, with its free", clients, options.rounds)


def _timing_client(bench: Bench, *options: str) -> Client:
    program, launcher = bench.toolchain.client("-O2", TIMING_LOOPS), [SCRIPTS / "vgpu-run", *options, "--"]
    return Launcher(bench, bench.command_environment).client(program=program, launcher=launcher)


def _next_allocation(client: Client) -> Callable[[], float]:
    def measure_ms() -> float:
        time.sleep(_REST_SECONDS)
        start_ns = time.perf_counter_ns()
        client.allocate(_LOAN_BYTES)
        return (time.perf_counter_ns() - start_ns) / 1e6

    return measure_ms


def _pairs_row(case: str, clients: dict[str, Client], rounds: int) -> Row:
    """Of a size that the runtime does not cache, so that each one reaches the shim's budget."""
    timers = {
        column: timed_pairs(client, HIP, 200, size_bytes=16 * MIB) for column, client in clients.items()
    }
    return compare(case, "x", interleave(timers, 4 * rounds), 1.05)


def idle_ticks(options: Options) -> Iterator[Row]:
    with open_bench(options, "mi300x") as bench, running_agent(bench):
        sizes = ("--memory", "4G", "--cus", "32")
        kinds = [
            [start() for _ in range(_PROCESSES)]
            for start in (
                bench.load,
                lambda: bench.run_load(*sizes),
                lambda: bench.run_load(*sizes, "--lend", "cores", "--max-cores", "100"),
            )
        ]
        for load in (load for loads in kinds for load in loads):
            load.launch(1)
            load.wait()
        time.sleep(2)  # until the ticks, and the simulator's own threads, have slowed down
        pids = [[load.pid for load in loads] for loads in kinds]
        windows = [_percents_of_a_core(pids) for _ in range(options.rounds)]
    fixed = [percent - no_shim for no_shim, percent, _ in windows]
    elastic = [percent - no_shim for no_shim, _, percent in windows]
    yield alone("An idle process's ticks in a fixed slice, of a core", "%", fixed, 0.2)
    yield alone("  in one that lends and borrows", "%", elastic, 1, f"{statistics.median(fixed):.2f} %")


def _percents_of_a_core(pids: list[list[int]]) -> list[float]:
    """For one process of each list."""
    started, before = time.monotonic(), [processor_seconds(some) for some in pids]
    time.sleep(_TICK_WINDOW_SECONDS)
    seconds, after = time.monotonic() - started, [processor_seconds(some) for some in pids]
    return [100 * (new - old) / seconds / _PROCESSES for old, new in zip(before, after, strict=True)]
