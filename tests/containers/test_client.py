"""Reading an engine's command line."""

import shlex

import pytest

from vgpu.containers.client import engine_arguments, parse_client_command, remote_setting
from vgpu.containers.edits import Device, Edits, Mount
from vgpu.errors import VgpuError


def parse(line):
    return parse_client_command(shlex.split(line))


@pytest.mark.parametrize(
    ("line", "engine", "operands"),
    [
        ("podman run image", "podman", "image"),
        ("/usr/bin/docker container run --rm -it image sh -c 'a b'", "/usr/bin/docker", "image sh -c 'a b'"),
        ("docker -D --config run run --name run run run", "docker -D --config=run", "run run"),
        ("sudo -E -u root A=1 podman run -dv/a:/b image -d", "sudo -E -u root A=1 podman", "image -d"),
        ("env -u B A=1 docker run --rm=false --net host -e=A=1 image", "env -u B A=1 docker", "image"),
        ("podman --runtime crun run --root /r -- image", "podman --runtime=crun --root=/r", "image"),
        ("docker run --storage-opt size=9G --entrypoint '' image", "docker", "image"),
    ],
)
def test_the_engine_and_the_image_are_found(line, engine, operands):
    command = parse(line)
    assert (command.engine, command.operands) == (shlex.split(engine), shlex.split(operands))
    assert parse_client_command(command.words("run", [])) == command


@pytest.mark.parametrize(
    "line", ["npm run test", "podman exec run x", "docker compose run x", "sudo", "podman"]
)
def test_other_commands_are_not_taken_for_one(line):
    assert parse(line) is None


def test_a_missing_image_is_an_error():
    with pytest.raises(VgpuError, match="names no image"):
        parse("podman run --rm --name x")


@pytest.mark.parametrize(
    ("line", "environ", "setting"),
    [
        ("docker run x", {"DOCKER_HOST": "ssh://far"}, "DOCKER_HOST=ssh://far"),
        ("docker -H tcp://far run x", {}, "-H=tcp://far"),
        ("sudo DOCKER_HOST=tcp://far docker run x", {}, "DOCKER_HOST=tcp://far"),
        ("podman run --connection far x", {}, "--connection=far"),
        ("podman run x", {"CONTAINER_HOST": "ssh://far"}, "CONTAINER_HOST=ssh://far"),
        ("docker -H unix:///run/d.sock run x", {"DOCKER_HOST": "ssh://far"}, None),
        ("podman run -c 512 x", {"DOCKER_HOST": "ssh://far"}, None),
    ],
)
def test_another_machine_is_recognised(line, environ, setting):
    assert remote_setting(parse(line), environ) == setting


def test_arguments_quote_commas_and_carry_groups():
    edits = Edits({"A": "0:1;1:2"}, [Mount("/a,b", "/c")], [Device("/dev/kfd", "/dev/kfd")], [44, 109])
    assert engine_arguments(edits) == [
        "--env=A=0:1;1:2",
        '--mount=type=bind,"source=/a,b",target=/c,readonly',
        "--device=/dev/kfd:/dev/kfd:rw",
        "--group-add=44",
        "--group-add=109",
    ]
    assert engine_arguments(edits, is_rootless_podman=True)[3:] == ["--group-add=keep-groups"]
