"""Manage simulated machines and the ROCm runtime that runs on them.

actions:
  fetch   install conda-forge's ROCm runtime into your cache, for a machine that has none
  models  list the GPUs that can be simulated, and whether the runtime here knows them
  books   show the simulated driver's own record of memory and queues
  env     print shell commands that put programs on a simulated machine, outside any slice
  reset   clear the peaks and past queues of an idle simulated machine
"""

from __future__ import annotations

import argparse
import os
import shlex
import sys
from collections.abc import Sequence

from vgpu.base.units import format_cu_list, format_size, mask_of
from vgpu.cli.frame import UsageError, add_json_argument, console, plain, print_json, say
from vgpu.host import open_host
from vgpu.simulator import Machine
from vgpu.simulator.books import Books, Queue
from vgpu.simulator.errors import NoRuntimeError
from vgpu.simulator.fetch import DEFAULT_CHANNEL, PACKAGE, fetch_runtime
from vgpu.simulator.runtime import find_runtime
from vgpu.simulator.spec import presets
from vgpu.slices.host import Host

EXAMPLES = """
  vgpu sim fetch
  vgpu sim models
  vgpu sim books --simulate mi300x:2
  vgpu sim books --simulate mi300x+clock --json
  eval "$(vgpu sim env --simulate mi210+w7900)"
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("action", choices=list(_ACTIONS), metavar="ACTION", help="one of those above")
    parser.add_argument(
        "--channel", default=DEFAULT_CHANNEL, metavar="URL", help="fetch from this mirror of conda-forge"
    )
    add_json_argument(parser)


def run(arguments: argparse.Namespace) -> int:
    _ACTIONS[arguments.action](arguments)
    return 0


def _fetch(arguments: argparse.Namespace) -> None:
    from rich import progress
    from rich.console import Console

    columns = (progress.TextColumn("{task.description}"), progress.BarColumn(), progress.DownloadColumn())
    with progress.Progress(*columns, console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task(f"Fetching {PACKAGE}", total=None)
        runtime = fetch_runtime(
            channel=arguments.channel,
            progress=lambda done, total: bar.update(task, completed=done, total=total),
        )
    print(f"{runtime.name} is in {plain(runtime.prefix)}")


def _models(arguments: argparse.Namespace) -> None:
    newest = max(model.oldest_rocm for model in presets())
    try:
        runtime = find_runtime(oldest=newest)
        note = f"The runtime here is {runtime.name} in {runtime.prefix}."
    except NoRuntimeError as error:
        runtime, note = None, f"No program can run yet: {error}."
    models = [
        {
            "model": model.key,
            "gfx": model.gfx,
            "cus": model.cus,
            "xcds": model.xcds,
            "memory_bytes": model.memory_bytes,
            "modes": [mode.lower() for mode in model.xcds_per_partition],
            "oldest_rocm": ".".join(map(str, model.oldest_rocm)),
            "runs_here": runtime is not None and not runtime.is_older_than(model.oldest_rocm),
        }
        for model in presets()
    ]
    if arguments.json:
        return print_json(models)
    rows = [
        (
            *(model.key, model.gfx, model.cus, model.xcds, format_size(model.memory_bytes or 0)),
            " ".join(model.xcds_per_partition).lower() or "-",
            "yes" if entry["runs_here"] else f"needs ROCm {entry['oldest_rocm']}",
        )
        for model, entry in zip(presets(), models, strict=True)
    ]
    _print_table(("MODEL", "ARCH", "CUS", "XCDS", "MEMORY", "MODES", "RUNS HERE"), rows)
    print(f"\n{plain(note)}")


def _books(arguments: argparse.Namespace) -> None:
    books = _machine(open_host(arguments.simulate)).books()
    if not books.queues_are_complete:
        say("vgpu", "the books are full, and later queues and masks are missing (run vgpu sim reset)")
    if arguments.json:
        return print_json(
            {
                "gpus": [gpu._asdict() | vars(gpu) for gpu in books.gpus],
                "processes": [process._asdict() | vars(process) for process in books.processes],
                "queues": [_queue_json(queue) for queue in books.queues],
            }
        )
    _print_books(books)


def _print_books(books: Books) -> None:
    cards = [
        (
            gpu.index,
            *map(format_size, (gpu.total_bytes, gpu.vram_bytes, gpu.peak_vram_bytes)),
            *(gpu.refusals, gpu.launches),
        )
        for gpu in books.gpus
    ]
    _print_table(("GPU", "VRAM", "USED", "PEAK", "REFUSALS", "LAUNCHES"), cards)
    holders = [
        (process.pid, gpu, format_size(used_bytes), format_size(process.peak_vram_bytes[gpu]))
        for process in books.processes
        for gpu, used_bytes in enumerate(process.vram_bytes)
        if process.peak_vram_bytes[gpu]
    ]
    queues = [
        (queue.pid, queue.gpu, queue.kind, queue.priority, queue.packets, _placement(queue))
        for queue in books.queues
        if queue.live
    ]
    for headings, rows in (
        (("PID", "GPU", "USED", "PEAK"), holders),
        (("PID", "GPU", "QUEUE", "PRIORITY", "PACKETS", "CUS"), queues),
    ):
        if rows:
            print()
            _print_table(headings, rows)


def _placement(queue: Queue) -> str:
    return (_cu_list(queue.mask) or "no mask") + (" (paused)" if queue.paused else "")


def _cu_list(cus: frozenset[int] | None) -> str | None:
    return None if cus is None else format_cu_list(mask_of(cus)) or "none"


def _queue_json(queue: Queue) -> dict[str, object]:
    return queue._asdict() | {
        "mask": _cu_list(queue.mask),
        "masks": [_cu_list(mask) for mask in queue.masks],
        "ran_with": [_cu_list(mask) for mask in queue.ran_with],
        "cus_reached": _cu_list(queue.cus_reached),
        "paused": queue.paused,
        "cu_seconds": queue.cu_seconds,
        "mask_changed_at_ns": queue.mask_changed_at_ns,
    }


def _env(arguments: argparse.Namespace) -> None:
    host = open_host(arguments.simulate)
    _machine(host)
    changes = {
        name: value for name, value in host.environment(os.environ).items() if os.getenv(name) != value
    }
    if arguments.json:
        return print_json(changes)
    for name, value in changes.items():
        sys.stdout.buffer.write(os.fsencode(f"export {name}={shlex.quote(value)}\n"))


def _reset(arguments: argparse.Namespace) -> None:
    _machine(open_host(arguments.simulate)).reset()


def _machine(host: Host) -> Machine:
    if host.machine is None:
        raise UsageError("no simulated machine is named", "add --simulate mi300x, or set VGPU_SIMULATE")
    return host.machine


def _print_table(headings: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    from rich.table import Table

    table = Table(*headings, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*map(str, row))
    console().print(table)


_ACTIONS = {"fetch": _fetch, "models": _models, "books": _books, "env": _env, "reset": _reset}
