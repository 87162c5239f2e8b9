"""Which container got which answer, from the kubelet's own record.

Allocate names no pod, and the kubelet's PodResources service leaves out init containers.
"""

from __future__ import annotations

import base64
import json
from pathlib import Path
from typing import NamedTuple

FILE_NAME = "kubelet_internal_checkpoint"


class Delivery(NamedTuple):
    pod_uid: str
    container: str
    resource: str
    device_ids: tuple[str, ...]
    answer: bytes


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
                base64.b64decode(entry["AllocResp"] or ""),
            )
            for entry in entries or ()
        ]
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return None
