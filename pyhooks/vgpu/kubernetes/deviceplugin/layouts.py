"""The file that divides each GPU into fixed slices, for the stock scheduler."""

from __future__ import annotations

import re
import zlib
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import reduce
from operator import or_
from typing import Any, NamedTuple

from vgpu.base.text import did_you_mean
from vgpu.errors import NoRoomError, VgpuError
from vgpu.hardware.catalogue import find_model
from vgpu.hardware.topology import Gpu
from vgpu.kubernetes.documents import read_documents
from vgpu.placement.admin_file import parse_gpu_names
from vgpu.placement.allocation import Allocation, Booking
from vgpu.placement.fit import check_ceilings
from vgpu.placement.place import place
from vgpu.placement.policy import Policy
from vgpu.request.parse import Request, RequestError, parse_request
from vgpu.request.values import bad_value, parse_count, show
from vgpu.slices.elastic import pool_warnings

_VENDOR = "amd.com"
_RESOURCE_NAME = r"([a-z0-9]([a-z0-9.-]{0,200}[a-z0-9])?/)?[A-Za-z0-9]([A-Za-z0-9_.-]{0,61}[A-Za-z0-9])?"
_SIZE_KEYS = ("memory", "cores", "cus", "align", "max_memory", "max_cores", "lend", "best_effort")
_LAYOUT_KEYS = ("nodes", "model", "gpus", "slices")
_MOST_SLICES = 256

# The parts of a GPU that the Helm chart's values name.
CHART_SIZES = {"amd.com/gpu-quarter": parse_request(cores=25), "amd.com/gpu-half": parse_request(cores=50)}


class LayoutError(VgpuError):
    """The layouts cannot be read, or one does not fit its GPU."""


class Layout(NamedTuple):
    """An empty selector takes all."""

    nodes: frozenset[str]
    model: str | None
    gpus: frozenset[str]
    counts: Mapping[str, int]

    def applies(self, node: str, gpu: Gpu) -> bool:
        return (
            (not self.nodes or node.lower() in self.nodes)
            and (self.model is None or (gpu.model is not None and gpu.model.key == self.model))
            and (not self.gpus or gpu.is_among(self.gpus))
        )


class Slot(NamedTuple):
    """One slice of a layout, which the kubelet hands to one container at a time."""

    id: str
    resource: str
    allocation: Allocation
    lend: frozenset[str] = frozenset()
    warnings: tuple[str, ...] = ()


class Layouts(NamedTuple):
    file: str
    sizes: Mapping[str, Request]
    layouts: Sequence[Layout]

    def divide(self, node: str, gpu: Gpu, policy: Policy) -> list[Slot]:
        """The slots of the first layout that applies."""
        counts = next((layout.counts for layout in self.layouts if layout.applies(node, gpu)), {})
        wanted = [resource for resource, count in counts.items() for _ in range(count)]
        slots: list[Slot] = []
        # Slices that share CUs take all that are left, so they come last.
        for resource in sorted(wanted, key=lambda name: not (self.sizes[name].cores or self.sizes[name].cus)):
            size, bookings = self.sizes[resource], [Booking(slot.resource, slot.allocation) for slot in slots]
            try:
                allocation = place(size, [gpu], bookings, policy)[0]
                check_ceilings(size, allocation)
            except NoRoomError as error:
                raise LayoutError(
                    f"{self.file}: {resource} does not fit its layout: {_with_keys(error.problem)}",
                    "use fewer or smaller slices",
                ) from error
            # A changed layout gets new ids, since running pods keep the old ones.
            shape = zlib.crc32(f"{resource} {allocation.memory_bytes} {allocation.cu_mask}".encode())
            slot_id = f"{gpu.id}#{len(slots)}-{shape:08x}"
            found = pool_warnings(size, allocation, policy)
            warnings = tuple(f"{self.file}: {resource}: {_with_keys(text)}" for text in found)
            slots.append(Slot(slot_id, resource, allocation, size.lend or frozenset(), warnings))
        return slots


def warnings_of(slots: Iterable[Slot]) -> list[str]:
    """Each only once."""
    return list(dict.fromkeys(warning for slot in slots for warning in slot.warnings))


def choose_slots(free: Iterable[Slot], count: int, beside: Iterable[Slot] = ()) -> list[Slot]:
    """From as few GPUs as can be, since slots of one GPU merge. The fullest that will do goes first."""
    used_gpus, by_gpu = _by_gpu(beside), _by_gpu(free)

    def preference(gpu: str) -> tuple[bool, int, int]:
        return gpu not in used_gpus, max(0, count - len(by_gpu[gpu])), len(by_gpu[gpu])

    return [slot for gpu in sorted(by_gpu, key=preference) for slot in by_gpu[gpu]][: max(0, count)]


