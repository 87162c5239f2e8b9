"""The queue of requests that wait for room.

A waiter's ticket is a FIFO in the registry, named for its arrival. The waiter sleeps on it, and whoever
frees room writes it a byte. The waiter reads that byte only after it has tried, and found no room. So an
unread byte tells those behind it that it has not had its turn yet. A FIFO with no reader is a dead waiter's.

Tickets of high priority sort before all others. A file beside the ticket says what the waiter wants.

A waiter that has been passed for too long puts a claim beside its ticket: a record of the room that it
needs, which later requests treat as booked.
"""

from __future__ import annotations

import contextlib
import errno
import fcntl
import itertools
import json
import os
import select
import stat
import sys
import termios
import time
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from vgpu.base import files
from vgpu.errors import VgpuError
from vgpu.hardware.topology import Gpu
from vgpu.registry import folder as slice_folder
from vgpu.registry import record
from vgpu.registry.entry import Entry, read_entry
from vgpu.registry.locations import State, state_errors
from vgpu.registry.record import Record
from vgpu_shim.tuples import NamedTuple

# A waiter that shows no sign of life for this long is taken to be stopped, and holds up nobody.
SILENCE_SECONDS = 4.0

_TICKET = "queue."
_CLAIM = "claim."
_WISH = "wish."
_HIGH_PRIORITY = "-"  # it sorts before any digit, also for an older vgpu
_MOST_WISH_BYTES = 1 << 16
_TURN_POLL_SECONDS = 0.02
# Woken waiters try one after another, so that the first has a processor to itself.
_STAGGER_SECONDS = 0.005
# Even waking a crowd takes a while, so the first few get this long before the rest are woken.
_HEAD_START_SECONDS = 0.05
# Nobody announces a killed slice or a new admin file. So the first few waiters check by themselves, and the
# others seldom, in case those are stopped. By the number of waiters ahead:
_CHECK_SECONDS = (0.5, 4.0, 15.0, 30.0, 60.0, 120.0, 240.0)
_FIRST_FEW = len(_CHECK_SECONDS)


class Wish(NamedTuple):
    """What a waiter tells others of itself."""

    name: str
    wants: str
    priority: str | None = None


class Waiting(NamedTuple):
    """A request in the queue. An older vgpu leaves no wish, and so no PID or time."""

    ticket: str
    uid: int
    wish: Wish | None
    pid: int | None
    since: float | None
    is_stopped: bool
    has_claim: bool


class _Waiter(NamedTuple):
    fifo: int
    unread_bytes: int
    is_silent: bool

    @property
    def is_due(self) -> bool:
        return self.unread_bytes > 0 and not self.is_silent


def wake_all(registry: Path) -> None:
    if wake_first(registry):
        wake_rest(registry)


def wake_first(registry: Path) -> bool:
    """Returns whether there are more. A failure only delays them, until the first checks by itself."""
    with contextlib.suppress(OSError):
        tickets = _tickets(registry)
        _wake(registry, tickets[:_FIRST_FEW])
        return len(tickets) > _FIRST_FEW
    return False


def wake_rest(registry: Path) -> None:
    time.sleep(_HEAD_START_SECONDS)
    with contextlib.suppress(OSError):
        _wake(registry, _tickets(registry))  # the first few too, since some have moved up


def read_claims(registry: Path, gpus: Sequence[Gpu], before: str | None = None) -> list[Entry]:
    """The room that is kept for waiters, or for those ahead of the ticket `before`."""
    claims = []
    with state_errors(registry), files.unless_absent(), files.closing(files.open_folder(registry)) as folder:
        for name in sorted(name for name in os.listdir(folder) if name.startswith(_CLAIM)):
            ticket = _TICKET + name.removeprefix(_CLAIM)
            if before is not None and ticket >= before:
                break
            is_awake = any(not waiter.is_silent for waiter in _waiters(registry, [ticket]))
            if is_awake and (entry := read_entry(name, folder, gpus)) and entry.record:
                claims.append(entry._replace(id=f"waiting {record.name_like(entry.record.name)}@"))
    return claims


