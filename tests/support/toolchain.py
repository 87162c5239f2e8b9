"""Compiles the tests' C programs, for this machine's glibc or for another's."""

from __future__ import annotations

import fcntl
import hashlib
import os
import shlex
import subprocess
from dataclasses import dataclass
from pathlib import Path

import pytest

from support import CHECKOUT, need_prefix

SUPPORT = Path(__file__).parent
OLDEST_GLIBC = "2.17"
OTHER_GLIBCS = (OLDEST_GLIBC, "2.28", "2.34", "2.39")


def _sysroot(glibc: str) -> Path:
    if os.environ.get("VGPU_TEST_TREE"):
        pytest.skip("a tree's ROCm runs only on the tree's glibc")
    return need_prefix(f"glibc-{glibc}") / "x86_64-conda-linux-gnu" / "sysroot"


@dataclass(frozen=True)
class Toolchain:
    """Builds each distinct file once into `folder`, which parallel test workers share."""

    folder: Path
    glibc: str | None = None

    def build(self, name: str, *arguments: str | Path, compiler: str | None = None) -> Path:
        command = [*shlex.split(compiler or os.environ.get("CC", "cc")), "-O1", "-g"]
        if self.glibc:
            # What is built for the oldest glibc runs on the others, as a manylinux wheel does.
            oldest = _sysroot(OLDEST_GLIBC)
            command += [f"--sysroot={oldest}", f"-B{oldest}/usr/lib64", f"-L{oldest}/lib64"]
        command += map(str, arguments)
        output = self.folder / hashlib.sha256(repr(command).encode()).hexdigest()[:12] / name
        output.parent.mkdir(parents=True, exist_ok=True)
        with (output.parent / "lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            log = output.parent / "log"
            if not log.exists():
                done = subprocess.run([*command, "-o", output], capture_output=True, text=True)
                log.write_text(done.stderr)
        assert output.exists(), f"{shlex.join(command)}\n{log.read_text()}"
        return output

    def library(self, name: str, *arguments: str | Path) -> Path:
        return self.build(name, "-shared", "-fPIC", *arguments)

    def program(self, name: str, *arguments: str | Path) -> Path:
        loader = []
        if self.glibc:
            libraries = _sysroot(self.glibc) / "lib64"
            # DT_RPATH, unlike DT_RUNPATH, also serves the libraries that the program loads.
            loader = [
                f"-Wl,--dynamic-linker={libraries}/ld-linux-x86-64.so.2",
                f"-Wl,--disable-new-dtags,-rpath,{libraries}",
            ]
        return self.build(name, *arguments, *loader)

    def client(self, *arguments: str | Path) -> Path:
        """client.c, linked with any further sources and flags."""
        client = self.build("client.o", "-c", "-fPIC", "-Wall", "-Wextra", SUPPORT / "client.c")
        return self.program("client", client, *arguments, "-rdynamic", "-ldl", "-lpthread")

    def ipc_exit(self) -> Path:
        """What a process must preload if it exports an IPC handle and a test checks how it exits."""
        return self.library("ipc_exit.so", "-Wall", "-Werror", SUPPORT / "ipc_exit.c")

    def simulator(self) -> Path:
        """The simulated driver, for a glibc older than the one that the installed copy was built on."""
        sources = sorted((CHECKOUT / "csrc" / "sim").glob("*.c"))
        flags = (
            "-std=gnu11",
            "-D_GNU_SOURCE",
            "-fvisibility=hidden",
            f"-I{CHECKOUT / 'csrc'}",
        )
        return self.library("simulator.so", *flags, *sources, "-ldl", "-lpthread", "-lrt")
