"""Add, list and remove Jupyter kernels that run in a slice.

Each notebook that starts such a kernel books a slice of its own, until the kernel is shut down.
"""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from vgpu.base import files
from vgpu.base.text import did_you_mean
from vgpu.cli import run as vgpu_run
from vgpu.cli import slice_options
from vgpu.cli.frame import UsageError, add_json_argument, add_simulate_argument, plain, print_json, say
from vgpu.errors import NoRoomError, VgpuError
from vgpu.host import open_host
from vgpu.registry.record import check_name
from vgpu.request.durations import parse_duration
from vgpu.slices import book, standing

EXAMPLES = """
  vgpu jupyter install --memory 8G
  vgpu jupyter install --memory 32G --cores 50 --name large --display-name "Half a GPU"
  sudo vgpu jupyter install --memory 8G --prefix /usr/local --python /opt/conda/bin/python
  vgpu jupyter list
  vgpu jupyter remove large
"""

_SPEC_FILE = "kernel.json"
_SYSTEM_PREFIXES = ("/usr/local", "/usr")
# At a restart, the old kernel may still be giving its memory back.
_WAIT_SECONDS = "5"
_LONGEST_NAME = 63
_ASK_PYTHON = """
import json, sys
sys.path = [folder for folder in sys.path if folder]
from ipykernel.kernelspec import get_kernel_dict
spec = get_kernel_dict()
if sys.version_info >= (3, 11):
    spec["argv"].insert(1, "-Xfrozen_modules=off")  # or the debugger misses breakpoints
print("\\n" + json.dumps([sys.prefix, spec]))
"""


