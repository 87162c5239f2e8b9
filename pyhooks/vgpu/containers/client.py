"""Reads a `podman run` or `docker run` command line, and writes the options that apply a slice."""

from __future__ import annotations

import os
from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from vgpu.errors import VgpuError

if TYPE_CHECKING:
    from vgpu.containers.edits import Edits, Mount

ENGINES = ("docker", "podman", "podman-remote")

# The options that take no value. An unknown option is assumed to take one, as nearly all new ones do.
GLOBAL_SWITCHES = frozenset(
    {"-D", "-r", "-v", "--debug", "--help", "--noout", "--remote", "--syslog", "--tls", "--tlsverify"}
    | {"--trace", "--transient-store", "--version"}
)
RUN_SWITCHES = (GLOBAL_SWITCHES - {"-v"}) | (
    {"-d", "-i", "-P", "-q", "-t", "--detach", "--disable-content-trust", "--env-host", "--http-proxy"}
    | {"--init", "--interactive", "--no-healthcheck", "--no-hostname", "--no-hosts", "--oom-kill-disable"}
    | {"--passwd", "--privileged", "--publish-all", "--quiet", "--read-only", "--read-only-tmpfs"}
    | {"--replace", "--rm", "--rmi", "--rootfs", "--sig-proxy", "--tls-verify", "--tty", "--unsetenv-all"}
    | {"--use-api-socket"}
)
_WRAPPER_SWITCHES = {
    "sudo": {f"-{letter}" for letter in "ABbEHikNnPSs"}
    | {"--askpass", "--background", "--bell", "--login", "--no-update", "--non-interactive", "--set-home"}
    | {"--preserve-env", "--preserve-groups", "--reset-timestamp", "--shell", "--stdin"},
    "doas": {"-n"},
    "env": {"-i", "-v", "--debug", "--ignore-environment"},
}
# Podman takes its global options after `run` too. These choose its storage or its server.
_STORAGE_OPTIONS = frozenset(
    {"--root", "--runroot", "--storage-driver", "--storage-opt", "--tmpdir", "--imagestore", "--module"}
    | {"--transient-store", "--remote", "--url", "--connection"}
)


class Option(NamedTuple):
    name: str
    value: str | None = None

    @property
    def words(self) -> list[str]:
        if self.value is None:
            return [self.name]
        return [f"{self.name}={self.value}"] if self.value else [self.name, ""]


class ClientCommand(NamedTuple):
    wrappers: list[str]
    """sudo or env, with their arguments."""
    program: str
    global_options: list[Option]
    options: list[Option]
    operands: list[str]
    """The image, and the command in it."""

    @property
    def engine(self) -> list[str]:
        """The words that start another command, such as `inspect`, on the same engine."""
        return [*self.wrappers, self.program, *_words(self.global_options)]

    @property
    def is_docker(self) -> bool:
        return os.path.basename(self.program) == "docker"

    def values(self, *names: str) -> list[str]:
        return [option.value or "" for option in self.options if option.name in names]

    def words(self, verb: str, added: Sequence[str], only: Collection[str] | None = None) -> list[str]:
        """`added` goes first, so that the user's options win. With `only`, their others are dropped."""
        options = [option for option in self.options if only is None or option.name in only]
        return [*self.engine, verb, *added, *_words(options), "--", *self.operands]


def parse_client_command(argv: Sequence[str]) -> ClientCommand | None:
    """None unless this is an engine's `run`."""
    rest = list(argv)
    while rest and (switches := _WRAPPER_SWITCHES.get(os.path.basename(rest[0]))):
        rest = _split_options(rest[1:], switches)[1]
        while rest and "=" in rest[0]:
            del rest[0]
    if not rest or os.path.basename(rest[0]) not in ENGINES:
        return None
    wrappers, program = list(argv[: len(argv) - len(rest)]), rest[0]
    global_options, rest = _split_options(rest[1:], GLOBAL_SWITCHES)
    if rest[:1] == ["container"]:
        further, rest = _split_options(rest[1:], GLOBAL_SWITCHES)
        global_options += further
    if rest[:1] != ["run"]:
        return None
    options, operands = _split_options(rest[1:], RUN_SWITCHES)
    if not operands:
        raise VgpuError(f"{program} run names no image", f"write it like {program} run --rm IMAGE COMMAND")
    if os.path.basename(program) != "docker":
        global_options += [option for option in options if option.name in _STORAGE_OPTIONS]
        options = [option for option in options if option.name not in _STORAGE_OPTIONS]
    return ClientCommand(wrappers, program, global_options, options, operands)


def remote_setting(command: ClientCommand, environ: Mapping[str, str]) -> str | None:
    """The option or variable that sends the command to another machine, if any does."""
    settings = {**environ, **dict(word.split("=", 1) for word in command.wrappers if "=" in word)}
    settings.update((option.name, option.value or "") for option in command.global_options)
    if command.is_docker:
        names = ["-H", "--host", "DOCKER_HOST"]
    else:
        names = ["-c", "--connection", "--url", "CONTAINER_CONNECTION", "CONTAINER_HOST"]
    name = next((name for name in names if settings.get(name)), None)
    return None if name is None or is_local(settings[name]) else f"{name}={settings[name]}"


def is_local(address: str) -> bool:
    return address.startswith(("unix:", "/"))


def engine_arguments(edits: Edits, is_rootless_podman: bool = False) -> list[str]:
    """Options that Docker and podman both take. With --mount, unlike -v, a missing source is an error."""
    words = [f"--env={name}={value}" for name, value in edits.variables.items()]
    words += map(mount_option, edits.mounts)
    words += [f"--device={device.host_path}:{device.container_path}:rw" for device in edits.devices]
    # In a user namespace the host's group numbers mean nothing, but the caller's own groups can be kept.
    groups = ["keep-groups"] if edits.groups and is_rootless_podman else edits.groups
    return [*words, *(f"--group-add={group}" for group in groups)]


def mount_option(mount: Mount) -> str:
    fields = ["type=bind", f"source={mount.host_path}", f"target={mount.container_path}"]
    return f"--mount={','.join(map(csv_field, fields))}{',readonly' * mount.read_only}"


def csv_field(text: str) -> str:
    return '"' + text.replace('"', '""') + '"' if "," in text or '"' in text else text


def _words(options: Sequence[Option]) -> list[str]:
    return [word for option in options for word in option.words]


def _split_options(words: Sequence[str], switches: Collection[str]) -> tuple[list[Option], list[str]]:
    """The leading options, with groups such as -it split up, and the words after them."""
    options, rest = [], list(words)
    while rest and rest[0].startswith("-") and rest[0] != "-":
        word = rest.pop(0)
        if word == "--":
            break
        if word.startswith("--"):
            name, equals, value = word.partition("=")
            attached = equals + value
        else:
            name, attached = word[:2], word[2:]
        if name in switches and not attached.startswith("="):
            options.append(Option(name))
            rest[:0] = [f"-{attached}"] if attached else []
        elif attached:
            options.append(Option(name, attached.removeprefix("=")))
        else:
            options.append(Option(name, rest.pop(0) if rest else None))
    return options, rest
