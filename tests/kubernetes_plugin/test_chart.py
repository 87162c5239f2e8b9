"""What the Helm chart makes of its values. tests/cluster installs it."""

from __future__ import annotations

import json
import re
import shutil
import subprocess

import pytest
import yaml

from compatibility.install import released_source
from support import CHECKOUT, need_prefix

CHART = CHECKOUT / "deploy/helm/vgpu"
DIGEST = "sha256:" + "0f" * 32


def helm(*words, chart=CHART, values=None):
    command = [need_prefix("kubernetes") / "bin/helm", *words, chart, "--values=-"]
    return subprocess.run(command, input=json.dumps(values or {}), capture_output=True, text=True)


def render(chart=CHART, **values):
    done = helm("template", "vgpu", chart=chart, values=values)
    assert done.returncode == 0, done.stderr
    return {
        (made["kind"], made["metadata"]["name"]): made for made in yaml.safe_load_all(done.stdout) if made
    }


def of_kind(made, wanted):
    return {name: document["spec"] for (kind, name), document in made.items() if kind == wanted}


def test_by_default_it_makes_three_daemon_sets_and_nothing_optional():
    assert helm("lint", "--strict").returncode == 0
    made = render()
    assert sorted(of_kind(made, "DaemonSet")) == ["vgpu-agent", "vgpu-device-plugin", "vgpu-vgpud"]
    assert not of_kind(made, "ServiceMonitor") | of_kind(made, "NetworkPolicy")
    for name, spec in of_kind(made, "DaemonSet").items():
        pod = spec["template"]["spec"]
        assert {"startupProbe", "readinessProbe", "livenessProbe"} <= pod["containers"][0].keys()
        assert pod.get("automountServiceAccountToken", True) == (name == "vgpu-device-plugin")


def test_the_values_that_operators_expect_reach_every_daemon_set():
    made = render(
        fullnameOverride="gpus",
        nameOverride="slicer",
        commonLabels={"team": "ml"},
        image={"repository": "registry.example/vgpu", "digest": DIGEST},
        podLabels={"tier": 1, "app.kubernetes.io/component": "mine"},
        podAnnotations={"scrape": True, "note": "a: b\n#c"},
        updateStrategy={"type": "OnDelete"},
        agent={"podAnnotations": {"scrape": False}, "livenessProbe": {"enabled": False}, "grace": "1m"},
        plugin={"readinessProbe": {"periodSeconds": 7}},
    )
    assert all(
        name.startswith("gpus") and one["metadata"]["labels"]["team"] == "ml"
        for (_, name), one in made.items()
    )
    containers = {}
    for name, spec in of_kind(made, "DaemonSet").items():
        metadata, (containers[name],) = spec["template"]["metadata"], spec["template"]["spec"]["containers"]
        assert spec["selector"]["matchLabels"].items() <= metadata["labels"].items()
        assert (metadata["labels"]["tier"], metadata["labels"]["app.kubernetes.io/name"]) == ("1", "slicer")
        assert metadata["annotations"]["scrape"] == ("false" if name == "gpus-agent" else "true")
        assert metadata["annotations"]["note"] == "a: b\n#c"
        assert spec["updateStrategy"] == {"type": "OnDelete"}
        assert containers[name]["image"] == f"registry.example/vgpu@{DIGEST}"
    assert "livenessProbe" not in containers["gpus-agent"]
    assert containers["gpus-agent"]["command"][-1] == "--grace=1m"
    probe = containers["gpus-device-plugin"]["readinessProbe"]
    assert (probe["periodSeconds"], "exec" in probe) == (7, True)


def test_numbers_and_booleans_become_the_text_that_was_typed():
    made = render(
        image={"tag": 20261230}, podLabels={"cost": 12345678}, nodeSelector={"gpu": True}, enabled=True
    )
    pod = of_kind(made, "DaemonSet")["vgpu-agent"]["template"]
    assert pod["spec"]["containers"][0]["image"] == "localhost/vgpu:20261230"
    assert (pod["metadata"]["labels"]["cost"], pod["spec"]["nodeSelector"]["gpu"]) == ("12345678", "true")


