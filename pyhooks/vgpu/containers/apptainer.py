"""Runs a command of Apptainer or Singularity in a slice.

Their containers are our descendants and have the host's devices, so only mounts and variables are added.
"""

from __future__ import annotations

import os
import shutil
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import vgpu_shim
from vgpu.containers import install, layout
from vgpu.containers.apptainer_image import Image, examine_image
from vgpu.containers.client import csv_field, mount_option
from vgpu.containers.edits import Mount, container_edits
from vgpu.containers.standing import remember_containers
from vgpu.preflight.launchers import APPTAINERS, innermost
from vgpu.slices.choice import CHOOSING_VARIABLES, Choice, in_force, select_gpus, spelled
from vgpu.slices.environment import without_grant_variables
from vgpu.slices.host import Host
from vgpu.slices.lease import Lease
from vgpu.slices.slurm import with_gpus_renumbered
from vgpu.supervisor.child import Outcome
from vgpu.supervisor.supervise import release, supervise

_VERBS = ("exec", "run", "shell", "test")
_SIMULATOR_PATHS = ("LD_PRELOAD", "LD_LIBRARY_PATH", "VGPU_SIM_MACHINE")
# The options that take a value, in Apptainer and in SingularityCE. Most are switches.
GLOBAL_VALUE_OPTIONS = frozenset({"-c", "--config"})
VALUE_OPTIONS = frozenset(
    {"-B", "-H", "-o", "-s", "-S", "-W", "--add-caps", "--app", "--apply-cgroups", "--authfile", "--bind"}
    | {"--blkio-weight", "--blkio-weight-device", "--cdi-dirs", "--containlibs", "--cpu-shares", "--cpus"}
    | {"--cpuset-cpus", "--cpuset-mems", "--cwd", "--data", "--device", "--dns", "--docker-host"}
    | {"--docker-password", "--docker-username", "--drop-caps", "--env", "--env-file", "--fusemount"}
    | {"--home", "--hostname", "--memory", "--memory-reservation", "--memory-swap", "--mount"}
    | {"--netns-path", "--network", "--network-args", "--no-env", "--no-mount", "--overlay", "--pem-path"}
    | {"--pids-limit", "--pwd", "--runscript-timeout", "--scratch", "--security", "--shell", "--tmpdir"}
    | {"--workdir", "--arch", "--arch-variant", "--platform"}
)


class ApptainerCommand(NamedTuple):
    start: list[str]
    """Launchers such as env, the program, and its global options."""
    verb: str
    options: list[list[str]]
    """Each with its value."""
    image: str
    arguments: list[str]

    def words(self, added: Sequence[str]) -> list[str]:
        """`added` goes last, so that it overrides the user's --env."""
        given = [word for option in self.options for word in option]
        return [*self.start, self.verb, *given, *added, self.image, *self.arguments]


def parse_apptainer_command(argv: Sequence[str]) -> ApptainerCommand | None:
    """None unless this starts a new container in the foreground."""
    inner = list(innermost(argv))
    launchers = list(argv[: len(argv) - len(inner)])
    if [*launchers, *inner] != list(argv):
        return None  # env -S has split a word
    if inner[0].endswith(".sif") and (path := shutil.which(inner[0])):
        # As the image's #! line does.
        program = "apptainer" if shutil.which("apptainer") else "singularity"
        return ApptainerCommand([*launchers, program, "--quiet"], "run", [], path, inner[1:])
    if os.path.basename(inner[0]) not in APPTAINERS:
        return None
    global_options, rest = _split_options(inner[1:], GLOBAL_VALUE_OPTIONS)
    if not rest or rest[0] not in _VERBS:
        return None
    options, operands = _split_options(rest[1:], VALUE_OPTIONS)
    if not operands or operands[0].startswith("instance://"):
        return None
    start = [*launchers, inner[0], *(word for option in global_options for word in option)]
    return ApptainerCommand(start, rest[0], options, operands[0], operands[1:])


