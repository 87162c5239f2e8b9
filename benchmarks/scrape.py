"""What vgpud costs: the time of a scrape, its idle load and its memory.

    python benchmarks/scrape.py [--slices N]... [--idle-seconds S]

vgpud, the registry, the ledgers and the processes are real. Each process holds one ledger slot's lock, and
does nothing else. The slots and KFD's files are written here, as the simulated driver has no room for
10,000 processes, so a real sysfs may cost more or less than these files do.
"""

from __future__ import annotations

import argparse
import contextlib
import fcntl
import json
import os
import statistics
import struct
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator, Sequence
from pathlib import Path

import psutil

from vgpu.base import files
from vgpu.base.units import GIB, MIB
from vgpu.host import open_host
from vgpu.placement.allocation import Allocation
from vgpu.registry import folder as entry
from vgpu.registry import record
from vgpu.registry.transaction import Transaction
from vgpu.slices.host import Host

PROCESSES_PER_SLICE = 10
PROCESS_BYTES = 64 * MIB
SCRAPES = 20

# Version 1 of csrc/core/region.h.
_SLOT_COUNT_AT, _GPU_IDS_AT, _SLOTS_AT, _COLUMNS_AT, _COLUMN_BYTES = 12, 1536, 40960, 303104, 135168
_GENERATION = 1


def measure(slice_counts: Sequence[int] = (100, 1000), idle_seconds: float = 60) -> list[dict[str, float]]:
    """Figures for each size of machine. The idle load is measured on the first."""
    return [_measure(count, 0 if place else idle_seconds) for place, count in enumerate(slice_counts)]


def _measure(slice_count: int, idle_seconds: float) -> dict[str, float]:
    with _machine(slice_count) as environment, _daemon(environment) as (daemon, url):
        _check(_scrape(url)[1], slice_count)
        before = sum(daemon.cpu_times()[:2])
        seconds = [_scrape(url)[0] for _ in range(SCRAPES)]
        after = sum(daemon.cpu_times()[:2])
        figures = {
            "slices": slice_count,
            "processes": slice_count * PROCESSES_PER_SLICE,
            "scrape_median_ms": 1e3 * statistics.median(seconds),
            "scrape_worst_ms": 1e3 * max(seconds),
            "scrape_cpu_ms": 1e3 * (after - before) / SCRAPES,
        }
        if idle_seconds:
            time.sleep(idle_seconds)
            figures["idle_percent"] = 100 * (sum(daemon.cpu_times()[:2]) - after) / idle_seconds
        return {**figures, "resident_mb": daemon.memory_info().rss / 1e6}


def _scrape(url: str) -> tuple[float, str]:
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    started = time.perf_counter()
    with opener.open(f"{url}metrics", timeout=60) as response:
        body = response.read()
    return time.perf_counter() - started, body.decode()


def _check(exposition: str, slice_count: int) -> None:
    """A scrape that skipped the work would be fast."""
    for name, each in (("vgpu_slice_memory_used_bytes", PROCESS_BYTES), ("vgpu_slice_occupied_cus", 1)):
        values = [float(line.split()[-1]) for line in exposition.splitlines() if line.startswith(f"{name}{{")]
        if values != [PROCESSES_PER_SLICE * each] * slice_count:
            raise RuntimeError(f"{name} is wrong: {len(values)} series, the first {values[:1]}")


@contextlib.contextmanager
def _daemon(environment: dict[str, str]) -> Iterator[tuple[psutil.Process, str]]:
    command = [sys.executable, "-m", "vgpu.cli.daemon", "--listen", "127.0.0.1:0"]
    with subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True) as daemon:
        try:
            line = next(line for line in daemon.stderr or () if "listening on" in line)
            yield psutil.Process(daemon.pid), line.split()[-1]
        finally:
            daemon.terminate()


