"""What an install offers, as lines of text. A later version may only add lines."""

from __future__ import annotations

import contextlib
import csv
import http.client
import json
import re
import shlex
import subprocess
from pathlib import Path

import yaml
from prometheus_client.parser import text_string_to_metric_families

from compatibility.install import RELEASED, Install
from support import DEADLINE_SECONDS, need_prefix, unshare
from support.client import GIB, MIB

SIMULATED = ("--simulate", "mi300x")
ROUTES = (
    "/",
    "/healthz",
    "/metrics",
    "/none",
    *(f"/api/v1/{name}" for name in ("snapshot", "gpus", "slices", "timeline")),
)
_VARIABLE = r"(?:VGPU|HIP|LIBHIP|HSA|ROCR|ROCM|CUDA|GPU|AMD|SLURM)_[A-Z_]+"
MANIFEST = """
kind: Pod
metadata: {name: serve}
spec:
  containers:
    - {name: app, resources: {limits: {amd.com/gpu: 1, amd.com/gpumem: %d, amd.com/gpucores: 25}}}
"""
# Run in this order, on one MI300X.
COMMAND_LINES = """
vgpu
vgpu --version
vgpu no-such-command
vgpu ps --no-such-flag
vgpu shim-path
vgpu completion bash
vgpu completion zsh
vgpu completion fish
vgpu plan fits.yaml --policy spread --align none
vgpu plan too-large.yaml
vgpu plan missing.yaml
vgpu create web --memory 25% --cu-mask 0:0-75 --gpu 0 --priority low --label team=vision
vgpu create web --memory 1G
vgpu create large --memory 190G
vgpu create odd --memory nonsense
vgpu resize web --memory 60%
vgpu resize web --memory 1T
vgpu resize web
vgpu resize missing --memory 1G
vgpu container-args web --engine podman
vgpu container-args missing
vgpu-run --slice web --report -- true
vgpu-run --slice missing -- true
vgpu-run --memory 50% -- true
vgpu-run --memory 50% --wait 0.1 -- true
vgpu remove web
vgpu remove web
vgpu-run --version
vgpu-run
vgpu-run --no-such-flag -- true
vgpu-run --memory nonsense -- true
vgpu-run --gpus 1 --cus 64 --policy pack --align stripe --on-escape kill --allow-unenforced --wait -- true
vgpu-run --limit amd.com/gpumem=1024 --name job sh -c 'exit 7'
vgpu-run -- sh -c 'kill -TERM $$'
vgpu-run -- ./fits.yaml
vgpu-run -- ./missing
vgpud --version
vgpud --no-such-flag
vgpud --listen nonsense
"""


def python_facts(install: Install):
    return install.output("python", "-I", Path(__file__).with_name("python_names.py")).splitlines()


def variable_facts(*packages: Path) -> set[str]:
    """The variables that the packages' code and libraries spell out. Other tests show what each one does."""
    files = (path for package in packages for path in package.rglob("*") if path.suffix in (".py", ".so"))
    text = "\0".join(path.read_text(errors="replace") for path in files)
    return set(re.findall(rf"""(?<![A-Z_ ])({_VARIABLE})[\0"'=]""", text))


def flag_facts(install: Install):
    listing = install.output("vgpu", "--help").partition("commands:\n")[2].partition("\n\n")[0]
    subcommands = [("vgpu", name) for name in re.findall(r"^  ([a-z-]+)", listing, re.MULTILINE)]
    for command in [("vgpu",), ("vgpu-run",), ("vgpud",), *subcommands]:
        name, text = " ".join(command), install.output(*command, "--help").partition("\nexamples:")[0]
        for flag, value in re.findall(r"^  (?:-\w, )?(--[\w-]+)(?: (\S+))?", text, re.MULTILINE):
            if not value or value.startswith("["):
                yield f"{name} {flag}"
            for choice in value.strip("{}").split(",") if value.startswith("{") else ["VALUE"] * bool(value):
                yield f"{name} {flag} {choice}"
        for action in re.findall(r"^  (\w+)", text.partition("actions:\n")[2].partition("\n\n")[0], re.M):
            yield f"{name} {action}"


def exit_facts(install: Install):
    (install.bench.folder / "fits.yaml").write_text(MANIFEST % 1024)
    (install.bench.folder / "too-large.yaml").write_text(MANIFEST % 999999)
    for line in COMMAND_LINES.strip().splitlines():
        yield f"{line}: exits with {install.attempt(*shlex.split(line)).returncode}"
    done = install.attempt(
        "vgpu-run", "--dry-run", "--report-cus=card", VGPU_ADMIN_FILE=RELEASED / "admin.toml"
    )
    yield f"with admin.toml, vgpu-run --dry-run --report-cus=card: exits with {done.returncode}"
    yield from (f"with admin.toml, a slice has {name}" for name in re.findall(r"(?m)^(\w+)=", done.stdout))


def shape(value, path):
    """Each key of a JSON value, with its type."""
    if isinstance(value, dict):
        for key, item in value.items():
            yield from shape(item, f"{path}.{key}")
    elif isinstance(value, list):
        yield f"{path} is a list"
        for item in value:
            yield from shape(item, f"{path}[]")
    else:
        names = {bool: "a boolean", int: "a number", float: "a number", str: "text", type(None): "null"}
        yield f"{path} is {names[type(value)]}"