def read_queue(registry: Path) -> list[Waiting]:
    """In order of turn."""
    found = []
    with state_errors(registry), files.unless_absent(), files.closing(files.open_folder(registry)) as folder:
        for ticket in _tickets(registry):
            for waiter in _waiters(registry, [ticket]):
                uid, has_claim = os.fstat(waiter.fifo).st_uid, os.path.isdir(_claim_of(registry, ticket))
                wish = _read_wish(_wish_of(registry, ticket).name, folder, uid)
                found.append(Waiting(ticket, uid, *wish, waiter.is_silent, has_claim))
    return found


def cancel(registry: Path, ticket: str) -> None:
    """The ticket goes at once, even if its waiter is stopped. Its mode of 0 tells the waiter why."""
    with state_errors(registry):
        for waiter in _waiters(registry, [ticket]):
            os.fchmod(waiter.fifo, 0)
            _remove_ticket(registry, ticket)
            with contextlib.suppress(BrokenPipeError, BlockingIOError):
                os.write(waiter.fifo, b"!")
    wake_all(registry)


def _read_wish(name: str, folder: int, uid: int) -> tuple[Wish | None, int | None, float | None]:
    with (
        files.unless_absent(or_denied=True),
        contextlib.suppress(ValueError, KeyError, TypeError, OverflowError, RecursionError, VgpuError),
    ):
        fields = json.loads(files.read_file(name, folder, _MOST_WISH_BYTES, uid))
        priority, since = record.parse_priority(fields["priority"]), float(fields["since"])
        if 0 <= since < 1 << 34:
            wish = Wish(record.name_like(fields["name"]), str(fields["wants"])[:200], priority)
            return wish, int(fields["pid"]), since
    return None, None, None


class Ticket:
    def __init__(self, state: State, wish: Wish | None = None) -> None:
        os.close(state.open_registry())
        registry = state.registry
        rank = _HIGH_PRIORITY if wish and wish.priority == "high" else ""
        self.name = f"{_TICKET}{rank}{time.monotonic_ns():020}.{os.urandom(4).hex()}"
        self.claimed: Record | None = None
        self._registry = registry
        self._claim = _claim_of(registry, self.name)
        # Under another name until it has a reader, or it would be cleared as dead.
        draft = registry / f".{self.name}"
        os.mkfifo(draft, 0o600)
        self._fifo = os.open(draft, os.O_RDWR | os.O_NONBLOCK | os.O_NOFOLLOW)
        with files.closing_on_error(self._fifo):
            os.fchmod(self._fifo, 0o622)
            os.rename(draft, registry / self.name)
        if wish is not None:
            content = json.dumps({**wish._asdict(), "pid": os.getpid(), "since": time.time()}).encode()
            # On a full file system it waits all the same, with no name.
            with contextlib.suppress(OSError), files.closing(files.open_folder(registry)) as folder:
                files.replace_file(_wish_of(registry, self.name).name, folder, content, uid=os.geteuid())

    @property
    def is_cancelled(self) -> bool:
        return stat.S_IMODE(os.fstat(self._fifo).st_mode) == 0

    def close(self) -> None:
        _remove_ticket(self._registry, self.name)
        os.close(self._fifo)
        # Those behind move up, and so must check more often.
        with contextlib.suppress(OSError):
            behind = [name for name in _tickets(self._registry) if name > self.name]
            _wake(self._registry, behind if self.claimed else behind[:_FIRST_FEW])

    def begin_try(self) -> bool:
        """Returns whether this try answers a waking. Pass that to `sleep` if there is no room."""
        os.utime(self._fifo)
        unread_bytes = _count_unread(self._fifo)
        if unread_bytes > 1:
            os.read(self._fifo, unread_bytes - 1)  # one try answers them all
        return unread_bytes > 0

    def sleep(self, answers_waking: bool, most_seconds: float, claim_in_seconds: float = 0) -> None:
        """Until something changes, or it is time to check. One far back claims when it next wakes anyway."""
        if answers_waking:
            os.read(self._fifo, 1)
        ahead = self._ahead()
        awake = (one for one in _waiters(self._registry, ahead) if not (one.unread_bytes and one.is_silent))
        place = len(list(itertools.islice(awake, _FIRST_FEW - 1)))
        seconds = min(
            most_seconds, _CHECK_SECONDS[place], SILENCE_SECONDS / 2 if self.claimed else most_seconds
        )
        if claim_in_seconds > 0 and place < _FIRST_FEW - 1:
            seconds = min(seconds, claim_in_seconds)
        poller = select.poll()
        poller.register(self._fifo, select.POLLIN)
        if poller.poll(max(0.0, seconds) * 1000):
            time.sleep(min(len(ahead) * _STAGGER_SECONDS, SILENCE_SECONDS / 4))

    def wait_for_turn(self, deadline: float) -> None:
        """Call when the request fits. Returns once every waiter ahead has started, or tried and failed."""
        ahead = self._ahead()
        _wake(self._registry, ahead)
        for name in reversed(ahead):
            while any(one.is_due for one in _waiters(self._registry, [name])):
                if time.monotonic() >= deadline:
                    return
                os.utime(self._fifo)
                time.sleep(_TURN_POLL_SECONDS)

    def has_turn(self) -> bool:
        """Ask under the lock: more room may have come free since those ahead tried."""
        return not any(one.is_due for one in _waiters(self._registry, self._ahead()))

    def set_claim(self, content: Record | None) -> None:
        """On a full file system the waiter goes without, and tries again later."""
        earlier, self.claimed = self.claimed, None
        files.remove_tree(str(self._claim))
        if content:
            with contextlib.suppress(OSError):
                with files.closing(files.make_folder(self._claim, 0o755)) as folder:
                    slice_folder.write_record(folder, content._replace(kind=record.WAITING))
                self.claimed = content
        if earlier:
            wake_all(self._registry)

    def note_booked(self, content: Record) -> None:
        """A claim that became a booking frees nothing, so the crowd behind need not be woken for it."""
        if self.claimed and self.claimed.allocations == content.allocations:
            self.claimed = None

    def _ahead(self) -> list[str]:
        return [name for name in _tickets(self._registry) if name < self.name]


