"""The Python API. Arguments mean what the flags of the same name do; failures raise VgpuError."""

from __future__ import annotations

import contextlib
import math
import os
import subprocess
import sys
import threading
import warnings
from collections.abc import Iterable, Mapping, Sequence
from datetime import timedelta
from time import sleep
from typing import Any, Literal, NamedTuple

import vgpu_shim
from vgpu.base.units import cus_of
from vgpu.errors import NoRoomError as NoRoomError
from vgpu.errors import VgpuError
from vgpu.host import open_host
from vgpu.placement.allocation import Allocation
from vgpu.preflight.command import check_command, find_command
from vgpu.preflight.shim import check_shim
from vgpu.request.durations import parse_duration
from vgpu.request.parse import parse_request
from vgpu.slices import book, standing
from vgpu.slices.countdown import TimeKeeper
from vgpu.slices.ending import GRACE_SECONDS
from vgpu.slices.ensure import ensure as ensure_slice
from vgpu.slices.host import Host
from vgpu.slices.kill import kill as kill_slice
from vgpu.slices.lease import Lease
from vgpu.slices.outside import survey
from vgpu.slices.time_limits import parse_time_limits
from vgpu.slices.update import Terms
from vgpu.slices.update import resize as resize_slice

_Word = str | os.PathLike[str]
_Duration = float | str | timedelta

_RETRY_SECONDS = 5.0


class Device(NamedTuple):
    """A GPU of the machine, and what is free on it. None is unknown."""

    index: int  # type: ignore[assignment]  # hides tuple.index
    id: str
    model: str | None
    gfx: str | None
    cus: int
    xcds: int
    memory_bytes: int | None
    free_cus: int
    free_memory_bytes: int
    outside_memory_bytes: int | None = None


class SliceGpu(NamedTuple):
    """A slice's share of one GPU. `index` and `id` are the machine's."""

    index: int  # type: ignore[assignment]  # hides tuple.index
    id: str
    memory_bytes: int
    cus: frozenset[int]
    shared_cus: bool


class Usage(NamedTuple):
    """A slice's use of one GPU. The peak and the refusals cover its whole life."""

    used_bytes: int
    peak_bytes: int
    refusals: int


