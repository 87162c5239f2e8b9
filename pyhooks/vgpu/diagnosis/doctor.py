"""The checks of `vgpu doctor`. Each failure and warning comes with its fix."""

from __future__ import annotations

import grp
import os
import platform
import stat
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Literal, NamedTuple

import vgpu_shim
from vgpu.base import files
from vgpu.base.units import WHOLE, Share, format_count, format_size
from vgpu.base.users import find_uid, user_name
from vgpu.containers import install, selinux
from vgpu.diagnosis.probe import probe
from vgpu.errors import NoRoomError, VgpuError
from vgpu.hardware import dmem
from vgpu.hardware.health import is_kfd_locked
from vgpu.hardware.readings import SILENCE, is_silent
from vgpu.hardware.topology import count_hidden_gpus
from vgpu.placement.admin_file import ADMIN_FILE
from vgpu.placement.place import on_present_gpus
from vgpu.preflight.shim import check_shim
from vgpu.registry import agents, logins, record
from vgpu.registry.locations import (
    ADMIN_REGISTRY,
    ADMIN_STORE,
    FALLBACK_REGISTRY,
    check_audit_path,
    state_errors,
)
from vgpu.registry.shim_copy import is_open_to_all
from vgpu.request.parse import parse_request
from vgpu.setup.checks import find_flaws, is_set_up
from vgpu.slices import book
from vgpu.slices.host import Host
from vgpu.slices.lease import Lease

_OLDEST_GLIBC = (2, 17)
_TRIAL_MEMORY = "256M"
_SET_UP = "sudo vgpu setup"


class Result(NamedTuple):
    status: Literal["ok", "warning", "failed", "skipped"]
    detail: str
    fix: str | None = None


def examine(host: Host) -> Iterator[tuple[str, Result]]:
    """Yields each check's name and result as soon as it has run."""
    checks: list[tuple[str, Callable[[Host], Result]]] = [
        ("driver", _driver),
        ("permissions", _permissions),
        ("runtime", _runtime),
        ("glibc", _glibc),
        ("shim", _shim),
        ("state folder", _state_folder),
        ("admin file", _admin_file),
        ("slices", _slices),
        ("agent", _agent),
        ("setup", _setup),
        ("kernel cap", _kernel_cap),
        ("selinux", _selinux),
    ]
    failed = False
    for name, check in checks:
        result = _run_check(check, host)
        failed |= result.status == "failed"
        yield name, result
    yield "trial", Result("skipped", "a check above failed") if failed else _run_check(_trial, host)


def _run_check(check: Callable[[Host], Result], host: Host) -> Result:
    try:
        return check(host)
    except VgpuError as error:
        return Result("failed", error.problem, error.hint or "see dmesg, and check that rocminfo works")


def _driver(host: Host) -> Result:
    if gpus := host.gpus():
        fix = "see sudo dmesg | grep -i 'gpu reset'; after a failed one, reboot"
        if silent := [str(gpu.index) for gpu in gpus if is_silent(host.sysroot, gpu)]:
            locked = "; KFD takes no new process, on any GPU" * is_kfd_locked(
                host.sysroot, host.driver_environment()
            )
            return Result("failed", f"GPU {', '.join(silent)} {SILENCE}{locked}", fix)
        models = Counter(gpu.title for gpu in gpus)
        listing = ", ".join(f"{count} x {model}" for model, count in models.items())
        return Result("ok", f"{listing}{' (simulated)' if host.machine else ''}")
    if hidden := count_hidden_gpus(host.sysroot):
        problem = f"the driver has {format_count(hidden, 'GPU')}, all hidden from this process"
        return Result("failed", problem, "give the container --device /dev/kfd --device /dev/dri")
    if os.path.exists(host.sysroot / "dev/dxg"):
        problem = "WSL is not supported: ROCm reaches the GPU through /dev/dxg, where vgpu cannot limit it"
        return Result(
            "failed", problem, "use Linux with the amdgpu driver; or, to try vgpu, add --simulate mi300x"
        )
    if os.path.exists(host.sysroot / "sys/module/amdgpu"):
        return Result(
            "failed", "amdgpu is loaded, but KFD lists no GPU", "see sudo dmesg | grep -iE 'amdgpu|kfd'"
        )
    fix = "sudo modprobe amdgpu; or, with no AMD GPU, add --simulate mi300x"
    return Result("failed", "found no AMD GPU: the amdgpu driver is not loaded", fix)


def _permissions(host: Host) -> Result:
    if not host.gpus():
        return Result("skipped", "there is no GPU")
    for name in ["kfd", *(f"dri/renderD{gpu.render_minor}" for gpu in host.gpus())]:
        path = host.sysroot / "dev" / name
        if not os.path.exists(path):
            return Result("failed", f"{path} is missing", f"in a container, add --device /dev/{name}")
        if not os.access(path, os.R_OK | os.W_OK):
            return Result("failed", f"{user_name(os.getuid())} may not open {path}", _access_fix(path))
    return Result("ok", "/dev/kfd and the render nodes can be opened")


