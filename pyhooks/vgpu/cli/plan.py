"""Show what each container of Kubernetes manifests would get on this machine. Nothing is booked.

It reads Pods, Deployments, Jobs and their kin, in YAML or JSON, and places them in order beside the
slices that exist. The status is 1 if a container does not fit or has a mistake.
"""

from __future__ import annotations

import argparse
from collections.abc import Iterator, Sequence

from rich.text import Text

from vgpu.base.units import format_count
from vgpu.cli.frame import add_json_argument, console, plain, print_json, say
from vgpu.errors import VgpuError
from vgpu.hardware.geometry import aligned_count
from vgpu.host import open_host
from vgpu.kubernetes.plan.manifests import read_manifest
from vgpu.kubernetes.plan.plan import Outcome, make_plan
from vgpu.placement.allocation import Allocation, Booking
from vgpu.placement.room import crowding_warning, find_room
from vgpu.request.parse import ALIGNMENTS, POLICIES
from vgpu.views.cu_map import describe_holding, draw_gpu

EXAMPLES = """
  vgpu plan deployment.yaml job.json
  vgpu plan --simulate mi300x:8 --policy spread deployment.yaml
  helm template chart | vgpu plan --json -
"""

_VERDICTS = {"no-room": "does not fit", "mistake": "mistake", "blocked": "not started"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("files", nargs="+", metavar="FILE", help="a manifest, or - for standard input")
    parser.add_argument(
        "--policy", choices=POLICIES, help="fill one GPU first (the default), or the emptiest"
    )
    parser.add_argument("--align", choices=ALIGNMENTS, help="stripe: round CUs down to whole shader engines")
    add_json_argument(parser)


def run(arguments: argparse.Namespace) -> int:
    manifests = [read_manifest(file, arguments.policy, arguments.align) for file in arguments.files]
    host = open_host(arguments.simulate)
    gpus, policy = host.gpus(), host.policy()
    if not gpus:
        raise VgpuError("there is no AMD GPU to plan for", "name a machine, such as --simulate mi300x:8")
    workloads = [workload for manifest in manifests for workload in manifest.workloads]
    plan = make_plan(workloads, gpus, host.bookings(), policy)
    rooms = [room for gpu in gpus if (room := find_room(gpu, plan.bookings, policy)).rivals]
    notes = [note for manifest in manifests for note in manifest.notes]
    notes += filter(None, (crowding_warning(room.gpu, room.rivals) for room in rooms))
    if arguments.json:
        print_json([_describe(outcome) for outcome in plan.outcomes])
    else:
        terminal = console()
        for line in _report(plan.outcomes):
            terminal.print(line, soft_wrap=True)
        for room in rooms:
            terminal.print(Text("\n").join([Text(), *draw_gpu(room)]), soft_wrap=True)
    for note in notes:
        say("vgpu", note)
    return 0 if all(outcome.allocations for outcome in plan.outcomes) else 1


def _spare_cus(allocation: Allocation) -> int:
    """The CUs that `--align stripe` would leave for others."""
    return allocation.cus - aligned_count(allocation.gpu, allocation.cus) if allocation.exclusive else 0


def _request_notes(outcome: Outcome) -> Sequence[str]:
    return outcome.container.request.notes if outcome.container.request else ()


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


def _report(outcomes: Sequence[Outcome]) -> Iterator[Text]:
    if not outcomes:
        yield Text("No container asks for an AMD GPU.")
        return
    for outcome in outcomes:
        role = "" if outcome.container.role == "app" else f" ({outcome.container.role})"
        yield Text(plain(outcome.name) + role, "bold")
        if not outcome.allocations:
            yield Text.assemble("  ", (f"{_VERDICTS[outcome.status]}: ", "red"), plain(outcome.problem))
        for allocation in outcome.allocations:
            line = f"  GPU {allocation.gpu.index}: {describe_holding(Booking(outcome.name, allocation))}"
            yield Text(
                line + (f"; --align stripe would free {spare}" if (spare := _spare_cus(allocation)) else "")
            )
        for note in _request_notes(outcome):
            yield Text(f"  note: {note}")
    placed = sum(bool(outcome.allocations) for outcome in outcomes)
    total = sum(len(outcome.replicas) for outcome in outcomes)
    yield Text(f"\nPlaced {placed} of {format_count(total, 'container')}.")
