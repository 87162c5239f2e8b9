"""The CUs that nested slices run on. A resize of the outer slice moves them, but not their grants."""

from __future__ import annotations

from collections.abc import Mapping

import vgpu_shim
from vgpu.base.units import cus_of, mask_of
from vgpu.hardware.geometry import geometry_of
from vgpu.hardware.topology import Gpu
from vgpu.usage.snapshot import SliceGpu
from vgpu.usage.sources import Source


def shares_in_force(
    source: Source, sources: Mapping[str, Source], gpus: Mapping[str, Gpu]
) -> tuple[SliceGpu, ...]:
    """`sources` are by id. A slice that has moved onto a neighbour's CUs is marked as sharing them."""
    neighbours = [
        other
        for other in sources.values()
        if other.outline.parent == source.outline.parent and other is not source
    ]

    def cu_mask_of(one: Source, gpu: Gpu, depth: int = vgpu_shim.MAX_NESTING) -> int:
        share = next((share for share in one.outline.gpus if share.gpu == gpu.id), None)
        # The depth also ends a loop in damaged records.
        outer = sources.get(one.outline.parent or "") if depth else None
        if share is None or outer is None or not (outer_mask := cu_mask_of(outer, gpu, depth - 1)):
            return share.cu_mask if share else 0
        # A slice that had all of the outer one's CUs grows with it, which only its processes know.
        used_mask = _used_cu_mask(one, gpu) & ~(share.still_held_cu_mask or 0)
        return _confined(share.cu_mask, outer_mask, gpu) | used_mask & outer_mask

    def in_force(share: SliceGpu) -> SliceGpu:
        if (gpu := gpus.get(share.gpu)) is None:
            return share
        cu_mask = cu_mask_of(source, gpu)
        is_shared = share.shares_cus or any(cu_mask & cu_mask_of(other, gpu) for other in neighbours)
        return share._replace(cu_mask=cu_mask, shares_cus=is_shared)

    return tuple(map(in_force, source.outline.gpus))


def _confined(cu_mask: int, outer_mask: int, gpu: Gpu) -> int:
    """What the shim gives a process that starts now: see `confined` in csrc/audit/grant/allowance.c."""
    if not cu_mask & ~outer_mask:
        return cu_mask
    kept = cus_of(cu_mask & outer_mask) or sorted(cus_of(outer_mask))[: cu_mask.bit_count()]
    return mask_of(vgpu_shim.repair_cu_set(kept, geometry_of(gpu), cus_of(outer_mask)))


def _used_cu_mask(source: Source, gpu: Gpu) -> int:
    cu_mask = 0
    for process in source.usage.processes if source.usage else ():
        if (use := process.gpus.get(gpu.gpu_id or 0)) and use.tick and use.tick.is_fresh:
            cu_mask |= use.tick.cu_mask
    return cu_mask
