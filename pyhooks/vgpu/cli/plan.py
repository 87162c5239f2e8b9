"""Show what each container of Kubernetes manifests would get on this machine. Nothing is booked.

It finds the pods in objects of any kind, in YAML or JSON, and places them in order beside the slices
that exist. A pod's ResourceClaim or its template may be in any of the files.
The status is 1 if a container does not fit or has a mistake.
"""

from __future__ import annotations

import argparse
from collections.abc import Iterator, Sequence

from rich.text import Text

from vgpu.base.units import format_count
from vgpu.cli.frame import add_json_argument, console, plain, print_json, say
from vgpu.cli.slice_options import describe_ceilings
from vgpu.errors import VgpuError
from vgpu.hardware.geometry import aligned_count
from vgpu.host import open_host
from vgpu.kubernetes.deviceplugin.layouts import read_layouts
from vgpu.kubernetes.plan.claim_allocator import Allocator
from vgpu.kubernetes.plan.manifests import read_manifest
from vgpu.kubernetes.plan.plan import Outcome, make_plan
from vgpu.kubernetes.plan.slots import Stock
from vgpu.kubernetes.pods import own_node_name
from vgpu.placement.allocation import Allocation, Booking
from vgpu.placement.room import crowding_warning, find_room
from vgpu.request.parse import ALIGNMENTS, POLICIES, Request
from vgpu.views.cu_map import describe_holding, draw_gpu

EXAMPLES = """
  vgpu plan deployment.yaml job.json
  vgpu plan --simulate mi300x:8 --policy spread deployment.yaml
  vgpu plan claims.yaml deployment.yaml
  vgpu plan --layouts layouts.yaml rayjob.yaml
  helm template chart | vgpu plan --json -
"""

_VERDICTS = {"no-room": "does not fit", "mistake": "mistake", "blocked": "not started"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("files", nargs="+", metavar="FILE", help="a manifest, or - for standard input")
    parser.add_argument(
        "--policy", choices=POLICIES, help="fill one GPU first (the default), or the emptiest"
    )
    parser.add_argument("--align", choices=ALIGNMENTS, help="stripe: round CUs down to whole shader engines")
    parser.add_argument("--layouts", metavar="FILE", help="plan for the stock scheduler, with these slices")
    parser.add_argument(
        "--node-name", metavar="NAME", help="for --layouts (default: $NODE_NAME, else the host's)"
    )
    add_json_argument(parser)


def run(arguments: argparse.Namespace) -> int:
    layouts = None if arguments.layouts is None else read_layouts(arguments.layouts)
    manifest = read_manifest(
        *arguments.files, policy=arguments.policy, align=arguments.align, layouts=layouts
    )
    host = open_host(arguments.simulate)
    gpus, policy = host.gpus(), host.policy()
    if not gpus:
        raise VgpuError("there is no AMD GPU to plan for", "name a machine, such as --simulate mi300x:8")
    stock = Stock(gpus, policy, layouts, arguments.node_name or own_node_name())
    allocator = Allocator(gpus, policy, host.sysroot)
    plan = make_plan(manifest.workloads, gpus, host.bookings(), policy, stock, allocator)
    rooms = [room for gpu in gpus if (room := find_room(gpu, plan.bookings, policy)).rivals]
    notes = [*manifest.notes, *stock.notes]
    notes += filter(None, (crowding_warning(room.gpu, room.rivals) for room in rooms))
    if arguments.json:
        print_json([_describe(outcome) for outcome in plan.outcomes])
    else:
        lines = list(_report(plan.outcomes, manifest.may_want_gpu))
        for room in rooms:
            lines += [Text(), *draw_gpu(room)]
        console().print(Text("\n").join(lines), soft_wrap=True)
    for note in notes:
        say("vgpu", note)
    return 0 if all(outcome.allocations for outcome in plan.outcomes) else 1


def _spare_cus(allocation: Allocation) -> int:
    """The CUs that `--align stripe` would leave for others."""
    if not allocation.exclusive or allocation.is_best_effort:
        return 0
    return allocation.cus - aligned_count(allocation.gpu, allocation.cus)


def _request_notes(outcome: Outcome) -> Sequence[str]:
    return (
        outcome.container.request.notes if isinstance(outcome.container.request, Request) else outcome.notes
    )


def _describe(outcome: Outcome) -> dict[str, object]:
    return {
        "workload": outcome.workload.name,
        "replica": outcome.replicas.start,
        "replicas": len(outcome.replicas),
        "container": outcome.container.name,
        "role": outcome.container.role,
        "status": outcome.status,
        "problem": outcome.problem,
        "notes": _request_notes(outcome),
        "gpus": [
            allocation.to_json() | {"cus_freed_by_align": _spare_cus(allocation)}
            for allocation in outcome.allocations
        ],
    }


def _report(outcomes: Sequence[Outcome], may_want_gpu: bool) -> Iterator[Text]:
    if not outcomes:
        yield Text("Nothing was planned." if may_want_gpu else "No container asks for an AMD GPU.")
        return
    for outcome in outcomes:
        role = "" if outcome.container.role == "app" else f" ({outcome.container.role})"
        yield Text(plain(outcome.name) + role, "bold")
        if not outcome.allocations:
            yield Text.assemble("  ", (f"{_VERDICTS[outcome.status]}: ", "red"), plain(outcome.problem))
        for allocation in outcome.allocations:
            line = f"  GPU {allocation.gpu.index}: {describe_holding(Booking(outcome.name, allocation))}"
            line += describe_ceilings(allocation)
            # A claim has no request, and its CUs are never rounded.
            if outcome.container.request and (spare := _spare_cus(allocation)):
                line += f"; --align stripe would free {spare}"
            yield Text(line)
        for note in _request_notes(outcome):
            yield Text(f"  note: {note}")
    placed = sum(bool(outcome.allocations) for outcome in outcomes)
    total = sum(len(outcome.replicas) for outcome in outcomes)
    yield Text(f"\nPlaced {placed} of {format_count(total, 'container')}.")
