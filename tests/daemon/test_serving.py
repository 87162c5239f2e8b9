"""vgpud's paths, its manners, and clients that are slow or many."""

import contextlib
import ctypes
import json
import os
import re
import socket
import subprocess
import sys
import threading

import psutil
import pytest

from cli.commands import ALICE, assert_refused, become, host_of
from daemon.running import VGPUD, fetch, running, samples
from support import CHECKOUT, wait_for
from support.client import GIB, MIB
from usage.scenes import NASTY, give_occupancy, holder, make_slice, nasty_scene, snapshot_of
from vgpu.base.users import user_name
from vgpu.daemon import server
from vgpu.daemon.timeline import Timeline
from vgpu.errors import VgpuError
from vgpu.views import metrics

pytestmark = pytest.mark.driver_only

ALLOCATE = 0xC0284B16
IN_OPEN, IN_CHANGES = 0x20, 0x2 | 0x4 | 0x100 | 0x200


@contextlib.contextmanager
def watching(paths, events):
    """Fails if inotify reports any of `events`."""
    libc = ctypes.CDLL(None)
    with open(libc.inotify_init1(os.O_NONBLOCK), "rb", buffering=0) as notices:
        assert min(libc.inotify_add_watch(notices.fileno(), bytes(path), events) for path in paths) > 0
        yield
        assert notices.read(4096) is None


def test_every_view_has_the_drivers_figures_and_no_device_is_opened_or_slice_changed(bench):
    client, _ = holder(make_slice(bench, "web", {"team": "vision"}, cores=25))
    give_occupancy(bench, client, bench.gpus[0].cus // 4)
    devices = [bench.sysroot / "dev/kfd", *bench.sysroot.glob("dev/dri/render*")]
    state = list(host_of(bench).registry.folder.rglob("*"))
    with (
        watching(devices, IN_OPEN),
        watching(state, IN_CHANGES),
        running(bench, "--node-name", "n1") as vgpud,
    ):
        exposition, gpu = vgpud.text("/metrics?x=1"), bench.gpus[0].id
        workload = {"namespace": user_name(os.geteuid()), "pod": "web", "container": "web"}
        hami = {**workload, "vdevice_index": "0", "device_uuid": gpu, "zone": "vGPU"}
        own = {**workload, "slice": "web", "gpu": gpu}
        assert samples(exposition, "vgpu_slice_memory_used_bytes") == [(own, bench.used_bytes())]
        assert samples(exposition, "hami_vgpu_memory_used_bytes") == [(hami, bench.used_bytes())]
        assert samples(exposition, "hami_vgpu_memory_limit_bytes") == [(hami, GIB)]
        assert samples(exposition, "hami_container_device_utilization_ratio") == [(hami, 25)]
        assert samples(exposition, "hami_host_gpu_memory_used_bytes")[0][0]["node"] == "n1"

        snapshot = vgpud.json("/api/v1/snapshot")
        assert snapshot["slices"] == vgpud.json("/api/v1/slices") == snapshot_of(bench).to_json()["slices"]
        assert vgpud.json("/api/v1/gpus/")[0]["used_bytes"] == 64 * MIB
        assert vgpud.json("/api/v1/timeline")["gpus"][gpu][-1]["used_bytes"] == 64 * MIB
        assert ("64 MiB used" in vgpud.text("/"), vgpud.text("/healthz")) == (True, "ok\n")
        client.kill()
        assert vgpud.values("vgpu_slice_memory_used_bytes") == [0]
        assert vgpud.values("vgpu_slice_occupied_cus") == []

        assert fetch(vgpud.port, "/metrics", "HEAD") == (200, b"")
        assert fetch(vgpud.port, "/metrics", "POST")[0] == 405
        assert fetch(vgpud.port, "/../record.json")[0] == 404
        for request, status in ((b"\x16\x03\xff\n\n", b"400"), (b"GET /" + b"x" * 40_000, b"431")):
            with socket.create_connection(("127.0.0.1", vgpud.port)) as connection:
                connection.sendall(request)
                assert connection.recv(100).split()[1] == status


def test_every_view_shows_the_runtimes_memory_that_lies_in_the_host(bench):
    client, route = holder(make_slice(bench, "full", memory="64M"), 32 * MIB)
    # Without an allocator around them, requests with an address count as the runtime's own.
    request = (1 << 32, 8 * MIB, 0, 0, route.extra & 0xFFFFFFFF, 0xF0000001)
    for _ in range(80):
        client.ioctl(route.extra >> 32, ALLOCATE, "4Q2I", *request)
    host_bytes = sum(block.size_bytes for block in bench.machine.allocations() if block.kind == "gtt")
    assert 64 * MIB < host_bytes < GIB
    shown = f"{host_bytes // MIB} MiB"

    (found,) = json.loads(bench.vgpu("ps", "--json").stdout)["slices"]
    for figures in (found["gpus"][0], found["processes"][0]["gpus"][0]):
        assert (figures["spilled_bytes"], figures["used_bytes"]) == (host_bytes, bench.used_bytes())
    headings, row = bench.vgpu("ps").stdout.split("\n\n")[1].splitlines()
    assert row[: headings.index("SPILLED") + len("SPILLED")].endswith(f" {shown}")
    with running(bench) as vgpud:
        assert vgpud.values("vgpu_slice_memory_spilled_bytes") == [host_bytes]
        table = re.search(r'id="slices">.*?</table>', vgpud.text("/"))[0]
        headings, cells = (re.findall(f"<{name}>(.*?)</{name}>", table) for name in ("th", "td"))
        assert cells[headings.index("Spilled")] == shown
        client.kill()
        (figures,) = vgpud.json("/api/v1/slices")[0]["gpus"]
        assert (figures["spilled_bytes"], figures["peak_spilled_bytes"]) == (0, host_bytes)


def test_labels_stay_text_and_hamis_scheduler_keeps_its_series(bench):
    nasty_scene(bench)
    exposition = metrics.render(
        snapshot_of(bench), metrics.Settings("n", has_hami_scheduler=True), True
    ).decode()
    text = NASTY.replace("\udcff", "\\udcff")
    ((labels, _),) = samples(exposition, "hami_vgpu_memory_used_bytes")
    assert (labels["pod"], labels["container"]) == (text, text.replace("/", "|"))
    assert samples(exposition, "vgpu_slice_label_info")[0][0]["key"] == text
    assert "hami_gpu_" not in exposition


def test_slow_and_numerous_clients_do_not_starve_a_scrape(bench):
    for number in range(20):
        make_slice(bench, f"s{number}", {f"k{key}": "v" * 500 for key in range(32)})
    stop = threading.Event()
    with running(bench) as vgpud, contextlib.ExitStack() as stack:

        def hammer():
            while not stop.is_set():
                with contextlib.suppress(Exception):
                    fetch(vgpud.port, "/")

        def stall(request):
            connection = stack.enter_context(socket.socket())
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, 256)
            connection.connect(("127.0.0.1", vgpud.port))
            connection.sendall(request)
            return connection

        hammers = [threading.Thread(target=hammer) for _ in range(8)]
        for thread in hammers:
            thread.start()
            stack.callback(thread.join)
        stack.callback(stop.set)
        for request in (b"GET /metrics HTTP/1.1\r\n\r\n", b"", b"GET /metr"):
            for _ in range(server.MOST_CLIENTS + 20):
                stall(request)
            assert len(vgpud.values("vgpu_slice_info")) == 20
            process = psutil.Process(vgpud.process.pid)
            assert (process.num_fds() < server.MOST_CLIENTS + 30, process.num_threads()) == (True, 3)


