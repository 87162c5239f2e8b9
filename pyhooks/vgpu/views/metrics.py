"""A snapshot as Prometheus series: our own, and those of HAMi's monitor. docs/monitoring.md lists them."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from prometheus_client import Metric, generate_latest
from prometheus_client.registry import Collector
from prometheus_client.samples import Sample

from vgpu.usage.snapshot import REASONS, GpuState, Slice, SliceGpu, Snapshot

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

_WORKLOAD_LABELS = ("namespace", "pod", "container")
_HELP = {
    "vgpu_gpu_info": "A GPU: a card, or a hardware partition of one.",
    "vgpu_gpu_memory_bytes": "Memory of the GPU.",
    "vgpu_gpu_memory_booked_bytes": "Sum of the limits of the GPU's slices.",
    "vgpu_gpu_memory_used_bytes": "Memory in use, by the driver's figure.",
    "vgpu_gpu_memory_slices_bytes": "Memory that slices hold, without managed memory.",
    "vgpu_gpu_memory_outside_bytes": "Memory held outside any slice.",
    "vgpu_gpu_memory_borrowed_bytes": "Memory that slices have on loan.",
    "vgpu_gpu_cus": "Compute units of the GPU.",
    "vgpu_gpu_booked_cus": "Compute units that a slice holds or shares.",
    "vgpu_gpu_borrowed_cus": "Compute units that slices have on loan.",
    "vgpu_gpu_busy_ratio": "How busy the card is, from 0 to 1.",
    "vgpu_gpu_temperature_celsius": "Temperature of the card.",
    "vgpu_gpu_power_watts": "Power drawn by the card.",
    "vgpu_gpu_resets_total": "Resets that the kernel has announced since vgpud started.",
    "vgpu_slice_info": "A slice. The figures of one with a parent are included in the parent's.",
    "vgpu_slice_label_info": "One of a slice's own labels.",
    "vgpu_slice_start_time_seconds": "When the slice was made, in Unix time.",
    "vgpu_slice_processes": "Processes of the slice that have opened the GPU.",
    "vgpu_slice_memory_limit_bytes": "The slice's guarantee on this GPU, which only a loan lets it pass.",
    "vgpu_slice_memory_max_bytes": "The ceiling: how far a loan may raise the limit.",
    "vgpu_slice_memory_borrowed_bytes": "What it may hold above its guarantee.",
    "vgpu_slice_memory_lent_bytes": "The part of its guarantee that borrowers hold.",
    "vgpu_slice_memory_used_bytes": "All that counts against the limit.",
    "vgpu_slice_memory_application_bytes": "The part of the use that the program allocated.",
    "vgpu_slice_memory_runtime_bytes": "The part of the use that ROCm allocated for itself.",
    "vgpu_slice_memory_managed_bytes": "The part of the use that is managed memory.",
    "vgpu_slice_memory_overdraft_bytes": "The part of the runtime's use that was granted past the limit.",
    "vgpu_slice_memory_peak_bytes": "The most that the slice has used.",
    "vgpu_slice_memory_unenforced_bytes": "Memory that its container holds without the shim.",
    "vgpu_slice_memory_spilled_bytes": "ROCm's own memory that lies in host memory. Not part of the use.",
    "vgpu_slice_refusals_total": "Allocations refused at the limit.",
    "vgpu_slice_cus": "Compute units that the slice holds or shares, without loans. 0 is best effort.",
    "vgpu_slice_max_cus": "The ceiling: how many compute units it may have with a loan.",
    "vgpu_slice_borrowed_cus": "Compute units that it has on loan.",
    "vgpu_slice_lent_cus": "Those of its compute units that a borrower may run on.",
    "vgpu_slice_still_held_cus": "Compute units that its programs have yet to let go after a resize.",
    "vgpu_slice_best_effort": "1 if it owns no compute units.",
    "vgpu_slice_paused": "1 if it is best effort and has borrowed no compute units.",
    "vgpu_slice_has_agent": "1 if an agent serves this elastic slice.",
    "vgpu_slice_recalled": "1 while its GPU processes are being ended for the memory that they borrowed.",
    "vgpu_slice_busy_ratio": "The part of the last 10 seconds in which it had GPU work, from 0 to 1.",
    "vgpu_slice_busy_seconds_total": "Time in which it had GPU work.",
    "vgpu_slice_idle_seconds": "Time since it last had GPU work.",
    "vgpu_slice_occupied_cus": "Compute units that the slice's waves would fill at this instant.",
    "vgpu_unreadable_slices": "Slices whose files are damaged, of a newer version, or denied to vgpud.",
    "vgpu_agents": "Agents at work.",
    "vgpu_recalls_total": "Times that an agent has ended a slice's GPU processes to get memory back.",
    "vgpu_uevents_listening": "1 if vgpud hears the kernel's uevents.",
    "hami_host_gpu_memory_used_bytes": "Memory in use on the GPU.",
    "hami_host_gpu_memory_total_bytes": "Memory of the GPU.",
    "hami_host_gpu_utilization_ratio": "How busy the card is, from 0 to 100.",
    "hami_host_gpu_temperature_celsius": "Temperature of the card.",
    "hami_host_gpu_power_usage_watts": "Power drawn by the card.",
    "hami_vgpu_memory_used_bytes": "Memory that the container uses.",
    "hami_vgpu_memory_limit_bytes": "Memory that the container may use, with its loan.",
    "hami_vgpu_memory_context_bytes": "The part of the use that ROCm allocated for itself.",
    "hami_vgpu_memory_buffer_bytes": "The part of the use that the program allocated, managed or not.",
    "hami_container_device_memory_bytes": "Memory that the container uses.",
    "hami_container_device_utilization_ratio": "Share of the GPU's CU time that it takes, from 0 to 100.",
    "hami_container_last_kernel_elapsed_seconds": "Time since the container last had GPU work.",
    "hami_vgpumonitor_collect_success": "1 if every slice could be read.",
    "hami_gpu_memory_limit_bytes": "Memory of the GPU.",
    "hami_gpu_memory_allocated_bytes": "Sum of the limits of the GPU's slices.",
}

_Figures = Mapping[str, float | None]
_Group = tuple[dict[str, str], _Figures]
"""Series that have the same labels."""


class Settings(NamedTuple):
    node: str
    has_hami_scheduler: bool
    """It exports the hami_gpu_* series itself, which HAMi's dashboard must find exactly once."""


