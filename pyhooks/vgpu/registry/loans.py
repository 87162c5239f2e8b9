"""Moving memory between slices, in a transaction. The agent decides how much.

Each function returns the slice as it then is. Take memory from one side before giving it to the other, so
that a kill at any point leaves nothing overbooked.
"""

from __future__ import annotations

import time

from vgpu.placement.allocation import Allocation
from vgpu.registry import agents
from vgpu.registry import folder as slice_folder
from vgpu.registry.entry import Entry
from vgpu.registry.record import RECALLED, Record
from vgpu.registry.transaction import Transaction
from vgpu_shim import RegionError, changes


def set_borrowed(change: Transaction, entry: Entry, gpu_id: int, borrowed_bytes: int) -> Entry:
    """Lets the slice grow so far past its guarantee. What it already holds above that stays booked."""
    content, old = entry.writable_record("lend to"), _on(entry, gpu_id)
    if borrowed_bytes > old.borrowed_bytes:
        raised = old._replace(borrowed_bytes=borrowed_bytes)
        allocations = tuple(raised if one is old else one for one in entry.allocations)
        _write_record(change, entry, content._replace(allocations=allocations))
    with change.open_grant(entry) as grant:
        changes.set_borrowed_bytes(grant, gpu_id, borrowed_bytes)
    # The shim charges and then reads the grant again, so a charge under the old loan shows in this reading.
    entry = change.reread(entry)
    if _on(entry, gpu_id).borrowed_bytes < old.borrowed_bytes:
        _write_record(change, entry, content._replace(allocations=entry.allocations))
        change.note_freed(entry)
    return entry


def set_lent(change: Transaction, entry: Entry, gpu_id: int, lent_bytes: int) -> Entry:
    """A raise that the slice's programs have overtaken is undone, so check the result."""
    old = _on(entry, gpu_id)
    with change.open_grant(entry) as grant:
        changes.set_lent_bytes(grant, gpu_id, lent_bytes)
        if lent_bytes > old.lent_bytes:
            usage = change.registry.usage(entry.id)
            used_bytes = usage.gpus[gpu_id].use.used_bytes if usage and gpu_id in usage.gpus else 0
            if usage is None or used_bytes > old.memory_bytes - lent_bytes:
                changes.set_lent_bytes(grant, gpu_id, old.lent_bytes)
    return change.reread(entry)


def set_recalled(change: Transaction, entry: Entry, is_recalled: bool) -> Entry:
    """Tells the slice why its GPU processes are being ended. The record keeps that reason for good."""
    if is_recalled:
        content = entry.writable_record("recall")._replace(end_reason=RECALLED, end_reason_at=time.time())
        _write_record(change, entry, content)
        agents.note_recall(change.registry.folder)
    with change.open_grant(entry) as grant:
        changes.set_recalled(grant, is_recalled)
    return change.reread(entry)


def _on(entry: Entry, gpu_id: int) -> Allocation:
    for one in entry.allocations:
        if one.gpu.gpu_id == gpu_id:
            return one
    raise RegionError("its files are damaged")  # since they were last read


def _write_record(change: Transaction, entry: Entry, content: Record) -> None:
    """Not to the store: no loan outlives a reboot."""
    with change.registry.opened(entry.id) as folder:
        slice_folder.write_record(folder, content)
