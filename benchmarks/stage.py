"""A simulated machine with one environment for each column: no shim, ours, and any other audit library."""

from __future__ import annotations

import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import NamedTuple

from comparison import BASELINE, OURS
from support.agent import Agent
from support.bench import Bench, Launcher
from support.client import GIB, Client, Route
from support.toolchain import Toolchain
from vgpu.errors import VgpuError
from vgpu.simulator.runtime import Runtime

_HERE = Path(__file__).parent
TIMING_LOOPS = _HERE / "timing.c"
_VARIABLES = {"HIP_DEVICE_MEMORY_LIMIT": "65536m", "HSA_CU_MASK": "0:0-75"}


class Options(NamedTuple):
    runtime: Runtime
    toolchain: Toolchain
    rounds: int
    others: Sequence[Path]


class Stage:
    def __init__(self, options: Options, bench: Bench) -> None:
        self.bench = bench
        self.rounds = options.rounds
        self.ours = bench.make_slice(64 * GIB, range(76), variables=_VARIABLES)
        self.columns: dict[str, Launcher] = {BASELINE: bench, OURS: self.ours}
        for number, path in enumerate(options.others):
            cache = bench.folder / f"cache-{number}"
            self.columns[path.name] = bench.hami(
                LD_AUDIT=path, HIP_DEVICE_MEMORY_SHARED_CACHE=cache, **_VARIABLES
            )
        self._program = options.toolchain.client("-O2", TIMING_LOOPS)
        self._null_driver = options.toolchain.library("null_driver.so", "-O2", _HERE / "null_driver.c")

    def client(self, column: str) -> Client:
        return self.columns[column].client(program=self._program)

    def client_on_null_driver(self, column: str) -> tuple[Client, Route]:
        """The simulator still serves the topology."""
        preload = f"{self._null_driver}:{self.bench.environment['LD_PRELOAD']}"
        return self.columns[column].light_client(program=self._program, LD_PRELOAD=preload)

    def bare_variables(self) -> Launcher:
        return self.bench.hami(**_VARIABLES)


@contextmanager
def open_bench(options: Options, spec: str) -> Iterator[Bench]:
    # In shared memory, where slices really live.
    folder = Path(tempfile.mkdtemp(prefix="vgpu-bench-", dir="/dev/shm"))
    with closing(Bench(spec, options.runtime, options.toolchain, folder)) as bench:
        yield bench


@contextmanager
def open_stage(options: Options) -> Iterator[Stage]:
    with open_bench(options, "mi300x") as bench:
        yield Stage(options, bench)


@contextmanager
def running_agent(bench: Bench) -> Iterator[Agent]:
    agent = Agent(bench)
    try:
        agent.wait_for_log("serving")
        yield agent
    finally:
        status = agent.stop()
    if status != 0:
        raise VgpuError(f"the agent ended with status {status}: {agent.log}")


def processor_seconds(pids: Iterable[int]) -> float:
    """Of all their threads, by the scheduler's own count. Clock ticks would round small shares to nothing."""
    counts = (path for pid in pids for path in Path(f"/proc/{pid}/task").glob("*/schedstat"))
    return sum(int(path.read_text().split()[0]) for path in counts) / 1e9
