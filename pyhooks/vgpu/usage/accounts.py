"""Reads the accounting records of finished slices, and works out those of live ones."""

from __future__ import annotations

import contextlib
import errno
import json
import math
import os
import stat
import time
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from vgpu.base import files
from vgpu.base.units import GIB
from vgpu.base.users import owner_name
from vgpu.registry import history
from vgpu.registry.locations import State, state_errors
from vgpu.registry.store import Registry
from vgpu.slices.host import Host
from vgpu.usage import untrusted
from vgpu_shim import Usage

_HOUR_SECONDS = 3600
_DAMAGE = (ValueError, KeyError, TypeError, AttributeError, OverflowError, RecursionError)
# Writers that race may each add a record to a full file.
_MOST_FILE_BYTES = 4 * history.FULL_FILE_BYTES


class AccountGpu(NamedTuple):
    """The guarantee is the one that it had at its end."""

    gpu: str
    limit_bytes: int
    cus: int
    shares_cus: bool
    peak_bytes: int | None
    refusals: int | None
    busy_seconds: float | None = None


class BookedUntil(NamedTuple):
    at: float
    gib_hours: float
    cu_hours: float


class Account(NamedTuple):
    id: str
    name: str
    owner: str
    labels: Mapping[str, str]
    parent: str | None
    started_at: float
    ended_at: float
    is_end_exact: bool
    """False where nobody saw it end. It lived at least until `ended_at`."""
    duration_seconds: float
    gib_hours: float
    cu_hours: float
    peak_bytes: int | None
    """The sum of each GPU's peak."""
    refusals: int | None
    gpus: tuple[AccountGpu, ...]
    end_reason: str | None = None
    """Why vgpu ended its processes, if it did."""
    busy_seconds: float | None = None
    """The sum over its GPUs. This and the next two are None if no process ever had a tick."""
    busy_ratio: float | None = None
    idle_seconds: float | None = None
    """At its end, since it was last active."""
    used_gib_hours: float | None = None
    used_cu_hours: float | None = None
    resizes: tuple[BookedUntil, ...] = ()

    @property
    def identity(self) -> tuple[str, str, float]:
        """A pod's slice that was made again has the same id, and a later start."""
        return self.owner, self.id, self.started_at


class Accounts(NamedTuple):
    slices: tuple[Account, ...]
    """In the order in which they ended."""
    skipped: int
    """Records and files that are damaged, or of a newer version."""


def read_accounts(state: State) -> Accounts:
    found: dict[tuple[str, str, float], Account] = {}
    skipped = 0
    for uid, line in _lines(state):
        try:
            account = _decode(json.loads(line), uid)
        except _DAMAGE:
            skipped += 1
        else:
            # A kill between the record and the freeing of its slice leaves a second record.
            found.setdefault(account.identity, account)
    return Accounts(tuple(sorted(found.values(), key=lambda account: account.ended_at)), skipped)


def read_live_accounts(registry: Registry) -> list[Account]:
    """The records that the live slices would leave if they ended now."""
    accounts = []
    for entry in registry.live_entries():
        usage = registry.usage(entry.id) if entry.grant_inode else Usage({}, (), ())
        if fields := history.account_fields(entry, usage, time.time(), is_end_exact=False):
            with contextlib.suppress(*_DAMAGE):
                accounts.append(_decode(fields, entry.uid))
    return accounts


def incomplete_until(state: State) -> float:
    """Records of slices that ended after this have not been dropped. Minus infinity if none has."""
    moments = [-math.inf]
    for path in state.stores:
        with state_errors(path), files.unless_absent(or_denied=True):
            moments += [(path / name).lstat().st_mtime for name in history.oldest_kept(os.listdir(path))]
    return max(moments)


def clear_dead_slices(host: Host) -> None:
    """A slice that crashed or expired gets its record when it is cleared, which taking the lock does."""
    if any(one.seems_dead or (one.has_expired and not one.is_held) for one in host.registry.all_entries()):
        with host.transaction():
            pass


def _lines(state: State) -> Iterator[tuple[int, bytes]]:
    """Each with its file's owner. A file that cannot be read counts as one damaged line."""
    for path in state.stores:
        with (
            state_errors(path),
            files.unless_absent(or_denied=True),
            files.closing(files.open_folder(path)) as store,
        ):
            for name in history.file_names(os.listdir(store)):
                try:
                    uid, content = _read_file(name, store)
                except FileNotFoundError:
                    continue
                except OSError as error:
                    if not (files.is_absent(error) or isinstance(error, PermissionError)):
                        raise
                    uid, content = 0, b"?"
                yield from ((uid, line) for line in content.split(b"\n") if line)


