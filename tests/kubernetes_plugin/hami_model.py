"""What HAMi's scheduler writes on a pod. It shares no code with the plugin that reads it."""

from __future__ import annotations

import json
import time

REGISTER = "hami.io/node-amd-register"
LOCK = "hami.io/mutex.lock"
PHASE = "hami.io/bind-phase"
ALLOCATED = "hami.io/amd-devices-allocated"
TO_ALLOCATE = "hami.io/amd-devices-to-allocate"
CUS = "hami.io/amd-cu-allocated"
# The real scheduler chooses the order of a container's GPUs. Here a test does, through this selector.
USE_GPUS = "amd.com/use-gpu-uuid"


def container(name="app", gpus=1, memory_mib=None, cores=None, **fields):
    limits = {"amd.com/gpu": gpus, "amd.com/gpumem": memory_mib, "amd.com/gpucores": cores}
    stated = {resource: str(value) for resource, value in limits.items() if value}
    return {"name": name, "resources": {"limits": stated}, **fields}


def all_containers(pod):
    return [*pod["spec"].get("initContainers", []), *pod["spec"]["containers"]]


def limit(entry, resource, default=0):
    return int(entry["resources"].get("limits", {}).get(resource, str(default)).replace("k", "000"))


def assign(pod, node, is_padded=False):
    """The annotations of Filter and Bind. Version 2.10 does not pad; later ones do, and round up to pairs."""
    gpus = {gpu["id"]: gpu for gpu in json.loads(node["metadata"]["annotations"][REGISTER]) if gpu["health"]}
    chosen = pod["metadata"].get("annotations", {}).get(USE_GPUS)
    order = [gpus[name] for name in chosen.split(",")] if chosen else list(gpus.values())
    text = ""
    for entry in all_containers(pod):
        for gpu in order[: limit(entry, "amd.com/gpu")]:
            cus = max(1, gpu["devcore"] * limit(entry, "amd.com/gpucores", 100) // 100)
            cus += -cus % gpu["custominfo"]["cuPerWGP"] if is_padded else 0
            text += f"{gpu['id']},{gpu['type']},{limit(entry, 'amd.com/gpumem', gpu['devmem'])},{cus}:"
        text += ";" if is_padded or limit(entry, "amd.com/gpu") else ""
    return {
        "hami.io/vgpu-node": node["metadata"]["name"],
        "hami.io/bind-time": str(int(time.time())),
        PHASE: "allocating",
        ALLOCATED: text,
        TO_ALLOCATE: text,
    }


def takes_lock(pod):
    """Version 2.10 overlooks init containers here."""
    return any(limit(entry, "amd.com/gpu") for entry in pod["spec"]["containers"])


def lock_for(pod):
    now = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
    return f"{now},{pod['metadata']['namespace']},{pod['metadata']['name']}"