def command_output_facts(install: Install):
    def described(*command, title=None):
        value = json.loads(install.attempt(*command).stdout)
        yield from shape(value, f"{title or ' '.join(command[:2])}: ")
        return value

    (install.bench.folder / "pods.yaml").write_text("---".join([MANIFEST % 1024, MANIFEST % 999999]))
    yield from described("vgpu", "plan", "pods.yaml", "--json")
    yield from described("vgpu", "create", "web", "--gpus=2", "--memory=1G", "--cus=16", "--json")
    yield from described("vgpu", "container-args", "web", "--json")
    yield from described(
        "vgpu", "container-args", "web", "--compose", "--json", title="vgpu container-args --compose"
    )
    yield from described("vgpu", "devices", "--json")
    yield from described("vgpu-run", "--dry-run", "--json", "--memory=1G", "--cus=16")
    yield from described("vgpu-run", "--slice=web", "--dry-run", "--json")
    yield from described("vgpu", "sim", "models", "--json", title="vgpu sim models")
    changes = install.json("vgpu", "sim", "env", *SIMULATED, LD_PRELOAD=None)
    changes.pop("LD_LIBRARY_PATH", None)  # a system-wide ROCm needs none
    yield from shape(changes, "vgpu sim env: ")
    client = install.run_client(*SIMULATED, "--memory=1G", "--cores=25")
    client.check("hipMemset", client.allocate(MIB), 0, MIB)
    client.check("hipDeviceSynchronize")
    yield from described("vgpu", "sim", "books", "--json", *SIMULATED, title="vgpu sim books")
    probe = (install.scripts / "vgpu", "probe", "--json")
    yield from described("vgpu-run", *SIMULATED, "--memory=1G", "--cores=25", *probe, title="vgpu probe")
    for result in (yield from described("vgpu", "doctor", "--json", *SIMULATED)):
        yield f"vgpu doctor: checks {result['check']}"


def usage_facts(install: Install):
    """On a machine that has every optional figure, but for those of a damaged slice, which come last."""
    bench = install.bench
    install.output("vgpu-run", "--name=done", "--memory=1G", "--label=team=vision", "true")
    yield from shape(install.json("vgpu", "ps", "--history"), "vgpu ps --history: ")
    columns = next(csv.reader(install.output("vgpu", "ps", "--history", "--csv").splitlines()))
    yield from (f"vgpu ps --history --csv: column {at} is {name}" for at, name in enumerate(columns, 1))

    isolated = unshare("--mount", "--pid", "--fork", "--kill-child")
    install.output("vgpu", "create", "web", "--memory=2G", "--cores=25", "--label=team=vision")
    inner = ("--slice=web", "--", install.scripts / "vgpu-run", "--name=inner", "--memory=1G", "--")
    inside = install.client(launcher=install.words("vgpu-run", *inner, *isolated))
    route = bench.open_driver(inside)
    inside.allocate(64 * MIB, route)
    assert inside.try_allocate(4 * GIB, route)

    mounts = " ".join(install.json("vgpu", "container-args", "web"))
    source = re.search(r"source=(\S+),target=/\.vgpu/slice,", mounts)[1]
    unenforced = bench.client(launcher=[*isolated, "sh", "-c", 'mount --bind "$0" "$0" && exec "$1"', source])
    unenforced.allocate(64 * MIB, bench.open_driver(unenforced))
    bench.machine.refresh_sysfs()
    for client in (inside, unenforced):
        folder = bench.sysroot / f"sys/class/kfd/kfd/proc/{client.pid}/stats_{bench.gpus[0].gpu_id}"
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "cu_occupancy").write_text("8\n")

    yield from shape(install.json("vgpu", "ps"), "vgpu ps: ")
    with install.vgpud() as port:
        for route in ROUTES:
            yield from _route_facts(port, route)
    install.output("vgpu", "create", "damaged", "--memory=1G")
    next(bench.state.glob("damaged@*/grant")).write_bytes(b"damaged")
    yield from shape(install.json("vgpu", "ps")["errors"], "vgpu ps: .errors")


def fetch(port, route):
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, DEADLINE_SECONDS)) as connection:
        connection.request("GET", route)
        response = connection.getresponse()
        return response.status, response.headers.get_content_type(), response.read().decode()


def _route_facts(port, route):
    status, content_type, body = fetch(port, route)
    yield f"GET {route}: answers {status} with {content_type}"
    if content_type == "application/json":
        yield from shape(json.loads(body), f"GET {route}: ")
    for family in text_string_to_metric_families(body) if route == "/metrics" else ():
        for sample in family.samples:
            # Another label would make a new series, and break the joins in users' queries.
            yield f"{family.type} {sample.name}{{{','.join(sorted(sample.labels))}}}"


def helm_facts(chart: Path):
    """Values, where they take effect, and what `helm upgrade` cannot change."""
    yield from shape(yaml.safe_load((chart / "values.yaml").read_text()), "values: ")
    values = RELEASED / "helm-values.yaml"
    marks = re.findall(r"mark-[\w-]+|\b7\d{3}\b", values.read_text())
    for scheduler in ("stock", "hami"):
        helm = [need_prefix("kubernetes") / "bin/helm", "template", "vgpu", chart, f"--values={values}"]
        done = subprocess.run([*helm, f"--set=scheduler={scheduler}"], capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        for made in filter(None, yaml.safe_load_all(done.stdout)):
            name = f"{scheduler}: {made['kind']} {made['metadata']['name']}"
            selector = made.get("spec", {}).get("selector")
            yield f"{name} selects {json.dumps(selector, sort_keys=True)}" if selector else name
            yield from (f"{name} has {mark}" for mark in marks if re.search(rf"\b{mark}\b", json.dumps(made)))


# By the file in released/: the machine, and what to ask of an install on it.
TOPICS = {
    "flags": ("mi300x", flag_facts),
    "exit-statuses": ("mi300x", exit_facts),
    "command-output": ("mi300x:2", command_output_facts),
    "usage": ("mi300x", usage_facts),
}
