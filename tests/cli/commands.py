"""Driving vgpu's commands: long-lived slices, other users, and what is booked."""

from __future__ import annotations

import json
import subprocess
from pathlib import Path

import psutil

from support import DEADLINE_SECONDS, need_program, need_root
from support.bench import SCRIPTS, Bench, Launcher
from support.client import Client
from vgpu.host import open_host
from vgpu.slices.host import Host

VGPU, VGPU_RUN = SCRIPTS / "vgpu", SCRIPTS / "vgpu-run"
ALICE, BOB = 61001, 61002


def host_of(bench: Bench) -> Host:
    return open_host(bench.spec, bench.command_environment)


def booked(bench: Bench) -> list[str]:
    return sorted(entry.name for entry in host_of(bench).registry.live_entries())


def folder_of(bench: Bench, name: str) -> Path:
    (folder,) = host_of(bench).registry.folder.glob(f"{name}@*")
    return folder


def dry_run(bench: Bench, *options: str, **variables) -> dict:
    done = bench.vgpu_run("--dry-run", "--json", *options, **variables)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def variable_of(client: Client, name: str) -> str | None:
    return psutil.Process(client.pid).environ().get(name)


def assert_refused(done: subprocess.CompletedProcess[str], *words: str, status: int = 125) -> None:
    """One line that has all these words, and no output of the command's."""
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (status, "", 1), done.stderr
    for word in words:
        assert word in done.stderr


def kill_supervisor(client: Client) -> None:
    client.process.kill()
    client.process.wait(DEADLINE_SECONDS)


def become(uid: int, reads_anything: bool = True) -> list[str]:
    """A command prefix. Python and the checkout may be in root's home, hence the right to read anything."""
    need_root()
    reading = ["--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search"] if reads_anything else []
    return [need_program("setpriv"), f"--reuid={uid}", f"--regid={uid}", "--clear-groups", *reading]


class User(Launcher):
    """The bench's commands, as an unprivileged user."""

    def __init__(self, bench: Bench, uid: int) -> None:
        super().__init__(bench, bench.command_environment)
        self.prefix = become(uid)

    def vgpu(self, *arguments, **variables) -> subprocess.CompletedProcess[str]:
        return self.run(*self.prefix, VGPU, *arguments, **variables)

    def vgpu_run(self, *arguments, **variables) -> subprocess.CompletedProcess[str]:
        return self.run(*self.prefix, VGPU_RUN, *arguments, **variables)

    def run_client(self, *options: str, **variables) -> Client:
        return self.client(
            program=public_client(self.bench), launcher=[*self.prefix, VGPU_RUN, *options], **variables
        )


def public_client(bench: Bench) -> Path:
    """The client, where every user can execute it."""
    copy = bench.folder / "client"
    if not copy.exists():
        copy.write_bytes(bench.program.read_bytes())
        copy.chmod(0o755)
    return copy
