"""Verdicts that several test files need."""

from __future__ import annotations

import subprocess
from dataclasses import replace

import pytest

import vgpu_shim
from support.bench import Bench, application_bytes
from support.client import GIB, HIP, MIB, OUT_OF_MEMORY, Client, Out, Route
from support.toolchain import OTHER_GLIBCS, SUPPORT

LIMIT_BYTES = GIB
BINDING = SUPPORT / "binding.c"
EVERY_GLIBC = [
    pytest.param(None, id="host"),
    *(pytest.param(glibc, marks=pytest.mark.slow) for glibc in OTHER_GLIBCS),
]


def outcome(done: subprocess.CompletedProcess[str]) -> tuple[int, str, str]:
    return done.returncode, done.stdout, done.stderr


def assert_limited(
    bench: Bench, client: Client, route: Route = HIP, info: str | int = "hipMemGetInfo"
) -> None:
    """The client sees a card of LIMIT_BYTES, and the driver gives it that much, less the runtime's reserve.

    The driver boundary alone would stop it too, but at another figure: so this shows that both are in place.
    """
    assert client.check(info, Out(), Out()).values[1] == LIMIT_BYTES, client.stderr
    assert client.fill(route, 256 * MIB, most_blocks=64).error == OUT_OF_MEMORY, client.stderr
    assert application_bytes(LIMIT_BYTES) - 4 * MIB <= bench.used_bytes() <= application_bytes(LIMIT_BYTES)


class Site:
    """A slice, and the tools to build programs for one glibc and start them in it."""

    def __init__(self, bench, glibc):
        self.bench = bench
        self.glibc = glibc
        self.toolchain = replace(bench.toolchain, glibc=glibc)
        self.slice = bench.make_slice(LIMIT_BYTES)
        self.hip = bench.runtime.hip_library
        self.simulator = self.toolchain.simulator() if glibc else vgpu_shim.simulator_path()
        # The linker need not look into HIP's own dependencies.
        self.link_hip = (self.hip, "-Wl,--allow-shlib-undefined,--warn-unresolved-symbols")

    def client(self, *link_arguments, **variables):
        if self.glibc:
            variables.setdefault("LD_PRELOAD", self.simulator)
        return self.slice.client(program=self.toolchain.client(*link_arguments), **variables)

    def library(self, *flags):
        return self.toolchain.library("libbinding.so", BINDING, *flags, *self.link_hip)

    def assert_limited(self, client, allocate, info):
        assert allocate
        assert info
        assert_limited(self.bench, client, Route(allocate, "hipFree"), info)

    def assert_library_limited(self, client, handle, names=("bound_malloc", "bound_info")):
        self.assert_limited(client, *(client.call("dlsym", handle, name).result for name in names))
