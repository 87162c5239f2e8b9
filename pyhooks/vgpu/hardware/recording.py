"""Save a machine's GPU topology as one JSON file, and rebuild its sysfs tree from that file."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from vgpu.errors import VgpuError
from vgpu.hardware import catalogue, sysfs
from vgpu.hardware.topology import read_gpus

_FORMAT = "vgpu-topology"
_VERSION = 1
_LIMIT_BYTES = 16 << 20
_MAX_NODES = 256
_MAX_ENTRIES = 256  # of any one list or table
_LISTS = ("mem_banks", "io_links", "p2p_links")
_PCI_FILES = (
    "revision",
    "numa_node",
    "current_compute_partition",
    "current_memory_partition",
    "compute_partition_mem_alloc_mode",
)
_FIRST_MADE_UP_GPU_ID = 40000
_MADE_UP_SYSTEM_BYTES = 256 << 30

_Properties = dict[str, int]

SYSTEM_FILES = {
    sysfs.GENERATION: "1\n",
    f"{sysfs.TOPOLOGY}/system_properties": "platform_oem 0\nplatform_id 0\nplatform_rev 0\n",
}


class RecordingError(VgpuError):
    """A recording cannot be made or replayed."""


class _Node(NamedTuple):
    number: int
    gpu_id: int | None
    properties: _Properties
    lists: dict[str, list[_Properties]]


def record(sysroot: Path) -> str:
    """The text of a recording: the CPU nodes, and the GPUs that this process may use."""
    gpus = read_gpus(sysroot)
    if not gpus:
        raise RecordingError("there is no AMD GPU to record", "run this on the machine that has it")
    gpu_nodes = {gpu.node for gpu in gpus}
    nodes_folder = sysfs.topology_folder(sysroot) / "nodes"
    nodes = []
    for number in sysfs.numbered_entries(nodes_folder):
        folder = nodes_folder / str(number)
        properties = sysfs.read_properties(folder)
        if number in gpu_nodes or (properties and not properties.get("simd_count")):
            node = {"node": number, "gpu_id": sysfs.read_number(folder / "gpu_id"), "properties": properties}
            nodes.append(node | {name: _read_list(folder / name) for name in _LISTS})
    pci_devices = {
        gpu.pci_address: _read_pci_files(sysroot / sysfs.PCI_DEVICES / gpu.pci_address)
        for gpu in gpus
        if gpu.pci_address
    }
    recording = {"format": _FORMAT, "version": _VERSION, "nodes": nodes, "pci_devices": pci_devices}
    return json.dumps(recording, indent=1) + "\n"


def replay(file: Path | str, sysroot: Path) -> None:
    """Write a recording's sys/ and dev/dri under `sysroot`, with what ROCr needs and it lacks filled in."""
    try:
        nodes, pci_devices = _parse(_load(file))
        files = _topology_files(nodes)
    except OSError as error:
        raise RecordingError(f"cannot read {file}: {error.strerror}") from error
    except (ValueError, RecursionError) as error:
        raise RecordingError(
            f"cannot replay {file}: {error}", "make it with vgpu devices --record"
        ) from error
    for address, texts in pci_devices.items():
        files.update((f"{sysfs.PCI_DEVICES}/{address}/{name}", f"{text}\n") for name, text in texts.items())
    write_files(sysroot, files)


def write_files(folder: Path, files: Mapping[str, str]) -> None:
    for name, text in files.items():
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)


def node_files(
    number: int, gpu_id: int | None, properties: _Properties, **lists: list[_Properties]
) -> dict[str, str]:
    """One KFD node's files, by path under the sysroot."""
    folder, counts = f"{sysfs.TOPOLOGY}/nodes/{number}", {f"{name}_count": len(lists[name]) for name in lists}
    tables = {folder: properties | counts}
    for name, entries in lists.items():
        tables |= {f"{folder}/{name}/{i}": entry for i, entry in enumerate(entries)}
    files = {f"{path}/properties": properties_text(table) for path, table in tables.items()}
    return files | {f"{folder}/gpu_id": f"{gpu_id}\n"}


def _read_list(folder: Path) -> list[_Properties]:
    entries = (sysfs.read_properties(folder / str(number)) for number in sysfs.numbered_entries(folder))
    return [entry for entry in entries if entry]


def _read_pci_files(folder: Path) -> dict[str, str]:
    return {name: text for name in _PCI_FILES if (text := sysfs.read_text(folder / name))}


def _load(file: Path | str) -> Any:
    with open(file, "rb") as stream:
        data = stream.read(_LIMIT_BYTES + 1)
    if len(data) > _LIMIT_BYTES:
        raise ValueError(f"it is larger than {_LIMIT_BYTES >> 20} MiB")
    try:
        return json.loads(data)
    except ValueError as error:
        raise ValueError(f"it is not JSON: {error}") from error


