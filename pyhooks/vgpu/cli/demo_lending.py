"""The demo's second act: a batch job speeds up while a server idles, and gives way when it wakes.

It always runs on a simulated machine of its own, whose clock times the launches and whose books show the CUs.
"""

from __future__ import annotations

import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

from vgpu.errors import VgpuError
from vgpu.host import open_host
from vgpu.simulator import Machine
from vgpu.simulator.load import Load, Request, workgroups_for
from vgpu.simulator.runtime import Runtime

_SCRIPTS = Path(sys.executable).parent
_SERVER = "--memory 16G --cores 75 --lend cores"
_BATCH = "--memory 16G --cores 25 --max-cores 100"
# Not the caller's choice of GPUs, its slice or its admin file, which are about another machine.
_INHERITED = ("PATH", "HOME", "TMPDIR", "LD_LIBRARY_PATH", "PYTHONPATH")
_REQUEST_SECONDS = 0.02
_PHASE_SECONDS = 0.5
_DEADLINE_SECONDS = 30


def show_lending(runtime: Runtime) -> None:
    model = "mi210" if runtime.is_older_than((6,)) else "mi300x"
    print(f"\nLending, with `vgpu agent`, on a simulated {model.upper()} whose clock is a model:\n")
    print(f"  server  vgpu-run {_SERVER}\n  batch   vgpu-run {_BATCH}\n", flush=True)
    with tempfile.TemporaryDirectory(prefix="vgpu-demo-") as folder:
        environment = {name: os.environ[name] for name in _INHERITED if name in os.environ}
        environment |= {"VGPU_STATE_DIR": folder, "VGPU_ADMIN_FILE": os.devnull}
        environment |= {"VGPU_SIMULATE": f"{model}+clock", "VGPU_ROCM_PATH": str(runtime.prefix)}
        machine = open_host(None, environment).machine
        assert machine is not None
        with (
            _agent(environment),
            Load(environment, [_SCRIPTS / "vgpu-run", *_SERVER.split(), "--"]) as server,
            Load(environment, [_SCRIPTS / "vgpu-run", *_BATCH.split(), "--"]) as batch,
        ):
            _play(machine, server, batch)


@contextlib.contextmanager
def _agent(environment: Mapping[str, str]) -> Iterator[None]:
    command = [str(_SCRIPTS / "vgpu"), "agent"]
    with subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True) as agent:
        try:
            assert agent.stderr is not None
            if "serving" not in (line := agent.stderr.readline()):
                raise VgpuError(f"the agent did not start: {line.strip()}", "run vgpu doctor")
            yield
        finally:
            agent.terminate()


def _play(machine: Machine, server: Load, batch: Load) -> None:
    def cus_of(load: Load) -> frozenset[int]:
        queues = [queue for queue in machine.books().compute_queues if queue.pid == load.pid]
        return frozenset().union(*(queue.mask or () for queue in queues))

    def watch_batch() -> tuple[int, float]:
        """Its CUs, and its work in a second."""
        before = _work_done(machine, batch)
        time.sleep(_PHASE_SECONDS)
        after = _work_done(machine, batch)
        return len(cus_of(batch)), (after[1] - before[1]) / (after[0] - before[0])

    def print_phase(state: str, cus: int, speed: float, requests: Sequence[Request]) -> None:
        latency = f"{1e3 * statistics.median(one.seconds for one in requests):.0f} ms" if requests else "-"
        print(f"  {state:8}{latency:17}{cus:<13}{speed / usual_speed:.1f} x", flush=True)

    for load in (server, batch):
        load.launch(1)
        load.wait()
    server_cus, card = cus_of(server), machine.books().gpus[0]
    workgroups = workgroups_for(_REQUEST_SECONDS, len(server_cus) - len(server_cus) % card.xcds)
    print(f"  {'SERVER':8}{'LATENCY (MODEL)':17}{'BATCH CUS':13}BATCH SPEED (MODEL)")

    server.start(workgroups)
    batch.start(workgroups, launches=8)
    _wait_until(lambda: server_cus.isdisjoint(cus_of(batch)), "keep the batch job to its own CUs")
    cus, usual_speed = watch_batch()
    print_phase("busy", cus, usual_speed, server.stop())

    _wait_until(lambda: server_cus <= cus_of(batch), "lend the idle server's CUs")
    print_phase("idle", *watch_batch(), [])

    woke_ns = time.monotonic_ns()
    server.start(workgroups)
    _wait_until(lambda: server_cus.isdisjoint(cus_of(batch)), "recall the server's CUs")
    print_phase("awake", *watch_batch(), server.stop())
    if vacated_ns := machine.books().vacated_at_ns(batch.pid, card.index, server_cus, woke_ns):
        delay_ms = (vacated_ns - woke_ns) / 1e6
        print(f"\n  In this model, the server had its CUs to itself again {delay_ms:.0f} ms after it woke.")


def _work_done(machine: Machine, load: Load) -> tuple[float, float]:
    """The time, and the load's CU seconds until then."""
    now, books = time.monotonic(), machine.books()
    return now, sum(queue.cu_seconds for queue in books.compute_queues if queue.pid == load.pid)


def _wait_until(condition: Callable[[], bool], action: str) -> None:
    deadline = time.monotonic() + _DEADLINE_SECONDS
    while not condition():
        if time.monotonic() > deadline:
            raise VgpuError(f"the agent did not {action} within {_DEADLINE_SECONDS} s", "run vgpu doctor")
        time.sleep(0.05)
