"""From a uid to a user name and groups, and back."""

import contextlib
import functools
import os
import pwd
import time

_CACHE_SECONDS = 60
_HIGHEST_UID = 2**32 - 2


def user_name(uid: int) -> str:
    try:
        return pwd.getpwuid(uid).pw_name
    except (KeyError, OverflowError):
        return f"uid {uid}"


def owner_name(uid: int) -> str:
    """The user's name for display. Cached, because the user database may be across a network."""
    # The cache expires, because a lookup that failed cannot be told from a user who does not exist.
    return _cached_name(uid, time.monotonic() // _CACHE_SECONDS)


@functools.lru_cache(maxsize=1024)
def _cached_name(uid: int, _period: float) -> str:
    return user_name(uid).encode(errors="backslashreplace").decode()


def group_names(uid: int) -> frozenset[str]:
    """The user's groups, each by its name and by its number. Cached, as a name is."""
    return _cached_groups(uid, time.monotonic() // _CACHE_SECONDS)


@functools.lru_cache(maxsize=1024)
def _cached_groups(uid: int, _period: float) -> frozenset[str]:
    import grp

    names = set()
    with contextlib.suppress(KeyError, OverflowError):
        user = pwd.getpwuid(uid)
        for gid in os.getgrouplist(user.pw_name, user.pw_gid):
            names.add(str(gid))
            with contextlib.suppress(KeyError):
                names.add(grp.getgrgid(gid).gr_name)
    return frozenset(names)


def find_uid(user: str) -> int | None:
    """From a name or a number."""
    try:
        return pwd.getpwnam(user).pw_uid
    except (KeyError, ValueError):
        is_uid = user.isascii() and user.isdigit() and len(user) <= 10 and int(user) <= _HIGHEST_UID
        return int(user) if is_uid else None
