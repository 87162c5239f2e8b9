"""vgpud and the files of deploy/, with the real Prometheus, Chromium and systemd tools."""

import contextlib
import json
import re
import stat
import subprocess
import sys
import urllib.parse
from pathlib import Path

import psutil
import pytest

from cli.commands import ALICE, become
from daemon.running import fetch, running
from support import CHECKOUT, DEADLINE_SECONDS, need_program, need_root, unshare, wait_for
from support.client import GIB, MIB
from usage.scenes import give_occupancy, holder, in_container, make_slice, nasty_scene

pytestmark = [pytest.mark.slow, pytest.mark.driver_only]

DEPLOY = CHECKOUT / "deploy"
HAMI_DASHBOARD = CHECKOUT.parent / "shared/data/hami-vgpu-dashboard.json"
SCHEDULER_ONLY = re.compile("allocated_ratio|shared_count")
# What that dashboard needs of the series, for where it is not at hand.
JOINS = {
    '100 * hami_vgpu_memory_used_bytes{pod="web-0"} / hami_vgpu_memory_limit_bytes': 25,
    "hami_host_gpu_memory_used_bytes and on (device_uuid) hami_gpu_memory_limit_bytes": (256 + 128) * MIB,
}


def checked(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, timeout=2 * DEADLINE_SECONDS, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


def expressions(dashboard):
    panels = json.loads(dashboard.read_text())["panels"]
    return [re.sub(r"\$\w+", ".+", target["expr"]) for panel in panels for target in panel.get("targets", ())]


@contextlib.contextmanager
def prometheus(folder, port):
    """Yields a function that gives the values of a query."""
    job = {
        "job_name": "vgpu",
        "scrape_interval": "1s",
        "static_configs": [{"targets": [f"127.0.0.1:{port}"]}],
    }
    (folder / "prometheus.yml").write_text(json.dumps({"scrape_configs": [job]}))
    command = [need_program("prometheus"), "--config.file=prometheus.yml", "--storage.tsdb.path=data"]
    with subprocess.Popen([*command, "--web.listen-address=127.0.0.1:0"], cwd=folder) as server:

        def ports():
            return [
                c.laddr.port for c in psutil.Process(server.pid).net_connections() if c.status == "LISTEN"
            ]

        def query(expression):
            status, body = fetch(own_port, f"/api/v1/query?query={urllib.parse.quote(expression)}")
            assert status in (200, 503), body
            return [float(r["value"][1]) for r in json.loads(body)["data"]["result"]] if status == 200 else []

        try:
            own_port = wait_for(ports, "Prometheus to listen")[0]
            wait_for(lambda: query("sum_over_time(up[1m]) > 1"), "two scrapes")
            yield query
        finally:
            server.kill()


def test_prometheus_answers_both_dashboards_and_the_alerts_use_real_series(bench):
    nasty_scene(bench)
    labels = {"namespace": "shop", "pod": "web-0", "container": "main"}
    give_occupancy(bench, holder(make_slice(bench, "web", labels, cores=25), 256 * MIB)[0], 10)
    holder(bench, 32 * MIB, launcher=in_container(bench, "web"))
    make_slice(bench, "batch", best_effort=True, max_memory="2G", lend="memory")
    with running(bench) as vgpud, prometheus(bench.folder, vgpud.port) as query:
        checked(need_program("promtool"), "check", "metrics", input=vgpud.text("/metrics"))
        assert {expression: query(expression) for expression in JOINS} == {e: [v] for e, v in JOINS.items()}
        wanted = expressions(DEPLOY / "grafana/vgpu.json")
        wanted += re.findall(r"vgpu_\w+", (DEPLOY / "prometheus/alerts.yml").read_text())
        if HAMI_DASHBOARD.exists():
            wanted += [text for text in expressions(HAMI_DASHBOARD) if not SCHEDULER_ONLY.search(text)]
        assert [expression for expression in wanted if not query(expression)] == []


def test_the_alert_rules_pass_their_tests():
    assert (
        "SUCCESS"
        in checked(need_program("promtool"), "test", "rules", DEPLOY / "prometheus/alerts.test.yml").stdout
    )


def test_chromium_shows_the_page_with_names_as_text_and_nothing_to_load(bench):
    nasty_scene(bench)
    holder(make_slice(bench, "train", memory="48G", cus=16), 24 * GIB)
    with running(bench) as vgpud:
        document = checked(
            need_program("chromium"),
            *("--headless", "--no-sandbox", "--disable-gpu", "--disable-background-networking"),
            *("--no-proxy-server", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"),
            *(f"--user-data-dir={bench.folder}/browser", "--dump-dom", f"http://127.0.0.1:{vgpud.port}/"),
        ).stdout
    assert len(re.findall(r'title="CU \d+: train"', document)) == 16
    assert "24 GiB of 48 GiB" in document
    assert "32 MiB outside any slice" in document
    assert re.search(r'<polyline class="used" points="\d', document)
    text = re.sub(r'title="[^"]*"', "", document)
    assert ("&lt;script&gt;alert(1)" in text, "&lt;b&gt;\\x1b[2J" in text, "<script" in text) == (
        True,
        True,
        False,
    )
    assert not re.search(r"src=|url\(|@import|https?:", document)


def test_systemd_accepts_the_unit_and_finds_it_hardened(tmp_path):
    unit = tmp_path / "vgpud.service"
    text = (DEPLOY / "systemd/vgpud.service").read_text()
    unit.write_text(text.replace("/usr/local/bin/vgpud", str(Path(sys.executable).with_name("vgpud"))))
    assert "vgpud" not in checked(need_program("systemd-analyze"), "verify", unit).stderr
    checked("systemd-analyze", "security", "--offline=true", "--threshold=30", unit)


def test_the_units_capabilities_are_enough_to_see_roots_slices_and_containers(bench):
    holder(make_slice(bench, "web"))
    container = unshare("--pid", "--fork", "--kill-child", "--mount-proc")
    client, _ = holder(bench.hami(HIP_DEVICE_MEMORY_LIMIT="1g"), launcher=container)
    names = re.search(r"AmbientCapabilities=(.*)", (DEPLOY / "systemd/vgpud.service").read_text())[1]
    rights = ",".join(f"+{name.removeprefix('CAP_').lower()}" for name in names.split())
    launcher = [*become(ALICE, reads_anything=False), f"--inh-caps={rights}", f"--ambient-caps={rights}"]
    with running(bench, launcher=launcher) as vgpud:
        bare, web = vgpud.json("/api/v1/slices")
    assert (bare["processes"][0]["pid"], web["gpus"][0]["used_bytes"]) == (client.pid, 64 * MIB)


def test_tmpfiles_makes_the_shared_folders(tmp_path):
    need_root()
    checked(
        need_program("systemd-tmpfiles"),
        "--create",
        f"--root={tmp_path}",
        DEPLOY / "systemd/vgpu.tmpfiles.conf",
    )
    assert [stat.S_IMODE((tmp_path / name).stat().st_mode) for name in ("run/vgpu", "var/lib/vgpu")] == [
        0o1777
    ] * 2