def merge_slots(slots: Iterable[Slot]) -> list[Allocation]:
    """One allocation for each GPU."""
    return [
        parts[0].allocation._replace(
            memory_bytes=sum(part.allocation.memory_bytes for part in parts),
            cu_mask=reduce(or_, (part.allocation.cu_mask for part in parts)),
            max_memory_bytes=sum(part.allocation.max_memory_bytes for part in parts),
            max_cus=min(sum(part.allocation.max_cus for part in parts), parts[0].allocation.gpu.cus),
        )
        for parts in _by_gpu(slots).values()
    ]


def _by_gpu(slots: Iterable[Slot]) -> dict[str, list[Slot]]:
    by_gpu = defaultdict(list)
    for slot in slots:
        by_gpu[slot.allocation.gpu.id].append(slot)
    return by_gpu


def read_layouts(file: str) -> Layouts:
    documents = [document for document in read_documents(file) if document is not None]
    try:
        if len(documents) != 1:
            raise VgpuError(f"it holds {len(documents)} documents", "give one, with resources and layouts")
        top = _table(documents[0], "the file", ("resources", "layouts"))
        named = _by_resource(top.get("resources"), "resources")
        sizes = {resource: _parse_size(size, resource) for resource, size in named.items()}
        listed = top.get("layouts")
        if not isinstance(listed, list) or not listed:
            raise bad_value("layouts", listed, "it must be a list", "start each layout with '- slices:'")
        layouts = [_parse_layout(item, f"layout {number}", sizes) for number, item in enumerate(listed, 1)]
    except VgpuError as error:
        raise LayoutError(f"{file}: {error.problem}", error.hint) from error
    return Layouts(file, sizes, layouts)


def _table(value: object, where: str, keys: Sequence[str] | None = None) -> dict[Any, Any]:
    if not isinstance(value, dict):
        is_mistyped = isinstance(value, str) and ":" in value
        fix = "put an ordinary space after each colon" if is_mistyped else "check its indentation"
        raise bad_value(where, value, "it must be a mapping", fix)
    for key, item in value.items():
        if keys is not None and key not in keys:
            raise VgpuError(f"unknown key {show(key)} in {where}", _suggest(str(key), keys))
        if item is None or item == "" or item == []:
            raise VgpuError(f"{show(key)} is empty in {where}", "give it a value, or leave it out")
    return value


def _suggest(name: str, known: Sequence[str]) -> str:
    return did_you_mean(name, known, 0.8) or f"choose from {', '.join(known)}"


def _by_resource(value: object, where: str) -> dict[str, object]:
    named = {}
    for key, item in _table(value, where).items():
        name = str(key).strip()
        if not re.fullmatch(_RESOURCE_NAME, name) or "kubernetes.io/" in name:
            raise bad_value("resource", key, "Kubernetes does not allow that name", "write gpu-quarter, say")
        name = name if "/" in name else f"{_VENDOR}/{name}"
        if name in named:
            raise VgpuError(f"{name} is given twice in {where}", "leave one out")
        named[name] = item
    return named


def _parse_size(value: object, resource: str) -> Request:
    size = _table(value, resource, _SIZE_KEYS)
    try:
        return parse_request(**size)
    except RequestError as error:
        raise VgpuError(f"{resource}: {_with_keys(error.problem)}", _with_keys(error.hint or "")) from error


def _with_keys(message: str) -> str:
    """The file's keys in place of vgpu-run's flags."""
    return re.sub(r"--([a-z-]+)", lambda flag: flag[1].replace("-", "_"), message)


def _parse_layout(value: object, where: str, sizes: Mapping[str, Request]) -> Layout:
    layout = _table(value, where, _LAYOUT_KEYS)
    counts = {}
    for resource, count in _by_resource(layout.get("slices"), f"slices of {where}").items():
        if resource not in sizes:
            raise VgpuError(f"{resource} of {where} is not under resources", _suggest(resource, list(sizes)))
        counts[resource] = parse_count(count, f"count of {resource}", 4, least=0)
    if sum(counts.values()) > _MOST_SLICES:
        raise VgpuError(f"{where} has {sum(counts.values())} slices", f"use at most {_MOST_SLICES}")
    return Layout(
        nodes=frozenset(str(node).strip().lower() for node in _items(layout.get("nodes", []))),
        model=find_model(str(layout["model"])).key if "model" in layout else None,
        gpus=parse_gpu_names(_items(layout.get("gpus", [])), f"gpus of {where}"),
        counts=counts,
    )


def _items(value: object) -> list[Any]:
    return value if isinstance(value, list) else str(value).split(",")
