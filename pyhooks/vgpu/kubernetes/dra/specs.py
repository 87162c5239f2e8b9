"""A claim's CDI spec, which is a DRA driver's only way into a container."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from pathlib import Path

from vgpu.base import files
from vgpu.containers import cdi
from vgpu.containers.edits import Edits, Mount, render_node
from vgpu.hardware.topology import Gpu
from vgpu.kubernetes.dra.claim import Claim
from vgpu.kubernetes.dra.devices import DRIVER
from vgpu.kubernetes.dra.store import Stored
from vgpu.slices.environment import (
    DEFAULT_HIP_VISIBLE,
    HIP_VISIBLE,
    VISIBLE,
    without_grant_variables,
)

_KIND = f"{DRIVER}/vgpu"
# The runtime's error shows this path and little else.
_GUARD = "/.vgpu-allows-one-claim-per-container"


def cdi_id(claim: Claim, position: int) -> str:
    """Each result has its own. With one for two results, the kubelet's status updates fail."""
    return f"{_KIND}={claim.uid}-{position}"


def spec_path(folder: Path, uid: str) -> Path:
    return folder / f"{DRIVER}-vgpu-{uid}.json"


def write_spec(folder: Path, stored: Stored, gpus: Mapping[str, Gpu], edits: Edits) -> None:
    """A container gets the render nodes of the requests that it names, and the rest of `edits` anyway."""
    claim, nodes = stored.claim, {node.container_path: node for node in edits.devices}
    common = edits._replace(
        variables=edits.variables if _shows_all_gpus(claim) else _without_gpu_lists(edits.variables),
        mounts=[*edits.mounts, _guard(stored.number)],
        devices=[node for path, node in nodes.items() if path not in map(render_node, gpus.values())],
    )
    devices = [
        {
            "name": cdi_id(claim, position).partition("=")[2],
            "containerEdits": cdi.encode_edits(Edits({}, [], [nodes[render_node(gpus[result.device])]], [])),
        }
        for position, result in enumerate(claim.results)
    ]
    spec = {
        "cdiVersion": cdi.VERSION,
        "kind": _KIND,
        "containerEdits": cdi.encode_edits(common),
        "devices": devices,
    }
    folder.mkdir(0o755, parents=True, exist_ok=True)
    with files.closing(files.open_folder(folder.resolve())) as opened:
        content = json.dumps(spec, indent=2).encode() + b"\n"
        files.replace_file(spec_path(folder, claim.uid).name, opened, content)


def _guard(number: int) -> Mount:
    """A file at a depth of its own, so that any two claims need one path as both a file and a folder.

    Else a container's second claim would silently replace the mounts of its first. The driver cannot always
    refuse that itself: the kubelet does not call it for a claim that another pod has had prepared.
    """
    return Mount(os.devnull, _GUARD + "/x" * number)


def _shows_all_gpus(claim: Claim) -> bool:
    """Whichever of its requests a container names."""
    pairs = {(result.request, result.device) for result in claim.results}
    return len(pairs) == len({request for request, _ in pairs}) * len(claim.devices)


def _without_gpu_lists(variables: Mapping[str, str]) -> dict[str, str]:
    """They count all the slice's GPUs. Without them the shim goes by the grant and the render nodes."""
    lists = (VISIBLE, HIP_VISIBLE, DEFAULT_HIP_VISIBLE)
    return {name: value for name, value in without_grant_variables(variables).items() if name not in lists}
