"""Make a standing slice. It stays booked, across reboots too, until vgpu remove.

Commands join it with vgpu-run --slice NAME, and share its limit. So do containers: see --cdi-dir
and vgpu container-args.
"""

from __future__ import annotations

import argparse
import os
from pathlib import Path

from vgpu.cli import slice_options
from vgpu.cli.frame import UsageError, add_json_argument, print_json, say
from vgpu.containers.standing import default_cdi_folder, open_standing
from vgpu.errors import VgpuError
from vgpu.host import open_host
from vgpu.slices import standing
from vgpu.slices.ensure import ensure
from vgpu.slices.host import Host

EXAMPLES = """
  vgpu create web --memory 16G --cores 25
  vgpu-run --slice web -- python app.py
  podman run --device amd.com/vgpu=web IMAGE
  sudo vgpu create thesis --cores 50 --user alice
  sudo vgpu create thesis --cores 50 --user alice --lock --ensure
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", metavar="NAME")
    slice_options.add_slice_arguments(parser)
    parser.add_argument("--user", help="as root: the user who will own it, by name or uid")
    parser.add_argument(
        "--cdi-dir", metavar="DIR", help="write its CDI spec here (default: /etc/cdi, if allowed)"
    )
    parser.add_argument("--lock", action="store_true", help="as root: its owner cannot raise or remove it")
    parser.add_argument(
        "--ensure", action="store_true", help="if it exists, change it to match; say whether anything changed"
    )
    add_json_argument(parser)


def run(arguments: argparse.Namespace) -> int:
    request = slice_options.request_from(arguments)
    description = slice_options.description_from(arguments)._replace(is_locked=arguments.lock)
    if arguments.cdi_dir is not None and (arguments.user is not None or not arguments.cdi_dir):
        raise UsageError(
            "--cdi-dir needs a folder, and a slice of your own", "name one, and leave out --user"
        )
    host = open_host(arguments.simulate)
    if arguments.ensure:
        offer, is_changed = ensure(host, request, description, arguments.user)
    else:
        offer, is_changed = standing.create(host, request, description, arguments.user), True
    if arguments.user is None:
        _write_cdi_spec(host, offer.record.name, arguments.cdi_dir, may_undo=not arguments.ensure)
    for warning in offer.warnings:
        say("vgpu", f"warning: {warning}")
    if arguments.json:
        print_json({**slice_options.offer_json(offer), "changed": is_changed})
    else:
        for allocation in offer.record.allocations:
            print(f"{offer.record.name}: {slice_options.describe_allocation(allocation)}")
        if limits := slice_options.describe_time_limits(offer.record):
            print(f"{offer.record.name}: {limits}")
        if arguments.ensure:
            print(f"{offer.record.name}: {'changed' if is_changed else 'already so'}")
    return 0


def _write_cdi_spec(host: Host, name: str, chosen: str | None, may_undo: bool) -> None:
    folder = Path(os.path.realpath(chosen)) if chosen else default_cdi_folder(host)
    try:
        if folder is not None:
            open_standing(host, name, folder)
    except VgpuError as error:
        if chosen:
            if may_undo:
                standing.remove(host, name)
            raise
        say("vgpu", f"warning: the slice has no CDI spec: {error}")
