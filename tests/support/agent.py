"""A running `vgpu agent`. The fixtures `agent` and `start_agent` give one."""

from __future__ import annotations

import os
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

from support import DEADLINE_SECONDS, wait_for
from support.bench import SCRIPTS, Bench


class Agent:
    def __init__(self, bench: Bench, *options: str, launcher: Sequence[str | Path] = ()) -> None:
        self._stderr = tempfile.TemporaryFile("a+b")  # noqa: SIM115
        command = [*launcher, SCRIPTS / "vgpu", "agent", *options]
        self.process = subprocess.Popen(
            command, env=bench.command_environment, cwd="/", stdin=subprocess.DEVNULL, stderr=self._stderr
        )

    @property
    def log(self) -> str:
        return os.pread(self._stderr.fileno(), 1 << 24, 0).decode(errors="replace")

    def wait_for_log(self, words: str) -> None:
        wait_for(lambda: words in self.log or self.process.poll() is not None, f"the agent to say {words!r}")
        assert words in self.log

    def stop(self) -> int:
        self.process.terminate()
        return self.process.wait(DEADLINE_SECONDS)

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()

    def close(self) -> None:
        self.kill()
        log = self.log
        self._stderr.close()
        print(log)  # pytest shows it if the test has failed
        assert "Traceback" not in log
        assert self.process.returncode in (0, -9, -15), log
