"""The flags that describe a slice, and how a slice is shown. Shared by vgpu-run and vgpu create."""

from __future__ import annotations

import argparse

from vgpu.base.units import format_cu_list, format_duration, format_size
from vgpu.placement.allocation import Allocation
from vgpu.registry.record import PRIORITIES, Record
from vgpu.request.parse import ALIGNMENTS, POLICIES, Request, parse_request
from vgpu.slices.book import REPORTED_CUS, Description, Offer, describe
from vgpu_shim.tuples import TYPE_CHECKING

if TYPE_CHECKING:
    from typing import Any

ELASTIC_FLAGS = ("max_memory", "max_cores", "lend")
_SIZE_FLAGS = ("gpus", "gpu", "memory", "cores", "cus", "cu_mask", "limit", "policy", "align")
_REQUEST_FLAGS = (*_SIZE_FLAGS, *ELASTIC_FLAGS, "best_effort")


def add_slice_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group(
        "the slice (amounts are for each GPU; with none, the whole GPU)"
    ).add_argument
    add("--memory", metavar="SIZE|PERCENT%", help="16G, 512M or 25%% (default: the same share as of cores)")
    add("--cores", metavar="PERCENT", help="its own share of the CUs, 1 to 100 (default: shared CUs)")
    add("--cus", metavar="N", help="its own CUs, by count")
    add("--cu-mask", metavar="MASK", help="its own CUs, by number: 0:0-75")
    add("--gpus", metavar="N", help="how many GPUs (default: those that *_VISIBLE_DEVICES name, else 1)")
    add("--gpu", metavar="ID[,ID]", help="which GPUs, by index or id")
    add("--limit", metavar="RESOURCE=VALUE", action="append", help="as in Kubernetes: amd.com/gpumem=16384")
    add("--policy", choices=POLICIES, help="fill one GPU first (the default), or use the emptiest")
    add("--align", choices=ALIGNMENTS, help="stripe rounds the CUs down to whole shader engines")
    add("--priority", choices=PRIORITIES, help="the priority of its queues")
    add(
        "--report-cus", choices=REPORTED_CUS, help="whose CU count programs are told (default: as each needs)"
    )
    add("--label", metavar="KEY=VALUE", action="append", help="a note kept with the slice")
    add_time_arguments(parser)
    add = add_elastic_arguments(parser).add_argument
    add("--best-effort", action="store_true", default=None, help="own no CUs, and run on idle ones")


def add_time_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("ending it, after a warning (90s, 10m, 8h, 2d or unlimited)").add_argument
    add("--time", metavar="DURATION", help="this long after its start")
    add("--idle-timeout", metavar="DURATION", help="when it has run no GPU work for this long")


def add_elastic_arguments(parser: argparse.ArgumentParser) -> argparse._ArgumentGroup:
    group = parser.add_argument_group("loans (these need vgpu agent)")
    add = group.add_argument
    add(
        "--max-memory",
        metavar="SIZE|PERCENT%",
        help="borrow free memory up to this, at the risk of being ended",
    )
    add("--max-cores", metavar="PERCENT", help="borrow idle CUs up to this")
    add("--lend", metavar="cores,memory", action="append", help="let others borrow what it is not using")
    return group


def request_from(arguments: argparse.Namespace) -> Request:
    flags = {name: getattr(arguments, name) for name in _REQUEST_FLAGS}
    return parse_request(limits=flags.pop("limit") or (), **flags)


def description_from(arguments: argparse.Namespace, command: str = "slice") -> Description:
    labels, limits = arguments.label or [], (arguments.time, arguments.idle_timeout)
    return describe(arguments.name, labels, arguments.priority, command, arguments.report_cus, *limits)


def given_slice_flags(arguments: argparse.Namespace) -> list[str]:
    names = (*_REQUEST_FLAGS, "priority", "report_cus", "label", "name", "time", "idle_timeout")
    return [f"--{name.replace('_', '-')}" for name in names if getattr(arguments, name) is not None]


def describe_allocation(allocation: Allocation) -> str:
    gpu = allocation.gpu
    numbers = format_cu_list(allocation.cu_mask) + ("" if allocation.exclusive else ", shared")
    amounts = f"{format_size(allocation.memory_bytes)}, {allocation.cus} of {gpu.cus} CUs ({numbers})"
    if allocation.is_best_effort:
        amounts = f"{format_size(allocation.memory_bytes)}, best effort"
    return f"GPU {gpu.index} ({gpu.title}): {amounts}{describe_ceilings(allocation)}"


def describe_ceilings(allocation: Allocation) -> str:
    ceilings = [format_size(allocation.max_memory_bytes)] * (
        allocation.max_memory_bytes > allocation.memory_bytes
    )
    ceilings += [f"{allocation.max_cus} CUs"] * (allocation.max_cus > allocation.cus)
    return f"; with loans, up to {' and '.join(ceilings)}" if ceilings else ""


def describe_time_limits(content: Record) -> str:
    limits = (("time limit", content.time_limit_seconds), ("idle timeout", content.idle_timeout_seconds))
    return ", ".join(f"{name} {format_duration(seconds)}" for name, seconds in limits if seconds)


def offer_json(offer: Offer) -> dict[str, Any]:
    return {
        "name": offer.record.name,
        "gpus": [allocation.to_json() for allocation in offer.record.allocations],
        "time_limit_seconds": offer.record.time_limit_seconds,
        "idle_timeout_seconds": offer.record.idle_timeout_seconds,
    }
