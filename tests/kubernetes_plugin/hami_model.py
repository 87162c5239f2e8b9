"""What HAMi's scheduler decides, and writes on a pod. It shares no code with the plugin that reads it."""

from __future__ import annotations

import json
import time
from collections import Counter, defaultdict

REGISTER = "hami.io/node-amd-register"
LOCK = "hami.io/mutex.lock"
PHASE = "hami.io/bind-phase"
ALLOCATED = "hami.io/amd-devices-allocated"
TO_ALLOCATE = "hami.io/amd-devices-to-allocate"
CUS = "hami.io/amd-cu-allocated"
USE_GPUS = "amd.com/use-gpu-uuid"
POLICY = "hami.io/gpu-scheduler-policy"
RESOURCES = ("amd.com/gpu", "amd.com/gpumem", "amd.com/gpucores")
TIME_FORMAT = "%Y-%m-%dT%H:%M:%SZ"


def container(name="app", gpus=1, memory_mib=None, cores=None, **fields):
    limits = dict(zip(RESOURCES, (gpus, memory_mib, cores), strict=True))
    stated = {resource: str(value) for resource, value in limits.items() if value}
    return {"name": name, "resources": {"limits": stated}, **fields}


def all_containers(pod):
    return [*pod["spec"].get("initContainers", []), *pod["spec"]["containers"]]


def limit(entry, resource, default=0):
    return int(entry["resources"].get("limits", {}).get(resource, str(default)).replace("k", "000"))


def registered(node):
    return json.loads(node["metadata"]["annotations"][REGISTER])


def assign(pod, node, is_padded=False):
    """The annotations of Filter and Bind, whether or not there is room. USE_GPUS also sets the order here."""
    order = _allowed_gpus(pod, node)
    chosen = [order[:count] for entry in all_containers(pod) if (count := limit(entry, "amd.com/gpu"))]
    return filter_annotations(pod, node, chosen, is_padded) | bind_annotations()


def choose(pod, node, books):
    """The GPUs of each container that wants any, or None if there is no room. `books` are from `use_of`."""
    used = {gpu["id"]: sum((use[gpu["id"]] for use in books), Counter()) for gpu in registered(node)}
    packs, chosen = pod["metadata"].get("annotations", {}).get(POLICY) == "binpack", []
    for entry in all_containers(pod):
        if not (count := limit(entry, "amd.com/gpu")):
            continue
        fitting = []
        for gpu in _allowed_gpus(pod, node):
            shares = [amount / gpu[key] for key, amount in (used[gpu["id"]] + _amounts(entry, gpu)).items()]
            fitting += [(sum(shares), gpu)] if max(shares) <= 1 else []
        if len(fitting) < count:
            return None
        chosen.append([gpu for _, gpu in sorted(fitting, key=lambda pair: pair[0], reverse=packs)[:count]])
        for gpu in chosen[-1] if entry in pod["spec"]["containers"] else ():
            used[gpu["id"]] += _amounts(entry, gpu)
    return chosen


def use_of(pod, text, with_init):
    """By GPU, the larger of its init containers' peak and its other containers' sum. Position says which."""
    peak, total = defaultdict(Counter), defaultdict(Counter)
    for position, entry in enumerate(entries(text)):
        for name, _, memory_mib, cus in entry:
            amounts = Counter(count=1, devmem=int(memory_mib), devcore=int(cus))
            if position >= len(pod["spec"].get("initContainers", [])):
                total[name] += amounts
            elif with_init:
                peak[name] |= amounts
    return defaultdict(Counter, {name: peak[name] | total[name] for name in {*peak, *total}})


def entries(text):
    return [[device.split(",") for device in entry.split(":") if device] for entry in text.split(";")]


def filter_annotations(pod, node, chosen, is_padded=False):
    """Version 2.10 does not pad. Later ones do, and round up to pairs."""
    text, remaining = "", iter(chosen)
    for entry in all_containers(pod):
        for gpu in next(remaining) if limit(entry, "amd.com/gpu") else ():
            amounts = _amounts(entry, gpu)
            cus = amounts["devcore"] + (
                -amounts["devcore"] % gpu["custominfo"]["cuPerWGP"] if is_padded else 0
            )
            text += f"{gpu['id']},{gpu['type']},{amounts['devmem']},{cus}:"
        text += ";" if is_padded or limit(entry, "amd.com/gpu") else ""
    return {
        "hami.io/vgpu-node": node["metadata"]["name"],
        "hami.io/vgpu-time": str(int(time.time())),
        ALLOCATED: text,
        TO_ALLOCATE: text,
    }


def bind_annotations():
    return {"hami.io/bind-time": str(int(time.time())), PHASE: "allocating"}


def _allowed_gpus(pod, node):
    gpus = {gpu["id"]: gpu for gpu in registered(node) if gpu["health"]}
    named = pod["metadata"].get("annotations", {}).get(USE_GPUS)
    return [gpus[name] for name in named.split(",") if name in gpus] if named else list(gpus.values())


def _amounts(entry, gpu):
    cus = max(1, gpu["devcore"] * limit(entry, "amd.com/gpucores", 100) // 100)
    return Counter(count=1, devmem=limit(entry, "amd.com/gpumem", gpu["devmem"]), devcore=cus)


def takes_lock(pod):
    """Version 2.10 overlooks init containers here."""
    return any(limit(entry, "amd.com/gpu") for entry in pod["spec"]["containers"])


def lock_for(pod, age_seconds=0):
    since = time.strftime(TIME_FORMAT, time.gmtime(time.time() - age_seconds))
    return f"{since},{pod['metadata']['namespace']},{pod['metadata']['name']}"