def _parse(recording: Any) -> tuple[list[_Node], dict[str, dict[str, str]]]:
    if not isinstance(recording, dict) or recording.get("format") != _FORMAT:
        raise ValueError("it is not a recorded topology")
    if recording.get("version") != _VERSION:
        raise ValueError(f"it has version {recording.get('version')!r:.20} and this vgpu reads {_VERSION}")
    entries = _checked(recording.get("nodes"), list, "nodes", _MAX_NODES)
    nodes = sorted((_parse_node(entry) for entry in entries), key=lambda node: node.number)
    if len({node.number for node in nodes}) < len(nodes):
        raise ValueError("two nodes have the same number")
    pci_devices = {}
    for address, texts in _checked(recording.get("pci_devices", {}), dict, "pci_devices").items():
        if not re.fullmatch(r"[0-9a-f]{4,8}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]", address):
            raise ValueError(f"{address!r:.40} is not a PCI address")
        _checked(texts, dict, address)
        known = {name: str(texts[name]) for name in _PCI_FILES if texts.get(name) is not None}
        if not all(re.fullmatch(r"[\w-]{1,32}", text, re.ASCII) for text in known.values()):
            raise ValueError(f"the files of {address} must hold one word each")
        pci_devices[address] = known
    return nodes, pci_devices


def _parse_node(entry: Any) -> _Node:
    number = _number(_checked(entry, dict, "a node").get("node"), "a node's number")
    where = f"node {number}'s"
    gpu_id = None if entry.get("gpu_id") is None else _number(entry["gpu_id"], f"{where} gpu_id", bits=32)
    lists = {
        name: [
            _properties(item, f"{where} {name}")
            for item in _checked(entry.get(name, []), list, f"{where} {name}")
        ]
        for name in _LISTS
    }
    return _Node(number, gpu_id, _properties(entry.get("properties"), f"{where} properties"), lists)


def _checked(value: Any, kind: type, what: str, most: int = _MAX_ENTRIES) -> Any:
    if not isinstance(value, kind):
        raise ValueError(f"{what} must be {'a list' if kind is list else 'an object'}")
    if len(value) > most:  # type: ignore[arg-type]
        raise ValueError(f"{what} has more than {most} entries")
    return value


def _number(value: Any, what: str, bits: int = 64) -> int:
    if type(value) is not int or not 0 <= value < 1 << bits:
        raise ValueError(f"{what} must be a whole number of at most {bits} bits, not {value!r:.40}")
    return value


def _properties(table: Any, what: str) -> _Properties:
    for key in _checked(table, dict, what):
        if not re.fullmatch(r"\w{1,64}", key, re.ASCII):
            raise ValueError(f"{key!r:.40} in {what} is not a key of the topology")
    return {key: _number(value, f"{key} in {what}") for key, value in table.items()}


def _topology_files(nodes: list[_Node]) -> dict[str, str]:
    gpu_nodes = [node for node in nodes if node.properties.get("simd_count")]
    if not gpu_nodes:
        raise ValueError("it has no GPU")
    if not any(node.properties.get("cpu_cores_count") for node in nodes):
        raise ValueError("it has no CPU node")
    minors = {node.properties.get("drm_render_minor") for node in gpu_nodes} - {None, 0}
    if len(minors) < len(gpu_nodes):
        raise ValueError("each GPU needs a drm_render_minor of its own")
    files = SYSTEM_FILES | {f"{sysfs.RENDER_NODES}/renderD{minor}": "" for minor in minors}
    has_gpu_ids = len({node.gpu_id for node in gpu_nodes} - {None, 0}) == len(gpu_nodes)
    # ROCr wants nodes numbered without gaps, and a recording made in a container has some.
    numbers = {node.number: position for position, node in enumerate(nodes)}
    for position, node in enumerate(nodes):
        is_gpu = bool(node.properties.get("simd_count"))
        gpu_id = (node.gpu_id if has_gpu_ids else _FIRST_MADE_UP_GPU_ID + position) if is_gpu else 0
        properties, banks = _complete_gpu(node) if is_gpu else _complete_cpu(node)
        links = {name: _renumbered(node.lists[name], position, numbers) for name in ("io_links", "p2p_links")}
        files |= node_files(position, gpu_id, properties, **links, mem_banks=banks, caches=[])
    return files


def _complete_cpu(node: _Node) -> tuple[_Properties, list[_Properties]]:
    banks = node.lists["mem_banks"] or [{"heap_type": 0, "size_in_bytes": _MADE_UP_SYSTEM_BYTES}]
    return dict(node.properties), banks


def _complete_gpu(node: _Node) -> tuple[_Properties, list[_Properties]]:
    # ROCr divides by these three.
    properties = {"num_sdma_engines": 2, "simd_arrays_per_engine": 1, "simd_per_cu": 0} | node.properties
    if not 0 < properties["simd_per_cu"] <= properties["simd_count"]:
        raise ValueError(f"node {node.number} has no usable simd_per_cu")
    cus = properties["simd_count"] // properties["simd_per_cu"]
    model = catalogue.identify(properties.get("device_id", 0), cus, None)
    if model:
        properties.setdefault("gfx_target_version", model.gfx_target_version)
    if any(bank.get("size_in_bytes") for bank in node.lists["mem_banks"]):
        return properties, node.lists["mem_banks"]
    memory_bytes = properties.get("local_mem_size")
    if not memory_bytes and model and model.memory_bytes:
        memory_bytes = model.memory_bytes * properties.get("num_xcc", model.xcds) // model.xcds
    if not memory_bytes:
        raise ValueError(f"neither it nor the catalogue gives the memory size of node {node.number}")
    return properties, [{"heap_type": 1, "size_in_bytes": memory_bytes}]


def _renumbered(links: list[_Properties], position: int, numbers: dict[int, int]) -> list[_Properties]:
    kept = (link for link in links if link.get("node_to") in numbers)
    return [link | {"node_from": position, "node_to": numbers[link["node_to"]]} for link in kept]


def properties_text(properties: _Properties) -> str:
    return "".join(f"{key} {value}\n" for key, value in properties.items())