class _Python(NamedTuple):
    prefix: str
    spec: dict[str, Any]
    """Of its ordinary kernel."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action", metavar="ACTION", required=True)

    def add_action(name: str, summary: str) -> argparse.ArgumentParser:
        action = actions.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.")
        _add_place_arguments(action)
        # Or its default would replace a --simulate that stands before the action.
        action.argument_default = argparse.SUPPRESS
        add_simulate_argument(action)
        action.argument_default = None
        return action

    install = add_action("install", "add a kernel, or replace one that vgpu added")
    slice_options.add_slice_arguments(install)
    install.set_defaults(name=None)  # the slice's, which each notebook needs for itself
    add = install.add_argument
    add("--name", dest="kernel", metavar="NAME", help="the kernel's name (default: made of its options)")
    add("--display-name", metavar="TEXT", help="what Jupyter's menus show")
    add("--slice", metavar="NAME", help="let all its notebooks share this standing slice")
    add("--wait", metavar="DURATION", default=_WAIT_SECONDS, help="queue for room (default: %(default)s s)")
    add_json_argument(add_action("list", "show the kernels that vgpu added"))
    add_action("remove", "remove a kernel that vgpu added").add_argument("kernel", metavar="NAME")


def _add_place_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_mutually_exclusive_group().add_argument
    add("--user", action="store_true", help="among your own kernels (the default for install)")
    add("--sys-prefix", action="store_true", help="in the environment of the kernel's Python")
    add("--prefix", metavar="DIR", help="in DIR/share/jupyter; /usr/local is for all users")
    parser.add_argument(
        "--python", metavar="PATH", help="the kernel's Python (default: python3 on PATH, or else vgpu's own)"
    )


def run(arguments: argparse.Namespace) -> int:
    {"install": _install, "list": _list, "remove": _remove}[arguments.action](arguments)
    return 0


def _install(arguments: argparse.Namespace) -> None:
    options = _run_options(arguments)
    try:
        parse_duration(arguments.wait, "--wait")
    except VgpuError as error:
        raise UsageError(error.problem, error.hint) from error
    name = _kernel_name(arguments.kernel, options)
    label = ["--label", f"kernel={name}"] if arguments.slice is None else []
    launcher = [_find_vgpu_run(), "--jupyter-kernel", *options, *label, f"--wait={arguments.wait}", "--"]
    vgpu_run.make_parser().parse_args(launcher[1:])  # a mistake must show now, and not in a notebook
    python = _find_python(arguments.python)
    folder = _kernel_folders(arguments, python)[0] / name
    if os.path.lexists(folder / _SPEC_FILE) and _read_own_spec(folder) is None:
        raise VgpuError(f"{folder} is a kernel that vgpu did not add", "choose another --name")
    spec = python.spec | {
        "argv": [*launcher, *python.spec["argv"]],
        "display_name": arguments.display_name or f"Python (vgpu {shlex.join(options) or 'whole GPU'})",
        "metadata": {**python.spec.get("metadata", {}), "vgpu": {"options": options}},
    }
    try:
        _make_folder(folder)
        with files.closing(files.open_folder(folder)) as descriptor:
            files.replace_file(_SPEC_FILE, descriptor, json.dumps(spec, indent=1).encode(), uid=os.geteuid())
    except OSError as error:
        raise VgpuError(
            f"cannot write {folder}: {error.strerror}", "use --user, or another --prefix"
        ) from error
    print(plain(f'{name}: added "{spec["display_name"]}" for {python.spec["argv"][0]}, in {folder}'))
    _warn_if_no_slice(arguments)


def _warn_if_no_slice(arguments: argparse.Namespace) -> None:
    """Only a warning, since the kernel may be meant for another machine or user."""
    host = open_host(arguments.simulate)
    if host.gpus():
        try:
            if arguments.slice is None:
                request = slice_options.request_from(arguments)
                book.preview(host, request, slice_options.description_from(arguments))
            else:
                standing.preview_join(host, arguments.slice)
        except VgpuError as error:
            if not (isinstance(error, NoRoomError) and error.waiting_helps):
                say("vgpu", f"warning: this kernel cannot get a slice here: {error}")


def _list(arguments: argparse.Namespace) -> None:
    kernels = [
        {
            "name": folder.name,
            "display_name": spec.get("display_name"),
            "options": spec["metadata"]["vgpu"]["options"],
            "folder": str(folder),
        }
        for folder, spec in _own_kernels(arguments)
    ]
    if arguments.json:
        return print_json(kernels)
    rows = [("NAME", "OPTIONS", "FOLDER")]
    rows += [(plain(one["name"]), plain(shlex.join(one["options"])), plain(one["folder"])) for one in kernels]
    widths = [max(len(row[column]) for row in rows) for column in (0, 1)]
    for name, options, folder in rows:
        print(f"{name:{widths[0]}}  {options:{widths[1]}}  {folder}")


def _remove(arguments: argparse.Namespace) -> None:
    folders = [folder for folder, _ in _own_kernels(arguments)]
    named = [folder for folder in folders if folder.name == arguments.kernel.lower()]
    if not named:
        hint = did_you_mean(arguments.kernel, (folder.name for folder in folders)) or "see vgpu jupyter list"
        raise VgpuError(f"vgpu has added no kernel named {arguments.kernel[:80]!r}", hint)
    if len(named) > 1:
        raise VgpuError(f"there is one in {named[0]} and one in {named[1]}", "choose with --user or --prefix")
    try:
        shutil.rmtree(named[0])
    except OSError as error:
        raise VgpuError(f"cannot remove {named[0]}: {error.strerror or error}", "ask its owner") from error
    print(plain(f"{named[0].name}: removed {named[0]}"))


def _run_options(arguments: argparse.Namespace) -> list[str]:
    """The slice's options, checked, as words for vgpu-run."""
    flags = slice_options.given_slice_flags(arguments)
    slice_options.request_from(arguments)
    slice_options.description_from(arguments)
    if arguments.slice is not None and flags:
        raise UsageError(f"--slice joins a slice as it is, so it takes no {flags[0]}", "see vgpu resize")
    words = [] if arguments.slice is None else ["--slice", check_name(arguments.slice)]
    for flag in flags:
        given = getattr(arguments, flag.removeprefix("--").replace("-", "_"))
        for value in given if isinstance(given, list) else [given]:
            words += [flag] if value is True else [f"{flag}={value}"] if value[:1] == "-" else [flag, value]
    if arguments.simulate and (machine := open_host(arguments.simulate).machine):
        words += ["--simulate", machine.spec]
    return words


