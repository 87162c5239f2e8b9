"""The Python face of client.c: one live process whose every call has a deadline."""

from __future__ import annotations

import contextlib
import os
import select
import signal
import socket
import struct
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, NamedTuple

from support import DEADLINE_SECONDS

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30
OUT_OF_MEMORY = 2
_REGISTERS = 6
_WORD_MASK = (1 << 64) - 1


class ClientError(AssertionError):
    """The client died, hung or lacked a function. The message ends with its stderr."""


@dataclass(frozen=True)
class Out:
    """A zeroed buffer for the callee to fill."""

    size_bytes: int = 8


@dataclass(frozen=True)
class ByValue:
    """A struct of integers and pointers, passed by value."""

    data: bytes


Argument = int | str | bytes | Out | ByValue | None


class Reply(NamedTuple):
    """What a call returned. `buffers` has one entry for each str, bytes or Out argument."""

    result: int
    errno: int
    buffers: list[bytes]

    @property
    def status(self) -> int:
        """The result as a C int."""
        return (self.result + (1 << 31)) % (1 << 32) - (1 << 31)

    @property
    def values(self) -> list[int]:
        """Each buffer as one unsigned number."""
        return [int.from_bytes(buffer, "little") for buffer in self.buffers]

    @property
    def value(self) -> int:
        return self.values[0]

    @classmethod
    def parse(cls, line: str) -> Reply:
        result, errno, *buffers = line.split()
        return cls(int(result), int(errno), [bytes.fromhex(buffer[1:]) for buffer in buffers])


class Filled(NamedTuple):
    blocks: int
    size_bytes: int
    error: int


class Churned(NamedTuple):
    grants: int
    refusals: int
    errors: int
    longest_us: int

    @classmethod
    def parse(cls, line: str) -> Churned:
        return cls(*map(int, line.split()))


class Route(NamedTuple):
    """A way to get memory: `allocate(&block, size, extra)` and `free(block, extra)`, 2 meaning refused."""

    allocate: str | int
    free: str | int
    extra: int = 0

    def allocate_command(self, size_bytes: int) -> str:
        return call_command(self.allocate, Out(), size_bytes, self.extra)

    def churn_command(self, seed: int, max_bytes: int, steps: int = 1 << 62) -> str:
        return f"churn {self.allocate} {self.free} {self.extra} {seed} {max_bytes} {steps}"


HIP = Route("hipMalloc", "hipFree")


def _token(argument: Argument) -> str:
    if isinstance(argument, Out):
        return f"o{argument.size_bytes}"
    if isinstance(argument, str):
        return f"b{os.fsencode(argument).hex()}00"
    if isinstance(argument, bytes):
        return f"b{argument.hex()}"
    return str((argument or 0) & _WORD_MASK)


def call_command(function: str | int, *arguments: Argument) -> str:
    """Lays the arguments out as the x86-64 ABI does: six registers, then the stack."""
    registers: list[str] = []
    stack: list[str] = []
    for argument in arguments:
        if isinstance(argument, ByValue):
            data = argument.data
            words = [str(int.from_bytes(data[at : at + 8], "little")) for at in range(0, len(data), 8)]
        else:
            words = [_token(argument)]
        fits = len(words) <= 2 and len(registers) + len(words) <= _REGISTERS
        (registers if fits else stack).extend(words)
    padding = ["0"] * (_REGISTERS - len(registers)) if stack else []
    return " ".join(["call", str(function), *registers, *padding, *stack])


def _text(file: IO[bytes]) -> str:
    return os.pread(file.fileno(), 1 << 24, 0).decode(errors="replace")


