"""A vgpud for the soak to scrape, and to kill."""

from __future__ import annotations

import socket
import subprocess
from collections.abc import Mapping
from http.client import HTTPConnection

from prometheus_client.parser import text_string_to_metric_families

from support import DEADLINE_SECONDS, wait_for
from support.bench import SCRIPTS


class Daemon:
    def __init__(self, environment: Mapping[str, str]) -> None:
        self._environment = environment
        self._start()

    def _start(self) -> None:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self._port = probe.getsockname()[1]
        command = [str(SCRIPTS / "vgpud"), "--listen", f"127.0.0.1:{self._port}"]
        self.process = subprocess.Popen(command, env=self._environment, stderr=subprocess.DEVNULL)
        wait_for(self._is_up, "vgpud to listen")

    def _is_up(self) -> bool:
        assert self.process.poll() is None, f"vgpud ended with status {self.process.returncode}"
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self._port)) == 0

    def scrape(self) -> dict[str, float]:
        """The bytes in use, by slice."""
        connection = HTTPConnection("127.0.0.1", self._port, timeout=DEADLINE_SECONDS)
        try:
            connection.request("GET", "/metrics")
            response = connection.getresponse()
            assert response.status == 200, f"vgpud answered {response.status}"
            lines = response.read().decode().splitlines()
        finally:
            connection.close()
        wanted = "\n".join(line for line in lines if line.startswith("hami_vgpu_memory_used_bytes{"))
        families = text_string_to_metric_families(wanted)
        return {sample.labels["pod"]: sample.value for family in families for sample in family.samples}

    def restart(self) -> None:
        self.kill()
        self._start()

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()
