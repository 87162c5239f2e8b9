"""`vgpu container-args --compose`, read by the real Docker Compose."""

import json
import subprocess

import pytest
import yaml

from cli.commands import assert_refused
from containers.engine import WORK
from support import DEADLINE_SECONDS, need_prefix
from support.checks import assert_limited
from vgpu.containers.client import engine_arguments
from vgpu.containers.compose import as_yaml, compose_file
from vgpu.containers.edits import Device, Edits, Mount

OWN_FILE = f"""
services:
  app:
    image: {WORK}
    environment: [MODEL=llama]
    volumes: [/usr/share:/data:ro]
  other:
    image: {WORK}
"""


def resolve(folder, *options, **files):
    """The services as Compose would start them. It needs no engine for that."""
    for name, text in files.items():
        (folder / f"{name.replace('_', '.')}.yaml").write_text(text)
    done = subprocess.run(
        [
            need_prefix("compose") / "bin/docker-compose",
            "--project-name=test",
            *options,
            "config",
            "--format=json",
        ],
        cwd=folder,
        env={"HOME": str(folder)},
        capture_output=True,
        text=True,
        timeout=DEADLINE_SECONDS,
    )
    assert (done.returncode, done.stderr) == (0, "")
    # Its output is a Compose file again, so a literal $ is still doubled.
    return json.loads(done.stdout.replace("$$", "$"))["services"]


def run_options(service):
    """What Compose asks of the engine for such a service, as options of `docker run`."""
    words = [f"--env={name}={value}" for name, value in service["environment"].items()]
    for volume in service["volumes"]:
        fields = [f"{key}={volume[key]}" for key in ("type", "source", "target")]
        quoted = ['"{}"'.format(field.replace('"', '""')) if "," in field else field for field in fields]
        words.append(f"--mount={','.join(quoted)}{',readonly' * volume.get('read_only', False)}")
    words += [f"--group-add={group}" for group in service.get("group_add", ())]
    return words + ["--device={source}:{target}:{permissions}".format(**one) for one in service["devices"]]


@pytest.mark.slow
def test_compose_reads_what_docker_run_would_get_whatever_the_text(tmp_path):
    awkward = "/a $HOME ${b} $$ #c: d, \"é' [x]\\"
    variables = {"ROCR_VISIBLE_DEVICES": "GPU-1", "LD_PRELOAD": awkward, "A": "no", "B": "010", "C": "0:1"}
    mounts = [Mount(awkward, awkward), Mount("/ledger", "/.vgpu/slice/ledger", read_only=False)]
    edits = Edits(variables, mounts, [Device("/dev/kfd", "/dev/kfd")], [44, 109])
    own = """services: {app: {image: busybox, devices: [/dev/kfd], group_add: ["44"],
                              extends: {file: vgpu.yaml, service: "007"}}}"""
    (service,) = resolve(tmp_path, compose=own, vgpu=as_yaml(compose_file(edits, ["007"], False))).values()
    service["devices"][0]["permissions"] = "rw"  # the user's entry has taken the place of ours
    assert sorted(run_options(service)) == sorted(engine_arguments(edits))
    assert not any(volume["bind"].get("create_host_path") for volume in service["volumes"])


@pytest.mark.slow
@pytest.mark.xdist_group("podman")
def test_a_container_of_the_resolved_service_is_limited(station, tmp_path):
    station.run("vgpu", "create", "web", "--memory", "1G", "--cores", "25", check=True)
    override = station.run("vgpu", "container-args", "web", "--compose", "--service", "app", check=True)
    services = resolve(tmp_path, compose=OWN_FILE, compose_override=override.stdout)
    assert "volumes" not in services["other"]
    assert services["app"]["environment"]["MODEL"] == "llama"
    assert_limited(station.bench, station.client("docker", "run", "--rm", *run_options(services["app"])))


def test_several_services_share_the_slice_and_mistakes_are_refused(bench):
    assert bench.vgpu("create", "web", "--memory", "1G").returncode == 0
    options = ("container-args", "web", "--compose", "--service", "a", "--service", "no")
    services = yaml.safe_load(bench.vgpu(*options).stdout)["services"]
    assert (list(services), services["a"]) == (["a", "no"], services["no"])
    assert json.loads(bench.vgpu(*options, "--json").stdout)["services"] == services
    assert_refused(bench.vgpu(*options, "--service", "a,b"), "'a,b'", "one --service for each", status=1)
    assert_refused(bench.vgpu("container-args", "web", "--service", "a"), "--compose", status=2)