def _access_fix(path: Path) -> str:
    status = path.stat()
    if status.st_gid == 0 or not status.st_mode & stat.S_IWGRP:
        return f"have a udev rule give {path} to the group render with mode 0660, and join that group"
    try:
        group = grp.getgrgid(status.st_gid).gr_name
    except KeyError:
        return f"start the container with --group-add {status.st_gid}"
    return f"sudo usermod -aG {group} {user_name(os.getuid())}, then log in again"


def _runtime(host: Host) -> Result:
    runtime = host.runtime()
    return Result("ok", f"{runtime.name} in {runtime.prefix}")


def _glibc(host: Host) -> Result:
    library, version = platform.libc_ver()
    if library != "glibc" or tuple(map(int, version.split(".")[:2])) < _OLDEST_GLIBC:
        present = f"glibc {version}" if library == "glibc" else "a C library other than glibc"
        return Result(
            "failed", f"this system has {present}", "use a system or an image with glibc 2.17 or later"
        )
    if version == "2.17":
        return Result(
            "warning", "on glibc 2.17, jemalloc programs cannot start in a slice", "use 2.28 or later"
        )
    return Result("ok", version)


def _shim(host: Host) -> Result:
    check_shim(vgpu_shim.shim_path())
    return Result("ok", str(vgpu_shim.shim_path()))


def _state_folder(host: Host) -> Result:
    registry = host.registry.folder
    check_audit_path(registry, registry / vgpu_shim.LINK_NAME)
    with state_errors(registry), files.closing(host.registry.state.open_registry()) as folder:
        status, draft = os.fstat(folder), f".trial.{os.urandom(4).hex()}"
        os.mkdir(draft, dir_fd=folder)
        os.rmdir(draft, dir_fd=folder)
    if status.st_mode & stat.S_IWOTH and not status.st_mode & stat.S_ISVTX:
        return Result("warning", f"anyone can remove anyone's slice in {registry}", f"chmod 1777 {registry}")
    if os.geteuid() == 0 and not host.machine and not is_open_to_all(registry):
        problem = f"a job that drops to another user cannot reach {registry}, and so has no limit"
        return Result("warning", problem, "chmod o+x it and each folder above it")
    if registry == FALLBACK_REGISTRY:
        weakness = "its first user owns it, and logind's RemoveIPC deletes a user's slices at logout"
        return Result("warning", f"{registry} is fine for one user, but {weakness}", _SET_UP)
    if status.st_uid not in (0, os.geteuid()):
        problem = f"{registry} belongs to {user_name(status.st_uid)}, who can remove or replace your slices"
        return Result("warning", problem, f"sudo chown root {registry}")
    if registry == ADMIN_REGISTRY and os.geteuid() != 0 and not os.access(ADMIN_STORE, os.W_OK):
        problem = "after a reboot, other users do not see your standing slices until you use them"
        return Result("warning", problem, _SET_UP)
    return Result("ok", str(registry))


def _admin_file(host: Host) -> Result:
    policy, gpus = host.policy(), host.gpus()
    # A misspelt GPU or user name parses, and its rule then applies to nothing.
    for name in sorted(policy.excluded_gpus):
        if gpus and not any(gpu.is_among(frozenset({name})) for gpu in gpus):
            return Result("warning", f"excluded_gpus names {name}, which is not here", "see vgpu devices")
    for name in policy.caps_by_user:
        if find_uid(name) is None:
            return Result("warning", f"users.{name} names no user", "write a user name or a numeric uid")
    for name in policy.caps_by_group:
        try:
            grp.getgrgid(int(name)) if name.isdecimal() else grp.getgrnam(name)
        except (KeyError, ValueError, OverflowError):
            return Result("warning", f"groups.{name} names no group", "write a group name or a numeric gid")
    if policy.default_caps.memory_bytes is None and any(
        caps.memory_bytes is None and caps.max_memory not in (None, WHOLE, vgpu_shim.UNLIMITED)
        for caps in (policy.default_caps, *policy.caps_by_group.values(), *policy.caps_by_user.values())
    ):
        problem = "max_memory stops only loans, so users can book more than it with --memory"
        return Result("warning", problem, "set memory too")
    # Root can read it whatever its mode, but other users could then book nothing.
    with files.unless_absent():
        is_readable = os.stat(ADMIN_FILE).st_mode & stat.S_IROTH and is_open_to_all(Path(ADMIN_FILE).parent)
        if not is_readable and not host.environ.get("VGPU_ADMIN_FILE"):
            return Result("warning", f"not every user can read {ADMIN_FILE}", "sudo chmod -R a+rX /etc/vgpu")
    return Result("ok", "valid, or absent")


