"""Which container got which answer, from the kubelet's own record.

Allocate names no pod, and the kubelet's PodResources service leaves out init containers.
"""

from __future__ import annotations

import base64
import json
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from google.protobuf.message import DecodeError

from vgpu.kubernetes.deviceplugin import api_pb2

FILE_NAME = "kubelet_internal_checkpoint"


class Delivery(NamedTuple):
    pod_uid: str
    container: str
    resource: str
    device_ids: tuple[str, ...]
    annotations: Mapping[str, str]
    """Those of the answer."""


def read_deliveries(folder: Path) -> list[Delivery] | None:
    """None where the record is absent, or of a form that we do not know."""
    try:
        entries = json.loads((folder / FILE_NAME).read_bytes())["Data"]["PodDeviceEntries"]
        return [
            Delivery(
                entry["PodUID"],
                entry["ContainerName"],
                entry["ResourceName"],
                tuple(name for on_numa_node in entry["DeviceIDs"].values() for name in on_numa_node),
                _annotations(base64.b64decode(entry["AllocResp"] or "")),
            )
            for entry in entries or ()
        ]
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return None


def _annotations(answer: bytes) -> dict[str, str]:
    """Another plugin's answer may hold anything."""
    try:
        return dict(api_pb2.Answer.FromString(answer).annotations)
    except (DecodeError, UnicodeDecodeError):
        return {}
