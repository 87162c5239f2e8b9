"""Switch an idle card to another compute partition mode. It needs root.

Each partition is then a GPU of its own. If a slice or a process holds the card, they are named and
nothing changes.
"""

from __future__ import annotations

import argparse

from vgpu.base.units import format_count, format_size
from vgpu.cli.frame import say
from vgpu.hardware.partitions import MODES
from vgpu.host import open_host
from vgpu.slices.partition import switch

EXAMPLES = """
  sudo vgpu partition 0 cpx
  sudo vgpu partition 0000:05:00.0 spx
  vgpu partition 0 dpx --simulate mi300x:2
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "gpu", metavar="GPU", help="the card or one of its partitions: an index, an id or a PCI address"
    )
    parser.add_argument("mode", metavar="MODE", help=", ".join(MODES).lower())


def run(arguments: argparse.Namespace) -> int:
    host = open_host(arguments.simulate)
    policy = host.policy()
    address, mode, before, after = switch(host, arguments.gpu, arguments.mode)
    card = [gpu for gpu in after if gpu.pci_address == address]
    verb = "is already" if before == after else "is now"
    print(f"The {card[0].title} at {address} {verb} in {mode} mode, as {format_count(len(card), 'GPU')}:")
    for gpu in card:
        print(f"  GPU {gpu.index}  {gpu.id}  {gpu.cus} CUs  {format_size(gpu.memory_bytes or 0)}")
    indices = {gpu.id: gpu.index for gpu in before if gpu.pci_address != address}
    if any(indices.get(gpu.id, gpu.index) != gpu.index for gpu in after):
        print("The GPUs of other cards have new indices, and the same ids. See vgpu devices.")
    excluded = [{gpu.pci_address for gpu in gpus if policy.excludes(gpu)} for gpus in (before, after)]
    if excluded[0] != excluded[1]:
        say("vgpu", "the admin file's excluded_gpus now means other cards (name them by PCI address)")
    return 0
