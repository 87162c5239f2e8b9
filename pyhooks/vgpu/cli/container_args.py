"""Print the options, or the Compose file, that put a Docker or podman container in a standing slice.

It also restores the slice after a reboot, and rewrites its CDI spec if it has one.
"""

from __future__ import annotations

import argparse
import os
import shutil

from vgpu.cli.frame import UsageError, add_json_argument, print_json, say
from vgpu.containers import compose
from vgpu.containers.client import ClientCommand, engine_arguments
from vgpu.containers.engine import Engine
from vgpu.containers.standing import open_standing
from vgpu.errors import VgpuError
from vgpu.host import open_host
from vgpu.preflight.command import find_command
from vgpu.slices import standing

EXAMPLES = """
  vgpu create web --memory 16G --cores 25
  docker run $(vgpu container-args web) IMAGE
  docker run $(vgpu container-args web --image IMAGE) IMAGE
  vgpu container-args web --compose --service app > compose.override.yaml
"""

_SHELL_WOULD_CHANGE = frozenset(" \t\n*?[")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("slice", metavar="NAME")
    add("--image", help="check that this image can be limited, and keep its own /etc/ld.so.preload")
    add("--engine", choices=("docker", "podman"), help="default: docker, unless only podman is installed")
    add("--compose", action="store_true", help="print a Compose file, to lay over yours or to extend")
    add(
        "--service",
        metavar="NAME",
        action="append",
        help="with --compose: a service to put in the slice; repeat it for more (default: the slice's name)",
    )
    add_json_argument(parser)


def run(arguments: argparse.Namespace) -> int:
    if arguments.service and not arguments.compose:
        raise UsageError("--service goes with --compose", "add that, or leave it out")
    compose.check_services(arguments.service or ())
    host = open_host(arguments.simulate)
    standing.preview_join(host, arguments.slice)
    program = arguments.engine or (
        "podman" if shutil.which("podman") and not shutil.which("docker") else "docker"
    )
    preloads = b"" if arguments.image is None else _examine(program, arguments.image)
    edits = open_standing(host, arguments.slice, images_preloads=preloads)
    is_rootless_podman = program == "podman" and os.geteuid() != 0
    words = engine_arguments(edits, is_rootless_podman)
    if arguments.compose:
        document = compose.compose_file(edits, arguments.service or [arguments.slice], is_rootless_podman)
        if arguments.json:
            print_json(document)
        else:
            print(compose.as_yaml(document), end="")
    elif arguments.json:
        print_json(words)
    elif unsafe := next((word for word in words if _SHELL_WOULD_CHANGE & set(word)), None):
        raise VgpuError(f"a shell would split or expand {unsafe!r}", "use --json, or vgpu-run --slice")
    else:
        print(*words)
    if arguments.image is None:
        say("vgpu", "note: a musl or static image would run unenforced (--image IMAGE checks it)")
    return 0


def _examine(program: str, image: str) -> bytes:
    find_command(program, os.environ)
    engine = Engine(ClientCommand([], program, [], [], [image]), os.environ)
    engine.require_local()
    preloads, problem = engine.examine_image()
    if problem is not None:
        raise problem
    return preloads