def _slices(host: Host) -> Result:
    live = host.registry.live_entries()
    for entry in live:
        if entry.record is None or (entry.grant_inode is not None and entry.grant is None):
            return Result(
                "warning",
                f"slice {entry.name!r} has a damaged record or grant",
                f"end its processes; its files are in {host.registry.folder / entry.id}",
            )
        if entry.record.version != record.VERSION:
            return Result("warning", f"a newer vgpu made slice {entry.name!r}", "upgrade this install too")
    # A container may lack a GPU that is there.
    for entry in () if count_hidden_gpus(host.sysroot) else live:
        try:
            on_present_gpus(entry.allocations, host.gpus(), entry.name)
        except NoRoomError as error:
            return Result("warning", error.problem, error.hint)
    return Result("ok", f"{format_count(len(live), 'slice')} booked")


def _agent(host: Host) -> Result:
    registry = host.registry
    elastic = [entry for entry in registry.live_entries() if entry.record and entry.record.is_elastic]
    with state_errors(registry.folder):
        unserved = [entry for entry in elastic if not agents.has_agent(registry.folder, entry.uid)]
        is_running = bool(elastic) or agents.has_agent(registry.folder, os.geteuid())
    if unserved:
        count = format_count(len(unserved), "elastic slice")
        return Result(
            "warning",
            f"no agent serves {count}, such as {unserved[0].name!r}: nothing is lent, and best effort waits",
            f"run vgpu agent as {user_name(unserved[0].uid)}{' or as root' if unserved[0].uid else ''}",
        )
    if is_running:
        return Result("ok", f"running, for {format_count(len(elastic), 'elastic slice')}")
    return Result("skipped", "none is running, and no slice lends or borrows")


def _setup(host: Host) -> Result:
    if host.machine or not is_set_up():
        return Result("skipped", "vgpu setup has not prepared this machine")
    if flaw := next(find_flaws(), None):
        return Result("warning", *flaw)
    return Result("ok", "every ordinary user is limited" if logins.is_on() else "done, without --all-users")


def _kernel_cap(host: Host) -> Result:
    cards = {gpu.pci_address for gpu in host.gpus() if gpu.pci_address and not gpu.is_apu}
    if not dmem.is_supported(host.sysroot):
        return Result("skipped", "no dmem cgroup controller, so the shim alone enforces limits")
    if not cards:
        return Result("skipped", "there is no GPU with VRAM of its own")
    obstacle = dmem.find_obstacle(host.sysroot, cards)
    if obstacle is None:
        return Result("ok", "vgpu-run can set dmem.max from this cgroup")
    if capped := cards & dmem.read_caps(host.sysroot).keys():
        return Result("ok", f"this cgroup has a dmem.max already, for {', '.join(sorted(capped))}")
    fix = 'this is optional; see "The kernel\'s backstop" in docs/commands.md'
    return Result("warning", f"the shim alone limits what starts here: {obstacle}", fix)


def _selinux(host: Host) -> Result:
    """Labels a scratch folder in each place that containers mount files from."""
    if (mode := selinux.mode()) == "off":
        return Result("skipped", "SELinux is off")
    for parent in (host.registry.folder, install.default_parent(host)):
        try:
            with tempfile.TemporaryDirectory(prefix=".trial.", dir=parent) as scratch:
                selinux.label(Path(scratch))
        except OSError as error:
            outcome = "are refused" if mode == "enforcing" else "will lose the shim once SELinux is enforcing"
            return Result(
                "warning",
                f"containers {outcome}: cannot label files in {parent}: {error.strerror}",
                selinux.FIX,
            )
    return Result("ok", f"{mode}, and the files that containers mount can be labelled")


def _trial(host: Host) -> Result:
    if host.choice().warnings:
        return Result("warning", f"no trial: {host.choice().source} hides every GPU", "unset it")
    environment = host.environment(host.environ)
    try:
        lease = _book_trial(host)
    except NoRoomError as error:
        return Result("warning", f"no room for a trial: {error.problem}", "try again when a slice has ended")
    try:
        finding = probe(lease.environment(environment))[0]
    finally:
        lease.release(processes_may_remain=False)
    size = format_size(finding.total_bytes)
    if finding.limit != "live":
        fix = "run vgpu-run --memory 1G -- vgpu probe with LIBHIP_LOG_LEVEL=4, and report what it prints"
        return Result(
            "failed" if finding.limit == "absent" else "warning",
            f"limit {finding.limit}: {finding.limit_evidence}",
            fix,
        )
    allocated = format_size(finding.allocated_bytes or 0)
    return Result("ok", f"HIP saw a card of {size}, copied data, and was refused after {allocated}")


def _book_trial(host: Host) -> Lease:
    description = book.Description(command="doctor")
    # With the admin's default ceiling it would borrow, and never be refused.
    request = parse_request(memory=_TRIAL_MEMORY, max_memory=_TRIAL_MEMORY)
    try:
        return book.book(host, request._replace(cores=Share(1)), description)
    except NoRoomError:
        return book.book(host, request, description)
