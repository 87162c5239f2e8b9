"""Check the driver, permissions, runtime, glibc, shim, state, agent, cgroup and SELinux, then allocate.

Each failure comes with its fix. The exit status is 1 if any check failed.
"""

from __future__ import annotations

import argparse

from vgpu.cli.frame import add_json_argument, plain, print_json
from vgpu.diagnosis.doctor import examine
from vgpu.host import open_host

EXAMPLES = """
  vgpu doctor
  vgpu doctor --simulate mi300x
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_json_argument(parser)


def run(arguments: argparse.Namespace) -> int:
    results = []
    for name, result in examine(open_host(arguments.simulate)):
        results.append({"check": name, **result._asdict()})
        if not arguments.json:
            print(f"{result.status:9}{name:14}{plain(result.detail)}", flush=True)
            if result.fix:
                print(f"{'':23}fix: {plain(result.fix)}")
    if arguments.json:
        print_json(results)
    return int(any(result["status"] == "failed" for result in results))