def _kernel_name(given: str | None, options: Sequence[str]) -> str:
    """Jupyter ignores case."""
    if given is None:
        return "-".join(re.findall(r"[a-z0-9.]+", " ".join(["vgpu", *options]).lower()))[:_LONGEST_NAME]
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9._-]*", given) or len(given) > _LONGEST_NAME:
        raise UsageError(
            f"{given[:80]!r} cannot name a kernel",
            f"use up to {_LONGEST_NAME} letters, digits, '-', '_' and '.'; --display-name takes any text",
        )
    return given.lower()


def _find_vgpu_run() -> str:
    """By its full path, since Jupyter may have another PATH."""
    folders = [os.path.dirname(sys.argv[0]), sysconfig.get_path("scripts"), *os.get_exec_path()]
    if path := shutil.which("vgpu-run", path=os.pathsep.join(filter(None, folders))):
        return os.path.abspath(path)
    raise VgpuError("cannot find vgpu-run", "put its folder on PATH")


def _find_python(given: str | None) -> _Python:
    candidates = ["python3", sys.executable] if given is None else [given]
    if not (paths := list(filter(None, map(shutil.which, candidates)))):
        raise VgpuError(f"there is no program {candidates[0][:200]!r}", "give --python the path of a Python")
    for path in paths:
        done = subprocess.run([path, "-c", _ASK_PYTHON], stdin=subprocess.DEVNULL, capture_output=True)
        with contextlib.suppress(IndexError, TypeError, ValueError):
            return _Python(*json.loads(done.stdout.splitlines()[-1]))
    raise VgpuError(
        f"{paths[0]} cannot import ipykernel",
        f"run {paths[0]} -m pip install ipykernel, or name another with --python",
    )


def _kernel_folders(arguments: argparse.Namespace, python: _Python | None = None) -> list[Path]:
    """The chosen one. With no choice, all that Jupyter looks in by default, and the user's own first."""
    own = _users_folder(os.environ)
    if arguments.user:
        return [own]
    if arguments.prefix is not None:
        return [_prefix_folder(arguments.prefix)]
    if arguments.sys_prefix or arguments.python is not None:
        environment = _prefix_folder((python or _find_python(arguments.python)).prefix)
        return [environment] if arguments.sys_prefix else [own, environment]
    # Without starting a Python, which may no longer have ipykernel.
    active = os.path.dirname(os.path.dirname(shutil.which("python3") or sys.executable))
    return [own, *map(_prefix_folder, (active, sys.prefix, *_SYSTEM_PREFIXES))]


def _users_folder(environ: Mapping[str, str]) -> Path:
    usual = files.xdg_folder(environ, "XDG_DATA_HOME", ".local/share").with_name("jupyter")
    return Path(environ.get("JUPYTER_DATA_DIR") or usual, "kernels").absolute()


def _prefix_folder(prefix: str) -> Path:
    return Path(prefix, "share/jupyter/kernels").absolute()


def _make_folder(folder: Path) -> None:
    """Whatever the umask, so that all users see a kernel that root adds."""
    if not folder.is_dir():
        _make_folder(folder.parent)
        os.close(files.make_folder(folder, 0o755))


def _own_kernels(arguments: argparse.Namespace) -> Iterator[tuple[Path, dict[str, Any]]]:
    for parent in dict.fromkeys(Path(os.path.realpath(folder)) for folder in _kernel_folders(arguments)):
        for folder in sorted(parent.glob("*")):
            if (spec := _read_own_spec(folder)) is not None:
                yield folder, spec


def _read_own_spec(folder: Path) -> dict[str, Any] | None:
    with contextlib.suppress(OSError, KeyError, TypeError, ValueError):
        spec: dict[str, Any] = json.loads((folder / _SPEC_FILE).read_bytes())
        if all(isinstance(word, str) for word in spec["metadata"]["vgpu"]["options"]):
            return spec
    return None
