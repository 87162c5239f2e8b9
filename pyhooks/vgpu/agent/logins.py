"""Books a user's slice when one of their processes first opens the GPU, and frees it after the last.

The shim connects to a Unix socket, and the kernel says whose process that is. The agent reads nothing.
It answers with the slice's folder, or with why there is none, and holds the slice until the shim hangs up.
"""

from __future__ import annotations

import contextlib
import os
import select
import socket
import struct
import time
from collections.abc import Callable
from typing import NamedTuple

import vgpu_shim
from vgpu.agent.host import FAILURES, AgentHost
from vgpu.agent.log import Log
from vgpu.base import files
from vgpu.base.text import plain
from vgpu.base.users import owner_name
from vgpu.errors import NoRoomError, VgpuError
from vgpu.registry import logins
from vgpu.slices.host import Host
from vgpu.slices.login import held_login_slice
from vgpu.slices.settle import settle

_CHECK_SECONDS = 0.5
_LOCK_SECONDS = 0.25
# For a process that is stopped between the answer and its own hold.
_HOLD_SECONDS = 10.0
_MOST_CALLERS = 64
_MOST_ANSWER_BYTES = 480
_CREDENTIALS = struct.Struct("iII")


class _Caller(NamedTuple):
    cleanup: contextlib.ExitStack
    deadline: float


class LoginWorker:
    def __init__(self, host: AgentHost, log: Log) -> None:
        self._host = host
        self._log = log
        self._is_stopping = False
        self._listener: socket.socket | None = None
        self._socket_inode = 0
        self._callers: dict[int, _Caller] = {}
        """Those that have had their answer, by descriptor, the oldest first."""

    def stop(self) -> None:
        self._is_stopping = True

    def run(self, _report: Callable[[None], None]) -> None:
        check_at = 0.0
        while not self._is_stopping:
            try:
                if time.monotonic() >= check_at:
                    check_at = time.monotonic() + _CHECK_SECONDS
                    self._listen_if_on()
                    self._free_unused_slices()
                self._serve(max(0.0, check_at - time.monotonic()))
            except FAILURES as error:
                self._log.warn(f"cannot serve logins: {error}")
                time.sleep(_CHECK_SECONDS / 5)
        self._stop_listening()

    def _listen_if_on(self) -> None:
        """`vgpu setup` may run at any time."""
        with files.unless_absent():
            if self._listener and logins.is_on() and logins.SOCKET.lstat().st_ino == self._socket_inode:
                return
        self._stop_listening()
        if logins.is_on():
            with files.closing(logins.open_folder()) as folder:
                files.remove_tree(logins.SOCKET.name, folder)
            with contextlib.ExitStack() as on_error:
                kind = socket.SOCK_SEQPACKET | socket.SOCK_NONBLOCK
                listener = on_error.enter_context(socket.socket(socket.AF_UNIX, kind))
                listener.bind(str(logins.SOCKET))
                listener.listen(socket.SOMAXCONN)
                logins.SOCKET.chmod(0o666)
                self._listener, self._socket_inode = listener, logins.SOCKET.lstat().st_ino
                on_error.pop_all()
            self._log.say("booking a slice for each user who opens the GPU")

    def _stop_listening(self) -> None:
        if self._listener:
            self._listener.close()
        self._listener = None

    def _serve(self, seconds: float) -> None:
        poller = select.poll()
        for descriptor in self._callers:
            poller.register(descriptor, select.POLLHUP)
        if self._listener:
            poller.register(self._listener, select.POLLIN)
        ready = dict(poller.poll(seconds * 1000))
        for descriptor, caller in list(self._callers.items()):
            if (
                descriptor in ready
                or caller.deadline < time.monotonic()
                or len(self._callers) > _MOST_CALLERS
            ):
                self._callers.pop(descriptor).cleanup.close()
        if self._listener and self._listener.fileno() in ready:
            with contextlib.ExitStack() as cleanup, contextlib.suppress(ConnectionError, BlockingIOError):
                connection = cleanup.enter_context(self._listener.accept()[0])
                if not _has_hung_up(connection):
                    answer = plain(self._answer(_uid_of(connection), cleanup)).encode(errors="replace")
                    connection.send(answer[:_MOST_ANSWER_BYTES], socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)
                    deadline = time.monotonic() + _HOLD_SECONDS
                    self._callers[connection.fileno()] = _Caller(cleanup.pop_all(), deadline)

    def _answer(self, uid: int, cleanup: contextlib.ExitStack) -> str:
        if not logins.is_limited(uid):
            return f"{owner_name(uid)} is a system account (use vgpu-run)"
        # As any command does, it reads the GPUs and the admin file afresh, and stops at a mistake in that.
        host = Host(self._host.sysroot, self._host.registry.state, self._host.environ)
        try:
            with files.closing(logins.open_folder()) as links:
                return logins.path_of(cleanup.enter_context(held_login_slice(host, uid, links)))
        except NoRoomError as error:
            reason = f"{error.problem} (vgpu ps shows who has the GPUs)"
        except FAILURES as error:
            reason = f"{error.problem if isinstance(error, VgpuError) else error} (tell the admin)"
        self._log.warn(f"refused {owner_name(uid)} the GPU: {reason}")
        return reason.lstrip("/")

    def _free_unused_slices(self) -> None:
        if not logins.FOLDER.exists():
            return
        with files.closing(logins.open_folder()) as links:
            unused = {uid: name for uid, name in logins.slice_ids(links).items() if not self._is_in_use(name)}
            if not unused:
                return
            with self._host.transaction(_LOCK_SECONDS) as change:  # which clears dead slices
                settle(change)
                for uid, slice_id in unused.items():
                    if not any(entry.id == slice_id for entry in change.live):
                        os.unlink(str(uid), dir_fd=links)
                        # No LD_AUDIT leads into it, so it need not stay for late processes.
                        files.remove_tree(logins.path_of(slice_id).rstrip("/"))

    def _is_in_use(self, slice_id: str) -> bool:
        with files.unless_absent(), self._host.open_grant(slice_id) as grant:
            if vgpu_shim.is_held(grant):
                os.utime(grant)  # dates its end in the accounting record
                return True
        return False


def _has_hung_up(connection: socket.socket) -> bool:
    """It may have given up while the agent was stopped."""
    poller = select.poll()
    poller.register(connection, select.POLLHUP)
    return bool(poller.poll(0))


def _uid_of(connection: socket.socket) -> int:
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    return int(_CREDENTIALS.unpack(credentials)[1])
