"""A slice's limits. The caller opens the files, and so decides about links, owners and modes."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence

from ._core import ffi, lib
from .errors import RegionError, checked, from_c, quoted
from .parsing import UNLIMITED, mask_from_c, mask_to_c
from .tuples import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from typing import Any, Literal

    Priority = Literal["high", "low"]

GRANT_NAME = from_c(lib.VGPU_GRANT_NAME)
LEDGER_NAME = from_c(lib.VGPU_LEDGER_NAME)
LINK_NAME = from_c(lib.VGPU_LINK_NAME)
MAX_GPUS: int = lib.VGPU_MAX_GPUS
MAX_NESTING: int = lib.VGPU_MAX_NESTING

_PRIORITIES: dict[Priority | None, int] = {
    None: lib.VGPU_PRIORITY_UNCHANGED,
    "high": lib.VGPU_PRIORITY_HIGH,
    "low": lib.VGPU_PRIORITY_LOW,
}


class GpuGrant(NamedTuple):
    """One GPU's share. ``gpu_id`` is KFD's; ``limit_bytes`` may be UNLIMITED; no ``cus`` means all."""

    gpu_id: int
    limit_bytes: int
    cus: frozenset[int] | None = None


class Grant(NamedTuple):
    """``gpus`` are in the order of the slice's ROCR_VISIBLE_DEVICES."""

    name: str
    gpus: tuple[GpuGrant, ...]
    priority: Priority | None = None
    oversubscribe: bool = False
    counts_own_gpus: bool = False
    """Whether an index in a process's ROCR_VISIBLE_DEVICES counts the slice's GPUs, or the machine's."""


def _set_text(field: Any, text: str, what: str) -> None:
    raw = os.fsencode(text)
    if len(raw) >= len(field) or b"\0" in raw:
        raise RegionError(
            f"cannot store {what} {quoted(text)}", f"use at most {len(field) - 1} bytes of text"
        )
    ffi.memmove(field, raw, len(raw))


def _check_limit(limit_bytes: int) -> None:
    if limit_bytes != UNLIMITED and not 0 <= limit_bytes <= lib.VGPU_MAX_SIZE_BYTES:
        raise RegionError(f"cannot store a limit of {limit_bytes} bytes", "the most is 16 TiB")


def write_slice(
    grant_fd: int, ledger_fd: int, grant: Grant, variables: Mapping[str, str], gpu_indices: Sequence[int] = ()
) -> None:
    """Fills two new, empty files with a grant and the ledger that belongs to it.

    ``variables`` are those exported for the slice. While a process has these values the grant alone counts,
    so that a resize reaches it; other values can only tighten the grant. ``gpu_indices`` are the
    machine's numbers of its GPUs, for messages.
    """
    if len(grant.gpus) > MAX_GPUS:
        raise RegionError(f"cannot grant {len(grant.gpus)} GPUs", f"a slice has at most {MAX_GPUS}")

    def recorded(name: str) -> int:
        return int(lib.vgpu_hash(os.fsencode(variables.get(name, ""))))

    ledger_id = int.from_bytes(os.urandom(8), "little") | 1
    stored = ffi.new("struct vgpu_grant *")
    lib.vgpu_grant_init(stored, ledger_id)
    _set_text(stored.name, grant.name, "the name")
    if "ROCR_VISIBLE_DEVICES" in variables:
        _set_text(stored.visible_devices, variables["ROCR_VISIBLE_DEVICES"], "ROCR_VISIBLE_DEVICES")
        stored.flags |= lib.VGPU_GRANT_HAS_VISIBLE_DEVICES
    if grant.oversubscribe:
        stored.flags |= lib.VGPU_GRANT_OVERSUBSCRIBE
    if grant.counts_own_gpus:
        stored.flags |= lib.VGPU_GRANT_COUNTS_OWN_GPUS
    stored.priority = _PRIORITIES[grant.priority]
    stored.limit_variable_hash = recorded("HIP_DEVICE_MEMORY_LIMIT")
    stored.mask_variable_hash = recorded("HSA_CU_MASK")
    stored.gpu_count = len(grant.gpus)
    for index, gpu in enumerate(grant.gpus):
        _check_limit(gpu.limit_bytes)
        if gpu.cus is not None and not gpu.cus:
            raise RegionError(f"cannot grant no CUs on GPU {index}", "give None for all of them")
        entry = stored.gpus[index]
        entry.gpu_id = gpu.gpu_id
        entry.limit_bytes = gpu.limit_bytes
        entry.limit_variable_hash = recorded(f"HIP_DEVICE_MEMORY_LIMIT_{index}")
        entry.cus = mask_to_c(gpu.cus or ())[0]
    for entry, machine_index in zip(stored.gpus, gpu_indices, strict=False):
        entry.machine_number = machine_index + 1
    checked(lib.vgpu_ledger_create(ledger_fd, ledger_id), "write the ledger")
    checked(lib.vgpu_grant_write(grant_fd, stored), "write the grant")


def read_grant(grant_fd: int) -> Grant:
    """Raises RegionError or OSError, whatever the file holds."""
    stored = ffi.new("struct vgpu_grant *")
    checked(lib.vgpu_grant_read(grant_fd, 0, stored), "read the grant")
    gpus = tuple(
        GpuGrant(entry.gpu_id, entry.limit_bytes, mask_from_c(entry.cus) or None)
        for entry in stored.gpus[0 : stored.gpu_count]
    )
    priority = next(name for name, number in _PRIORITIES.items() if number == stored.priority)
    oversubscribe = bool(stored.flags & lib.VGPU_GRANT_OVERSUBSCRIBE)
    counts_own_gpus = bool(stored.flags & lib.VGPU_GRANT_COUNTS_OWN_GPUS)
    return Grant(from_c(stored.name), gpus, priority, oversubscribe, counts_own_gpus)


def set_limit(grant_fd: int, gpu_id: int, limit_bytes: int) -> None:
    """Changes a limit in place; running programs see it at their next call. Needs a read-write descriptor."""
    _check_limit(limit_bytes)
    gpu_ids = [gpu.gpu_id for gpu in read_grant(grant_fd).gpus]
    if gpu_id not in gpu_ids:
        raise RegionError(f"cannot change the grant: it has no GPU with KFD id {gpu_id}")
    checked(lib.vgpu_grant_set_limit(grant_fd, gpu_ids.index(gpu_id), limit_bytes), "change the grant")


def set_overdraft(grant_fd: int, overdraft_bytes: int) -> None:
    """Changes how far past its limit, on each GPU, the slice's runtime may take VRAM. It may be 0."""
    read_grant(grant_fd)  # a file that is too short would crash the store
    checked(lib.vgpu_grant_set_overdraft(grant_fd, overdraft_bytes), "change the grant")


def hold(grant_fd: int) -> None:
    """Keeps the slice alive, as each of its processes does, until this open file is closed."""
    checked(lib.vgpu_file_lock(grant_fd, lib.VGPU_LOCK_SHARED, lib.VGPU_HOLD_LOCK, 1), "hold the slice")


def is_held(grant_fd: int) -> bool:
    """Whether anything but this open file holds the slice. A process lets go for a moment during exec."""
    return bool(checked(lib.vgpu_file_is_locked(grant_fd, lib.VGPU_HOLD_LOCK, 1), "inspect the slice"))
