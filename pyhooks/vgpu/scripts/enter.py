"""vgpu.enter. The loader takes an audit library only as a process starts, so the script runs twice.

The first run books the slice and becomes its supervisor, which starts the same command line in the slice.
The second run comes to the same call, learns from a variable that it is in the slice, and goes on.
"""

from __future__ import annotations

import inspect
import json
import os
import sys
import warnings
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from vgpu import api
from vgpu.base.text import did_you_mean
from vgpu.errors import NoRoomError, VgpuError
from vgpu.host import open_host
from vgpu.preflight.command import check_command
from vgpu.scripts import restart
from vgpu.scripts.handover import Handover, become_supervisor, lease_of
from vgpu.slices.environment import slice_links

_VARIABLE = "VGPU_ENTERED"
_HOST_VARIABLES = ("VGPU_SIMULATE", "VGPU_STATE_DIR", "VGPU_SYSROOT", "VGPU_ADMIN_FILE")
# These often hold a PID or a time, and so differ between two runs of one call.
_NOT_COMPARED = ("name", "labels", "wait")


class _Note(NamedTuple):
    """What the first run tells the processes of its slice, in _VARIABLE."""

    slice_id: str
    supervisor_pid: int
    command_checksum: int
    call: str
    refusals: dict[str, tuple[str, str | None, bool | None]]
    """The calls that failed before, each with its problem, its hint and NoRoomError's `waiting_helps`."""
    replaced: dict[str, tuple[str, str | None]]
    """Each variable of the script's that the slice changed or removed: before, and after."""


class _EnteredSlice(api.Slice):
    def _keep_time_limits(self) -> None:
        """The supervisor does that. A process in the slice would end all the others, and spare itself."""


_refusals: dict[str, tuple[str, str | None, bool | None]] = {}
_entered: tuple[str, api.Slice] | None = None


def enter(*, slice: str | None = None, **options: Any) -> api.Slice:
    """Put this script in a slice, by starting it again there: the code above the call runs twice.

    It takes the keywords of `reserve`; or `slice`, a standing slice's name, with those of `join`.
    """
    global _entered
    _check_keywords(options)
    call = _describe_call({"slice": slice, **options})
    note = _own_note()
    if note is not None and call in note.refusals:
        # So that `try: enter(large)`, `except NoRoomError: enter(small)` takes the same way again.
        problem, hint, waiting_helps = note.refusals[call]
        raise VgpuError(problem, hint) if waiting_helps is None else NoRoomError(problem, hint, waiting_helps)
    if _entered is None and note is not None:
        if _is_second_run(note) or restart.is_reimporting():
            note = note._replace(call=call)  # a size may have been computed from what was free
        # Any other program that the script starts can carve a slice of its own out of this one.
        if call == note.call or restart.is_worker():
            _entered = note.call, _resume(note)
    if _entered is not None:
        if call != _entered[0]:
            raise VgpuError(
                f"this script has already entered slice {_entered[1].name!r}, with other arguments",
                "call vgpu.enter once, and resize what it returns",
            )
        return _entered[1]
    try:
        restart.check_restart()
        check_command(sys.executable, [sys.executable], os.environ)
        with _book(slice, options) as held:
            _run_again(held, call)
    except VgpuError as error:
        _refusals[call] = error.problem, error.hint, getattr(error, "waiting_helps", None)
        raise


def _check_keywords(options: Mapping[str, Any]) -> None:
    known = [*inspect.signature(api.reserve).parameters, "slice"]
    for name in options:
        if name not in known:
            hint = did_you_mean(name, known) or "it takes those of vgpu.reserve"
            raise TypeError(f"enter() got an unexpected keyword argument {name!r} ({hint})")


def _describe_call(options: Mapping[str, Any]) -> str:
    given = {name: value for name, value in options.items() if name not in _NOT_COMPARED}
    return repr(sorted((name, value) for name, value in given.items() if value is not None))


def _book(standing_name: str | None, options: Mapping[str, Any]) -> api.Slice:
    given = {name for name, value in options.items() if value is not None and value is not False}
    sizing = sorted(given - {"wait", "simulate"})
    if standing_name is not None and sizing:
        raise VgpuError(f"slice= joins a slice as it is, so it takes no {sizing[0]}=", "see vgpu.resize")
    # They would name a line of this file. _run_again gives them the script's.
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)
        if standing_name is None:
            return api.reserve(**options)
        return api.join(standing_name, wait=options.get("wait", False), simulate=options.get("simulate"))


def _run_again(held: api.Slice, call: str) -> NoReturn:
    lease, present, first = held._lease, dict(os.environ), restart.first_environment()
    for line in lease.warnings:
        warnings.warn(line, RuntimeWarning, stacklevel=3)
    inside = held.environment(present)
    changes = {
        name: inside.get(name) for name in {*present, *inside} if inside.get(name) != present.get(name)
    }
    changes |= {name: inside[name] for name in _HOST_VARIABLES if name in inside}
    replaced = {name: (present[name], after) for name, after in changes.items() if name in present}
    refusals = {other: refusal for other, refusal in _refusals.items() if other != call}
    note = _Note(lease.id, os.getpid(), _command_checksum(), call, refusals, replaced)
    environment = {**first, **changes, _VARIABLE: json.dumps(note)}
    handover = Handover(
        lease.id,
        present | {name: inside[name] for name in _HOST_VARIABLES if name in inside},
        # Python finds its virtual environment by the first word, and PATH may lead elsewhere by now.
        [sys.executable, *sys.orig_argv[1:]],
        {name: value for name, value in environment.items() if value is not None},
        restart.first_folder(),
    )
    try:
        become_supervisor(lease, handover, first)
    except OSError as error:
        raise VgpuError(
            f"cannot start the script again: {error}", "start it with vgpu-run instead"
        ) from error


def _own_note() -> _Note | None:
    """None unless the innermost slice of this process is one that a script has entered."""
    first = restart.first_environment()
    try:
        note = _Note(*json.loads(first[_VARIABLE]))
    except (KeyError, TypeError, ValueError):
        return None
    links = slice_links(first)
    is_inside = bool(links) and note.slice_id in links[0].parts
    return note if is_inside or _is_second_run(note) else None


def _is_second_run(note: _Note) -> bool:
    # The supervisor also adopts orphans, which may run another script.
    return os.getppid() == note.supervisor_pid and _command_checksum() == note.command_checksum


def _command_checksum() -> int:
    return zlib.crc32(ascii(sys.orig_argv[1:]).encode())


def _resume(note: _Note) -> api.Slice:
    # The shim maps the grant, which lies in the slice's folder.
    if os.fsencode(f"/{note.slice_id}/") not in Path("/proc/self/maps").read_bytes():
        raise VgpuError("the script was started in its slice, but the shim was not loaded", "run vgpu doctor")
    # Code above the call may have set CUDA_VISIBLE_DEVICES=2 again, but in the slice that GPU is number 0.
    for name, (before, after) in note.replaced.items():
        if os.environ.get(name) == before:
            del os.environ[name]
            os.environ.update({} if after is None else {name: after})
    os.environ[_VARIABLE] = json.dumps(note)
    host = open_host()
    return _EnteredSlice(host, lease_of(host, note.slice_id))
