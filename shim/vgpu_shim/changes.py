"""Changing a grant in place, while its programs run. Each function needs a read-write descriptor.

Sizes reach a program at its next call, and the rest at its next tick.
"""

from __future__ import annotations

import os
from collections.abc import Iterable

from ._core import ffi, lib
from .errors import RegionError, checked
from .grant import LENDABLE_CUS, NO_CUS, PRIORITIES, check_limit, read_stored
from .parsing import bits_to_c, mask_to_c
from .tuples import TYPE_CHECKING

if TYPE_CHECKING:
    from .grant import Priority


def set_limit(grant_fd: int, gpu_id: int, limit_bytes: int) -> None:
    """Changes the guarantee of memory."""
    _set_size(grant_fd, gpu_id, "limit_bytes", limit_bytes)


def set_max_bytes(grant_fd: int, gpu_id: int, max_bytes: int) -> None:
    """Up to this size, an allocation past the limit asks the agent for a loan. 0 is never."""
    _set_size(grant_fd, gpu_id, "max_bytes", max_bytes)


def set_borrowed_bytes(grant_fd: int, gpu_id: int, borrowed_bytes: int) -> None:
    _set_size(grant_fd, gpu_id, "borrowed_bytes", borrowed_bytes)


def set_lent_bytes(grant_fd: int, gpu_id: int, lent_bytes: int) -> None:
    _set_size(grant_fd, gpu_id, "lent_bytes", lent_bytes)


def set_answered_at(grant_fd: int, gpu_id: int, at_ns: int) -> None:
    """Tells the processes that asked for a loan of memory up to this time that they get no more."""
    _store(grant_fd, _gpu_offset(grant_fd, gpu_id, "answered_at_ns"), at_ns)


def set_overdraft(grant_fd: int, overdraft_bytes: int) -> None:
    """Changes how far past its limit, on each GPU, the slice's runtime may take VRAM. It may be 0."""
    _store(grant_fd, _head_offset("overdraft_bytes"), overdraft_bytes)


def renew_loans(grant_fd: int, agent_seen_at_ns: int, recall_seconds: float | None = None) -> None:
    """Makes the loans hold for LOAN_SECONDS from that time of the wall clock."""
    if recall_seconds is not None:
        _store(grant_fd, _head_offset("recall_ns"), int(recall_seconds * 1e9))
    _store(grant_fd, _head_offset("agent_seen_at_ns"), agent_seen_at_ns)


def set_cus(grant_fd: int, gpu_id: int, cus: Iterable[int] | None) -> None:
    """Changes the slice's own CUs. None is all of them. Only an elastic slice may have none."""
    mask = mask_to_c(() if cus is None else frozenset(cus) or NO_CUS)
    content = _word(lib.vgpu_mask_checksum(mask)) + bytes(ffi.buffer(mask))
    os.pwrite(grant_fd, content, _gpu_offset(grant_fd, gpu_id, "cus_check"))


def set_borrowed_cus(grant_fd: int, gpu_id: int, cu_mask: int) -> None:
    if cu_mask >> LENDABLE_CUS:
        raise RegionError(f"cannot lend CU {cu_mask.bit_length() - 1}", f"lend the first {LENDABLE_CUS} only")
    check = lib.vgpu_mask_checksum(bits_to_c(cu_mask))
    content = cu_mask.to_bytes(LENDABLE_CUS // 8, "little") + _word(check)
    os.pwrite(grant_fd, content, _gpu_offset(grant_fd, gpu_id, "borrowed_cus"))


def set_priority(grant_fd: int, priority: Priority | None) -> None:
    read_stored(grant_fd)  # raises unless it is a grant
    os.pwrite(grant_fd, _word(PRIORITIES[priority]), _head_offset("priority"))


def set_elastic(grant_fd: int, is_elastic: bool) -> None:
    _set_flag(grant_fd, lib.VGPU_GRANT_ELASTIC, is_elastic)


def set_recalled(grant_fd: int, is_recalled: bool) -> None:
    """Makes the slice's processes say why they are about to be ended."""
    _set_flag(grant_fd, lib.VGPU_GRANT_RECALLED, is_recalled)


def warn_of_end(grant_fd: int, at: float, is_idle_end: bool) -> None:
    """Makes the slice's running GPU processes say that it ends at that time of the wall clock."""
    _store(grant_fd, _head_offset("is_idle_end"), is_idle_end)
    _store(grant_fd, _head_offset("warned_end_ns"), int(at * 1e9))


def _set_flag(grant_fd: int, flag: int, is_set: bool) -> None:
    """It reads and then writes, so two callers need a lock between them."""
    flags = read_stored(grant_fd).flags
    os.pwrite(grant_fd, _word(flags | flag if is_set else flags & ~flag), _head_offset("flags"))


def _set_size(grant_fd: int, gpu_id: int, field: str, size_bytes: int) -> None:
    check_limit(size_bytes)
    _store(grant_fd, _gpu_offset(grant_fd, gpu_id, field), size_bytes)


def _store(grant_fd: int, offset: int, value: int) -> None:
    checked(lib.vgpu_grant_store(grant_fd, offset, value), "change the grant")


def _head_offset(field: str) -> int:
    return int(ffi.offsetof("struct vgpu_grant", field))


def _gpu_offset(grant_fd: int, gpu_id: int, field: str) -> int:
    stored = read_stored(grant_fd)
    gpu_ids = [gpu.gpu_id for gpu in stored.gpus[0 : stored.gpu_count]]
    if gpu_id not in gpu_ids:
        raise RegionError(f"cannot change the grant: it has no GPU with KFD id {gpu_id}")
    return int(ffi.offsetof("struct vgpu_grant", "gpus", gpu_ids.index(gpu_id), field))


def _word(value: int) -> bytes:
    return value.to_bytes(4, "little")
