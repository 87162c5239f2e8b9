"""A steady or on-and-off load of real HIP launches, and their latencies, for a machine with a clock."""

from __future__ import annotations

import contextlib
import json
import select
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from vgpu.simulator.errors import SimulatorError

WORKGROUP_SECONDS = 100e-6
"""What csrc/sim/clock.c gives a workgroup on a CU that it has to itself."""

_DEADLINE_SECONDS = 60
_EXIT_SECONDS = 5


def workgroups_for(seconds: float, cus: int) -> int:
    """The size of a launch that takes so long on that many CUs, if the XCDs have equal parts of them."""
    return max(1, round(seconds / WORKGROUP_SECONDS)) * cus


class Request(NamedTuple):
    """Some launches, and the wait for them. Its times are those of time.monotonic_ns."""

    started_ns: int
    ended_ns: int

    @property
    def seconds(self) -> float:
        return (self.ended_ns - self.started_ns) / 1e9


class Load:
    """A HIP program that sleeps while it waits. `launcher` is a prefix such as `vgpu-run --cores 25 --`."""

    def __init__(self, environment: Mapping[str, str], launcher: Sequence[str | Path] = ()) -> None:
        command = [*launcher, sys.executable, "-m", "vgpu.simulator.launches"]
        pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
        self.process: subprocess.Popen[bytes] = subprocess.Popen(command, env=environment, **pipes)
        self.pid = 0
        """The program's own, once it has answered a call."""

    def __enter__(self) -> Load:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def launch(self, workgroups: int) -> None:
        """One launch, with nothing behind it in the queue."""
        self._ask("launch", workgroups)

    def wait(self) -> None:
        """Until the program has started, and its launches have ended."""
        self._ask("wait")

    def start(
        self,
        workgroups: int,
        *,
        launches: int = 1,
        rest_seconds: float = 0,
        spells: Sequence[tuple[float, float]] | None = None,
    ) -> None:
        """Make one request after another, for good or in `spells`: from and until, by time.monotonic."""
        self._ask("start", workgroups, launches, rest_seconds, spells)

    def stop(self) -> list[Request]:
        """The requests that have ended since `start`."""
        return [Request(*times) for times in self._ask("stop")]

    def close(self) -> None:
        with self.process as process:
            assert process.stdin is not None
            process.stdin.close()
            try:
                process.wait(_EXIT_SECONDS)
            except subprocess.TimeoutExpired:
                process.kill()

    def _ask(self, *command: object) -> Any:
        assert self.process.stdin is not None
        assert self.process.stdout is not None
        with contextlib.suppress(BrokenPipeError):
            self.process.stdin.write(json.dumps(command).encode() + b"\n")
        reply, poller = b"", select.poll()
        poller.register(self.process.stdout, select.POLLIN)
        while not reply.endswith(b"\n"):
            if not poller.poll(_DEADLINE_SECONDS * 1000):
                raise SimulatorError(f"a load did not answer {command[0]!r} within {_DEADLINE_SECONDS} s")
            if not (data := self.process.stdout.read(1 << 20)):
                raise SimulatorError(f"a load ended with status {self.process.wait()}")
            reply += data
        self.pid, result = json.loads(reply)
        return result
