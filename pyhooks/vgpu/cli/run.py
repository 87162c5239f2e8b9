"""Run a command in a slice of an AMD GPU: it sees a smaller card, and keeps to its own compute units.

The exit status is the command's; 125 if vgpu-run itself fails, 126 if the command cannot be run, and
127 if it is not found.
"""

# This starts often, so docs/architecture.md has rules for what it imports.
from __future__ import annotations

import argparse
import contextlib
import gc
import os
import sys
from collections.abc import Callable, Mapping, Sequence

import vgpu_shim
from vgpu.base.units import format_count, format_duration, format_size
from vgpu.cli import slice_options
from vgpu.cli.frame import Parser, UsageError, add_simulate_argument, guarded, print_json, print_version, say
from vgpu.errors import NoRoomError, VgpuError
from vgpu.host import open_host
from vgpu.preflight.command import CommandError, UnenforceableError, check_command, find_command
from vgpu.preflight.launchers import may_be_apptainer
from vgpu.registry import record
from vgpu.registry.shim_copy import lasting_shim
from vgpu.slices import book
from vgpu.slices.environment import slice_variables
from vgpu.slices.host import Host
from vgpu.slices.lease import Lease
from vgpu.supervisor.child import Outcome, die_of_interrupt, inherited_environment, obey_sigterm_as_init
from vgpu.supervisor.supervise import supervise
from vgpu_shim.process import SUPERVISOR_NAME, set_title

_Starter = Callable[[Lease, bool], tuple[Outcome, list[vgpu_shim.GpuUsage] | None]]

_PROGRAM = SUPERVISOR_NAME
_OWN_FAILURE = 125
_EXAMPLES = """
  vgpu-run --memory 16G --cores 25 -- python train.py
  vgpu-run --gpus 2 --cores 50 --name serve --wait -- vllm serve MODEL -tp 2
  vgpu-run --memory 8G --report -- ./job              # how much did it need?
  vgpu-run --slice web -- python app.py               # after vgpu create web ...
  vgpu-run --memory 16G --cores 25 -- podman run --rm IMAGE
  vgpu-run --simulate mi300x --memory 16G --cores 25 -- vgpu probe
"""


