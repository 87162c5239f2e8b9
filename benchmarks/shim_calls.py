"""What the shim adds to the calls of a running program."""

from __future__ import annotations

import os
import re
import shutil
import struct
import subprocess
import time
from collections.abc import Callable, Iterator, Sequence

from comparison import BASELINE, OURS, Row, alone, compare, interleave
from simulator import kernels
from stage import Options, Stage, open_stage
from support.client import HIP, MIB, Client, Reply, Route, call_command

_WAIT_EVENTS = 0xC0184B0C
_PATIENCE_SECONDS = 600
_PAIRS_AT_ONCE = 1_000_000
_PROCESS_PAIRS = 7


def _pairs_command(
    client: Client, route: Route, count: int, loop: str = "time_pairs", size_bytes: int = 4096
) -> str:
    functions = (client.symbol(str(route.allocate)), client.symbol(str(route.free)))
    return call_command(loop, count, *functions, size_bytes, route.extra)


def _per_call(client: Client, command: str, count: int) -> Callable[[], float]:
    return lambda: Reply.parse(client.ask(command, _PATIENCE_SECONDS)).result / count


def timed_pairs(
    client: Client, route: Route, count: int, loop: str = "time_pairs", size_bytes: int = 4096
) -> Callable[[], float]:
    return _per_call(client, _pairs_command(client, route, count, loop, size_bytes), count)


def _calls(client: Client, count: int, function: str, *arguments: int) -> Callable[[], float]:
    words = struct.pack("11Q", *arguments, *[0] * (11 - len(arguments)))
    return _per_call(client, call_command("time_calls", count, client.symbol(function), words), count)


def _add_siblings(parent: Client, route: Route, count: int) -> None:
    command = call_command("add_siblings", count, parent.symbol(str(route.allocate)), route.extra)
    parent.ask(command, _PATIENCE_SECONDS)


def _crowd(stage: Stage, count: int) -> None:
    """Brings our slice to `count` processes, the measured one among them."""
    if missing := count - len(stage.ours.usage().processes):
        _add_siblings(*stage.client_on_null_driver(OURS), missing - 1)
    assert len(stage.ours.usage().processes) == count


def _hip_samples(stage: Stage, columns: Sequence[str], count: int) -> dict[str, list[float]]:
    """From several processes in turn: where a process's memory lies changes its speed by a few %."""
    samples: dict[str, list[float]] = {column: [] for column in columns}
    for _ in range(_PROCESS_PAIRS):
        clients = {column: stage.client(column) for column in columns}
        for client in clients.values():
            client.allocate(4096)
        _crowd(stage, count)
        timers = {column: timed_pairs(client, HIP, 2000) for column, client in clients.items()}
        for column, values in interleave(timers, stage.rounds).items():
            samples[column] += values
        for client in clients.values():
            client.kill()
    return samples


def hip_allocation(options: Options) -> Iterator[Row]:
    with open_stage(options) as stage:
        others_count = 1
        for count in (1, 32, 256, 2560):
            # Another library sees only HIP, so its siblings are whole HIP programs: too large for a crowd.
            others = [column for column in stage.columns if column not in (BASELINE, OURS) and count <= 32]
            for column in others * (count - others_count):
                stage.client(column).allocate(4096)
            others_count = count
            samples = _hip_samples(stage, [BASELINE, OURS, *others], count)
            case = f"hipMalloc + hipFree, 4 KiB, {count} in the slice"
            yield compare(case, "x", samples, 1.05 if count <= 256 else None)


def _at_once(commands: Sequence[tuple[Client, str]], callers: int) -> Callable[[], float]:
    """Core time for each pair, so that more callers than cores do not count their waiting."""
    cores = min(callers, len(os.sched_getaffinity(0)))

    def measure() -> float:
        start_ns = time.perf_counter_ns()
        for client, command in commands:
            client.send(command)
        for client, _ in commands:
            client.receive()
        return (time.perf_counter_ns() - start_ns) * cores / _PAIRS_AT_ONCE

    return measure


def _threads(stage: Stage, column: str, count: int) -> Callable[[], float]:
    client, route = stage.client_on_null_driver(column)
    return _at_once(
        [(client, f"threads {count} {_pairs_command(client, route, _PAIRS_AT_ONCE // count)}")], count
    )


