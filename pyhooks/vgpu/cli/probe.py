"""Show what a HIP program sees here, allocate until refused, and say whether a limit and a mask are live.

Run it inside a slice. It exits with 1 if the environment announces a limit or a mask that is absent.
"""

from __future__ import annotations

import argparse
import os

from vgpu.base.units import format_size
from vgpu.cli.frame import add_json_argument, plain, print_json, say
from vgpu.diagnosis.probe import Finding, broken_promises, probe, slice_may_have_all_cus
from vgpu.host import open_host

EXAMPLES = """
  vgpu-run --memory 16G --cores 25 -- vgpu probe
  vgpu-run --slice web -- vgpu probe --json
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--fill", action="store_true", help="fill a card that has no limit too")
    add_json_argument(parser)


def run(arguments: argparse.Namespace) -> int:
    host = open_host(arguments.simulate)
    host.require_gpus()
    findings = probe(host.environment(os.environ), arguments.fill)
    if arguments.json:
        print_json([finding._asdict() for finding in findings])
    else:
        for finding in findings:
            _print(finding, simulated=host.machine is not None)
    broken = broken_promises(findings, os.environ, slice_may_have_all_cus(host))
    for promise in broken:
        say("vgpu", f"{promise} (start the program with vgpu-run)")
    return 1 if broken else 0


def _print(found: Finding, simulated: bool) -> None:
    name = (found.name or "AMD GPU") + (" (simulated)" if simulated else "")
    memory = f"{format_size(found.total_bytes)} total, {format_size(found.free_bytes)} free"
    if found.card_bytes is not None:
        memory += f" (the card has {format_size(found.card_bytes)})"
    if found.allocated_bytes is None:
        allocated = "not tried, to spare the card's other users (--fill does it)"
    else:
        ending = "then hipErrorOutOfMemory" if found.refused else "and was never refused"
        allocated = f"{format_size(found.allocated_bytes)}, {ending}"
    print(plain(f"Device {found.device}: {name} at {found.pci_address}"))
    print(f"  memory     {memory}")
    print(f"  CUs        {found.cus}" + (f" (the card has {found.card_cus})" if found.card_cus else ""))
    print(f"  allocated  {allocated}")
    print(f"  limit      {found.limit}: {found.limit_evidence}")
    print(f"  mask       {found.mask}: {found.mask_evidence}")
