"""Files in folders that other users can write to: no link is followed, no read blocks, no umask applies."""

from __future__ import annotations

import contextlib
import errno
import os
import stat
from collections.abc import Iterator, Mapping
from pathlib import Path

SHARED_MODE = 0o1777

# These say what is at a path. Any other error, such as EMFILE or EIO, says only that the reading failed.
_ABSENT_OR_DAMAGED = {
    errno.ENOENT, errno.ENOTDIR, errno.EISDIR, errno.ELOOP, errno.ENXIO, errno.EINVAL, errno.EFBIG,
}  # fmt: skip

_DEEPEST_TREE = 4
_MOST_ENTRIES = 256


# Classes, since a booking enters these ten times for each slice, and a generator takes five times as long.
class closing:
    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor

    def __enter__(self) -> int:
        return self._descriptor

    def __exit__(self, kind: object, *_: object) -> None:
        os.close(self._descriptor)


class closing_on_error(closing):
    def __exit__(self, kind: object, *_: object) -> None:
        if kind is not None:
            os.close(self._descriptor)


def is_absent(error: OSError) -> bool:
    return error.errno in _ABSENT_OR_DAMAGED


class unless_absent:
    """Skips the rest of the block if a file is missing or of the wrong kind. Other failures are raised."""

    def __init__(self, or_denied: bool = False) -> None:
        self._or_denied = or_denied

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, _: object) -> bool:
        if isinstance(error, PermissionError):
            return self._or_denied
        return isinstance(error, OSError) and is_absent(error)


def xdg_folder(environ: Mapping[str, str], variable: str, in_home: str) -> Path:
    """vgpu's folder under XDG_STATE_HOME or its kin. The specification says to ignore a relative path."""
    parent = environ.get(variable, "")
    if os.path.isabs(parent):
        return Path(parent, "vgpu")
    return Path(environ.get("HOME") or os.path.expanduser("~"), in_home, "vgpu")


def open_folder(name: str | Path, parent: int | None = None) -> int:
    return os.open(name, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=parent)


def make_folder(name: str | Path, mode: int, parent: int | None = None) -> int:
    """Make a folder and open it. It is private until it has its mode."""
    os.mkdir(name, 0o700, dir_fd=parent)
    folder = open_folder(name, parent)
    with closing_on_error(folder):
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


def open_file(name: str, folder: int, flags: int = os.O_RDONLY, uid: int | None = None) -> int:
    """Open a regular file of `uid` or the folder's owner, so not a hard link to someone else's."""
    descriptor = os.open(name, flags | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY, dir_fd=folder)
    with closing_on_error(descriptor):
        status = os.fstat(descriptor)
        if not stat.S_ISREG(status.st_mode) or status.st_uid != _owner(folder, uid):
            raise OSError(errno.EINVAL, "not a regular file of the folder's owner", name)
    return descriptor


def read_file(name: str, folder: int, most_bytes: int, uid: int | None = None) -> bytes:
    with closing(open_file(name, folder, uid=uid)) as descriptor:
        size_bytes = os.fstat(descriptor).st_size
        if size_bytes > most_bytes:
            raise OSError(errno.EFBIG, os.strerror(errno.EFBIG), name)
        return os.read(descriptor, size_bytes)


def has_content(name: str, folder: int, content: bytes, uid: int | None = None) -> bool:
    with unless_absent(or_denied=True):
        return read_file(name, folder, len(content), uid) == content
    return False


def allows_execution(path: Path) -> bool:
    return not os.statvfs(path).f_flag & os.ST_NOEXEC


def _owner(folder: int, uid: int | None) -> int:
    return os.fstat(folder).st_uid if uid is None else uid


def create_file(name: str, folder: int, mode: int, uid: int | None = None) -> int:
    """A new, empty file in place of anything of that name. It belongs to `uid`, or to the folder's owner."""
    remove_tree(name, folder)
    descriptor = os.open(name, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=folder)
    with closing_on_error(descriptor):
        os.fchmod(descriptor, mode)
        if (owner := _owner(folder, uid)) != os.geteuid():
            os.fchown(descriptor, owner, -1)
    return descriptor


def replace_file(
    name: str, folder: int, content: bytes, durable: bool = False, uid: int | None = None
) -> None:
    """Readers see the old content or the new. With `durable`, so they do after a power cut."""
    with _draft_of(name, folder) as draft, open(create_file(draft, folder, 0o644, uid), "wb") as file:
        file.write(content)
        file.flush()
        if durable:
            os.fsync(file.fileno())
    if durable:
        os.fsync(folder)


def replace_link(name: str, folder: int, target: str | Path) -> None:
    """A link that is right already stays, so that a full file system does not matter."""
    with unless_absent():
        if os.readlink(name, dir_fd=folder) == str(target):
            return
    with _draft_of(name, folder) as draft:
        os.symlink(target, draft, dir_fd=folder)


@contextlib.contextmanager
def _draft_of(name: str, folder: int) -> Iterator[str]:
    """A name to write to, which takes the place of `name` if the block succeeds."""
    draft = f".{name}.{os.urandom(4).hex()}"
    try:
        yield draft
        os.rename(draft, name, src_dir_fd=folder, dst_dir_fd=folder)
    except BaseException:
        remove_tree(draft, folder)
        raise


def clear_name(path: Path) -> None:
    """Frees a name that another user has taken, even with a tree that is too large to remove."""
    path.rename(aside := path.with_name(f".{path.name}.{os.urandom(4).hex()}"))
    remove_tree(str(aside))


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