class Client:
    """A running client. `pid` is its own PID as this process sees it, whatever launched it."""

    def __init__(self, channel: socket.socket, output: tuple[IO[bytes], IO[bytes]]) -> None:
        self.process: subprocess.Popen[bytes] | None = None
        self.pid = 0
        self._channel = channel
        self._output = output
        self._unread = b""
        self._command = "start"
        self._pidfd = -1
        self._children: list[Client] = []

    @classmethod
    def start(cls, command: Sequence[str | Path], environment: Mapping[str, str], **options: Any) -> Client:
        """Runs `command`, which ends in the client program; `options` go to Popen."""
        ours, theirs = cls._channel_pair()
        output = tempfile.TemporaryFile("a+b"), tempfile.TemporaryFile("a+b")  # noqa: SIM115
        client = cls(ours, output)
        with theirs:
            client.process = subprocess.Popen(
                command, env=environment, stdin=theirs, stdout=output[0], stderr=output[1], **options
            )
        try:
            client._greet()
        except ClientError:
            client.close()
            raise
        return client

    @staticmethod
    def _channel_pair() -> tuple[socket.socket, socket.socket]:
        ours, theirs = socket.socketpair()
        ours.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)
        return ours, theirs

    def _greet(self) -> None:
        self.receive()
        self._pidfd = os.pidfd_open(self.pid)

    @property
    def stdout(self) -> str:
        return _text(self._output[0])

    @property
    def stderr(self) -> str:
        return _text(self._output[1])

    @property
    def messages(self) -> list[str]:
        """The lines of stderr that vgpu wrote. A runtime that is built with assertions adds others."""
        return [line for line in self.stderr.splitlines() if line.startswith("vgpu")]

    def _failure(self, problem: str) -> ClientError:
        return ClientError(f"client {self.pid} {problem} in `{self._command[:200]}`; stderr:\n{self.stderr}")

    def send(self, command: str) -> None:
        """Starts a command of client.c; `receive` gives its reply."""
        self._command = command
        with contextlib.suppress(ConnectionError):
            self._channel.sendall(command.encode() + b"\n")

    def receive(self, timeout_seconds: float = DEADLINE_SECONDS) -> str:
        self._channel.settimeout(timeout_seconds)
        while b"\n" not in self._unread:
            try:
                data, credentials, _, _ = self._channel.recvmsg(1 << 16, socket.CMSG_SPACE(12))
            except TimeoutError:
                raise self._failure(f"hung for {timeout_seconds} s") from None
            except ConnectionError:
                data = b""
            if not data:
                status = self.process.wait(DEADLINE_SECONDS) if self.process else "unknown"
                raise self._failure(f"ended with status {status}")
            self.pid = struct.unpack_from("i", credentials[0][2])[0]
            self._unread += data
        line, self._unread = self._unread.split(b"\n", 1)
        if line.startswith(b"missing"):
            raise self._failure(f"is {line.decode()}")
        return line.decode()

    def ask(self, command: str, timeout_seconds: float = DEADLINE_SECONDS) -> str:
        self.send(command)
        return self.receive(timeout_seconds)

    def call(self, function: str | int, *arguments: Argument) -> Reply:
        """Calls any function of HIP, hiprtc, HSA, SMI, libdrm or libc by name, or any by address."""
        return Reply.parse(self.ask(call_command(function, *arguments)))

    def check(self, function: str | int, *arguments: Argument) -> Reply:
        """As `call`, for a function that must return 0."""
        reply = self.call(function, *arguments)
        if reply.status != 0:
            raise self._failure(f"got {reply.status} (errno {reply.errno})")
        return reply

    def threads(self, count: int, command: str) -> list[str]:
        """Runs a command in `count` new threads at once."""
        return self.ask(f"threads {count} {command}").split("|")

    def symbol(self, name: str) -> int:
        """The address of a function, or 0 where this runtime has none of that name."""
        return int(self.ask(f"symbol {name}"))

    def store(self, data: bytes) -> int:
        """Copies `data` into the client for good, for a struct that must point at it."""
        address = self.call("malloc", len(data)).result
        self.call("memcpy", address, data, len(data))
        return address

    def load(self, address: int, size_bytes: int) -> bytes:
        return self.call("memcpy", Out(size_bytes), address, size_bytes).buffers[0]

    def handles(self, iterate: str, *leading: int) -> list[int]:
        """What `hsa_iterate_agents` or `hsa_amd_agent_iterate_memory_pools` visits."""
        found = self.check(iterate, *leading, self.symbol("collect_handle"), Out(8 * 256)).buffers[0]
        count, *handles = struct.unpack("256Q", found)
        return handles[:count]

    def try_allocate(self, size_bytes: int, route: Route = HIP) -> int:
        """Returns the status, and keeps the memory if it was granted."""
        return self.call(route.allocate, Out(), size_bytes, route.extra).status

    def allocate(self, size_bytes: int, route: Route = HIP) -> int:
        return self.check(route.allocate, Out(), size_bytes, route.extra).value

    def free(self, block: int, route: Route = HIP) -> None:
        self.check(route.free, block, route.extra)

    def memory_info(self) -> tuple[int, int]:
        """Free and total bytes, from hipMemGetInfo."""
        free_bytes, total_bytes = self.check("hipMemGetInfo", Out(), Out()).values
        return free_bytes, total_bytes

    def fill(
        self, route: Route = HIP, first_bytes: int = GIB, last_bytes: int = 2 * MIB, most_blocks: int = 4096
    ) -> Filled:
        """Allocates until refused, halving the size from `first_bytes` down to `last_bytes`."""
        line = self.ask(f"fill {route.allocate} {route.extra} {first_bytes} {last_bytes} {most_blocks}")
        return Filled(*map(int, line.split()))

    def release(self, route: Route = HIP) -> None:
        """Frees what `fill` and churning kept."""
        if failures := int(self.ask(f"release {route.free} {route.extra}")):
            raise self._failure(f"failed {failures} frees")

    def stop_churning(self) -> list[Churned]:
        """Ends a churn begun with `send(route.churn_command(...))`; one result for each thread."""
        self.send("symbol main")
        results = [Churned.parse(part) for part in self.receive().split("|")]
        self.receive()
        return results

    def open(self, path: str, flags: int = os.O_RDWR | os.O_CLOEXEC) -> int:
        reply = self.call("open", path, flags)
        if reply.status < 0:
            raise self._failure(f"cannot open {path}: {os.strerror(reply.errno)}")
        return reply.status

    def ioctl(self, fd: int, request: int, layout: str, *fields: int) -> tuple[int, tuple[int, ...]]:
        """Sends a packed struct through drmIoctl. Returns errno (0 for success) and the fields."""
        reply = self.call("drmIoctl", fd, request, struct.pack(layout, *fields))
        return (reply.errno if reply.status < 0 else 0), struct.unpack(layout, reply.buffers[0])

    def fork(self) -> Client:
        """The child shares this client's stdout and stderr, and stays a zombie until `call("wait", 0)`."""
        ours, theirs = self._channel_pair()
        with theirs:
            self._command = "fork"
            socket.send_fds(self._channel, [b"fork\n"], [theirs.fileno()])
        self.receive()
        child = Client(ours, self._output)
        self._children.append(child)
        child._greet()
        return child

    def family(self) -> list[Client]:
        """This client and those forked from it."""
        return [self, *(member for child in self._children for member in child.family())]

    def exec(self) -> None:
        self.ask("exec")

    def close_descriptors(self) -> None:
        self.ask("closefds")

    def signal(self, number: int) -> None:
        with contextlib.suppress(ProcessLookupError):
            signal.pidfd_send_signal(self._pidfd, number)

    def wait_until_dead(self) -> None:
        """Returns once every thread is gone. It reaps nothing, so the client is then a zombie."""
        poller = select.poll()
        poller.register(self._pidfd, select.POLLIN)
        if not poller.poll(DEADLINE_SECONDS * 1000):
            raise self._failure("does not end")

    def kill(self) -> None:
        """SIGKILL, then `wait_until_dead`."""
        if self._pidfd >= 0:
            self.signal(signal.SIGKILL)
            self.wait_until_dead()
            os.close(self._pidfd)
            self._pidfd = -1
        self._channel.close()

    def finish(self) -> int | None:
        """Lets main return. Gives the status of the launched command, or None for a forked child."""
        self._command = "exit"
        self._channel.close()
        self.wait_until_dead()
        return self.process.wait(DEADLINE_SECONDS) if self.process else None

    def close(self) -> None:
        """Ends the client, its forked children and its launcher."""
        for child in self._children:
            child.close()
        self.kill()
        if self.process:
            try:
                self.process.wait(5)
            except subprocess.TimeoutExpired:
                self.process.kill()
                self.process.wait()
            for file in self._output:
                file.close()