def test_a_registry_that_cannot_be_read_is_reported_until_it_can(bench):
    registry = host_of(bench).registry.folder
    registry.touch()
    with running(bench, launcher=become(ALICE) if os.geteuid() == 0 else ()) as vgpud:
        assert [fetch(vgpud.port, path)[0] for path in ("/metrics", "/healthz")] == [503, 503]
        with socket.create_connection(("127.0.0.1", vgpud.port)) as browser:
            browser.sendall(b"GET / HTTP/1.1\r\n\r\n")
            assert b"\r\nRefresh: 5\r\n" in browser.recv(4096)
        registry.unlink()
        assert vgpud.values("vgpu_gpu_info") == [1]
        wait_for(lambda: fetch(vgpud.port, "/healthz")[0] == 200)
        assert vgpud.log.count("cannot read the machine") == 1


@pytest.mark.parametrize("address", ["", "localhost", "127.0.0.1:65536", "127.0.0.1:x", "a..b:1"])
def test_a_wrong_address_is_refused(address):
    with pytest.raises(VgpuError, match="cannot listen on"):
        server.listen(address)


def test_a_port_in_use_is_one_line(bench):
    with server.listen("localhost:0") as taken:
        done = bench.run(*VGPUD, "--listen", f"127.0.0.1:{taken.getsockname()[1]}")
    assert_refused(done, "already in use", "--listen", status=1)


def test_the_timeline_keeps_an_hour_however_often_it_is_fed(bench):
    snapshot, timeline = snapshot_of(bench), Timeline()
    for second in range(0, 3 * 3600, 2):
        timeline.add(snapshot._replace(taken_at=second))
    (points,) = timeline.points.values()
    assert (len(points), points[-1].at - points[0].at) == (361, 3600)
    timeline.add(snapshot._replace(taken_at=5))
    assert [point.at for point in points] == [5]


@pytest.mark.slow
def test_the_benchmark_runs():
    command = [sys.executable, CHECKOUT / "benchmarks/scrape.py", "--slices", "3", "--idle-seconds", "0.1"]
    assert json.loads(subprocess.check_output(command))["resident_mb"] < 60