def _tickets(registry: Path) -> list[str]:
    return sorted(name for name in os.listdir(registry) if name.startswith(_TICKET))


def _claim_of(registry: Path, ticket: str) -> Path:
    return registry / (_CLAIM + ticket.removeprefix(_TICKET))


def _wish_of(registry: Path, ticket: str) -> Path:
    return registry / (_WISH + ticket.removeprefix(_TICKET))


def _remove_ticket(registry: Path, ticket: str) -> None:
    """The ticket goes last, since nobody would clear the others without it."""
    for path in (_claim_of(registry, ticket), _wish_of(registry, ticket), registry / ticket):
        files.remove_tree(str(path))


def _wake(registry: Path, tickets: Iterable[str]) -> None:
    for waiter in _waiters(registry, tickets):
        # One byte may belong to a try that has begun, so two are enough. More would keep a stopped waiter
        # from falling silent, since a write sets the FIFO's time.
        if waiter.unread_bytes < 2:
            with contextlib.suppress(BrokenPipeError):
                os.write(waiter.fifo, b"!")


def _waiters(registry: Path, tickets: Iterable[str]) -> Iterator[_Waiter]:
    """The living ones, each open until the next is asked for. Dead ones are cleared, if they are ours."""
    for name in tickets:
        with files.unless_absent(or_denied=True):
            try:
                fifo = os.open(
                    f"{registry}/{name}", os.O_WRONLY | os.O_NONBLOCK | os.O_NOFOLLOW | os.O_NOCTTY
                )
            except OSError as error:
                if error.errno == errno.ENXIO:
                    _remove_ticket(registry, name)
                raise
            with files.closing(fifo):
                status = os.fstat(fifo)
                if stat.S_ISFIFO(status.st_mode) and status.st_nlink == 1:
                    is_silent = abs(time.time() - status.st_mtime) > SILENCE_SECONDS
                    yield _Waiter(fifo, _count_unread(fifo), is_silent)


def _count_unread(fifo: int) -> int:
    return int.from_bytes(fcntl.ioctl(fifo, termios.FIONREAD, bytes(4)), sys.byteorder)
