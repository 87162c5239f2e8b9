"""What the shim and vgpu-run add to starting a program."""

from __future__ import annotations

import os
import shutil
import subprocess
import time
import venv
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path

import _cffi_backend
import psutil

import vgpu
import vgpu_shim
from comparison import BASELINE, OURS, Row, alone, compare, interleave
from stage import Options, open_stage
from support import wait_for
from support.bench import SCRIPTS, Launcher, changed
from support.client import GIB, Client
from vgpu.host import open_host
from vgpu.request.parse import parse_request
from vgpu.slices import book

_IDLE_SECONDS = 15
_BOOKED_SLICES = 100
# What any program of its kind pays, with none of vgpu's code. Like vgpu-run, it collects no garbage.
_LIBRARIES_ALONE = (
    "import gc; gc.disable(); import _cffi_backend, argparse, contextlib, json, os, pathlib, signal;"
    " os.fork() or os.execv('/bin/true', ['true']); os.wait(); os._exit(0)"
)


def _loading_only(launcher: Launcher) -> dict[str, str]:
    """Without the simulator, which is in no real process."""
    prefixes = ("LD_AUDIT", "GLIBC_", "HIP_", "HSA_")
    return {name: value for name, value in launcher.environment.items() if name.startswith(prefixes)}


def _starts(timer: Client, environment: Mapping[str, str]) -> Callable[[], float]:
    variables = b"".join(os.fsencode(f"{name}={value}\0") for name, value in environment.items()) + b"\0"
    return lambda: timer.call("time_starts", 20, "/bin/true", variables).result / 20


def _private_kib(environment: Mapping[str, str]) -> Callable[[], float]:
    def measure() -> float:
        lines = subprocess.check_output(["/bin/cat", "/proc/self/smaps_rollup"], env=environment, text=True)
        return next(int(line.split()[1]) for line in lines.splitlines() if line.startswith("Anonymous:"))

    return measure


def plain_programs(options: Options) -> Iterator[Row]:
    with open_stage(options) as stage:
        timer = stage.client(BASELINE)
        environments = {column: _loading_only(launcher) for column, launcher in stage.columns.items()}

        def start_up(case: str, target: float | None, chosen: Mapping[str, Mapping[str, str]]) -> Row:
            timers = {column: _starts(timer, environment) for column, environment in chosen.items()}
            return compare(case, "x", interleave(timers, 4 * stage.rounds), target)

        yield start_up("Starting /bin/true", 1.12, environments)
        bare = {BASELINE: environments[BASELINE], OURS: _loading_only(stage.bare_variables())}
        yield start_up("  no slice folder, as the first process", None, bare)
        stage.bare_variables().client()
        yield start_up("  no slice folder, as a later process", 1.12, bare)
        yield _private_memory("Private memory with no GPU use, added", environments, stage.rounds)

        # Ten times the loader's work for /bin/true, which maps itself, libc and the loader.
        (source := stage.bench.folder / "empty.c").write_text("int nothing(void) { return 0; }")
        libraries = [
            options.toolchain.library(f"lib{n}.so", source, f"-Wl,-soname,lib{n}.so") for n in range(27)
        ]
        loading = {"LD_PRELOAD": ":".join(map(str, libraries))}
        larger = {column: {**environment, **loading} for column, environment in environments.items()}
        yield start_up("Starting it with ten times the libraries", 1.12, larger)
        yield _private_memory("  its private memory, added", larger, stage.rounds)


def _private_memory(case: str, environments: Mapping[str, Mapping[str, str]], rounds: int) -> Row:
    sizes = {column: _private_kib(environment) for column, environment in environments.items()}
    return compare(case, "KiB", interleave(sizes, rounds), 100)


def _wall_time(command: Sequence[str | Path], environment: Mapping[str, str]) -> Callable[[], float]:
    def measure() -> float:
        start_ns = time.perf_counter_ns()
        subprocess.run(command, env=environment, stderr=subprocess.DEVNULL, check=True)
        return time.perf_counter_ns() - start_ns

    return measure


def _as_installed(folder: Path) -> Path:
    """As from a wheel. In an editable install, `python -c pass` already imports much of what we need."""
    venv.create(folder, symlinks=True)
    (packages,) = folder.glob("lib/*/site-packages")
    for path in (*vgpu.__path__, *vgpu_shim.__path__, *psutil.__path__, _cffi_backend.__file__):
        (packages / Path(path).name).symlink_to(path)
    shutil.copy(SCRIPTS / "vgpu-run", folder / "bin")
    script = (SCRIPTS / ".vgpu-run.py").read_text().partition("\n")[2]
    (folder / "bin/.vgpu-run.py").write_text(f"#!{folder}/bin/python\n{script}")
    return folder / "bin"


def supervisor(options: Options) -> Iterator[Row]:
    with open_stage(options) as stage:
        bench = stage.bench
        # As on a real machine: a topology to read, no simulator to set up, and bytecode, which pip writes.
        environment = changed(
            bench.command_environment,
            {
                "VGPU_SIMULATE": None,
                "VGPU_ADMIN_FILE": None,
                "VGPU_SYSROOT": bench.sysroot,
                "PYTHONDONTWRITEBYTECODE": None,
                "PYTHONPYCACHEPREFIX": bench.folder / "bytecode",
            },
        )
        scripts = _as_installed(bench.folder / "venv")
        run = [scripts / "vgpu-run", "--memory", "256M", "--"]
        commands = {BASELINE: [scripts / "python", "-c", "pass"], OURS: [*run, "true"]}
        timers = {column: _wall_time(command, environment) for column, command in commands.items()}
        yield compare("vgpu-run -- true, over python -c pass", "ms", interleave(timers, stage.rounds), 40)
        least = {**timers, OURS: _wall_time([scripts / "python", "-c", _LIBRARIES_ALONE], environment)}
        yield compare(
            "  a script with its libraries and none of vgpu", "ms", interleave(least, stage.rounds), None
        )
        with_rules = changed(environment, {"VGPU_ADMIN_FILE": bench.folder / "admin.toml"})
        ruled = {**timers, OURS: _wall_time(commands[OURS], with_rules)}
        yield compare("  with an admin file", "ms", interleave(ruled, stage.rounds), None)
        with ExitStack() as stack:
            host = open_host(environ=environment)
            for _ in range(_BOOKED_SLICES):
                stack.callback(
                    book.book(host, parse_request(memory="256M"), book.Description()).release, False
                )
            yield compare(
                f"  with {_BOOKED_SLICES} slices booked", "ms", interleave(timers, stage.rounds), 40
            )
        holder, route = bench.light_client()
        holder.allocate(8 * GIB, route)
        bench.machine.refresh_sysfs()
        yield compare("  on a card whose memory is in use", "ms", interleave(timers, stage.rounds), 40)

        with subprocess.Popen([*run, "cat"], env=environment, stdin=subprocess.PIPE) as idle:
            process = psutil.Process(idle.pid)
            wait_for(process.children, "the command to start")
            time.sleep(_IDLE_SECONDS)
            before_ns = _cpu_ns(idle.pid)
            time.sleep(_IDLE_SECONDS)
            busy_percent = (_cpu_ns(idle.pid) - before_ns) / _IDLE_SECONDS / 1e7
            yield alone("  the supervisor's resident memory", "MB", [process.memory_info().rss / 1e6], 25)
            yield alone("  its use of a core when idle", "%", [busy_percent], None)


def _cpu_ns(pid: int) -> int:
    return sum(int(path.read_text().split()[0]) for path in Path(f"/proc/{pid}/task").glob("*/schedstat"))
