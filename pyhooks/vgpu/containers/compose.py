"""A Compose file that puts services in a slice, to lay over the user's own or to extend."""

from __future__ import annotations

import re
import sys
from collections.abc import Sequence
from typing import Any

import yaml

from vgpu.containers.edits import Edits
from vgpu.errors import VgpuError
from vgpu.slices.environment import VISIBLE


def check_services(services: Sequence[str]) -> None:
    for name in services:
        if not re.fullmatch(r"[a-zA-Z0-9._-]+", name):
            raise VgpuError(
                f"{name[:80]!r} cannot name a Compose service",
                "use letters, digits, '.', '_' and '-', and one --service for each",
            )


def compose_file(edits: Edits, services: Sequence[str], is_rootless_podman: bool) -> dict[str, Any]:
    return {"services": {name: _service(edits, is_rootless_podman) for name in services}}


def as_yaml(document: dict[str, Any]) -> str:
    # YAML's escapes keep the file ASCII, so it is the same in every locale.
    return yaml.safe_dump(document, sort_keys=False, width=sys.maxsize)


def _service(edits: Edits, is_rootless_podman: bool) -> dict[str, Any]:
    variables = dict(edits.variables)
    if any(token.isdigit() for token in variables[VISIBLE].split(",")):
        # The user's file may add /dev/dri, and our indices would be wrong. Left unset, the shim sets it.
        del variables[VISIBLE]
    service: dict[str, Any] = {
        "environment": {name: _literal(value) for name, value in variables.items()},
        "volumes": [
            {
                "type": "bind",
                "source": _literal(mount.host_path),
                "target": _literal(mount.container_path),
                "read_only": mount.read_only,
                # After a reboot, an empty folder in place of the slice would leave the container unlimited.
                "bind": {"create_host_path": False},
            }
            for mount in edits.mounts
        ],
        "devices": [f"{device.host_path}:{device.container_path}:rw" for device in edits.devices],
    }
    if edits.groups:
        service["group_add"] = ["keep-groups"] if is_rootless_podman else list(map(str, edits.groups))
    return service


def _literal(text: str) -> str:
    """Compose expands $NAME in every value, however it is quoted."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise VgpuError(
            f"a Compose file cannot hold {text!r}, which is not UTF-8", "rename that folder"
        ) from error
    return text.replace("$", "$$")
