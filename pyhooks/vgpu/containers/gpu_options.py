"""The options by which a container's `run` command chooses GPUs. The slice's own take their place."""

from __future__ import annotations

import csv
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from vgpu.containers.client import ClientCommand, Option
from vgpu.errors import VgpuError
from vgpu.hardware.topology import Gpu, find_gpu
from vgpu.slices.choice import CHOOSING_VARIABLES, Choice, in_force, select_gpus, spelled
from vgpu.slices.environment import VISIBLE
from vgpu.slices.host import Host

# AMD's container runtime adds the device nodes of the GPUs that this names.
_TOOLKIT_VARIABLE = "AMD_VISIBLE_DEVICES"
_VARIABLES = (*CHOOSING_VARIABLES, _TOOLKIT_VARIABLE)
_CDI_PREFIX = "amd.com/gpu="
_RENDER_PREFIX = "/dev/dri/renderD"
_MOST_ENV_FILE_BYTES = 1 << 20


def containers_choice(host: Host, command: ClientCommand) -> Choice:
    """The GPUs that the container would use without vgpu. If it names none, the caller's choice stands."""
    gpus, given = host.require_gpus(), _given_variables(command, host.environ)
    options = [option for option in command.options if _adds_gpus(option)]
    if _TOOLKIT_VARIABLE in given:
        options.append(Option(_TOOLKIT_VARIABLE, given.pop(_TOOLKIT_VARIABLE)))
    named = {option: found for option in options if (found := _named_gpus(option, gpus))}
    if sees_every_gpu(command) or any(map(_adds_every_gpu, options)):
        named = {}
    deciding = in_force(given)
    if not named and not deciding:
        texts = (_requested(option, "count") for option in options)
        counts = [int(text) for text in texts if re.fullmatch("[0-9]{1,4}", text)]
        callers = host.choice()
        return callers if callers.gpus else Choice(default_count=max([1, *counts]))
    present = [gpu for gpu in gpus if not named or any(gpu in found for found in named.values())]
    source = " with ".join(filter(None, [*(option.words[0][:80] for option in named), spelled(deciding)]))
    if not select_gpus(present, {name: value for name, value in given.items() if name == VISIBLE}):
        raise VgpuError(f"the container's {source} selects no GPU", "leave it out, or see vgpu devices")
    return Choice(select_gpus(present, deciding), f"the container's {source}", given, deciding)


def sees_every_gpu(command: ClientCommand) -> bool:
    """By options that stay, because the container needs them for more than its GPUs."""
    volumes = {value.partition(":")[0].rstrip("/") for value in command.values("-v", "--volume")}
    return bool({"", "true"} & set(command.values("--privileged")) or {"/dev", "/dev/dri"} & volumes)


def without_gpu_options(command: ClientCommand, report: Callable[[str], None]) -> ClientCommand:
    """They would add the GPUs of other slices, or count GPUs that the container lacks."""
    kept = []
    for option in command.options:
        value = option.value or ""
        if _adds_gpus(option):
            report(f"leaving out {option.name} {value}: the container gets its slice's devices")
        elif not (
            option == ("--runtime", "amd")
            or (option.name == "--device" and value.startswith("/dev/kfd"))
            or (option.name in ("-e", "--env") and value.partition("=")[0] in _VARIABLES)
        ):
            kept.append(option)
    return command._replace(options=kept)


def _adds_gpus(option: Option) -> bool:
    if option.name == "--gpus":
        return _requested(option, "driver") in ("", "amd")
    return option.name == "--device" and (option.value or "").startswith(("/dev/dri", "amd.com/"))


def _adds_every_gpu(option: Option) -> bool:
    path = (option.value or "").partition(":")[0].rstrip("/")
    return path == "/dev/dri" or _listed(option) == "all" or _requested(option, "count") == "all"


def _requested(option: Option, key: str) -> str:
    """A field of `--gpus`, which is a line of CSV such as `all`, `2` or `"device=0,2",driver=amd`."""
    if option.name != "--gpus":
        return ""
    try:
        fields = next(csv.reader([option.value or ""]), [])
    except csv.Error as error:
        raise VgpuError(
            f"cannot read --gpus {option.value!r:.80}", "write --gpus all, or leave it out"
        ) from error
    pairs = (field.split("=", 1) if "=" in field else ["count", field] for field in fields)
    return next((value for name, value in pairs if name == key), "")


def _listed(option: Option) -> str:
    """The list of GPUs in an option of AMD's container toolkit, or nothing."""
    value = option.value or ""
    if option.name == _TOOLKIT_VARIABLE or value.startswith(_CDI_PREFIX):
        return value.removeprefix(_CDI_PREFIX).strip().lower()
    return _requested(option, "device").lower()


def _named_gpus(option: Option, gpus: Sequence[Gpu]) -> list[Gpu]:
    # A name under by-path has colons of its own.
    if address := re.match(r"/dev/dri/by-path/pci-([0-9a-f:.]+)-render", option.value or ""):
        return [gpu for gpu in gpus if gpu.pci_address == address[1] and not gpu.partition]
    path = (option.value or "").partition(":")[0]
    if path.startswith(_RENDER_PREFIX):
        return [gpu for gpu in gpus if path == f"{_RENDER_PREFIX}{gpu.render_minor}"]
    if (listed := _listed(option)) in ("", "all", "none", "void"):
        return []
    named = []
    for item in listed.split(","):
        if not (found := _toolkits_gpus(item.strip(), gpus)):
            raise VgpuError(
                f"the container's {option.words[0][:80]} names no GPU by {item[:80]!r}",
                "give an index from 0, or an id from vgpu devices",
            )
        named += found
    return named


def _toolkits_gpus(item: str, gpus: Sequence[Gpu]) -> list[Gpu]:
    """By an index, a range such as 0-3, or a unique ID in hexadecimal."""
    if span := re.fullmatch(r"([0-9]{1,4})-([0-9]{1,4})", item):
        return list(gpus[int(span[1]) : int(span[2]) + 1])
    if gpu := find_gpu(gpus, item):
        return [gpu]
    digits = item.removeprefix("0x").zfill(16)
    return [gpu for gpu in gpus if gpu.unique_id and f"{gpu.unique_id:016x}" == digits]


def _given_variables(command: ClientCommand, environ: Mapping[str, str]) -> dict[str, str]:
    """-e overrides --env-file, which overrides --env-host. A name alone takes the client's value."""
    client = {**environ, **dict(word.split("=", 1) for word in command.wrappers if "=" in word)}
    entries = list(_VARIABLES) if {"", "true"} & set(command.values("--env-host")) else []
    entries += [line.lstrip() for path in command.values("--env-file") for line in _read_lines(path)]
    given = {}
    for entry in [*entries, *command.values("-e", "--env")]:
        written, equals, value = entry.partition("=")
        for name in _VARIABLES:
            if equals and written == name:
                given[name] = value
            elif name in client and (entry == name or (entry[-1:] == "*" and name.startswith(entry[:-1]))):
                given[name] = client[name]
    return given


def _read_lines(path: str) -> list[str]:
    """A pipe, as from `<(...)`, can be read only once, and so is left to the engine. So is any error."""
    try:
        if not Path(path).is_file():
            return []
        with open(path, "rb") as file:
            return file.read(_MOST_ENV_FILE_BYTES).decode("utf-8-sig", "replace").splitlines()
    except OSError:
        return []
