"""Change a slice. Running programs see a new memory limit at once, and other changes within 250 ms.

Lowering kills nothing: what the programs still hold stays booked until they let it go.
"""

from __future__ import annotations

import argparse
import math
from collections.abc import Iterator

from vgpu.base.units import format_count, format_cu_list, format_duration, format_size
from vgpu.cli import slice_options
from vgpu.cli.frame import UsageError, plain, say
from vgpu.host import open_host
from vgpu.placement.allocation import Allocation
from vgpu.registry.record import PRIORITIES
from vgpu.request.parse import parse_request
from vgpu.slices.time_limits import parse_time_limits
from vgpu.slices.update import Terms, resize

EXAMPLES = """
  vgpu-run --name train --memory 2G --cores 25 -- python train.py &
  vgpu resize train --memory 4G
  vgpu resize train --cores 40 --priority high
  sudo vgpu resize alice/train --memory 2G --lock
"""

_REQUEST_FLAGS = ("memory", "cores", "cus", *slice_options.ELASTIC_FLAGS)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("slice", metavar="NAME")
    add("--memory", metavar="SIZE|PERCENT%", help="the new limit on each GPU")
    add("--cores", metavar="PERCENT", help="its own share of each GPU's CUs")
    add("--cus", metavar="N", help="its own CUs, by count")
    add("--priority", choices=PRIORITIES, help="the priority of its queues")
    locking = parser.add_mutually_exclusive_group().add_argument
    locking("--lock", action="store_true", default=None, help="as root: its owner cannot raise or remove it")
    locking("--unlock", dest="lock", action="store_false", help="as root: undo that")
    slice_options.add_time_arguments(parser)
    slice_options.add_elastic_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    flags = {name: getattr(arguments, name) for name in _REQUEST_FLAGS}
    limits = parse_time_limits(arguments.time, arguments.idle_timeout)
    terms = Terms(arguments.priority, limits, arguments.lock)
    if terms == Terms() and all(value is None for value in flags.values()):
        raise UsageError(
            "there is nothing to change", "give --memory, --cores or another: see vgpu resize --help"
        )
    request = parse_request(**flags)
    allocations, warnings = resize(open_host(arguments.simulate), arguments.slice, request, terms)
    for allocation in allocations:
        amounts = _describe(allocation, with_cus=request.names_cus)
        print(plain(f"{arguments.slice}: GPU {allocation.gpu.index}: {amounts}"))
    if changes := ", ".join(_describe_terms(terms, request.lend)):
        print(plain(f"{arguments.slice}: {changes}"))
    for warning in warnings:
        say("vgpu", f"warning: {warning}")
    return 0


def _describe_terms(terms: Terms, lend: frozenset[str] | None) -> Iterator[str]:
    if terms.priority is not None:
        yield f"{terms.priority} priority"
    if lend is not None:
        yield f"lends {' and '.join(sorted(lend)) or 'nothing'}"
    for name, seconds in zip(("time limit", "idle timeout"), terms.time_limits, strict=True):
        if seconds is not None:
            yield f"no {name}" if seconds == math.inf else f"{name} {format_duration(seconds)}"
    if terms.is_locked is not None:
        yield "locked" if terms.is_locked else "unlocked"


def _describe(allocation: Allocation, with_cus: bool) -> str:
    text = format_size(allocation.memory_bytes)
    if allocation.held_bytes > allocation.memory_bytes:
        text += f" ({format_size(allocation.held_bytes)} is in use, and stays booked until it is freed)"
    if with_cus:
        text += f", {format_count(allocation.cus, 'CU')} ({format_cu_list(allocation.cu_mask)})"
    if allocation.still_used_cu_mask:
        text += (
            f"; CUs {format_cu_list(allocation.still_used_cu_mask)} stay booked while a process runs on them"
        )
    return text + slice_options.describe_ceilings(allocation)
