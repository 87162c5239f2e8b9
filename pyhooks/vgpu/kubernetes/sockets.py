"""Serving gRPC to the kubelet, on Unix sockets."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import grpc
from google.protobuf.message import Message

from vgpu.errors import VgpuError

_WORKERS = 8


def unary(method: Any, request: type[Message]) -> grpc.RpcMethodHandler[Any, Any]:
    return grpc.unary_unary_rpc_method_handler(method, request.FromString, _encode)


def stream(method: Any) -> grpc.RpcMethodHandler[Any, Any]:
    """For a call whose request is empty, and which yields its replies."""
    return grpc.unary_stream_rpc_method_handler(method, None, _encode)


def make_server(
    sockets: Iterable[Path], services: Mapping[str, dict[str, grpc.RpcMethodHandler[Any, Any]]]
) -> grpc.Server:
    """It takes the place of any earlier sockets, and has yet to be started."""
    handlers = [grpc.method_handlers_generic_handler(name, methods) for name, methods in services.items()]
    server = grpc.server(ThreadPoolExecutor(_WORKERS), handlers)
    for socket in sockets:
        socket.unlink(missing_ok=True)
        try:
            server.add_insecure_port(f"unix:{socket}")
        except RuntimeError as error:
            raise VgpuError(f"cannot listen on {socket}", "run as root") from error
    return server


def identity(socket: Path) -> tuple[int, int] | None:
    """A new file may get its predecessor's inode."""
    try:
        found = os.stat(socket)
    except FileNotFoundError:
        return None
    return found.st_ino, found.st_mtime_ns


def _encode(message: Message) -> bytes:
    return message.SerializeToString()