class _Family(Collector):
    def __init__(self, name: str, groups: Iterable[_Group]) -> None:
        kind = "counter" if name.endswith("_total") else "gauge"
        self._metric = Metric(name.removesuffix("_total"), _HELP[name], kind)
        self._metric.samples = [Sample(name, labels, figures[name] or 0) for labels, figures in groups]

    def collect(self) -> list[Metric]:
        return [self._metric]


def render(snapshot: Snapshot, settings: Settings, is_listening: bool) -> bytes:
    """Renders one family at a time: all at once would take many megabytes on a large machine."""
    groups: defaultdict[str, list[_Group]] = defaultdict(list)
    for group in _groups(snapshot, settings, is_listening):
        for name, value in group[1].items():
            if value is not None:
                groups[name].append(group)
    return b"".join(generate_latest(_Family(name, groups[name])) for name in _HELP if name in groups)


def _groups(snapshot: Snapshot, settings: Settings, is_listening: bool) -> Iterator[_Group]:
    counts = Counter(problem.reason for problem in snapshot.errors)
    for reason in REASONS:
        yield {"reason": reason}, {"vgpu_unreadable_slices": counts[reason]}
    yield {}, {"vgpu_uevents_listening": is_listening, "vgpu_agents": len(snapshot.agents)}
    yield {}, {"vgpu_recalls_total": snapshot.recalls}
    yield {"node": settings.node, "zone": "vGPU"}, {"hami_vgpumonitor_collect_success": not counts}
    for gpu in snapshot.gpus:
        yield from _gpu_groups(gpu)
        yield _hami_gpu_group(gpu, settings)
    gpus = {gpu.id: gpu for gpu in snapshot.gpus}
    for slice_, workload in _workloads(snapshot):
        yield from _slice_groups(slice_, workload)
        for place, share in enumerate(slice_.gpus):
            labels = {**workload, "vdevice_index": str(place), "device_uuid": share.gpu, "zone": "vGPU"}
            yield labels, _hami_share_figures(share, gpus.get(share.gpu))


def _workloads(snapshot: Snapshot) -> Iterator[tuple[Slice, dict[str, str]]]:
    """HAMi's series have no other label to tell slices apart, and Prometheus drops duplicates."""
    taken = set()
    for slice_ in sorted(snapshot.slices, key=lambda slice_: slice_.created_at or 0):
        namespace = slice_.labels.get("namespace") or slice_.owner or ""
        pod = slice_.labels.get("pod") or slice_.name
        container = slice_.labels.get("container") or slice_.name
        while (namespace, pod, container) in taken:
            container = f"{container}/{slice_.name}"
        taken.add((namespace, pod, container))
        yield slice_, {"namespace": namespace, "pod": pod, "container": container}


def _memory_figures(prefix: str, state: GpuState | SliceGpu) -> _Figures:
    """Each field in bytes, named as its series. Only the names in _HELP are exported."""
    return {prefix + field: value for field, value in state._asdict().items() if field.endswith("_bytes")}


