"""One slice's folder, named NAME@RANDOM: where each of its files lies, and how it is written.

Root's workload may drop its privileges and must still write the ledger, which other users must not.
So root's ledger is writable by all, at a path that only the workload is told:
`private/<token>/`. A second link to the grant stays in view, for everyone's admission.

Any user of a container must write the ledger too, and every user of the host can read a container's
mount paths. So containers mount `containers/slice/`, whose parent only the owner can enter.
"""

import contextlib
import os
import stat
from collections.abc import Iterator
from pathlib import Path

import vgpu_shim
from vgpu.base import files
from vgpu.base.units import cus_of
from vgpu.placement.allocation import Allocation
from vgpu.registry import record
from vgpu.registry.record import Record
from vgpu_shim import GRANT_NAME, LEDGER_NAME, LINK_NAME, Grant, ShimError, Usage, changes

_PRIVATE = "private"
_CONTAINERS = "containers"
_MOUNTED = "slice"
_DRAFT_GRANT = ".grant.new"
_CU_RECALLS = "cu-recalls"


def new_id(name: str) -> str:
    return f"{name}@{os.urandom(4).hex()}"


def inode_of(descriptor: int) -> tuple[int, int]:
    found = os.fstat(descriptor)
    return found.st_dev, found.st_ino


def open_grant(folder: int, flags: int = os.O_RDONLY) -> int:
    return files.open_file(GRANT_NAME, folder, flags)


def open_ledger(folder: int) -> int:
    with _ledger_folder(folder) as inner:
        return files.open_file(LEDGER_NAME, inner)


def last_sign_of_life(folder: int) -> float:
    """When the record was last written, or a supervisor last touched the grant."""
    times = [0.0]
    for name in (GRANT_NAME, record.FILE_NAME):
        with files.unless_absent():
            times.append(os.lstat(name, dir_fd=folder).st_mtime)
    return max(times)


def read_usage(folder: int) -> Usage | None:
    """None where the ledger is damaged, or is private (root's, or a container's) and not ours."""
    with (
        files.unless_absent(or_denied=True),
        contextlib.suppress(ShimError),
        files.closing(open_ledger(folder)) as ledger,
    ):
        return vgpu_shim.read_ledger(ledger)
    return None


def note_cu_recall(folder: int) -> None:
    """Only the agent calls this. The count is the size of a sparse file, so it takes no space and no lock."""
    flags = os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW | os.O_NONBLOCK
    with files.closing(os.open(_CU_RECALLS, flags, 0o600, dir_fd=folder)) as file:
        os.ftruncate(file, os.fstat(file).st_size + 1)


def read_cu_recalls(folder: int) -> tuple[int, float]:
    """Raises FileNotFoundError if there has been none."""
    found = os.lstat(_CU_RECALLS, dir_fd=folder)
    return found.st_size, found.st_mtime


def make_folder(slice_id: str, parent: int, uid: int, is_stored: bool = False) -> int:
    """A folder in a store holds only the record."""
    with files.closing_on_error(files.make_folder(slice_id, 0o755, parent)) as folder:
        if uid != os.geteuid():
            os.fchown(folder, uid, -1)
        elif uid == 0 and not is_stored:
            with files.closing(files.make_folder(_PRIVATE, 0o711, folder)) as private:
                os.close(files.make_folder(os.urandom(12).hex(), 0o755, private))
    return folder


def write_record(folder: int, content: Record, durable: bool = False) -> None:
    files.replace_file(record.FILE_NAME, folder, content.encode(), durable)


def mark_ended(folder: int, kind: str) -> None:
    """Turns a standing slice into one that ends with its processes. In place, so it needs no free space."""
    old, new = (f'"kind": "{word}"'.encode() for word in (kind, record.RUN))
    with files.closing(files.open_file(record.FILE_NAME, folder, os.O_RDWR)) as file:
        # The key comes before any text that a user chose, and no kind is shorter than RUN.
        offset = os.read(file, record.MOST_BYTES).find(old)
        if offset < 0:
            os.unlink(record.FILE_NAME, dir_fd=folder)  # edited by hand; the grant says what is booked
        else:
            os.pwrite(file, new.ljust(len(old)), offset)


def write_grant(folder: int, content: Record, agent_seen_at_ns: int | None = None) -> None:
    """Gives a folder that has none its grant and an empty ledger."""
    granted = tuple(
        vgpu_shim.GpuGrant(one.gpu.gpu_id or 0, one.memory_bytes, _granted_cus(one) or None)
        for one in content.allocations
    )
    with _workload_folder(folder) as (inner, path):
        is_private = bool(path)
        with (
            files.closing(files.create_file(LEDGER_NAME, inner, 0o666 if is_private else 0o644)) as ledger,
            files.closing(files.create_file(_DRAFT_GRANT, inner, 0o644)) as grant,
        ):
            limits = Grant(
                content.name, granted, content.priority, content.oversubscribe, counts_own_gpus=True
            )
            indices = [allocation.gpu.index for allocation in content.allocations]
            vgpu_shim.write_slice(grant, ledger, limits, content.variables, indices)
            change_grant(grant, content)
            if agent_seen_at_ns is not None:
                changes.renew_loans(grant, agent_seen_at_ns)
            # Take the space now, so that a file system that fills up later cannot refuse the slice its GPU.
            os.posix_fallocate(ledger, 0, vgpu_shim.ledger_bytes(len(granted)))
        # The grant appears last and whole: a folder that has one is ready for use.
        os.rename(_DRAFT_GRANT, GRANT_NAME, src_dir_fd=inner, dst_dir_fd=inner)
        if is_private:
            os.link(GRANT_NAME, GRANT_NAME, src_dir_fd=inner, dst_dir_fd=folder)


