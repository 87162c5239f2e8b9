"""Finds the slices that no registry lists, because a container's variables alone made them.

Such a slice keeps its grant in its ledger, a file in the container that each of its GPU processes maps.
"""

from __future__ import annotations

import contextlib
import errno
import os
import stat
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import psutil

import vgpu_shim
from vgpu.base import files
from vgpu.base.units import mask_of
from vgpu.base.users import owner_name
from vgpu.hardware import sysfs
from vgpu.hardware.geometry import geometry_of
from vgpu.hardware.topology import Gpu
from vgpu.usage import untrusted
from vgpu.usage.snapshot import Slice, SliceGpu
from vgpu.usage.sources import Source, ledger_problem, limit_of, read_usage
from vgpu_shim import MAX_NESTING, ShimError

KIND = "environment"

_DEFAULT_NAME = b"/vgpu-ledger-"
_NOT_DAMAGE = (errno.EACCES, errno.EPERM, errno.EMFILE, errno.ENFILE, errno.ENOMEM)


class Mapped(NamedTuple):
    """A file in a process's memory that looks like a ledger."""

    device: bytes
    inode: int
    path: bytes
    addresses: str

    @property
    def name(self) -> str:
        return os.fsdecode(self.path).removesuffix(" (deleted)")

    @property
    def slice_id(self) -> str:
        return f"env-{self.inode}@{self.device.decode()}"


def mapped_ledgers(pid: int) -> list[Mapped]:
    """Recognises a ledger by its length, or by its default name: another release's length may differ."""
    ledgers = []
    with sysfs.may_be_absent(path := f"/proc/{pid}/maps"), open(path, "rb") as maps:
        for line in maps:
            if b" rw-s 00000000 " in line and len(words := line.rstrip(b"\n").split(None, 5)) == 6:
                start, end = (int(address, 16) for address in words[0].split(b"-"))
                if end - start == vgpu_shim.LEDGER_MAPPING_BYTES or _DEFAULT_NAME in words[5]:
                    ledgers.append(Mapped(words[3], int(words[4]), words[5], f"{start:x}-{end:x}"))
    return ledgers[:MAX_NESTING]


def describe_container(pid: int, mapped: Mapped) -> dict[str, str]:
    """Labels that tell an operator whose slice it is. A pod's host name is usually its name."""
    labels = {"ledger": mapped.name}
    with contextlib.suppress(psutil.Error), sysfs.may_be_absent(f"/proc/{pid}/environ"):
        environ = psutil.Process(pid).environ()
        if hostname := environ.get("HOSTNAME"):
            labels["pod" if "KUBERNETES_SERVICE_HOST" in environ else "hostname"] = hostname
    return untrusted.labels(labels)


def read_slice(pid: int, mapped: Mapped, labels: Mapping[str, str], gpus: Mapping[str, Gpu]) -> Source | None:
    """None if the ledger is a slice folder's, or is out of reach through this process."""
    outline = Slice(untrusted.slice_name(mapped.slice_id), KIND, None, labels, None, None, ())
    with contextlib.ExitStack() as stack:
        try:
            handle = _find(pid, mapped, stack)
            if handle is None:
                return None
            outline = outline._replace(owner=owner_name(os.fstat(handle).st_uid))
            ledger = os.open(f"/proc/self/fd/{handle}", os.O_RDONLY | os.O_NONBLOCK)
            stack.enter_context(files.closing(ledger))
            grant = vgpu_shim.read_environment_grant(ledger)
            if grant is None:
                return None
            outline = outline._replace(
                created_at=untrusted.moment(grant.created_at_ns / 1e9), gpus=tuple(_shares(grant, gpus))
            )
            return Source(mapped.slice_id, outline, read_usage(ledger, outline.gpus, gpus))
        except (OSError, ShimError) as error:
            if isinstance(error, OSError) and error.errno not in _NOT_DAMAGE:
                # A tenant's own file system can give any error, which must not fail the whole snapshot.
                error = ShimError(f"cannot read the ledger: {error.strerror}")
            elif isinstance(error, OSError):
                sysfs.raise_if_fault(error, f"the ledger of process {pid}")
            if os.path.basename(mapped.name) == vgpu_shim.LEDGER_NAME and not outline.gpus:
                return None  # it belongs to a registered slice, whose reader reports the damage
            return Source(mapped.slice_id, outline, None, ledger_problem(error))


def _shares(grant: vgpu_shim.EnvironmentGrant, gpus: Mapping[str, Gpu]) -> Iterator[SliceGpu]:
    by_gpu_id = {gpu.gpu_id: gpu for gpu in gpus.values()}
    for granted in grant.gpus:
        if gpu := by_gpu_id.get(granted.gpu_id):
            cu_mask = gpu.all_cus_mask
            if granted.cus:
                # The variable is recorded as written, and the shim makes it valid for the hardware.
                cu_mask = mask_of(vgpu_shim.repair_cu_set(granted.cus, geometry_of(gpu)))
            yield SliceGpu(gpu.id, limit_of(granted.limit_bytes), cu_mask, shares_cus=not granted.cus)


def _find(pid: int, mapped: Mapped, stack: contextlib.ExitStack) -> int | None:
    """An O_PATH descriptor. It opens nothing, so a name that now leads to a device or a FIFO is harmless."""
    for path in _paths(pid, mapped):
        try:
            with contextlib.ExitStack() as attempt:
                handle = attempt.enter_context(files.closing(os.open(path, os.O_PATH)))
                status = os.fstat(handle)
                if stat.S_ISREG(status.st_mode) and status.st_ino == mapped.inode:
                    stack.push(attempt.pop_all())
                    return handle
        except OSError as error:
            if error.errno in sysfs.FAULTS:
                raise
    return None


def _paths(pid: int, mapped: Mapped) -> Iterator[str]:
    """Paths to try. The later ones reach a deleted or renamed file, and the last needs CAP_SYS_ADMIN."""
    yield f"/proc/{pid}/root{os.fsdecode(mapped.path)}"
    for name in sysfs.list_folder(f"/proc/{pid}/fd"):
        yield f"/proc/{pid}/fd/{name}"
    yield f"/proc/{pid}/map_files/{mapped.addresses}"
