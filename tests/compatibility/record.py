"""Adds LATEST_RELEASE to released/, from an install of it. Run it as root, and only for a new release:

PYTHONPATH=tests .venv/bin/python -m compatibility.record
"""

from __future__ import annotations

import contextlib
import json
import re
import tempfile
from pathlib import Path

import psutil

from cli.commands import ALICE, become, public_client
from compatibility import stored
from compatibility.install import LATEST_RELEASE, RELEASED, Install, build_wheel, pip_install, released_source
from compatibility.interface import TOPICS, helm_facts, python_facts, variable_facts
from kubernetes_plugin import hami_model
from support import new_public_folder, wait_for
from support.bench import Bench
from support.client import GIB, MIB
from support.toolchain import Toolchain
from vgpu.simulator.runtime import find_runtime


@contextlib.contextmanager
def new_bench(spec, toolchain):
    folder = new_public_folder()
    with contextlib.closing(Bench(spec, find_runtime(), toolchain, folder)) as bench:
        yield bench


def write_facts(topic, facts):
    """Those of earlier releases stay."""
    path = RELEASED / f"{topic}.txt"
    earlier = path.read_text().splitlines() if path.exists() else []
    path.write_text("".join(f"{fact}\n" for fact in sorted({*earlier, *facts})))


def use(install, *options):
    """A client that holds 256 MiB, and was refused once."""
    client = install.run_client(*options, program=public_client(install.bench))
    route = install.bench.open_driver(client)
    client.allocate(256 * MIB, route)
    assert client.try_allocate(64 * GIB, route)
    return client


def fill_host(install, folder):
    """A finished slice, two standing ones of which one has a CDI spec, and a running one."""
    labels = ("--label=team=vision", "--label=note=a b,é")
    use(install, "--name=finished", "--memory=2G", "--cores=50", *labels).finish()
    install.output("vgpu", "create", "web", "--memory=512M", "--cores=25", "--priority=low", *labels)
    install.output("vgpu", "resize", "web", "--memory=1G")
    use(install, "--slice=web").finish()
    install.output("vgpu", "create", "boxed", "--memory=1G", "--cores=25", f"--cdi-dir={folder}/cdi")
    running = use(install, "--name=train", "--memory=1G", "--cores=25", *labels)
    environment = psutil.Process(running.pid).environ()
    seen = {
        "variables": {
            name: environment[name]
            for name in ("LD_AUDIT", "HIP_DEVICE_MEMORY_LIMIT", "HSA_CU_MASK", "ROCR_VISIBLE_DEVICES")
        },
        "slices": {name: {**found, "processes": []} for name, found in install.slices().items()},
        "history": install.history(),
        "csv": install.output("vgpu", "ps", "--history", "--csv"),
    }
    (folder / "seen.json").write_text(json.dumps(seen, indent=1))


def fill_node(install, folder, scheduler):
    """One running pod."""
    resource = "amd.com/gpu" if scheduler == "hami" else "amd.com/gpu-quarter"
    container = hami_model.container(memory_mib=1024, cores=25)
    if scheduler == "stock":
        container["resources"]["limits"] = {resource: "1"}
    metadata = {"name": "serve", "namespace": "team", "uid": "7d1c1c5e-0000-4000-8000-000000000001"}
    pod = {"metadata": metadata, "spec": {"containers": [container]}, "status": {"phase": "Pending"}}
    with stored.device_plugin(install, folder, scheduler, [pod]) as (api, kubelet):
        if scheduler == "hami":
            wait_for(lambda: hami_model.REGISTER in api.node["metadata"]["annotations"])
            api.annotate(pod, hami_model.assign(pod, api.node))
            api.annotate(api.node, {hami_model.LOCK: hami_model.lock_for(pod)})
        ids = kubelet.healthy(resource)
        answer = kubelet.allocate(resource, ids[:1], pod, "app")
        with api.changing():
            pod["status"] = {"phase": "Running", "startTime": "2026-01-01T00:00:00Z"}
        wait_for(lambda: all("pod" in found["labels"] for found in install.slices().values()))
    seen = {
        "pod": pod,
        "devices": {resource: ids},
        "variables": dict(answer.variables),
        "mounts": {mount.container_path: mount.host_path for mount in answer.mounts},
        "slices": install.slices(),
    }
    (folder / "seen.json").write_text(json.dumps(seen, indent=1))


def record(source, scripts, toolchain):
    write_facts("helm", helm_facts(source / "deploy/helm/vgpu"))
    for topic, (spec, facts) in {**TOPICS, "python": ("mi300x", python_facts)}.items():
        with new_bench(spec, toolchain) as bench:
            write_facts(topic, facts(Install(bench, scripts)))
    (packages,) = scripts.parent.glob("lib/python*/site-packages")
    manual = "".join(page.read_text() for page in source.glob("docs/**/*.md"))
    write_facts(
        "variables",
        variable_facts(packages / "vgpu", packages / "vgpu_shim") & set(re.findall(r"\w+", manual)),
    )
    for name in ("root", "user", "hami", "stock"):
        with stored.machine_folder() as folder, new_bench("mi300x", toolchain) as bench:
            install = Install(
                bench, scripts, become(ALICE) * (name == "user"), VGPU_STATE_DIR=folder / "state"
            )
            if name in ("root", "user"):
                fill_host(install, folder)
            else:
                fill_node(install, folder, name)
            stored.save(LATEST_RELEASE, name, folder, scripts / "python", packages)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        source = released_source(Path(scratch), LATEST_RELEASE)
        scripts = pip_install(Path(scratch, "venv"), build_wheel(source))
        record(source, scripts, Toolchain(Path(scratch, "built")))