def make_parser() -> Parser:
    parser = Parser(_PROGRAM, __doc__, _EXAMPLES, usage="vgpu-run [options] -- COMMAND [ARGUMENT]...")
    slice_options.add_slice_arguments(parser)
    add = parser.add_argument
    add("--name", help="name the slice, for vgpu resize (default: the command's name and a PID)")
    add("--slice", metavar="NAME", help="join a standing slice instead of booking one")
    add(
        "--wait",
        metavar="DURATION",
        nargs="?",
        type=_parse_wait,
        const=float("inf"),
        default=0.0,
        help="queue for room (default: with no end)",
    )
    add("--dry-run", action="store_true", help="print the grant; book and run nothing")
    add("--json", action="store_true", help="with --dry-run: print JSON")
    add("--report", action="store_true", help="print peak use and refusals at the end, on stderr")
    add("--allow-unenforced", action="store_true", help="run a command that cannot be limited")
    add(
        "--on-escape",
        choices=("report", "kill"),
        default="report",
        help="what to do with a descendant that uses the GPU without the shim (default: report)",
    )
    add("--jupyter-kernel", action="store_true", help="for the kernels of vgpu jupyter install")
    add_simulate_argument(parser)
    add("--version", action="store_true", help="print the version")
    add("command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    words = sys.argv[1:] if argv is None else argv

    def run() -> int:
        try:
            arguments = make_parser().parse_args(words)
            if arguments.jupyter_kernel:
                from vgpu.cli.jupyter_kernel import run_kernel

                return run_kernel(lambda: _run(arguments, words), arguments.command)
            return _run(arguments, words)
        except CommandError as error:
            say(_PROGRAM, error)
            return error.status

    # The launcher switched collection off for the imports, whose objects never become garbage.
    gc.freeze()
    gc.enable()
    set_title(_PROGRAM, *words)
    obey_sigterm_as_init()
    return guarded(_PROGRAM, run, failure_status=_OWN_FAILURE, usage_status=_OWN_FAILURE)


def _run(arguments: argparse.Namespace, words: Sequence[str]) -> int:
    if arguments.version:
        return print_version(_PROGRAM)
    command = arguments.command[1:] if arguments.command[:1] == ["--"] else arguments.command
    wait_seconds = arguments.wait
    _check_combination(arguments, command)
    request = slice_options.request_from(arguments)
    description = slice_options.description_from(arguments, *command[:1])
    inherited = inherited_environment()
    host = open_host(arguments.simulate, inherited)
    host.require_gpus()
    if arguments.slice is not None:
        from vgpu.slices import standing

    _note_containers_choice(host, command)
    if arguments.dry_run:
        if arguments.slice is None:
            return _print_offer(host, book.preview(host, request, description), arguments.json)
        return _print_offer(host, standing.preview_join(host, arguments.slice), arguments.json)

    path = find_command(command[0], inherited)
    start = _container_starter(host, path, command, inherited, arguments.allow_unenforced)
    start = start or _apptainer_starter(host, command, inherited, arguments.allow_unenforced)
    start = start or _program_starter(host, path, command, inherited, arguments.allow_unenforced)
    try:
        if arguments.slice is None:
            lease = book.book(host, request, description, wait_seconds, _announce_wait)
        else:
            lease = standing.join(host, arguments.slice, wait_seconds, _announce_wait)
    except NoRoomError as error:
        if error.waiting_helps and not wait_seconds:
            raise VgpuError(error.problem, f"{error.hint}, or queue with --wait") from error
        raise
    for warning in lease.warnings:
        _warn(warning)
    # Without the command's words, so that `pkill -f train.py` signals it once, and not us too.
    set_title(_PROGRAM, *words[: -len(command)])
    outcome, usage = start(lease, arguments.on_escape == "kill")
    announce_end(lease)
    if arguments.report:
        _report(lease, usage)
    if outcome.interrupted:
        die_of_interrupt()
    # The supervisor has taken this process over, and tearing the interpreter down would only add time.
    os._exit(outcome.status)


def announce_end(lease: Lease) -> None:
    if lease.end_reason is not None:
        say(_PROGRAM, _end_notice(lease.record))


def _note_containers_choice(host: Host, command: Sequence[str]) -> None:
    if "run" in command:
        from vgpu.containers.client import parse_client_command

        if (client := parse_client_command(command)) is not None:
            from vgpu.containers.gpu_options import containers_choice

            host.choose(containers_choice(host, client))


def _program_starter(
    host: Host, path: str, command: Sequence[str], inherited: Mapping[str, str], allow: bool
) -> _Starter:
    with_shim = _check_enforcement(host, path, command, inherited, allow)
    base = host.environment(inherited)
    return lambda lease, kill: supervise(
        lease, path, command, lease.environment(base, with_shim), kill_escapes=kill, report=_warn
    )


def _container_starter(
    host: Host, path: str, command: Sequence[str], inherited: Mapping[str, str], allow: bool
) -> _Starter | None:
    """None unless the command is podman's or Docker's `run`."""
    if "run" not in command:
        return None
    from vgpu.containers.client import parse_client_command

    if (client := parse_client_command(command)) is None:
        return None
    from vgpu.containers.engine import Engine
    from vgpu.containers.launch import launch

    engine = Engine(client, inherited)
    engine.require_local()
    preloads, problem = engine.examine_image()
    if problem is not None:
        _refuse_unless(allow, problem)
    return lambda lease, kill: launch(
        host, lease, path, client, preloads, inherited, kill_escapes=kill, report=_warn
    )


def _apptainer_starter(
    host: Host, command: Sequence[str], inherited: Mapping[str, str], allow: bool
) -> _Starter | None:
    """None unless the command starts a container of Apptainer or Singularity."""
    if not may_be_apptainer(command):
        return None
    from vgpu.containers import apptainer

    if (parsed := apptainer.parse_apptainer_command(command)) is None:
        return None
    path = find_command(parsed.start[0], inherited)
    image = apptainer.examine(host, parsed)
    if image.problem is not None:
        _refuse_unless(allow, image.problem)
    return lambda lease, kill: apptainer.launch(
        lease, parsed, path, image, inherited, kill_escapes=kill, report=_warn
    )


def _check_combination(arguments: argparse.Namespace, command: Sequence[str]) -> None:
    if not command and not arguments.dry_run:
        raise UsageError(
            "there is no command to run", "write it like vgpu-run --memory 16G -- python train.py"
        )
    if arguments.json and not arguments.dry_run:
        raise UsageError("--json goes with --dry-run", "add that, or leave it out")
    if arguments.slice is not None and (flags := slice_options.given_slice_flags(arguments)):
        raise UsageError(f"--slice joins a slice as it is, so it takes no {flags[0]}", "see vgpu resize")


def _parse_wait(text: str) -> float:
    with contextlib.suppress(ValueError):
        if (seconds := float(text.removesuffix("s"))) >= 0:
            return seconds
    from vgpu.request.durations import parse_duration

    try:
        return parse_duration(text, "--wait")
    except VgpuError as error:
        raise UsageError(error.problem, "write --wait 60, --wait 10m, or --wait -- COMMAND") from None


def _check_enforcement(
    host: Host, path: str, command: Sequence[str], environment: Mapping[str, str], allow: bool
) -> bool:
    """Returns whether the shim can be named in LD_AUDIT; a damaged one would crash the command."""
    with_shim = False
    try:
        host.registry.shim = lasting_shim(host.registry.state)  # now, since an install may go during a wait
        with_shim = True
        check_command(path, command, environment)
    except UnenforceableError as error:
        _refuse_unless(allow, error)
    return with_shim


def _refuse_unless(allow: bool, error: UnenforceableError) -> None:
    if not allow:
        override = "--allow-unenforced runs it with no limit"
        raise VgpuError(error.problem, f"{error.hint}; {override}" if error.hint else override) from error
    _warn(f"{error.problem}; running it unenforced")


def _print_offer(host: Host, offer: book.Offer, as_json: bool) -> int:
    for warning in offer.warnings:
        _warn(warning)
    variables = slice_variables(offer.record, host.policy(), host.environ)
    variables |= host.choice().slice_variables(offer.record, host.choice().variables)
    if as_json:
        print_json({**slice_options.offer_json(offer), "variables": variables})
    else:
        print(*map(slice_options.describe_allocation, offer.record.allocations), sep="\n")
        if limits := slice_options.describe_time_limits(offer.record):
            print(limits)
        print(*(f"{name}={value}" for name, value in variables.items()), sep="\n")
    return 0


def _report(lease: Lease, usage: Sequence[vgpu_shim.GpuUsage] | None) -> None:
    if usage is None:
        _warn("there is no report, because the slice's ledger is damaged or gone")
        return
    for allocation, used in zip(lease.record.allocations, usage, strict=True):
        line = f"GPU {allocation.gpu.index}: peak {format_size(used.peak_bytes)}"
        line += f" of {format_size(allocation.memory_bytes)}, {format_count(used.refusal_count, 'refusal')}"
        if used.peak_overdraft_bytes:
            line += f", the runtime overdrew by {format_size(used.peak_overdraft_bytes)}"
        if used.peak_spilled_bytes:
            line += f", {format_size(used.peak_spilled_bytes)} of the runtime's in host memory"
        say(_PROGRAM, line)


def _end_notice(content: record.Record) -> str:
    name = f"slice {content.name!r}"
    if content.end_reason == record.RECALLED:
        own_size = format_size(content.allocations[0].memory_bytes)
        return (
            f"the agent ended the GPU processes of {name}: another slice's guarantee needed"
            f" the memory that they had borrowed above {own_size} (raise --memory to keep more)"
        )
    if content.end_reason == record.TIME_LIMIT:
        return f"{name} was ended at its time limit of {format_duration(content.time_limit_seconds or 0)}"
    if content.end_reason == record.IDLE_TIMEOUT:
        return f"{name} was ended after {format_duration(content.idle_timeout_seconds or 0)} with no GPU work"
    return f"{name} was ended by vgpu kill"


def _announce_wait(refusal: NoRoomError) -> None:
    from vgpu.supervisor.late_modules import load_late_modules

    with contextlib.suppress(OSError):  # short of descriptors, say; each is imported again when it is needed
        load_late_modules()
    say(_PROGRAM, f"waiting: {refusal.problem}")


def _warn(text: str) -> None:
    say(_PROGRAM, f"warning: {text}")
