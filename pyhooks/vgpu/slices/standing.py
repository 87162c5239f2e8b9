"""Standing slices: booked until they are removed, and restored from a store after a reboot."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Callable, Sequence

from vgpu.base import files as folders
from vgpu.base.units import format_cu_list, format_size
from vgpu.base.users import find_uid, user_name
from vgpu.errors import NoRoomError, VgpuError
from vgpu.hardware.topology import find_gpu
from vgpu.placement.place import GpuGrant, place
from vgpu.registry import folder as entries
from vgpu.registry import history, record
from vgpu.registry.folder import Entry
from vgpu.registry.locations import state_errors
from vgpu.registry.record import Record, RecordGpu
from vgpu.request.parse import Request, parse_request
from vgpu.slices import book as admission
from vgpu.slices.book import Description, Offer
from vgpu.slices.environment import placement_warnings
from vgpu.slices.lease import Lease
from vgpu.slices.site import Site


def create(site: Site, request: Request, description: Description, user: str | int | None = None) -> Offer:
    uid = os.geteuid() if user is None else find_uid(str(user))
    if uid is None:
        raise VgpuError(f"there is no user {str(user)[:80]!r}", "give a user name or a numeric uid")
    if os.geteuid() not in (0, uid):
        raise VgpuError(f"only root can make a slice for {user_name(uid)}", "leave out --user")
    enclosure = site.enclosure()
    if enclosure.is_slice:
        raise VgpuError("cannot make a standing slice inside another slice", "use vgpu-run here")
    with site.registry.locked() as live:
        offer = admission.make_offer(site, enclosure, live, request, description, uid)
        offer = offer._replace(record=offer.record._replace(kind=record.STANDING))
        slice_id = entries.new_id(offer.record.name)
        store = site.registry.state.writable_store()
        try:
            with state_errors(store), folders.closing(folders.open_folder(store)) as parent:
                with folders.closing(folders.make_folder(slice_id, 0o755, parent)) as folder:
                    if uid != os.geteuid():
                        os.fchown(folder, uid, -1)
                    entries.write_record(folder, offer.record, durable=True)
                os.fsync(parent)
            admission.write_folder(site, slice_id, offer.record, uid)
        except BaseException:
            folders.remove_tree(str(store / slice_id))
            folders.remove_tree(str(site.registry.folder / slice_id))
            raise
    return offer


def remove(site: Site, name: str) -> bool:
    """True if the slice is gone. One that is in use now ends with its processes."""
    with site.registry.locked() as live:
        entry = admission.find_entry(live, name)
        admission.check_ours(entry, "remove")
        if not entry.is_standing:
            raise VgpuError(f"slice {name!r} is not a standing slice", "it ends with its processes")
        content = entry.record and admission.current_record(entry, "remove")
        if entry.store is not None:
            with (
                state_errors(entry.store),
                folders.closing(folders.open_folder(entry.store / entry.id)) as kept,
            ):
                with contextlib.suppress(FileNotFoundError):
                    os.unlink(record.FILE_NAME, dir_fd=kept)
                os.fsync(kept)
            folders.remove_tree(str(entry.store / entry.id))
        if entry.grant_inode is None:  # unused since the reboot, so no sweep will find it
            history.note_end(site.registry.state, entry, None, time.time(), is_end_exact=True)
        with contextlib.suppress(FileNotFoundError), site.registry.opened(entry.id) as folder:
            ended = content or Record(name, record.RUN, user_name(entry.uid), 0.0, ())
            entries.write_record(folder, ended._replace(kind=record.RUN))
    with site.registry.locked() as live:
        return all(other.id != entry.id for other in live)


def preview_join(site: Site, name: str) -> Offer:
    return _offer(site, site.registry.live_entries(), name)[1]


def join(
    site: Site, name: str, wait_seconds: float = 0, on_wait: Callable[[NoRoomError], None] | None = None
) -> Lease:
    def take(found: tuple[Entry, Offer]) -> Lease:
        entry, offer = found
        if entry.grant is None or (offer.record != entry.record and not entry.is_held):
            _restore(site, entry, offer.record)
        lease = Lease(site.registry, entry.id, offer.record, offer.grants)
        lease.warnings = offer.warnings
        return lease

    site.require_gpus()
    return admission.when_there_is_room(
        site, lambda live: _offer(site, live, name), take, wait_seconds, on_wait
    )


def save(site: Site, entry: Entry, content: Record) -> None:
    """Rewrite a slice's record, wherever it is kept."""
    if entry.store is not None:
        with (
            state_errors(entry.store),
            folders.closing(folders.open_folder(entry.store / entry.id)) as folder,
        ):
            entries.write_record(folder, content, durable=True)
    if entry.grant_inode is not None or entry.store is None:
        with site.registry.opened(entry.id) as folder:
            entries.write_record(folder, content)


