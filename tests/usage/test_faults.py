"""A read that fails is reported. It is never taken for a GPU, slice or process that is not there."""

import builtins
import errno
import gc
import itertools
import json
import os
import re
import resource
import socket
import sys
import time

import psutil
import pytest

from cli.commands import assert_refused, host_of
from daemon.running import fetch, running
from support import DEADLINE_SECONDS, wait_for
from support.bench import Launcher
from support.client import GIB, MIB
from usage.scenes import give_occupancy, holder, in_container, make_slice, named
from vgpu.errors import VgpuError
from vgpu.host import open_host
from vgpu.usage.observer import Observer

CALLS = [
    (builtins, "open"),
    *((os, name) for name in ("open", "listdir", "scandir", "read", "stat", "fstat")),
]


def take_with_fault(observer, call_number, code):
    """Fails one call. Returns the snapshot, or None if that raised, and the call, if it was reached."""
    calls = []

    def failing(function):
        def call(*arguments, **options):
            calls.append((function.__name__, arguments))
            if len(calls) == call_number:
                raise OSError(code, os.strerror(code))
            return function(*arguments, **options)

        return call

    with pytest.MonkeyPatch.context() as patch:
        for module, name in CALLS:
            patch.setattr(module, name, failing(getattr(module, name)))
        try:
            snapshot = observer.take()
        except (VgpuError, OSError):
            snapshot = None
    return snapshot, calls[call_number - 1 : call_number]


def facts(snapshot):
    """Without sensors and processes' names, for which "not known" is a true answer."""
    gpus = [gpu._replace(busy_percent=0, temperature_celsius=0, power_watts=0) for gpu in snapshot.gpus]
    slices = [found._replace(processes=[each.pid for each in found.processes]) for found in snapshot.slices]
    return gpus, slices, [(each.pid, each.gpus, each.unenforced_in) for each in snapshot.outside_processes]


def bare_slice_and_outsider(bench):
    client, _ = holder(bench.hami(HIP_DEVICE_MEMORY_LIMIT="1g", HOSTNAME="pod-1"))
    give_occupancy(bench, client, 8)
    holder(bench, 32 * MIB)
    bench.machine.hold_for_graphics(0, GIB)


def slice_with_an_unenforced_container(bench):
    holder(make_slice(bench, "web"))
    holder(bench, 32 * MIB, launcher=in_container(bench, "web"))


@pytest.mark.parametrize("code", [errno.EMFILE, errno.EIO], ids=errno.errorcode.get)
@pytest.mark.parametrize("make_scene", [bare_slice_and_outsider, slice_with_an_unenforced_container])
def test_a_fault_at_any_read_is_reported_or_harmless_and_the_next_snapshot_is_right(bench, make_scene, code):
    make_scene(bench)
    host = host_of(bench)
    truth = facts(Observer(host).take())
    assert [len(part) for part in truth] == [1, 1, 1]
    gc.collect()
    descriptor_count = psutil.Process().num_fds()
    for call_number in itertools.count(1):
        observer = Observer(host)
        snapshot, failed_call = take_with_fault(observer, call_number, code)
        if not failed_call:
            break
        if snapshot is not None and snapshot.errors:
            # A tenant's file system can give EIO, so that costs only its own slice its figures.
            assert (code, len(snapshot.slices), len(snapshot.errors)) == (errno.EIO, 1, 1), failed_call
        elif snapshot is not None:
            assert facts(snapshot) == truth, failed_call
        assert facts(observer.take()) == truth, failed_call
        assert psutil.Process().num_fds() <= descriptor_count, failed_call
    assert call_number > 30


@pytest.mark.parametrize("code", [errno.EIO, errno.ESTALE], ids=errno.errorcode.get)
def test_a_containers_broken_file_system_costs_only_its_own_slice(bench, monkeypatch, code):
    def fail(_):
        raise OSError(code, os.strerror(code))

    holder(make_slice(bench, "web"))
    holder(bench.hami(HIP_DEVICE_MEMORY_LIMIT="1g"))
    monkeypatch.setattr("vgpu_shim.read_environment_grant", fail)
    snapshot = Observer(host_of(bench)).take()
    assert [problem[1:] for problem in snapshot.errors] == [
        ("damaged", f"cannot read the ledger: {os.strerror(code)}")
    ]
    assert named(snapshot, "web").gpus[0].used_bytes == 64 * MIB


def test_a_sensor_that_does_not_answer_is_only_left_out(bench):
    sysroot = host_of(bench).usage_root()
    observer = Observer(open_host(None, {"VGPU_SYSROOT": str(sysroot), "VGPU_STATE_DIR": str(bench.state)}))
    sensor = sysroot / f"sys/class/drm/renderD{bench.gpus[0].render_minor}/device/gpu_busy_percent"
    sensor.unlink()
    sensor.symlink_to("/proc/self/mem")  # reading address 0 gives EIO
    (gpu,) = observer.take().gpus
    assert (gpu.busy_percent, gpu.temperature_celsius) == (None, 40)


def test_ps_that_is_short_of_descriptors_prints_everything_or_one_line(bench):
    bare_slice_and_outsider(bench)
    script = (
        "import resource, sys; from vgpu.cli import main, ps; from vgpu.host import open_host;"
        "open_host().usage_root(); resource.setrlimit(resource.RLIMIT_NOFILE, (int(sys.argv[1]),) * 2);"
        "sys.exit(main.main(['ps']))"
    )
    whole = bench.vgpu("ps").stdout
    for limit in itertools.count(4):
        done = Launcher(bench, bench.command_environment).run(sys.executable, "-c", script, str(limit))
        if done.returncode == 0:
            break
        assert_refused(done, "Too many open files", status=1)
    first, last = (re.sub(r" +\d+s\b", " AGE", text).split() for text in (whole, done.stdout))
    assert (limit > 4, last, done.stderr) == (True, first, "")


def test_vgpud_that_is_short_of_descriptors_says_so_and_recovers(bench):
    bare_slice_and_outsider(bench)
    with running(bench) as vgpud:
        process = psutil.Process(vgpud.process.pid)
        whole, usual = vgpud.json("/api/v1/slices"), process.rlimit(resource.RLIMIT_NOFILE)
        wait_for(lambda: len(process.net_connections()) == 1, "vgpud to close the connection")

        def ask_slowly(path):
            """A client that took the last descriptor must not be dropped while nobody else waits."""
            with socket.create_connection(("127.0.0.1", vgpud.port), DEADLINE_SECONDS) as connection:
                time.sleep(0.05)
                connection.sendall(f"GET {path} HTTP/1.1\r\n\r\n".encode())
                head, _, body = connection.makefile("rb").read().partition(b"\r\n\r\n")
            return int(head.split()[1]), body

        idle_count = process.num_fds()
        for spare in itertools.count(1):
            process.rlimit(resource.RLIMIT_NOFILE, (idle_count + spare, usual[1]))
            status, body = ask_slowly("/api/v1/slices")
            if status == 200:
                break
            assert (status, b"Too many open files" in body) == (503, True)
            assert ask_slowly("/healthz")[0] == 503
        assert (spare > 1, json.loads(body)[0]["gpus"]) == (True, whole[0]["gpus"])
        assert (fetch(vgpud.port, "/healthz")[0], "Too many open files" in vgpud.log) == (200, True)
