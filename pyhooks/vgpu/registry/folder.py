"""One slice's folder, named NAME@RANDOM: reading anyone's, and writing one's own.

Root's workload may drop its privileges and must still write the ledger, which other users must not.
So root's ledger is writable by all, at a path that only the workload is told:
`private/<token>/`. A second link to the grant stays in view, for everyone's admission.

Any user of a container must write the ledger too, and every user of the host can read a container's
mount paths. So containers mount `containers/slice/`, whose parent only the owner can enter.
"""

import contextlib
import os
import stat
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import vgpu_shim
from vgpu.base import files as folders
from vgpu.base.units import cus_of, mask_of
from vgpu.hardware.topology import Gpu
from vgpu.registry import record
from vgpu.registry.record import Record, RecordGpu
from vgpu_shim import GRANT_NAME, LEDGER_NAME, LINK_NAME, Grant, ShimError, Usage

_PRIVATE = "private"
_CONTAINERS = "containers"
_MOUNTED = "slice"


class Entry(NamedTuple):
    """A slice as one look found it."""

    id: str
    uid: int
    """The folder's, which is the only proof of ownership."""
    record: Record | None
    grant: Grant | None = None
    grant_inode: tuple[int, int] | None = None
    """None where there is no grant file: a standing slice not used since the reboot, or a cleared one."""
    is_held: bool = False
    store: Path | None = None
    """Where it is kept across reboots."""

    @property
    def name(self) -> str:
        return self.id.rpartition("@")[0]

    @property
    def parent(self) -> str | None:
        return self.record.parent if self.record else None

    @property
    def is_standing(self) -> bool:
        """Whether it lives with no process. A kind that this version does not know may."""
        return self.store is not None or (self.record is not None and self.record.kind != record.RUN)

    @property
    def is_ours_to_change(self) -> bool:
        return os.geteuid() in (0, self.uid)

    def shares(self, gpus: Sequence[Gpu]) -> list[RecordGpu]:
        """What is booked. The grant is what binds, so it wins; either file will do without the other."""
        recorded = self.record.gpus if self.record else ()
        if self.grant is None:
            return list(recorded)
        if [share.gpu_id for share in recorded] == [granted.gpu_id for granted in self.grant.gpus]:
            return [
                share._replace(
                    memory_bytes=granted.limit_bytes,
                    cu_mask=mask_of(granted.cus) if granted.cus else share.cu_mask,
                )
                for share, granted in zip(recorded, self.grant.gpus, strict=True)
            ]
        by_gpu_id = {gpu.gpu_id: gpu for gpu in gpus}
        return [
            RecordGpu(
                id=gpu.id,
                gpu_id=granted.gpu_id,
                memory_bytes=min(granted.limit_bytes, gpu.memory_bytes or 0),
                cu_mask=mask_of(granted.cus) if granted.cus else gpu.all_cus_mask,
                shared=granted.cus is None,
                booked_bytes=gpu.memory_bytes or 0,
            )
            for granted in self.grant.gpus
            if (gpu := by_gpu_id.get(granted.gpu_id))
        ]


def new_id(name: str) -> str:
    return f"{name}@{os.urandom(4).hex()}"


def read_entries(parent: int) -> Iterator[Entry]:
    for name in sorted(os.listdir(parent)):
        if "@" in name and (entry := read_entry(name, parent)):
            yield entry


def read_entry(slice_id: str, parent: int) -> Entry | None:
    try:
        folder = folders.open_folder(slice_id, parent)
    except OSError:
        return None
    with folders.closing(folder):
        entry = Entry(slice_id, os.fstat(folder).st_uid, None)
        with contextlib.suppress(OSError, record.RecordError):
            content = folders.read_file(record.FILE_NAME, folder, record.MOST_BYTES)
            entry = entry._replace(record=record.decode(content))
        with contextlib.suppress(OSError, ShimError), folders.closing(open_grant(folder)) as grant:
            entry = entry._replace(grant_inode=inode_of(grant), is_held=vgpu_shim.is_held(grant))
            entry = entry._replace(grant=vgpu_shim.read_grant(grant))
    return entry


def inode_of(descriptor: int) -> tuple[int, int]:
    found = os.fstat(descriptor)
    return found.st_dev, found.st_ino


def open_grant(folder: int, flags: int = os.O_RDONLY) -> int:
    return folders.open_file(GRANT_NAME, folder, flags)


def open_ledger(folder: int) -> int:
    with _ledger_folder(folder) as inner:
        return folders.open_file(LEDGER_NAME, inner)


def last_sign_of_life(folder: int) -> float:
    """When the record was last written, or a supervisor last touched the grant."""
    times = [0.0]
    for name in (GRANT_NAME, record.FILE_NAME):
        with contextlib.suppress(OSError):
            times.append(os.lstat(name, dir_fd=folder).st_mtime)
    return max(times)


def read_usage(folder: int) -> Usage | None:
    """None where the ledger is damaged, or is private (root's, or a container's) and not ours."""
    try:
        with folders.closing(open_ledger(folder)) as ledger:
            return vgpu_shim.read_ledger(ledger)
    except (OSError, ShimError):
        return None


