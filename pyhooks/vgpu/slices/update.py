"""Changing a slice's memory limit while it runs."""

from __future__ import annotations

import os
import time
from collections import Counter
from collections.abc import Sequence

import vgpu_shim
from vgpu.base import files as folders
from vgpu.base.units import Share
from vgpu.errors import VgpuError
from vgpu.hardware import dmem
from vgpu.hardware.topology import Gpu
from vgpu.placement.place import Bound, resize_memory
from vgpu.registry import folder as entries
from vgpu.registry import history
from vgpu.registry.folder import Entry
from vgpu.registry.record import RecordGpu
from vgpu.registry.store import used_bytes
from vgpu.slices import book as admission
from vgpu.slices import standing
from vgpu.slices.outer_limits import slice_bounds
from vgpu.slices.site import Site


def resize(site: Site, name: str, memory: int | Share) -> list[RecordGpu]:
    """The new shares. `booked_bytes` exceeds `memory_bytes` where the program holds more than its limit."""
    gpus = site.require_gpus()
    with site.registry.locked() as live:
        entry = admission.find_entry(live, name)
        admission.check_ours(entry, "resize")
        content = admission.current_record(entry, "resize")
        if entry.grant_inode is not None and entry.grant is None:
            raise VgpuError(f"cannot resize slice {name!r}: its grant is damaged", "make the slice again")
        old, now = entry.shares(gpus), time.time()
        content = content._replace(
            resized_at=now, earlier_byte_seconds=history.booked_byte_seconds(content, old, now)
        )
        # Placement knows slices by name, so a namesake from a private store goes by its id.
        rivals = [e._replace(id=f"{e.id}@") if e.name == name and e is not entry else e for e in live]
        bookings = site.registry.bookings(rivals, gpus, entry.parent)
        limits = resize_memory(memory, name, gpus, bookings, site.policy(), bounds=_bounds(entry, live, gpus))

        # The record covers both limits while the grant changes, so a crash here overbooks nothing.
        shares = [
            share._replace(
                memory_bytes=limits[share.id], booked_bytes=max(limits[share.id], share.booked_bytes)
            )
            for share in old
        ]
        standing.save(site, entry, content._replace(gpus=tuple(shares)))
        _move_backstop(site, entry, shares)
        if entry.grant is not None:
            _set_limits(site, entry, shares)

        # From here use can only fall towards the limit.
        usage = site.registry.usage(entry.id)
        if usage is not None or not entry.is_held:
            shares = [_settled(share, used_bytes(usage, share.gpu_id) if usage else 0) for share in shares]
            standing.save(site, entry, content._replace(gpus=tuple(shares)))
            _move_backstop(site, entry, shares)
    return shares


def bytes_by_card(shares: Sequence[RecordGpu], gpus: Sequence[Gpu]) -> Counter[str]:
    """dmem has one region for a PCI device, whatever its partitions. It does not cover an APU's memory."""
    addresses = {gpu.id: gpu.pci_address for gpu in gpus if not gpu.is_apu}
    totals: Counter[str] = Counter()
    for share in shares:
        if address := addresses.get(share.id):
            totals[address] += share.booked_bytes
    return totals


def _settled(share: RecordGpu, in_use_bytes: int) -> RecordGpu:
    return share._replace(booked_bytes=max(share.memory_bytes, min(in_use_bytes, share.booked_bytes)))


def _bounds(entry: Entry, live: Sequence[Entry], gpus: Sequence[Gpu]) -> dict[str, Bound]:
    """What confined the slice's maker, whoever resizes it."""
    parent = next((other for other in live if other.id == entry.parent), None)
    if parent is not None and parent.grant is not None:
        return slice_bounds(parent.grant, gpus)
    return {
        share.id: Bound(
            "the cap that it was started under", share.cap_bytes, is_slice=entry.parent is not None
        )
        for share in entry.shares(gpus)
        if share.cap_bytes is not None
    }


def _set_limits(site: Site, entry: Entry, shares: Sequence[RecordGpu]) -> None:
    with (
        site.registry.opened(entry.id) as folder,
        folders.closing(entries.open_grant(folder, os.O_RDWR)) as grant,
    ):
        for share in shares:
            vgpu_shim.set_limit(grant, share.gpu_id, share.memory_bytes)


def _move_backstop(site: Site, entry: Entry, shares: Sequence[RecordGpu]) -> None:
    if entry.record is None or entry.record.cgroup is None:
        return
    try:
        limits_bytes = bytes_by_card(shares, site.gpus())
        dmem.move_backstop(site.sysroot, entry.record.cgroup, entry.id, entry.uid, limits_bytes)
    except OSError as error:
        raise VgpuError(f"cannot change the dmem.max of slice {entry.name!r}: {error.strerror}") from error