def _gpu_groups(gpu: GpuState) -> Iterator[_Group]:
    details = {"index": str(gpu.index), "model": gpu.model or "", "pci_address": gpu.pci_address or ""}
    yield {"gpu": gpu.id, **details}, {"vgpu_gpu_info": 1}
    figures = {
        **_memory_figures("vgpu_gpu_memory_", gpu),
        "vgpu_gpu_memory_bytes": gpu.memory_bytes,
        "vgpu_gpu_cus": gpu.cus,
        "vgpu_gpu_booked_cus": gpu.booked_cus,
        "vgpu_gpu_borrowed_cus": gpu.borrowed_cus,
        "vgpu_gpu_busy_ratio": None if gpu.busy_percent is None else gpu.busy_percent / 100,
        "vgpu_gpu_temperature_celsius": gpu.temperature_celsius,
        "vgpu_gpu_power_watts": gpu.power_watts,
        "vgpu_gpu_resets_total": gpu.resets,
    }
    yield {"gpu": gpu.id}, figures


def _slice_groups(slice_: Slice, workload: Mapping[str, str]) -> Iterator[_Group]:
    labels = {"slice": slice_.name, **workload}
    details = {"owner": slice_.owner or "", "kind": slice_.kind or "", "parent": slice_.parent or ""}
    yield {**labels, **details}, {"vgpu_slice_info": 1}
    whole = {
        "vgpu_slice_start_time_seconds": slice_.created_at,
        "vgpu_slice_processes": slice_.process_count,
        "vgpu_slice_has_agent": slice_.has_agent,
        "vgpu_slice_recalled": slice_.is_recalled,
    }
    yield labels, whole
    for key, value in slice_.labels.items():
        if key not in _WORKLOAD_LABELS:
            yield {"slice": slice_.name, "key": key, "value": value}, {"vgpu_slice_label_info": 1}
    for share in slice_.gpus:
        figures = {
            **_memory_figures("vgpu_slice_memory_", share),
            "vgpu_slice_refusals_total": share.refusals,
            "vgpu_slice_cus": share.cu_mask.bit_count(),
            "vgpu_slice_occupied_cus": share.occupied_cus,
            "vgpu_slice_max_cus": share.max_cus,
            "vgpu_slice_borrowed_cus": _count(share.borrowed_cu_mask),
            "vgpu_slice_lent_cus": _count(share.lent_cu_mask),
            "vgpu_slice_still_held_cus": _count(share.still_held_cu_mask),
            "vgpu_slice_best_effort": share.is_best_effort,
            "vgpu_slice_paused": share.is_paused,
            "vgpu_slice_busy_ratio": share.busy_ratio,
            "vgpu_slice_busy_seconds_total": share.busy_seconds,
            "vgpu_slice_idle_seconds": share.idle_seconds,
        }
        yield {**labels, "gpu": share.gpu}, figures


def _count(cu_mask: int | None) -> int | None:
    return None if cu_mask is None else cu_mask.bit_count()


def _hami_gpu_group(gpu: GpuState, settings: Settings) -> _Group:
    labels = {
        "node": settings.node,
        "device_index": str(gpu.index),
        "device_uuid": gpu.id,
        "device_type": gpu.model or "AMD GPU",
        "zone": "vGPU",
    }
    figures = {
        "hami_host_gpu_memory_used_bytes": gpu.used_bytes,
        "hami_host_gpu_memory_total_bytes": gpu.memory_bytes,
        "hami_host_gpu_utilization_ratio": gpu.busy_percent,
        "hami_host_gpu_temperature_celsius": gpu.temperature_celsius,
        "hami_host_gpu_power_usage_watts": gpu.power_watts,
    }
    if not settings.has_hami_scheduler:
        figures["hami_gpu_memory_limit_bytes"] = gpu.memory_bytes
        figures["hami_gpu_memory_allocated_bytes"] = gpu.booked_bytes
    return labels, figures


def _hami_share_figures(share: SliceGpu, gpu: GpuState | None) -> _Figures:
    used_bytes = share.used_bytes
    has_run = share.busy_seconds or share.occupied_cus
    return {
        "hami_vgpu_memory_used_bytes": used_bytes,
        # The dashboard divides by it, so a slice with no limit has the GPU's size.
        "hami_vgpu_memory_limit_bytes": share.allowed_bytes or (gpu.memory_bytes if gpu else None),
        "hami_vgpu_memory_context_bytes": share.runtime_bytes,
        "hami_vgpu_memory_buffer_bytes": used_bytes and used_bytes - (share.runtime_bytes or 0),
        "hami_container_device_memory_bytes": used_bytes,
        "hami_container_device_utilization_ratio": _utilisation_percent(share, gpu) if gpu else None,
        "hami_container_last_kernel_elapsed_seconds": share.idle_seconds if has_run else None,
    }


def _utilisation_percent(share: SliceGpu, gpu: GpuState) -> float | None:
    """As in HAMi, of the whole GPU: a quarter slice that is always busy has 25."""
    cus = share.occupied_cus if share.busy_ratio is None else share.busy_ratio * share.usable_cus
    return None if cus is None else min(100 * cus / gpu.cus, 100)