def make_folder(slice_id: str, parent: int, uid: int) -> int:
    folder = folders.make_folder(slice_id, 0o755, parent)
    try:
        if uid != os.geteuid():
            os.fchown(folder, uid, -1)
        elif uid == 0:
            with folders.closing(folders.make_folder(_PRIVATE, 0o711, folder)) as private:
                os.close(folders.make_folder(os.urandom(12).hex(), 0o755, private))
    except OSError:
        os.close(folder)
        raise
    return folder


def write_record(folder: int, content: Record, durable: bool = False) -> None:
    folders.replace_file(record.FILE_NAME, folder, content.encode(), durable)


def write_grant(folder: int, content: Record, gpus: Sequence[Gpu]) -> None:
    """Give the folder a new grant and an empty ledger. No process may be using the old ones."""
    all_cus = {gpu.id: gpu.all_cus_mask for gpu in gpus}
    granted = tuple(
        vgpu_shim.GpuGrant(
            share.gpu_id,
            share.memory_bytes,
            None if share.cu_mask == all_cus[share.id] else cus_of(share.cu_mask),
        )
        for share in content.gpus
    )
    with _workload_folder(folder) as (inner, path):
        is_private = path != Path()
        folders.remove_tree(_CONTAINERS, folder)
        folders.remove_tree(GRANT_NAME, folder)
        with (
            folders.closing(folders.create_file(GRANT_NAME, inner, 0o644)) as grant,
            folders.closing(
                folders.create_file(LEDGER_NAME, inner, 0o666 if is_private else 0o644)
            ) as ledger,
        ):
            vgpu_shim.write_slice(
                grant,
                ledger,
                Grant(content.name, granted, content.priority, content.oversubscribe),
                content.variables,
            )
        if is_private:
            os.link(GRANT_NAME, GRANT_NAME, src_dir_fd=inner, dst_dir_fd=folder)


def link_shim(folder: int) -> Path:
    """Point the link at this installation's shim, and return its path within the folder.

    It is a link, not a copy, because /run and /dev/shm may forbid execution.
    """
    with _workload_folder(folder) as (inner, path):
        draft = f".link.{os.urandom(4).hex()}"
        os.symlink(vgpu_shim.shim_path(), draft, dir_fd=inner)
        os.rename(draft, LINK_NAME, src_dir_fd=inner, dst_dir_fd=inner)
        return path / LINK_NAME


def open_to_containers(folder: int) -> Path:
    """Link the grant and the ledger into the folder that containers mount, and return its path."""
    with contextlib.suppress(FileExistsError):
        os.close(folders.make_folder(_CONTAINERS, 0o700, folder))
    with (
        folders.closing(folders.open_folder(_CONTAINERS, folder)) as gate,
        _workload_folder(folder) as (inner, path),
    ):
        with contextlib.suppress(FileExistsError):
            os.close(folders.make_folder(_MOUNTED, 0o755, gate))
        with folders.closing(folders.open_folder(_MOUNTED, gate)) as mounted:
            for name in (GRANT_NAME, LEDGER_NAME):
                with contextlib.suppress(FileExistsError):
                    os.link(name, name, src_dir_fd=inner, dst_dir_fd=mounted, follow_symlinks=False)
            if path == Path():
                # The public name must go behind the gate before the file is opened to all.
                draft = f".link.{os.urandom(4).hex()}"
                os.symlink(f"{_CONTAINERS}/{_MOUNTED}/{LEDGER_NAME}", draft, dir_fd=inner)
                os.rename(draft, LEDGER_NAME, src_dir_fd=inner, dst_dir_fd=inner)
            with folders.closing(folders.open_file(LEDGER_NAME, mounted)) as ledger:
                os.fchmod(ledger, 0o666)
    return Path(_CONTAINERS, _MOUNTED)


def revoke(folder: int) -> None:
    """Leave only the link: a straggler is then refused the GPU. With no link it would run unlimited."""
    folders.remove_tree(_CONTAINERS, folder)
    with _workload_folder(folder) as (inner, _):
        folders.remove_tree(GRANT_NAME, inner)
        folders.remove_tree(LEDGER_NAME, inner)
    folders.remove_tree(GRANT_NAME, folder)
    folders.remove_tree(record.FILE_NAME, folder)


@contextlib.contextmanager
def _ledger_folder(folder: int) -> Iterator[int]:
    with _workload_folder(folder) as (inner, _):
        if not stat.S_ISLNK(os.lstat(LEDGER_NAME, dir_fd=inner).st_mode):
            yield inner
            return
    with (
        folders.closing(folders.open_folder(_CONTAINERS, folder)) as gate,
        folders.closing(folders.open_folder(_MOUNTED, gate)) as mounted,
    ):
        yield mounted


@contextlib.contextmanager
def _workload_folder(folder: int) -> Iterator[tuple[int, Path]]:
    """The folder that LD_AUDIT points into, and its path within the slice's."""
    if os.fstat(folder).st_uid != 0:
        yield folder, Path()
        return
    with folders.closing(folders.open_folder(_PRIVATE, folder)) as private:
        token = min(os.listdir(private), default="missing")
        with folders.closing(folders.open_folder(token, private)) as inner:
            yield inner, Path(_PRIVATE, token)
