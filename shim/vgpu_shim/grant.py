"""A slice's limits. The caller opens the files, and so decides about links, owners and modes."""

from __future__ import annotations

import os
import time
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
LENDABLE_CUS: int = lib.VGPU_LENDABLE_CUS
LOAN_SECONDS: float = lib.VGPU_LOAN_NS / 1e9
"""How long loans hold after the agent's last sign of life."""

# A grant is 36 KiB and a ledger's column 132 KiB. A read fills, and we look at, only the part in use.
new_uncleared = ffi.new_allocator(should_clear_after_alloc=False)

NO_CUS = frozenset({lib.VGPU_NO_CU})
PRIORITIES: dict[Priority | None, int] = {
    None: lib.VGPU_PRIORITY_UNCHANGED,
    "high": lib.VGPU_PRIORITY_HIGH,
    "low": lib.VGPU_PRIORITY_LOW,
}


class Loans(NamedTuple):
    """What a grant says of one GPU's loans. The borrowed parts count only while `Grant.loans_hold`."""

    max_bytes: int = 0
    borrowed_bytes: int = 0
    lent_bytes: int = 0
    borrowed_cu_mask: int = 0
    answered_at_ns: int = 0


# Callers unpack and compare these tuples, so later figures are attributes only, as in os.stat_result.
class _GpuGrantTuple(NamedTuple):
    gpu_id: int
    limit_bytes: int
    cus: frozenset[int] | None = None


class GpuGrant(_GpuGrantTuple):
    """One GPU's guarantee. ``gpu_id`` is KFD's, and ``limit_bytes`` may be UNLIMITED.

    ``cus`` is None for all of them, and empty in a best-effort slice.
    """

    loans: Loans = Loans()


class _GrantTuple(NamedTuple):
    name: str
    gpus: tuple[GpuGrant, ...]
    priority: Priority | None = None
    oversubscribe: bool = False
    counts_own_gpus: bool = False
    """Whether an index in a process's ROCR_VISIBLE_DEVICES counts the slice's GPUs, or the machine's."""


class Grant(_GrantTuple):
    """``gpus`` are in the order of the slice's ROCR_VISIBLE_DEVICES."""

    is_elastic: bool = False
    is_recalled: bool = False
    agent_seen_at_ns: int = 0

    def loans_hold(self, margin_seconds: float = 0) -> bool:
        """Whether the agent has renewed them in time. The clock may have been set back since."""
        return abs(time.time_ns() - self.agent_seen_at_ns) < (LOAN_SECONDS + margin_seconds) * 1e9


def _set_text(field: Any, text: str, what: str) -> None:
    raw = os.fsencode(text)
    if len(raw) >= len(field) or b"\0" in raw:
        raise RegionError(
            f"cannot store {what} {quoted(text)}", f"use at most {len(field) - 1} bytes of text"
        )
    ffi.memmove(field, raw, len(raw))


def check_limit(limit_bytes: int) -> None:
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
    stored.priority = PRIORITIES[grant.priority]
    stored.limit_variable_hash = recorded("HIP_DEVICE_MEMORY_LIMIT")
    stored.mask_variable_hash = recorded("HSA_CU_MASK")
    stored.gpu_count = len(grant.gpus)
    for index, gpu in enumerate(grant.gpus):
        check_limit(gpu.limit_bytes)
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


def read_stored(grant_fd: int) -> Any:
    """The grant as its C struct. Raises as `read_grant`."""
    stored = new_uncleared("struct vgpu_grant *")
    checked(lib.vgpu_grant_read(grant_fd, 0, stored), "read the grant")
    return stored


def read_grant(grant_fd: int) -> Grant:
    """Raises RegionError or OSError, whatever the file holds."""
    stored = read_stored(grant_fd)
    is_elastic = bool(stored.flags & lib.VGPU_GRANT_ELASTIC)
    gpus = tuple(_read_gpu(entry, is_elastic) for entry in stored.gpus[0 : stored.gpu_count])
    priority = next(name for name, number in PRIORITIES.items() if number == stored.priority)
    oversubscribe = bool(stored.flags & lib.VGPU_GRANT_OVERSUBSCRIBE)
    counts_own_gpus = bool(stored.flags & lib.VGPU_GRANT_COUNTS_OWN_GPUS)
    grant = Grant(from_c(stored.name), gpus, priority, oversubscribe, counts_own_gpus)
    grant.is_elastic, grant.is_recalled = is_elastic, bool(stored.flags & lib.VGPU_GRANT_RECALLED)
    grant.agent_seen_at_ns = stored.agent_seen_at_ns
    return grant


def _read_gpu(entry: Any, is_elastic: bool) -> GpuGrant:
    cus = mask_from_c(entry.cus)
    gpu = GpuGrant(
        entry.gpu_id, entry.limit_bytes, frozenset() if is_elastic and cus == NO_CUS else cus or None
    )
    if is_elastic or entry.lent_bytes or entry.borrowed_bytes or entry.borrowed_cus_check:
        cu_mask = int.from_bytes(ffi.buffer(entry.borrowed_cus), "little")
        gpu.loans = Loans(
            entry.max_bytes, entry.borrowed_bytes, entry.lent_bytes, cu_mask, entry.answered_at_ns
        )
    return gpu


def hold(grant_fd: int) -> None:
    """Keeps the slice alive, as each of its processes does, until this open file is closed."""
    checked(lib.vgpu_file_lock(grant_fd, lib.VGPU_LOCK_SHARED, lib.VGPU_HOLD_LOCK, 1), "hold the slice")


def is_held(grant_fd: int) -> bool:
    """Whether anything but this open file holds the slice. A process lets go for a moment during exec."""
    return bool(checked(lib.vgpu_file_is_locked(grant_fd, lib.VGPU_HOLD_LOCK, 1), "inspect the slice"))
