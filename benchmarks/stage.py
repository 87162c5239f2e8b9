"""A simulated machine with one environment for each column: no shim, ours, and any other audit library."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from comparison import BASELINE, OURS
from support.bench import Bench, Launcher
from support.client import GIB, Client, Route
from support.toolchain import Toolchain
from vgpu.simulator.runtime import Runtime

_HERE = Path(__file__).parent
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
        self._program = options.toolchain.client("-O2", _HERE / "timing.c")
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
def open_stage(options: Options) -> Iterator[Stage]:
    # In shared memory, where slices really live.
    folder = Path(tempfile.mkdtemp(prefix="vgpu-bench-", dir="/dev/shm"))
    bench = Bench("mi300x", options.runtime, options.toolchain, folder)
    try:
        yield Stage(options, bench)
    finally:
        bench.close()
