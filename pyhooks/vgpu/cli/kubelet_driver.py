"""What `vgpu device-plugin` and `vgpu dra` have in common."""

from __future__ import annotations

import argparse
import importlib.util
import logging
import signal
import threading
from pathlib import Path
from typing import Protocol

from vgpu.cli.frame import say
from vgpu.errors import VgpuError
from vgpu.hardware.uevents import GpuEvent, Listener


class MainLoop(Protocol):
    stopping: threading.Event

    def run(self) -> None: ...

    def note_gpu_event(self, event: GpuEvent) -> None: ...


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        say("vgpu", ("warning: " if record.levelno >= logging.WARNING else "") + record.getMessage())


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--elastic", metavar="FILE", help="the most that pods may ask to borrow and lend, as in the chart"
    )
    parser.add_argument(
        "--probe-dir", metavar="DIR", type=Path, help="keep the files `alive` and `ready` there, for probes"
    )
    parser.add_argument("--node-name", metavar="NAME", help="default: $NODE_NAME, else the host name")
    parser.add_argument(
        "--kubeconfig", metavar="FILE", help="default: $KUBECONFIG, else the pod's service account"
    )


def set_up(title: str) -> None:
    """Call it before importing the driver, which `title` names."""
    if not all(map(importlib.util.find_spec, ("grpc", "kubernetes", "google"))):
        raise VgpuError(
            f"{title} needs the extra `kubernetes`", "in vgpu's source, pip install '.[kubernetes]'"
        )
    logger = logging.getLogger("vgpu")
    logger.setLevel(logging.INFO)
    logger.addHandler(_Handler())


def serve(loop: MainLoop) -> None:
    """Until SIGTERM."""
    listener = Listener(loop.note_gpu_event)
    if not listener.start():
        say("vgpu", f"warning: GPU resets will go unnoticed: cannot listen to the kernel: {listener.problem}")
    signal.signal(signal.SIGTERM, lambda *_: loop.stopping.set())
    loop.run()
