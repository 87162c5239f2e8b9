"""A slice as its files describe it, and the reading of those in the registry."""

from __future__ import annotations

import errno
import time
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import vgpu_shim
from vgpu.base import files
from vgpu.base.users import owner_name
from vgpu.errors import VgpuError
from vgpu.hardware.topology import Gpu
from vgpu.placement.allocation import Allocation, Turn
from vgpu.registry import folder as slice_folder
from vgpu.registry import record
from vgpu.registry.entry import Entry
from vgpu.registry.store import Registry
from vgpu.usage import untrusted
from vgpu.usage.snapshot import Reason, Slice, SliceGpu
from vgpu_shim import UNLIMITED, NewerRegionError, RegionError, ShimError, Usage

# A slice's record is written a moment before its grant.
_MAKING_SECONDS = 2.0
_UNUSED = Usage({}, (), ())


class Source(NamedTuple):
    """`outline` has the slice's limits and none of its use; its `parent` is still an id."""

    id: str
    outline: Slice
    usage: Usage | None
    problem: tuple[Reason, str] | None = None
    turn: Turn | None = None
    is_capped: bool = False
    """Its maker was under a limit, which may be a bare environment's."""
    entry: Entry | None = None


def read_registry(registry: Registry, gpus: Sequence[Gpu], agent_uids: Container[int]) -> Iterator[Source]:
    """A slice that nothing holds has no process, so unlike booking this need not wait out an exec."""
    by_id = {gpu.id: gpu for gpu in gpus}
    for entry in registry.all_entries(gpus):
        if not (entry.is_held or entry.is_standing or _has_lost_its_grant(entry)):
            continue
        outline = _outline(entry, agent_uids)
        usage, problem = None, _entry_problem(entry)
        try:
            if entry.grant_inode is not None:
                with (
                    registry.opened(entry.id) as folder,
                    files.closing(slice_folder.open_ledger(folder)) as ledger,
                ):
                    usage = read_usage(ledger, outline.gpus, by_id)
            elif problem is None:
                usage = _UNUSED
        except (OSError, ShimError) as error:
            if isinstance(error, FileNotFoundError) and _has_ended(registry, entry):
                continue
            problem = ledger_problem(error)
        is_capped = entry.record is not None and any(share.cap_bytes for share in entry.record.allocations)
        yield Source(entry.id, outline, usage, problem, entry.turn, is_capped, entry)


def read_usage(ledger: int, shares: Iterable[SliceGpu], gpus: Mapping[str, Gpu]) -> Usage:
    """Refuses a ledger that claims more VRAM than its slice could ever have been given."""
    most_bytes = {
        gpu.gpu_id: max(gpu.memory_bytes or UNLIMITED, share.limit_bytes or 0) + vgpu_shim.OVERDRAFT_BYTES
        for share in shares
        if (gpu := gpus.get(share.gpu)) and gpu.gpu_id
    }
    usage = vgpu_shim.read_ledger(ledger, most_bytes)
    for gpu_id, found in usage.gpus.items():
        if found.use.application_bytes + found.use.runtime_bytes > most_bytes[gpu_id]:
            raise RegionError("cannot read the ledger: it claims more memory than the GPU has")
    return usage


def ledger_problem(error: OSError | ShimError) -> tuple[Reason, str]:
    if isinstance(error, ShimError):
        return "newer" if isinstance(error, NewerRegionError) else "damaged", error.problem
    if not (files.is_absent(error) or isinstance(error, PermissionError)):
        raise VgpuError(f"cannot read a slice's ledger: {error.strerror}") from error
    cause = "it is a symbolic link" if error.errno == errno.ELOOP else error.strerror
    return "denied" if isinstance(error, PermissionError) else "damaged", f"cannot read the ledger: {cause}"


def limit_of(limit_bytes: int) -> int | None:
    return None if limit_bytes == UNLIMITED else limit_bytes


def _outline(entry: Entry, agent_uids: Container[int]) -> Slice:
    content, grant = entry.record, entry.grant
    # A fixed slice has a part in loans too while borrowers still hold some of its guarantee.
    has_loans = (content is not None and content.is_elastic) or any(
        one.borrowed_bytes or one.lent_bytes or one.is_best_effort for one in entry.allocations
    )
    shares = {}
    for one in entry.allocations:
        gpu = untrusted.text(one.gpu.id)
        share = SliceGpu(gpu, limit_of(one.memory_bytes), one.cu_mask, not one.exclusive)
        if one.still_used_cu_mask:
            share = share._replace(still_held_cu_mask=one.still_used_cu_mask)
        shares[gpu] = _with_loans(share, one, bool(grant and grant.loans_hold())) if has_loans else share
    outline = Slice(
        name=untrusted.slice_name(entry.id),
        kind=untrusted.text(content.kind) if content else None,
        owner=owner_name(entry.uid),
        labels=untrusted.labels(content.labels) if content else {},
        parent=entry.parent,
        created_at=untrusted.moment(content.created_at) if content else None,
        gpus=tuple(shares.values())[: vgpu_shim.MAX_GPUS],
        id=untrusted.text(entry.id),
        priority=content.priority if content else None,
        is_locked=content.is_locked if content else None,
        time_limit_seconds=content.time_limit_seconds if content else None,
        idle_timeout_seconds=content.idle_timeout_seconds if content else None,
    )
    if not has_loans:
        return outline
    offers = (("cores", content.lends_cores), ("memory", content.lends_memory)) if content else ()
    return outline._replace(
        lends=tuple(name for name, is_offered in offers if is_offered),
        has_agent=0 in agent_uids or entry.uid in agent_uids,
        is_recalled=bool(grant and grant.is_recalled),
    )


def _with_loans(share: SliceGpu, allocation: Allocation, loans_hold: bool) -> SliceGpu:
    """`lent_cu_mask` is left to the builder, which sees the borrowers."""
    borrowed_cu_mask = allocation.borrowed_cu_mask & ~allocation.cu_mask if loans_hold else 0
    return share._replace(
        max_bytes=limit_of(max(allocation.max_memory_bytes, allocation.memory_bytes)),
        max_cus=max(allocation.max_cus, allocation.cus),
        borrowed_bytes=allocation.borrowed_bytes,
        lent_bytes=allocation.lent_bytes,
        borrowed_cu_mask=borrowed_cu_mask,
        is_best_effort=allocation.is_best_effort,
        is_paused=allocation.is_best_effort and not borrowed_cu_mask,
    )


def _entry_problem(entry: Entry) -> tuple[Reason, str] | None:
    if entry.is_held and entry.grant_inode is None:
        return "denied", "its files are not readable"
    if entry.record is None:
        return "damaged", "its record is missing or damaged"
    if entry.record.version != record.VERSION:
        return "newer", "a newer vgpu wrote its record"
    if entry.grant is None and (entry.grant_inode is not None or _has_lost_its_grant(entry)):
        return "damaged", "its grant is missing or damaged"
    return None


def _has_lost_its_grant(entry: Entry) -> bool:
    """One that is kept in a store has none from a reboot until its first use."""
    if entry.grant_inode is not None or entry.store is not None or entry.record is None:
        return False
    return time.time() - entry.record.created_at > _MAKING_SECONDS


def _has_ended(registry: Registry, entry: Entry) -> bool:
    now = registry.entry(entry.id)
    return now is None or now.grant_inode is None or not (entry.is_standing or now.is_held)
