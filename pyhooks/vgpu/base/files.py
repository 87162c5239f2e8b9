"""Files in folders that other users can write to: no link is followed, no read blocks, no umask applies."""

from __future__ import annotations

import contextlib
import errno
import os
import stat
from collections.abc import Iterator
from pathlib import Path

SHARED_MODE = 0o1777

_DEEPEST_TREE = 4
_MOST_ENTRIES = 256


@contextlib.contextmanager
def closing(descriptor: int) -> Iterator[int]:
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def open_folder(name: str | Path, parent: int | None = None) -> int:
    return os.open(name, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=parent)


def make_folder(name: str | Path, mode: int, parent: int | None = None) -> int:
    """Make a folder and open it. It is private until it has its mode."""
    os.mkdir(name, 0o700, dir_fd=parent)
    folder = open_folder(name, parent)
    os.fchmod(folder, mode)
    return folder


def ensure_folder(path: Path, mode: int) -> None:
    """Make a folder if there is none. It appears with its mode, since another user may be racing us."""
    if os.path.lexists(path):
        return
    ensure_folder(path.parent, 0o755)
    draft = path.with_name(f".{path.name}.{os.urandom(4).hex()}")
    os.close(make_folder(draft, mode))
    try:
        # A rename would replace a racer's folder while that is still empty.
        os.close(os.open(draft / ".keep", os.O_CREAT | os.O_WRONLY, 0o644))
        os.rename(draft, path)
    except OSError:
        remove_tree(str(draft))
        if not os.path.isdir(path):
            raise


def open_file(name: str, folder: int, flags: int = os.O_RDONLY) -> int:
    """Open a regular file that belongs to the folder's owner, so not a hard link to someone else's."""
    descriptor = os.open(name, flags | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY, dir_fd=folder)
    found = os.fstat(descriptor)
    if not stat.S_ISREG(found.st_mode) or found.st_uid != os.fstat(folder).st_uid:
        os.close(descriptor)
        raise OSError(errno.EINVAL, "not a regular file of the folder's owner", name)
    return descriptor


def read_file(name: str, folder: int, most_bytes: int) -> bytes:
    with closing(open_file(name, folder)) as descriptor:
        size_bytes = os.fstat(descriptor).st_size
        if size_bytes > most_bytes:
            raise OSError(errno.EFBIG, os.strerror(errno.EFBIG), name)
        return os.read(descriptor, size_bytes)


def create_file(name: str, folder: int, mode: int) -> int:
    """A new, empty file that belongs to the folder's owner, in place of anything of that name."""
    remove_tree(name, folder)
    descriptor = os.open(name, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=folder)
    os.fchmod(descriptor, mode)
    if (owner := os.fstat(folder).st_uid) != os.geteuid():
        os.fchown(descriptor, owner, -1)
    return descriptor


def replace_file(name: str, folder: int, content: bytes, durable: bool = False) -> None:
    """Readers see the old content or the new."""
    draft = f".{name}.new"
    with open(create_file(draft, folder, 0o644), "wb") as file:
        file.write(content)
        file.flush()
        if durable:
            os.fsync(file.fileno())
    os.rename(draft, name, src_dir_fd=folder, dst_dir_fd=folder)
    if durable:
        os.fsync(folder)


def remove_tree(name: str, parent: int | None = None, depth: int = _DEEPEST_TREE) -> None:
    """Remove what can be removed. It gives up on a tree far larger than any of ours."""
    with contextlib.suppress(OSError):
        os.unlink(name, dir_fd=parent)
        return
    with contextlib.suppress(OSError):
        with closing(open_folder(name, parent)) as folder:
            for child in os.listdir(folder)[:_MOST_ENTRIES] if depth else []:
                remove_tree(child, folder, depth - 1)
        os.rmdir(name, dir_fd=parent)