class Slice:
    """From `reserve`, `join` or `enter`. It stays booked until it is closed and its processes have ended."""

    def __init__(self, host: Host, lease: Lease) -> None:
        self._host = host
        self._lease = lease
        self._was_used = False
        self._is_closed = False
        self._closing = threading.Lock()
        self._time_keeper: threading.Thread | None = None
        _warn(lease.warnings, stacklevel=4)
        self._keep_time_limits()

    def __enter__(self) -> Slice:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<vgpu.Slice {self.name!r}{' (closed)' if self._is_closed else ''}>"

    @property
    def name(self) -> str:
        return self._lease.record.name

    @property
    def gpus(self) -> list[SliceGpu]:
        """In the order that the slice's programs number them, with the limits as they are now."""
        self._lease.refresh()
        return _public(self._lease.record.allocations)

    @property
    def end_reason(self) -> str | None:
        """Why vgpu ended its processes: `recalled`, `killed`, `time-limit` or `idle-timeout`."""
        self._lease.refresh()
        return self._lease.end_reason

    def environment(self, base: Mapping[str, str] | None = None) -> dict[str, str]:
        """`base`, by default os.environ, changed so that a program started with it is in the slice."""
        self._check_open()
        check_shim(vgpu_shim.shim_path())
        self._was_used = True
        return self._lease.environment(self._host.environment(os.environ if base is None else base))

    def run(
        self, command: _Word | Sequence[_Word], *, allow_unenforced: bool = False, **options: Any
    ) -> subprocess.CompletedProcess[Any]:
        """subprocess.run, in the slice."""
        return subprocess.run(command, **self._prepared(command, allow_unenforced, options))

    def popen(
        self, command: _Word | Sequence[_Word], *, allow_unenforced: bool = False, **options: Any
    ) -> subprocess.Popen[Any]:
        """subprocess.Popen, in the slice."""
        return subprocess.Popen(command, **self._prepared(command, allow_unenforced, options))

    def resize(
        self,
        memory: int | str | None = None,
        *,
        cores: int | None = None,
        cus: int | None = None,
        max_memory: int | str | None = None,
        max_cores: int | None = None,
        lend: str | Iterable[str] | None = None,
        priority: Literal["high", "normal", "low"] | None = None,
        time: _Duration | None = None,
        idle_timeout: _Duration | None = None,
    ) -> None:
        """Change what is given, on each GPU. Running programs follow."""
        self._check_open()
        request = parse_request(
            memory=memory, cores=cores, cus=cus, max_memory=max_memory, max_cores=max_cores, lend=lend
        )
        terms = Terms(priority, parse_time_limits(time, idle_timeout))
        _warn(resize_slice(self._host, self._lease.id, request, terms).warnings, stacklevel=3)
        self._lease.refresh()
        self._keep_time_limits()

    def usage(self) -> list[Usage]:
        """One for each of `gpus`."""
        self._check_open()
        figures = self._lease.usage_by_gpu()
        if figures is None:
            raise VgpuError(f"the ledger of slice {self.name!r} is damaged or gone")
        return [Usage(gpu.use.used_bytes, gpu.peak_bytes, gpu.refusal_count) for gpu in figures]

    def close(self) -> None:
        """Let go of the slice. Nothing is killed."""
        self._is_closed = True
        with self._closing:
            self._lease.release(processes_may_remain=self._was_used)

    def _keep_time_limits(self) -> None:
        """In a thread, which only a slice that has such a limit gets. It goes on after `close`."""

        def keep() -> None:
            keeper = TimeKeeper(self._host, self._lease.id, _tell_owner)
            while True:
                seconds: float | None = _RETRY_SECONDS
                with contextlib.suppress(VgpuError, OSError):
                    seconds = keeper.keep()
                if seconds is None:
                    return self.close()
                sleep(seconds)

        if self._lease.record.has_time_limits and self._time_keeper is None:
            self._time_keeper = threading.Thread(target=keep, name="vgpu time limits", daemon=True)
            self._time_keeper.start()

    def _check_open(self) -> None:
        if self._is_closed:
            raise VgpuError(f"slice {self.name!r} is closed", "use it inside its with block")

    def _prepared(
        self, command: _Word | Sequence[_Word], allow_unenforced: bool, options: Mapping[str, Any]
    ) -> dict[str, Any]:
        environment = self.environment(options.get("env"))
        argv = [
            os.fsdecode(word) for word in ([command] if isinstance(command, str | os.PathLike) else command)
        ]
        if options.get("shell"):
            argv = ["/bin/sh", "-c", *argv]
        if not argv:
            raise VgpuError("there is no command to run")
        name, folder = (
            os.fsdecode(options.get("executable") or argv[0]),
            os.fsdecode(options.get("cwd") or ""),
        )
        path = find_command(name, environment, folder)
        if not allow_unenforced:
            check_command(path, argv, environment)
        return {**options, "env": environment}


def devices(*, simulate: str | None = None) -> list[Device]:
    """The machine's GPUs, in ROCr's order."""
    host = open_host(simulate)
    policy, found = host.policy(), []
    for room, outside in survey(host, policy):
        gpu, outside_bytes = room.gpu, outside.memory_bytes if outside else None
        free = (0, 0) if policy.excludes(gpu) else (room.free_cu_mask.bit_count(), room.free_bytes)
        model = gpu.model.name if gpu.model else None
        found.append(
            Device(
                gpu.index, gpu.id, model, gpu.gfx, gpu.cus, gpu.xcds, gpu.memory_bytes, *free, outside_bytes
            )
        )
    return found


def reserve(
    *,
    memory: int | str | None = None,
    cores: int | None = None,
    cus: int | None = None,
    cu_mask: str | None = None,
    gpus: int | None = None,
    gpu: int | str | Iterable[int | str] | None = None,
    limits: Mapping[str, int | str] | None = None,
    policy: Literal["pack", "spread"] | None = None,
    align: Literal["stripe"] | None = None,
    priority: Literal["high", "normal", "low"] | None = None,
    name: str | None = None,
    labels: Mapping[str, str] | None = None,
    wait: bool | _Duration = False,
    simulate: str | None = None,
    report_cus: Literal["slice", "card"] | None = None,
    max_memory: int | str | None = None,
    max_cores: int | None = None,
    lend: str | Iterable[str] | None = None,
    best_effort: bool = False,
    time: _Duration | None = None,
    idle_timeout: _Duration | None = None,
) -> Slice:
    """Book a slice for the programs that it starts. The calling process is not limited: see `enter`.

    `wait` is True, or the most seconds to queue for room.
    """
    request = parse_request(
        memory=memory, cores=cores, cus=cus, cu_mask=cu_mask, gpus=gpus, gpu=gpu, limits=limits,
        policy=policy, align=align, max_memory=max_memory, max_cores=max_cores, lend=lend,
        best_effort=best_effort,
    )  # fmt: skip
    description = book.describe(name, labels or {}, priority, "python", report_cus, time, idle_timeout)
    host = open_host(simulate)
    return Slice(host, book.book(host, request, description, _seconds(wait)))


