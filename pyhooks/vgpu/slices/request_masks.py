"""Hand-written CU masks. ROCr and the hardware ignore a bad one in silence, so it is refused here."""

from __future__ import annotations

import vgpu_shim
from vgpu.hardware.topology import Gpu
from vgpu.slices.placement_cus import geometry_of, valid_count
from vgpu.slices.request_values import RequestError, bad_value
from vgpu.slices.units import cus_of, format_count, mask_of


def parse_cu_masks(text: object, gpu_count: int | None) -> tuple[int, ...]:
    """One CU set for each GPU of the slice, from HSA_CU_MASK's syntax."""
    if not isinstance(text, str) or not text.strip():
        raise bad_value("--cu-mask", text, "it must be GPU:CUS", "write it like 0:0-75")
    try:
        sets = vgpu_shim.parse_cu_mask(text)
    except vgpu_shim.ParseError as error:
        raise RequestError(f"--cu-mask {error.problem}", error.hint) from error
    positions = range(gpu_count or len(sets))
    if set(sets) != set(positions):
        has = f"the slice has {format_count(len(positions), 'GPU')}, counted from 0"
        fix = "give each a set, and choose the GPUs themselves with --gpu"
        raise bad_value("--cu-mask", text, f"it names GPU {vgpu_shim.format_cu_list(sets)}, but {has}", fix)
    return tuple(mask_of(sets[position]) for position in positions)


def explain_mask_fault(cu_mask: int, gpu: Gpu) -> tuple[str, str] | None:
    """Why `gpu` would not honour a CU set, and a fix. None if it would."""
    cus, geometry = cus_of(cu_mask), geometry_of(gpu)
    problem = vgpu_shim.cu_set_problem(cus, geometry)
    if problem is None:
        return None
    nearest = vgpu_shim.format_cu_list(vgpu_shim.repair_cu_set(cus, geometry))
    return f"the mask {problem}", f"use CUs {nearest}, or let --cus {valid_count(gpu, len(cus))} choose"