def change_grant(grant: int, content: Record) -> None:
    """Makes a grant say what the record does. It starts no loan: that is for the agent."""
    old = vgpu_shim.read_grant(grant)
    if len(old.gpus) != len(content.allocations):
        raise vgpu_shim.RegionError("cannot change the grant: it names other GPUs than the slice has")
    if content.is_elastic and not old.is_elastic:
        changes.set_elastic(grant, True)  # first, since only an elastic slice may have no CUs
    for one, granted in zip(content.allocations, old.gpus, strict=True):
        # What lowers the limit in force goes first, so that it never passes both the old one and the new.
        if one.borrowed_bytes < granted.loans.borrowed_bytes:
            changes.set_borrowed_bytes(grant, granted.gpu_id, one.borrowed_bytes)
        if one.lent_bytes > granted.loans.lent_bytes:
            changes.set_lent_bytes(grant, granted.gpu_id, one.lent_bytes)
        if one.memory_bytes != granted.limit_bytes:
            changes.set_limit(grant, granted.gpu_id, one.memory_bytes)
        if one.lent_bytes < granted.loans.lent_bytes:
            changes.set_lent_bytes(grant, granted.gpu_id, one.lent_bytes)
        max_bytes = one.max_memory_bytes if one.max_memory_bytes > one.memory_bytes else 0
        if max_bytes != granted.loans.max_bytes:
            changes.set_max_bytes(grant, granted.gpu_id, max_bytes)
        if _granted_cus(one) != granted.cus:
            changes.set_cus(grant, granted.gpu_id, _granted_cus(one))
    if old.is_elastic and not content.is_elastic:
        changes.set_elastic(grant, False)
    if content.priority != old.priority:
        changes.set_priority(grant, content.priority)
    if content.overdraft_bytes is not None:
        changes.set_overdraft(grant, content.overdraft_bytes)


def _granted_cus(allocation: Allocation) -> frozenset[int] | None:
    return None if allocation.cu_mask == allocation.gpu.all_cus_mask else cus_of(allocation.cu_mask)


def link_shim(folder: int, shim: Path | None) -> Path:
    """Points the link at `shim`, if given, and returns the link's path within the folder.

    It is a link, not a copy, because /run and /dev/shm may forbid execution.
    """
    with _workload_folder(folder) as (inner, path):
        try:
            if shim is not None and shim.exists():
                files.replace_link(LINK_NAME, inner, shim)
        except OSError:
            # On a full file system, the shim that the slice already has will do.
            if not os.access(LINK_NAME, os.R_OK, dir_fd=inner):
                raise
        return Path(path, LINK_NAME)


def open_to_containers(folder: int) -> Path:
    """Link the grant and the ledger into the folder that containers mount, and return its path."""
    with contextlib.suppress(FileExistsError):
        os.close(files.make_folder(_CONTAINERS, 0o700, folder))
    with (
        files.closing(files.open_folder(_CONTAINERS, folder)) as private,
        _workload_folder(folder) as (inner, path),
    ):
        with contextlib.suppress(FileExistsError):
            os.close(files.make_folder(_MOUNTED, 0o755, private))
        with files.closing(files.open_folder(_MOUNTED, private)) as mounted:
            for name in (GRANT_NAME, LEDGER_NAME):
                with contextlib.suppress(FileExistsError):
                    os.link(name, name, src_dir_fd=inner, dst_dir_fd=mounted, follow_symlinks=False)
            if not path:
                # Move the ledger into the 0700 folder before making it 0666.
                files.replace_link(LEDGER_NAME, inner, f"{_CONTAINERS}/{_MOUNTED}/{LEDGER_NAME}")
            with files.closing(files.open_file(LEDGER_NAME, mounted)) as ledger:
                os.fchmod(ledger, 0o666)
    return Path(_CONTAINERS, _MOUNTED)


def revoke(folder: int) -> None:
    """Removes the grant and the ledger. The link stays, so that a late process is refused the GPU."""
    files.remove_tree(_CONTAINERS, folder)
    with files.unless_absent(), _workload_folder(folder) as (inner, _):
        files.remove_tree(GRANT_NAME, inner)
        files.remove_tree(LEDGER_NAME, inner)
    files.remove_tree(GRANT_NAME, folder)


@contextlib.contextmanager
def _ledger_folder(folder: int) -> Iterator[int]:
    with _workload_folder(folder) as (inner, _):
        if not stat.S_ISLNK(os.lstat(LEDGER_NAME, dir_fd=inner).st_mode):
            yield inner
            return
    with (
        files.closing(files.open_folder(_CONTAINERS, folder)) as private,
        files.closing(files.open_folder(_MOUNTED, private)) as mounted,
    ):
        yield mounted


@contextlib.contextmanager
def _workload_folder(folder: int) -> Iterator[tuple[int, str]]:
    """The folder that LD_AUDIT points into, and its path within the slice's."""
    if os.fstat(folder).st_uid != 0:
        yield folder, ""
        return
    with files.closing(files.open_folder(_PRIVATE, folder)) as private:
        token = min(os.listdir(private), default="missing")
        with files.closing(files.open_folder(token, private)) as inner:
            yield inner, f"{_PRIVATE}/{token}"
