"""Make a standing slice. It stays booked, across reboots too, until vgpu remove.

Commands join it with vgpu-run --slice NAME, and share its limit.
"""

from __future__ import annotations

import argparse

from vgpu.cli import slice_options
from vgpu.cli.frame import add_json_argument, print_json, say
from vgpu.host import open_host
from vgpu.slices import admission, standing

EXAMPLES = """
  vgpu create web --memory 16G --cores 25
  vgpu-run --slice web -- python app.py
  sudo vgpu create thesis --cores 50 --user alice
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", metavar="NAME")
    slice_options.add_slice_arguments(parser)
    parser.add_argument("--user", help="as root: the user who will own it, by name or uid")
    add_json_argument(parser)


def run(arguments: argparse.Namespace) -> int:
    request = slice_options.request_from(arguments)
    description = admission.describe(arguments.name, arguments.label or [], arguments.priority)
    offer = standing.create(open_host(arguments.simulate), request, description, arguments.user)
    for warning in offer.warnings:
        say("vgpu", f"warning: {warning}")
    if arguments.json:
        print_json(slice_options.offer_json(offer))
    else:
        for grant in offer.grants:
            print(f"{offer.record.name}: {slice_options.describe_grant(grant)}")
    return 0