def _processes(stage: Stage, column: str, count: int) -> Callable[[], float]:
    clients = [stage.client_on_null_driver(column) for _ in range(count)]
    return _at_once(
        [(each, _pairs_command(each, route, _PAIRS_AT_ONCE // count)) for each, route in clients], count
    )


def _system_calls(client: Client, work: Callable[[], object]) -> int:
    """Those that the client makes during `work`, by strace, but for its talk with us on descriptor 0."""
    command = ["strace", "-e", "trace=!read,write,recvmsg,sendto,sendmsg", "-p", str(client.pid)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as tracer:
        assert tracer.stderr
        tracer.stderr.readline()  # "attached"
        work()
        tracer.terminate()
        return len(re.findall(r"^(?!restart_syscall)\w+\((?!0,)", tracer.stderr.read(), re.MULTILINE))


def driver_allocation(options: Options) -> Iterator[Row]:
    """Only ours: a library that hooks HIP alone never sees these calls."""
    columns: Sequence[str] = (BASELINE, OURS)
    with open_stage(options) as stage:
        clients = {column: stage.client_on_null_driver(column) for column in columns}
        timers = {column: timed_pairs(*clients[column], 20_000) for column in columns}
        single = compare("Driver allocate + free, added", "ns", interleave(timers, stage.rounds), 100)
        yield single
        if shutil.which("strace"):
            counts = [_system_calls(clients[column][0], timers[column]) for column in columns]
            yield alone("  system calls of ours in 20,000 pairs", "calls", [counts[1] - counts[0]], 0)
        for count, target in ((2, round(3 * single.figures[OURS].median)), (20, None)):
            for name, make in (("threads", _threads), ("processes", _processes)):
                samples = interleave({column: make(stage, column, count) for column in columns}, stage.rounds)
                yield compare(f"  {count} {name} at once", "ns", samples, target)
        for count in (100_000, 1_000_000):
            many = {column: timed_pairs(*clients[column], count, "time_many") for column in columns}
            yield compare(f"  with {count:,} live", "ns", interleave(many, 3), None)
        for count, target in ((256, 1000), (2560, None)):
            _crowd(stage, count)
            yield compare(f"  {count} in the slice", "ns", interleave(timers, stage.rounds), target)


def _work(client: Client, case: str) -> Callable[[], float]:
    if case == "hipMemcpy":
        return _calls(client, 50, case, client.allocate(MIB), client.store(bytes(4096)), 4096, 1)
    if case == "hipDeviceSynchronize":
        return _calls(client, 2000, case)
    arguments = client.store(struct.pack("Q", client.store(bytes(8))))
    function = kernels.load_kernel(client, kernels.EMPTY)[1]
    launch = _calls(client, 200, case, function, 1, 1, 1, 64, 1, 1, 0, 0, arguments)
    return lambda: (launch(), client.check("hipDeviceSynchronize"))[0]


def gpu_work(options: Options) -> Iterator[Row]:
    """These times are the simulator's and vary with its threads, so the target is that nothing is wrapped."""
    cases = ("hipModuleLaunchKernel", "hipMemcpy", "hipDeviceSynchronize")
    with open_stage(options) as stage:
        clients = {column: stage.client(column) for column in stage.columns}
        ours, library = clients[OURS], str(options.runtime.hip_library)
        wrapped = [
            case for case in cases if not ours.call("is_in_library", ours.symbol(case), library).status
        ]
        yield alone("Wrapped, of launch, copy and synchronise", "calls", [len(wrapped)], 0)
        for case in cases:
            timers = {column: _work(client, case) for column, client in clients.items()}
            yield compare(f"  {case}", "x", interleave(timers, 2 * stage.rounds), None)

        waits = {}
        for column in (BASELINE, OURS):
            client, route = stage.client_on_null_driver(column)
            waits[column] = _calls(
                client, 100_000, "drmIoctl", route.extra >> 32, _WAIT_EVENTS, client.store(bytes(24))
            )
        yield compare(
            "  the ioctl that waits for the GPU, added", "ns", interleave(waits, stage.rounds), None
        )