def _read_file(name: str, store: int) -> tuple[int, bytes]:
    with files.closing(os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=store)) as file:
        found = os.fstat(file)
        if not stat.S_ISREG(found.st_mode) or found.st_size > _MOST_FILE_BYTES:
            raise OSError(errno.EINVAL, "not a history file", name)
        return found.st_uid, os.read(file, found.st_size)


def _decode(fields: dict[str, Any], file_uid: int) -> Account:
    if fields["version"] != history.VERSION:
        raise ValueError(fields["version"])
    gpus = tuple(_decode_gpu(gpu) for gpu in fields["gpus"])
    started_at, ended_at = untrusted.moment(fields["started_at"]), untrusted.moment(fields["ended_at"])
    if started_at is None or ended_at is None or ended_at < started_at:
        raise ValueError(started_at, ended_at)
    parent, end_reason = fields.get("parent"), fields.get("end_reason")
    # A record of the first release has no such sum, and its slice had the same CUs throughout.
    cu_seconds = fields.get("booked_cu_seconds", sum(gpu.cus for gpu in gpus) * (ended_at - started_at))
    account = Account(
        id=untrusted.text(fields["id"]),
        name=untrusted.slice_name(fields["id"]),
        # Only root clears the slices of others, so only root can put a record in another's name.
        owner=owner_name(file_uid or _count(fields["uid"])),
        labels=untrusted.labels(fields["labels"]),
        parent=None if parent is None else untrusted.slice_name(parent),
        started_at=started_at,
        ended_at=ended_at,
        is_end_exact=bool(fields["is_end_exact"]),
        duration_seconds=ended_at - started_at,
        gib_hours=_count(fields["booked_byte_seconds"]) / GIB / _HOUR_SECONDS,
        cu_hours=_amount(cu_seconds) / _HOUR_SECONDS,
        peak_bytes=_total([gpu.peak_bytes for gpu in gpus]),
        refusals=_total([gpu.refusals for gpu in gpus]),
        gpus=gpus,
        end_reason=None if end_reason is None else untrusted.text(end_reason),
        resizes=tuple(
            BookedUntil(_amount(at), _amount(memory) / GIB / _HOUR_SECONDS, _amount(cus) / _HOUR_SECONDS)
            for at, memory, cus in fields.get("resizes", ())
        ),
    )
    if all("used_byte_seconds" in gpu for gpu in fields["gpus"]):
        account = account._replace(
            used_gib_hours=sum(_amount(gpu["used_byte_seconds"]) for gpu in fields["gpus"])
            / GIB
            / _HOUR_SECONDS,
            used_cu_hours=sum(_amount(gpu["used_cu_seconds"]) for gpu in fields["gpus"]) / _HOUR_SECONDS,
        )
    return _with_activity(
        account, max((_amount(gpu.get("active_at", 0)) for gpu in fields["gpus"]), default=0)
    )


def _with_activity(account: Account, active_at: float) -> Account:
    counted = [gpu.busy_seconds for gpu in account.gpus if gpu.busy_seconds is not None]
    if not counted:
        return account
    whole_seconds = account.duration_seconds * len(account.gpus)
    return account._replace(
        busy_seconds=sum(counted),
        busy_ratio=round(min(sum(counted) / whole_seconds, 1), 3) if whole_seconds else 0,
        idle_seconds=round(max(account.ended_at - max(active_at, account.started_at), 0), 3),
    )


def _decode_gpu(fields: dict[str, Any]) -> AccountGpu:
    return AccountGpu(
        untrusted.text(fields["id"]),
        _count(fields["limit_bytes"]),
        _count(fields["cus"]),
        bool(fields["shared"]),
        _count(fields["peak_bytes"]) if "peak_bytes" in fields else None,
        _count(fields["refusals"]) if "refusals" in fields else None,
        _amount(fields["busy_seconds"]) if "busy_seconds" in fields else None,
    )


def _amount(value: float) -> float:
    if not 0 <= value < 1 << 96:
        raise ValueError(value)
    return value


def _count(value: float) -> int:
    return int(_amount(value))


def _total(figures: list[int | None]) -> int | None:
    return None if None in figures else sum(filter(None, figures))
