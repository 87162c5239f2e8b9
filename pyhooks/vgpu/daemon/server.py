"""A small HTTP server for GET and HEAD, in which slow or numerous clients cannot crowd out the rest.

The standard library's server spends a thread on each client, with no bound. waitress stops accepting at its
limit, so clients that never read lock out every scrape. Here, at the limit, a stalling client is dropped.
"""

from __future__ import annotations

import asyncio
import contextlib
import errno
import select
import socket
from collections.abc import Awaitable, Callable
from http import HTTPStatus
from typing import NamedTuple

from vgpu.errors import VgpuError

MOST_CLIENTS = 256

_MOST_REQUEST_BYTES = 32 * 1024
_MOST_UNSENT_BYTES = 16 << 20
_RECEIVE_SECONDS = 10.0
_SEND_SECONDS = 30.0
_BACKLOG = 4096
_PAUSE_SECONDS = 0.01
_HEADERS = (
    "Connection: close\r\n"
    "Cache-Control: no-store\r\n"
    "Allow: GET, HEAD\r\n"
    "X-Content-Type-Options: nosniff\r\n"
    "Content-Security-Policy: default-src 'none'; style-src 'unsafe-inline'; img-src data:\r\n"
)


class Response(NamedTuple):
    body: bytes
    content_type: str = "text/plain; charset=utf-8"
    status: HTTPStatus = HTTPStatus.OK


def failure(status: HTTPStatus, text: str) -> Response:
    return Response(f"{text}\n".encode(errors="replace"), status=status)


def listen(address: str) -> socket.socket:
    """`HOST:PORT`, `[IPV6]:PORT`, `:PORT` for every address, or `PORT` for loopback."""
    host, colon, port = address.strip().rpartition(":")
    if not (port.isascii() and port.isdigit() and len(port) <= 5 and int(port) <= 65535):
        raise VgpuError(
            f"cannot listen on {address[:80]!r}: it has no valid port", "write it like 127.0.0.1:9394"
        )
    host = host.strip("[]") if colon else "127.0.0.1"
    try:
        if not host and socket.has_dualstack_ipv6():
            return socket.create_server(
                ("", int(port)), family=socket.AF_INET6, backlog=_BACKLOG, dualstack_ipv6=True
            )
        # IPv4 first: `localhost` should answer at 127.0.0.1.
        family, _, _, _, where = min(socket.getaddrinfo(host or "0.0.0.0", port, type=socket.SOCK_STREAM))
        return socket.create_server(where, family=family, backlog=_BACKLOG)
    except UnicodeError as error:
        raise VgpuError(f"cannot listen on {address[:80]!r}: that is no host name") from error
    except OSError as error:
        is_taken = error.errno == errno.EADDRINUSE
        raise VgpuError(
            f"cannot listen on {address[:80]!r}: {str(error.strerror).partition(' (')[0]}",
            "is another vgpud or HAMi's monitor running? Else change --listen"
            if is_taken
            else "change --listen",
        ) from error


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}/" if ":" in host else f"http://{host}:{port}/"


class Server:
    def __init__(self, respond: Callable[[str], Awaitable[Response]]) -> None:
        self._respond = respond
        self._clients: set[asyncio.Task[None]] = set()
        # The clients that we are waiting for, oldest first.
        self._receiving: dict[asyncio.Task[None], bytes] = {}
        self._sending: dict[asyncio.Task[None], bytes] = {}

    async def serve(self, listener: socket.socket) -> None:
        listener.setblocking(False)
        loop = asyncio.get_running_loop()
        while True:
            try:
                connection, _ = await loop.sock_accept(listener)
            except OSError:
                # With no descriptor left, accept fails even if nobody is waiting. Then drop nobody.
                is_waiting = select.select([listener], [], [], 0)[0]
                await (self._make_room() if is_waiting else asyncio.sleep(_PAUSE_SECONDS))
                continue
            while len(self._clients) >= MOST_CLIENTS:
                await self._make_room()
            client = loop.create_task(self._serve_client(connection))
            self._clients.add(client)
            client.add_done_callback(self._clients.discard)
            # An accept that returns at once does not yield to the other tasks.
            await asyncio.sleep(0)

    async def _make_room(self) -> None:
        """Drop a slow sender or a slow reader, whichever there are more of."""
        stalling = max(self._receiving, self._sending, key=len)
        if len(stalling) > len(self._clients) // 8:
            await asyncio.wait([_drop_oldest(stalling)])
        else:
            await asyncio.sleep(_PAUSE_SECONDS)

    async def _serve_client(self, connection: socket.socket) -> None:
        client = asyncio.current_task()
        assert client is not None
        try:
            with connection, contextlib.suppress(OSError, asyncio.TimeoutError):
                self._receiving[client] = b""
                request = await asyncio.wait_for(_receive(connection), _RECEIVE_SECONDS)
                self._receiving.pop(client, None)
                response = await self._answer(request)
                self._sending[client] = response.body
                while len(self._sending) > 1 and self._unsent_bytes(response.body) > _MOST_UNSENT_BYTES:
                    _drop_oldest(self._sending)
                is_head = request.startswith(b"HEAD ")
                await asyncio.wait_for(_send(connection, response, is_head), _SEND_SECONDS)
        finally:
            self._receiving.pop(client, None)
            self._sending.pop(client, None)

    def _unsent_bytes(self, newest: bytes) -> int:
        """The memory that older responses hold. Clients that asked together share one body."""
        return sum({id(body): len(body) for body in self._sending.values() if body is not newest}.values())

    async def _answer(self, request: bytes) -> Response:
        if len(request) > _MOST_REQUEST_BYTES:
            return failure(HTTPStatus.REQUEST_HEADER_FIELDS_TOO_LARGE, "the request is too long")
        words = request.partition(b"\n")[0].decode("latin-1").split()
        if len(words) != 3 or not words[2].startswith("HTTP/1."):
            return failure(HTTPStatus.BAD_REQUEST, "that is not HTTP/1")
        if words[0] not in ("GET", "HEAD"):
            return failure(HTTPStatus.METHOD_NOT_ALLOWED, "vgpud is read-only")
        return await self._respond(words[1].partition("?")[0])


def _drop_oldest(stalling: dict[asyncio.Task[None], bytes]) -> asyncio.Task[None]:
    client = next(iter(stalling))
    del stalling[client]
    client.cancel()
    return client


async def _receive(connection: socket.socket) -> bytes:
    request = b""
    while b"\n\r\n" not in request and b"\n\n" not in request and len(request) <= _MOST_REQUEST_BYTES:
        if not (part := await asyncio.get_running_loop().sock_recv(connection, 2 * _MOST_REQUEST_BYTES)):
            raise ConnectionResetError
        request += part
    return request


async def _send(connection: socket.socket, response: Response, is_head: bool) -> None:
    # Refresh lets an open status page come back by itself once the machine can be read again.
    refresh = "Refresh: 5\r\n" if response.status == HTTPStatus.SERVICE_UNAVAILABLE else ""
    head = (
        f"HTTP/1.1 {response.status.value} {response.status.phrase}\r\n{refresh}"
        f"Content-Type: {response.content_type}\r\nContent-Length: {len(response.body)}\r\n{_HEADERS}\r\n"
    )
    loop = asyncio.get_running_loop()
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    await loop.sock_sendall(connection, head.encode())
    if not is_head:
        await loop.sock_sendall(connection, response.body)
