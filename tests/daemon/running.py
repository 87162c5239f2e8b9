"""A vgpud of a test's own, on a free port of loopback."""

from __future__ import annotations

import contextlib
import http.client
import json
import re
import subprocess
import sys
from collections.abc import Iterator, Sequence

from prometheus_client.parser import text_string_to_metric_families

from support import DEADLINE_SECONDS, wait_for
from support.bench import Bench

VGPUD = [sys.executable, "-m", "vgpu.cli.daemon"]


def fetch(port: int, path: str, method: str = "GET") -> tuple[int, bytes]:
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, DEADLINE_SECONDS)) as connection:
        connection.request(method, path)
        response = connection.getresponse()
        return response.status, response.read()


def samples(exposition: str, name: str) -> list[tuple[dict[str, str], float]]:
    families = text_string_to_metric_families(exposition)
    return [(s.labels, s.value) for family in families for s in family.samples if s.name == name]


class Daemon:
    def __init__(self, bench: Bench, options: Sequence[str], launcher: Sequence[str]) -> None:
        self._log = bench.folder / "vgpud.log"
        with self._log.open("w") as log:
            command = [*launcher, *VGPUD, "--listen", "0", *options]
            self.process = subprocess.Popen(command, env=bench.command_environment, stderr=log)
        self.port = 0

    @property
    def log(self) -> str:
        return self._log.read_text()

    def wait_until_listening(self) -> None:
        wait_for(lambda: "listening on" in self.log or self.process.poll() is not None, "vgpud to start")
        found = re.search(r"listening on http://127\.0\.0\.1:(\d+)/", self.log)
        assert found, self.log
        self.port = int(found[1])

    def text(self, path: str) -> str:
        status, body = fetch(self.port, path)
        assert status == 200, body
        return body.decode()

    def json(self, path: str):
        return json.loads(self.text(path))

    def values(self, name: str) -> list[float]:
        return [value for _, value in samples(self.text("/metrics"), name)]


@contextlib.contextmanager
def running(bench: Bench, *options: str, launcher: Sequence[str] = ()) -> Iterator[Daemon]:
    daemon = Daemon(bench, options, launcher)
    try:
        daemon.wait_until_listening()
        yield daemon
        daemon.process.terminate()
        assert (daemon.process.wait(DEADLINE_SECONDS), "Traceback" in daemon.log) == (0, False), daemon.log
    finally:
        daemon.process.kill()
        daemon.process.wait()
