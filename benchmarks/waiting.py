"""A crowd of `vgpu-run --wait` on a full GPU: what it costs at rest, and how soon the next one starts."""

from __future__ import annotations

import itertools
import os
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack

from comparison import Row, alone
from stage import Options, processor_seconds
from support.bench import SCRIPTS
from vgpu.host import open_host
from vgpu.request.parse import parse_request
from vgpu.slices import book

_WAITERS = 200
_NEIGHBOURS = 7
_REST_SECONDS = 60  # long enough for the last waiters to become overdue
_SETTLE_SECONDS = 1.5
# It prints the time as it starts, and again when its stdin closes.
_JOB = "date +%s%N; cat; date +%s%N"


def crowd(options: Options) -> Iterator[Row]:
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder, ExitStack() as stack:
        environ = {**os.environ, "VGPU_STATE_DIR": folder, "VGPU_ADMIN_FILE": os.devnull}
        environ |= {"VGPU_SIMULATE": "mi300x", "VGPU_ROCM_PATH": str(options.runtime.prefix)}
        host = open_host(environ=environ)
        for _ in range(_NEIGHBOURS):
            stack.callback(book.book(host, parse_request(cus=38), book.Description()).release, False)
        runs = []
        for number in range(_WAITERS + 1):
            command = [SCRIPTS / "vgpu-run", "--cus", "38", "--wait", "--", "sh", "-c", _JOB]
            pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
            runs.append(stack.enter_context(subprocess.Popen(command, env=environ, **pipes)))
            stack.callback(runs[-1].kill)
            (runs[-1].stderr if number else runs[-1].stdout).readline()

        waiters = [run.pid for run in runs[1:]]
        before_seconds = processor_seconds(waiters)
        time.sleep(_REST_SECONDS)
        load = (processor_seconds(waiters) - before_seconds) / _REST_SECONDS
        yield alone(f"{_WAITERS} waiters at rest, of one core", "%", [100 * load], 2)

        delays_ms = []
        for ending, following in itertools.pairwise(runs[: options.rounds + 1]):
            ending.stdin.close()
            ended_ns = int(ending.stdout.readline())
            delays_ms.append((int(following.stdout.readline()) - ended_ns) / 1e6)
            time.sleep(_SETTLE_SECONDS)
        yield alone("From one command's end to the next one's start", "ms", delays_ms, 100)
