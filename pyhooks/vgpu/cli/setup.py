"""Prepare a machine for several users: state folders, a copy of the shim, two services and an admin file.

Run it as root, and again after each upgrade. It keeps the files that you have edited.
"""

from __future__ import annotations

import argparse
import os

from vgpu.base.text import plain
from vgpu.cli.frame import UsageError
from vgpu.errors import VgpuError
from vgpu.setup.steps import Steps

EXAMPLES = """
  vgpu setup --all-users --dry-run
  vgpu setup --all-users
  vgpu setup --undo
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--all-users", action="store_true", help="also limit every ordinary user's logins and cron jobs"
    )
    parser.add_argument("--dry-run", action="store_true", help="show each change, and make none")
    parser.add_argument(
        "--undo", action="store_true", help="take the changes back; with --all-users, only that option's"
    )


def run(arguments: argparse.Namespace) -> int:
    if arguments.simulate:
        raise UsageError("setup changes the real machine, not a simulated one", "leave out --simulate")
    if os.geteuid() != 0 and not arguments.dry_run:
        raise VgpuError("only root can set a machine up", "use sudo, or add --dry-run")
    try:
        steps = Steps(lambda line: print(plain(line), flush=True), arguments.dry_run)
        if arguments.undo:
            steps.undo(arguments.all_users)
        else:
            steps.set_up(arguments.all_users)
    except BrokenPipeError:
        raise
    except OSError as error:
        raise VgpuError(f"setup stopped: {error}", "fix that and run it again, or add --undo") from error
    if not steps.change_count:
        print("nothing to change")
    return 0