@contextlib.contextmanager
def _machine(slice_count: int) -> Iterator[dict[str, str]]:
    """Eight MI300Xs and their slices, in memory as /run and /sys are."""
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("VGPU_")}
    pids: list[int] = []
    reader, writer = os.pipe()
    with tempfile.TemporaryDirectory(prefix="vgpu-scrape-", dir="/dev/shm") as folder:
        try:
            environment = {**inherited, "VGPU_STATE_DIR": folder}
            environment["VGPU_SYSROOT"] = str(open_host("mi300x:8", environment).sysroot)
            host = open_host(None, environment)
            # In one transaction, since each one reads every slice.
            with host.transaction() as change:
                for number in range(slice_count):
                    pids += _add_slice(host, change, number, reader)
            yield environment
        finally:
            # The processes read this pipe, so they end with us however we end.
            os.close(writer)
            os.close(reader)
            for pid in pids:
                os.waitpid(pid, 0)


def _add_slice(host: Host, change: Transaction, number: int, pipe: int) -> list[int]:
    gpu = host.gpus()[number % len(host.gpus())]
    share = Allocation(gpu, GIB, 0xFF << number % 38 * 8, exclusive=True)
    labels = {
        "namespace": f"team-{number % 7}",
        "pod": f"server-{number}",
        "container": "main",
        "tier": "web",
    }
    content = record.Record(f"slice-{number}", record.POD, "", time.time(), (share,), labels)
    slice_id = change.add(content)
    with host.registry.opened(slice_id) as folder, files.closing(entry.open_ledger(folder)) as handle:
        path = f"/proc/self/fd/{handle}"
        pids = [_start_holder(path, slot, pipe) for slot in range(PROCESSES_PER_SLICE)]
        with files.closing(os.open(path, os.O_WRONLY)) as ledger:
            _fill_ledger(ledger, gpu.gpu_id, pids)
    for pid in pids:
        process = Path(host.sysroot, f"sys/class/kfd/kfd/proc/{pid}")
        (process / f"stats_{gpu.gpu_id}").mkdir(parents=True)
        (process / f"stats_{gpu.gpu_id}/cu_occupancy").write_text("1\n")
        (process / f"vram_{gpu.gpu_id}").write_text(f"{PROCESS_BYTES}\n")
    return pids


def _start_holder(ledger_path: str, slot: int, pipe: int) -> int:
    with files.closing(os.open(ledger_path, os.O_RDWR)) as ledger:
        fcntl.fcntl(ledger, fcntl.F_OFD_SETLK, struct.pack("hhqqi4x", fcntl.F_WRLCK, 0, 1 + slot, 1, 0))
        actions = [(os.POSIX_SPAWN_DUP2, pipe, 0), (os.POSIX_SPAWN_DUP2, ledger, 3)]
        return os.posix_spawn("/bin/sh", ["sh", "-c", "read line"], {}, file_actions=actions)


def _fill_ledger(ledger: int, gpu_id: int, pids: Sequence[int]) -> None:
    namespace = os.stat("/proc/self/ns/pid").st_ino
    slots = (struct.pack("<IIQQI20x16s", _GENERATION, pid, namespace, 1, 0, b"sh") for pid in pids)
    os.ftruncate(ledger, _COLUMNS_AT + _COLUMN_BYTES)
    os.pwrite(ledger, b"".join(slots), _SLOTS_AT)
    os.pwrite(ledger, struct.pack("<Q", _GENERATION << 48 | PROCESS_BYTES) * len(pids), _COLUMNS_AT)
    os.pwrite(ledger, struct.pack("<I", len(pids)), _SLOT_COUNT_AT)
    os.pwrite(ledger, struct.pack("<I", gpu_id), _GPU_IDS_AT)


def main() -> None:
    parser = argparse.ArgumentParser(description="Measure vgpud's scrape time, idle load and memory.")
    parser.add_argument("--slices", type=int, action="append", help="default: 100, then 1000")
    parser.add_argument("--idle-seconds", type=float, default=60)
    arguments = parser.parse_args()
    for figures in measure(arguments.slices or (100, 1000), arguments.idle_seconds):
        print(json.dumps({name: round(value, 2) for name, value in figures.items()}))


if __name__ == "__main__":
    main()