def examine(host: Host, command: ApptainerCommand) -> Image:
    """Starts the container once with a shell, and notes in `host` which GPUs its variables choose."""
    libraries = Mount(str(install.install_libraries(install.default_parent(host))), layout.LIBRARIES)
    options = [option for option in command.options if not _is_only_for_the_command(option)]

    def trial(arguments: list[str]) -> list[str]:
        shell = command._replace(verb="exec", options=options, arguments=arguments)
        return shell.words([mount_option(libraries)])

    image = examine_image(trial, command.image, command.verb, command.arguments, host.environ)
    given = {name: image.environment[name] for name in CHOOSING_VARIABLES if name in image.environment}
    if given and given != host.choice().variables:
        chosen = in_force(given)
        source = f"the container's {spelled(chosen)}"
        host.choose(Choice(select_gpus(host.gpus(), chosen), source, given, chosen))
    return image


def launch(
    lease: Lease,
    command: ApptainerCommand,
    path: str,
    image: Image,
    environ: Mapping[str, str],
    *,
    kill_escapes: bool,
    report: Callable[[str], None],
) -> tuple[Outcome, list[vgpu_shim.GpuUsage] | None]:
    try:
        words = command.words(_slice_arguments(lease, image) if image.takes_mounts else [])
    except BaseException:
        release(lease, report, processes_may_remain=False)
        raise
    environment = without_grant_variables(with_gpus_renumbered(environ))
    if not image.takes_mounts:
        environment = lease.environment(environment, with_shim=False)
    return supervise(
        lease, path, words, environment, kill_escapes=kill_escapes, report=report, is_container=True
    )


def _slice_arguments(lease: Lease, image: Image) -> list[str]:
    """Variables go by --env, which --cleanenv and --containall do not remove."""
    host = lease.host
    libraries = install.install_libraries(install.default_parent(host), image.preloads)
    remember_containers(host, lease)
    edits = container_edits(host, lease.id, lease.record, libraries)
    wanted = lease.environment(image.environment)
    wanted["LD_AUDIT"] = wanted["LD_AUDIT"].replace(str(lease.link), edits.variables["LD_AUDIT"])
    variables = {
        name: value
        for name, value in {**edits.variables, **wanted}.items()
        if name in edits.variables or value != image.environment.get(name)
    }
    if host.machine is not None:
        variables |= {name: edits.variables[name] for name in _SIMULATOR_PATHS if name in edits.variables}
        variables.pop("VGPU_SIM_HIDDEN", None)
    return [*map(mount_option, edits.mounts), *(_env_option(*pair) for pair in variables.items())]


def _env_option(name: str, value: str) -> str:
    """Apptainer expands $ in a value as a shell does, and reads the option as CSV."""
    pair = f"{name}={value}".replace("\\", "\\\\").replace("$", "\\$").replace("`", "\\`")
    return f"--env={csv_field(pair)}"


def _is_only_for_the_command(option: Sequence[str]) -> bool:
    """`exec` lacks these options, and a pipe, as from `--env-file <(...)`, can be read only once."""
    name, _, value = "=".join(option).partition("=")
    is_shell = name.startswith("-s") or name in ("--shell", "--runscript-timeout")
    return is_shell or (name == "--env-file" and not all(map(os.path.isfile, value.split(","))))


def _split_options(words: Sequence[str], with_value: frozenset[str]) -> tuple[list[list[str]], list[str]]:
    options, rest = [], list(words)
    while rest and rest[0].startswith("-"):
        word = rest.pop(0)
        if word == "--":
            break
        # In a group such as -eB, what follows the first option that takes a value is that value.
        names = [word] if word.startswith("--") else [f"-{letter}" for letter in word[1:]]
        takes_next = [name in with_value for name in names] == [*[False] * (len(names) - 1), True]
        options.append([word, rest.pop(0)] if takes_next and rest else [word])
    return options, rest