def test_the_network_policies_open_only_the_metrics_and_the_api_server():
    scraper, server = (
        [{"podSelector": {"matchLabels": {"app": "scraper"}}}],
        [{"ipBlock": {"cidr": "10.0.0.1/32"}}],
    )
    made = render(networkPolicy={"enabled": True, "metricsFrom": scraper, "apiServer": server})
    policies, opened = of_kind(made, "NetworkPolicy"), {}
    for name, spec in of_kind(made, "DaemonSet").items():
        assert policies[name]["podSelector"] == spec["selector"]
        assert policies[name]["policyTypes"] == ["Ingress", "Egress"]
        for rule in (*policies[name].get("ingress", ()), *policies[name].get("egress", ())):
            opened[name] = [port["port"] for port in rule["ports"]], rule.get("from"), rule.get("to")
    assert opened == {
        "vgpu-vgpud": ([9394], scraper, None),
        "vgpu-device-plugin": ([443, 6443], None, server),
    }
    closed = render(networkPolicy={"enabled": True, "metricsFrom": []})
    assert "ingress" not in of_kind(closed, "NetworkPolicy")["vgpu-vgpud"]


def test_the_service_monitor_keeps_the_pods_labels():
    made = render(serviceMonitor={"enabled": True, "labels": {"release": "prom"}})
    monitor, service = made["ServiceMonitor", "vgpu-vgpud"], made["Service", "vgpu-vgpud"]
    assert monitor["metadata"]["labels"]["release"] == "prom"
    assert monitor["spec"]["selector"]["matchLabels"].items() <= service["metadata"]["labels"].items()
    (endpoint,) = monitor["spec"]["endpoints"]
    assert (endpoint["port"], endpoint["honorLabels"]) == (service["spec"]["ports"][0]["name"], True)


@pytest.mark.parametrize("scheduler", ["stock", "hami"])
def test_it_needs_no_value_that_the_released_chart_lacked(tmp_path, scheduler):
    """As with `helm upgrade --reuse-values`."""
    chart = shutil.copytree(CHART, tmp_path / "vgpu")
    shutil.copy(released_source(tmp_path) / "deploy/helm/vgpu/values.yaml", chart)
    assert render(chart, scheduler=scheduler).keys() == render(scheduler=scheduler).keys()


def test_the_default_image_is_that_of_this_version():
    """An earlier image does not know the options that the chart passes."""
    (version,) = re.findall(r'^version = "(.*)"', (CHECKOUT / "pyproject.toml").read_text(), re.MULTILINE)
    assert yaml.safe_load((CHART / "Chart.yaml").read_text())["appVersion"] == version
    for page in (CHART / "README.md", CHECKOUT / "docs/kubernetes.md", CHECKOUT / "deploy/Containerfile"):
        assert set(re.findall(r"vgpu:([0-9.]+)", page.read_text())) == {version}


def test_a_layout_may_spell_a_resource_with_or_without_its_prefix():
    resources = {"amd.com/small": {"cus": 8}, "example.com/tiny": {"cus": 8}}
    layouts = [{"slices": {"small": 1, "amd.com/gpu-half": 1, "example.com/tiny": 1}}]
    made = render(stock={"resources": resources, "layouts": layouts})
    assert yaml.safe_load(made["ConfigMap", "vgpu"]["data"]["layouts.yaml"])["layouts"] == layouts


@pytest.mark.parametrize(
    ("setting", "words"),
    [
        ("scheduler=volcano", "schema"),
        ("sheduler=hami", "schema"),
        ("hami.slicesPerGpu=0", "schema"),
        ("agent.nodeSelector.gpu=amd", "'nodeSelector' not allowed"),
        ("elastic.maxCores=200", "schema"),
        ("image.digest=latest", "schema"),
        ("stock.layouts[0].slices.gpu-quater=4", 'names "gpu-quater", which is not in stock.resources'),
        ("updateStrategy.rollingUpdate.maxSurge=1", "maxSurge must be 0"),
    ],
)
def test_it_refuses_a_mistaken_value(setting, words):
    assert words in helm("template", f"--set={setting}").stderr


def test_a_stray_key_that_a_released_chart_took_gets_only_a_warning():
    done = helm("install", "vgpu", "--dry-run=client", values={"vgpud": {"enable": False}})
    assert done.returncode == 0, done.stderr
    assert re.findall(r"Warning: (\S+) does nothing", done.stdout) == ["vgpud.enable"]


def test_its_readme_names_every_value():
    readme = (CHART / "README.md").read_text()
    named = {name.partition(".")[0] for name in re.findall(r"`([\w.]+)`", readme)}
    assert yaml.safe_load((CHART / "values.yaml").read_text()).keys() <= named