def create(
    name: str,
    *,
    memory: int | str | None = None,
    cores: int | None = None,
    cus: int | None = None,
    cu_mask: str | None = None,
    gpus: int | None = None,
    gpu: int | str | Iterable[int | str] | None = None,
    limits: Mapping[str, int | str] | None = None,
    policy: Literal["pack", "spread"] | None = None,
    align: Literal["stripe"] | None = None,
    priority: Literal["high", "normal", "low"] | None = None,
    labels: Mapping[str, str] | None = None,
    user: str | int | None = None,
    simulate: str | None = None,
    report_cus: Literal["slice", "card"] | None = None,
    max_memory: int | str | None = None,
    max_cores: int | None = None,
    lend: str | Iterable[str] | None = None,
    best_effort: bool = False,
    time: _Duration | None = None,
    idle_timeout: _Duration | None = None,
    lock: bool = False,
    ensure: bool = False,
) -> list[SliceGpu]:
    """Make a standing slice, which lasts until `remove`."""
    request = parse_request(
        memory=memory, cores=cores, cus=cus, cu_mask=cu_mask, gpus=gpus, gpu=gpu, limits=limits,
        policy=policy, align=align, max_memory=max_memory, max_cores=max_cores, lend=lend,
        best_effort=best_effort,
    )  # fmt: skip
    description = book.describe(name, labels or {}, priority, "slice", report_cus, time, idle_timeout)
    arguments = open_host(simulate), request, description._replace(is_locked=lock), user
    offer = ensure_slice(*arguments).offer if ensure else standing.create(*arguments)
    _warn(offer.warnings, stacklevel=3)
    return _public(offer.record.allocations)


def join(name: str, *, wait: bool | _Duration = False, simulate: str | None = None) -> Slice:
    """Open a standing slice, as vgpu-run --slice does."""
    host = open_host(simulate)
    return Slice(host, standing.join(host, name, _seconds(wait)))


def resize(
    name: str,
    memory: int | str | None = None,
    *,
    simulate: str | None = None,
    cores: int | None = None,
    cus: int | None = None,
    max_memory: int | str | None = None,
    max_cores: int | None = None,
    lend: str | Iterable[str] | None = None,
    priority: Literal["high", "normal", "low"] | None = None,
    time: _Duration | None = None,
    idle_timeout: _Duration | None = None,
    lock: bool | None = None,
) -> None:
    """Change any slice of yours, on each of its GPUs."""
    request = parse_request(
        memory=memory, cores=cores, cus=cus, max_memory=max_memory, max_cores=max_cores, lend=lend
    )
    terms = Terms(priority, parse_time_limits(time, idle_timeout), lock)
    _warn(resize_slice(open_host(simulate), name, request, terms).warnings, stacklevel=3)


def kill(name: str, *, grace: _Duration = GRACE_SECONDS, simulate: str | None = None) -> None:
    """End a slice's processes, or cancel a request that waits. It returns when they have gone."""
    kill_slice(open_host(simulate), name, parse_duration(grace, "grace"))


def remove(name: str, *, simulate: str | None = None) -> None:
    """Remove a standing slice. One that is in use ends with its processes."""
    from vgpu.containers.standing import remove as remove_with_spec

    remove_with_spec(open_host(simulate), name)


def _public(allocations: Iterable[Allocation]) -> list[SliceGpu]:
    return [
        SliceGpu(
            allocation.gpu.index,
            allocation.gpu.id,
            allocation.memory_bytes,
            cus_of(allocation.cu_mask),
            not allocation.exclusive,
        )
        for allocation in allocations
    ]


def _seconds(wait: bool | _Duration) -> float:
    if isinstance(wait, str | timedelta):
        return parse_duration(wait, "wait")
    if not isinstance(wait, int | float) or not wait >= 0:
        raise VgpuError(f"wait={wait!r} is not a number of seconds", "give True to wait with no end")
    return math.inf if wait is True else float(wait)


def _tell_owner(text: str) -> None:
    """Not through `warnings`, whose filters could hide it or raise in our thread."""
    with contextlib.suppress(OSError, ValueError):
        print(f"vgpu: warning: {text}", file=sys.stderr, flush=True)


def _warn(lines: Iterable[str], stacklevel: int) -> None:
    for line in lines:
        warnings.warn(line, RuntimeWarning, stacklevel=stacklevel)