def _offer(site: Site, live: Sequence[Entry], name: str) -> tuple[Entry, Offer]:
    entry = admission.find_entry(live, name)
    if entry.uid != os.geteuid():
        # Root too: the folder's owner chooses what its link loads.
        owner = user_name(entry.uid)
        raise VgpuError(f"cannot join slice {name!r}: it belongs to {owner}", f"run the command as {owner}")
    if not entry.is_standing:
        raise VgpuError(f"slice {name!r} is not a standing slice", "make one with vgpu create")
    content = admission.current_record(entry, "join")
    if entry.is_held and entry.grant is None:
        raise VgpuError(
            f"cannot join slice {name!r}: its grant is damaged", "end its processes, and try again"
        )
    others = [other for other in live if other.id != entry.id]
    grants = [_regain(site, entry, share, others) for share in entry.shares(site.gpus())]
    _check_within_reach(site, entry, grants)
    if not entry.is_held and not (content.has_containers and entry.grant):
        # An idle slice gets a fresh grant if a resize or a reboot has outdated its variables.
        shares = (
            admission.share_of(grant)._replace(cap_bytes=share.cap_bytes)
            for grant, share in zip(grants, content.gpus, strict=False)
        )
        variables = admission.grant_variables(grants)
        if content.has_containers:
            # Unless it is the recorded one, a container's old limit would count as its own, lower one.
            variables.update(item for item in content.variables.items() if "MEMORY_LIMIT" in item[0])
        content = content._replace(gpus=tuple(shares), variables=variables)
    warnings = placement_warnings(grants, site.registry.bookings(others, site.gpus()), site.environ)
    return entry, Offer(content, grants, warnings)


def _regain(site: Site, entry: Entry, share: RecordGpu, others: Sequence[Entry]) -> GpuGrant:
    gpu = find_gpu(site.gpus(), share.id)
    if gpu is None:
        raise VgpuError(f"slice {entry.name!r} is on {share.id}, which is not here", "see vgpu devices")
    if entry.grant_inode is not None:
        return GpuGrant(gpu, share.memory_bytes, share.cu_mask, not share.shared)
    # Other users cannot see a store in a home folder, and may have booked this room since the reboot.
    bookings = site.registry.bookings(others, site.gpus())

    def attempt(cu_mask: str | None = None, cus: int | None = None) -> GpuGrant:
        request = parse_request(gpu=gpu.id, memory=share.memory_bytes, cu_mask=cu_mask, cus=cus)
        return place(request, site.gpus(), bookings, site.policy())[0]

    if share.shared:
        return attempt()
    with contextlib.suppress(NoRoomError):
        return attempt(cu_mask=f"0:{format_cu_list(share.cu_mask)}")
    return attempt(cus=share.cu_mask.bit_count())


def _check_within_reach(site: Site, entry: Entry, grants: Sequence[GpuGrant]) -> None:
    enclosure = site.enclosure()
    if enclosure.bounds is None or (enclosure.is_slice and enclosure.grant_inode == entry.grant_inode):
        return
    for grant in grants:
        bound = enclosure.bounds.get(grant.gpu.id)
        if enclosure.is_slice:
            reason = "this process is in another slice"
        elif bound is None:
            reason = f"ROCR_VISIBLE_DEVICES hides its GPU {grant.gpu.index}"
        elif bound.memory_bytes is not None and bound.memory_bytes < grant.memory_bytes:
            reason = f"{bound.source} allows {format_size(bound.memory_bytes)}"
        elif bound.cu_mask is not None and grant.cu_mask & ~bound.cu_mask:
            reason = "HSA_CU_MASK leaves out some of its CUs"
        else:
            continue
        raise VgpuError(
            f"cannot join slice {entry.name!r}: {reason}", "start from a shell outside that limit"
        )


def _restore(site: Site, entry: Entry, content: Record) -> None:
    save(site, entry, content)
    if entry.grant_inode is None:
        folders.remove_tree(str(site.registry.folder / entry.id))
        admission.write_folder(site, entry.id, content, entry.uid)
    else:
        with site.registry.opened(entry.id) as folder:
            entries.write_grant(folder, content, site.gpus())
