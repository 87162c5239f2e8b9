"""Clearing away slices that have ended. Only transaction.py calls this, under the lock."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Sequence

from vgpu.base import files
from vgpu.hardware import dmem
from vgpu.registry import folder as slice_folder
from vgpu.registry import history, record
from vgpu.registry.entry import Entry
from vgpu.registry.store import Registry

_LINK_KEPT_SECONDS = 600
_EXACT_END_SECONDS = 2.0


def sweep(registry: Registry, folder: int, entries: Sequence[Entry], dead_ids: set[str]) -> list[str]:
    """Returns the ids of the slices that freed room. Tidying that fails is left for the next sweep."""
    freed = []
    for entry in entries:
        with contextlib.suppress(OSError):
            if not entry.is_ours_to_change:
                if entry.id in dead_ids:
                    os.mknod(_dead_mark(entry.id), dir_fd=folder)
            elif entry.id in dead_ids:
                finish(registry, entry, keep_link=True, is_found_dead=True)
                freed.append(entry.id)
            elif entry.grant_inode is not None:
                freed += [entry.id] if _publish_freed_room(registry, entry) else []
            elif not entry.is_standing and not entry.is_held:
                ended_at = os.lstat(entry.id, dir_fd=folder).st_mtime
                if time.time() - ended_at > _LINK_KEPT_SECONDS:
                    files.remove_tree(entry.id, folder)
    return freed


def known_dead(folder: int, entries: Sequence[Entry]) -> set[str]:
    """Another user's dead slice cannot be removed. It is marked, so that it is waited for only once."""
    if os.geteuid() == 0:  # root removes them all
        return set()
    marks = {name for name in os.listdir(folder) if name.startswith(_dead_mark(""))}
    dead_ids = {entry.id for entry in entries if entry.seems_dead and not entry.is_ours_to_change}
    for name in marks - set(map(_dead_mark, dead_ids)):
        files.remove_tree(name, folder)
    return {slice_id for slice_id in dead_ids if _dead_mark(slice_id) in marks}


def finish(registry: Registry, entry: Entry, keep_link: bool, is_found_dead: bool = False) -> None:
    """Every slice ends here. Keep the link unless it is certain that no process of the slice is left."""
    with registry.opened(entry.id) as folder:
        now = time.time()
        ended_at = min(slice_folder.last_sign_of_life(folder), now) if is_found_dead else now
        account = (entry, slice_folder.read_usage(folder), ended_at, now - ended_at < _EXACT_END_SECONDS)
        is_noted = history.note_end(registry.state, *account)
        if entry.record is not None and entry.record.cgroup is not None:
            dmem.remove_backstop(registry.sysroot, entry.record.cgroup, entry.id, entry.uid)
        slice_folder.revoke(folder)
        if not is_noted:  # on a full file system, the ledger's space may have made room
            history.note_end(registry.state, *account)
        files.remove_tree(record.FILE_NAME, folder)
    if not keep_link:
        files.remove_tree(str(registry.folder / entry.id))


def _publish_freed_room(registry: Registry, entry: Entry) -> bool:
    """Root's and containers' ledgers are private, so the record tells what a slice has given back."""
    if entry.record is None or entry.grant is None or not any(one.owes for one in entry.record.allocations):
        return False
    content = entry.record._replace(allocations=entry.allocations)
    if content.encode() == entry.record.encode():
        return False
    with registry.opened(entry.id) as folder:
        slice_folder.write_record(folder, content)
    return True


def _dead_mark(slice_id: str) -> str:
    """With no "@", which would make it a slice's name."""
    return f"dead.{os.geteuid()}.{slice_id.replace('@', '.')}"
