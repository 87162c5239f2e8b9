"""A slice as its files describe it, and the reading of those in the registry."""

from __future__ import annotations

import errno
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import vgpu_shim
from vgpu.base import files
from vgpu.base.users import owner_name
from vgpu.errors import VgpuError
from vgpu.hardware.topology import Gpu
from vgpu.placement.allocation import Turn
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


def read_registry(registry: Registry, gpus: Sequence[Gpu]) -> Iterator[Source]:
    """A slice that nothing holds has no process, so unlike booking this need not wait out an exec."""
    by_id = {gpu.id: gpu for gpu in gpus}
    for entry in registry.all_entries(gpus):
        if not (entry.is_held or entry.is_standing or _has_lost_its_grant(entry)):
            continue
        outline = _outline(entry)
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
        yield Source(entry.id, outline, usage, problem, entry.turn, is_capped)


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


def _outline(entry: Entry) -> Slice:
    shares = {}
    for share in entry.allocations:
        gpu = untrusted.text(share.gpu.id)
        shares[gpu] = SliceGpu(gpu, limit_of(share.memory_bytes), share.cu_mask, not share.exclusive)
    content = entry.record
    return Slice(
        name=untrusted.slice_name(entry.id),
        kind=untrusted.text(content.kind) if content else None,
        owner=owner_name(entry.uid),
        labels=untrusted.labels(content.labels) if content else {},
        parent=entry.parent,
        created_at=untrusted.moment(content.created_at) if content else None,
        gpus=tuple(shares.values())[: vgpu_shim.MAX_GPUS],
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
