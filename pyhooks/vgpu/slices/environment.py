"""What follows from a placement: the variables to export, and what to warn its user of."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from vgpu.base.units import MIB, format_count, format_cu_list
from vgpu.hardware.topology import Gpu
from vgpu.placement.place import Booking, GpuGrant
from vgpu.placement.room import bookings_by_gpu, peak_total

_LIMIT = "HIP_DEVICE_MEMORY_LIMIT"
_HIP_DEFAULT_QUEUES = 4
_RUNTIME_QUEUES = 1  # ROCr opens one for itself


def exported_variables(grants: Sequence[GpuGrant], environ: Mapping[str, str]) -> dict[str, str]:
    """The variables of a slice. Set them on top of `without_grant_variables(environ)`."""
    limits = [f"{grant.memory_bytes // MIB}m" for grant in grants]
    variables = {
        "ROCR_VISIBLE_DEVICES": ",".join(grant.gpu.visible_token for grant in grants),
        _LIMIT: limits[0],
    }
    if len(set(limits)) > 1:
        variables.update((f"{_LIMIT}_{position}", limit) for position, limit in enumerate(limits))
    masks = [
        f"{position}:{format_cu_list(grant.cu_mask)}"
        for position, grant in enumerate(grants)
        if grant.cu_mask != grant.gpu.all_cus_mask
    ]
    if masks:
        variables["HSA_CU_MASK"] = ";".join(masks)
    # A GPU's queue slots serve all its tenants, so a small slice takes only its share of them.
    queues = min(grant.gpu.queue_slots * grant.cus // grant.gpu.cus for grant in grants) - _RUNTIME_QUEUES
    if queues < _HIP_DEFAULT_QUEUES and not environ.get("GPU_MAX_HW_QUEUES"):
        variables["GPU_MAX_HW_QUEUES"] = str(max(1, queues))
    return variables


def without_grant_variables(environ: Mapping[str, str]) -> dict[str, str]:
    """Drop an inherited mask and limits: their indices count the GPUs of the caller, not of the slice."""
    return {
        name: value
        for name, value in environ.items()
        if name != "HSA_CU_MASK" and name.rstrip("0123456789") not in (_LIMIT, f"{_LIMIT}_")
    }


def crowding_warning(gpu: Gpu, bookings: Sequence[Booking]) -> str | None:
    """A warning if the bookings of one GPU outnumber the processes that it runs at once."""
    tenants = peak_total((booking.turn, 1) for booking in bookings)
    if tenants <= gpu.process_slots:
        return None
    return (
        f"GPU {gpu.index} has {tenants} slices but runs {gpu.process_slots} processes at once,"
        " so they will take turns whatever their CUs"
    )


def placement_warnings(
    grants: Sequence[GpuGrant], bookings: Sequence[Booking], environ: Mapping[str, str]
) -> list[str]:
    """One line for each surprise in store for a new slice. `bookings` are the other slices'."""
    by_gpu = bookings_by_gpu(bookings)
    crowds = (crowding_warning(grant.gpu, [*by_gpu[grant.gpu.id], grant.booking("")]) for grant in grants)
    warnings = list(filter(None, crowds))
    name = "HIP_VISIBLE_DEVICES" if "HIP_VISIBLE_DEVICES" in environ else "CUDA_VISIBLE_DEVICES"
    first = environ.get(name, "").partition(",")[0]
    if first.isdecimal() and len(first) < 10 and int(first) >= len(grants):
        warnings.append(
            f"{name}={environ[name]} hides the slice's {format_count(len(grants), 'GPU')}, counted from 0"
            " (unset it and choose with --gpu)"
        )
    return warnings
