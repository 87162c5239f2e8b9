"""Whether the shim will load. When it does not, the loader only warns, and the program runs unlimited."""

from __future__ import annotations

import os
from pathlib import Path

from vgpu.preflight.command import UnenforceableError
from vgpu.preflight.elf import read_elf

_TRIAL = ("/bin/sh", "-c", ":")


def check_shim(path: Path) -> None:
    problem = _inspect(path) or _try_loading(path)
    if problem is not None:
        raise UnenforceableError(f"cannot use the shim {path}: {problem}", "reinstall vgpu")


def _inspect(path: Path) -> str | None:
    if not path.is_file():
        return "it is not a file" if path.exists() else "it is missing"
    try:
        with open(path, "rb") as file:
            elf = read_elf(file)
    except OSError as error:
        return error.strerror
    if elf is None or not elf.is_x86_64:
        return "it is damaged (not an x86-64 library)"
    return "it is damaged (truncated)" if elf.truncated else None


def _try_loading(path: Path) -> str | None:
    """Only the loader knows of a noexec mount, a security policy or damage inside the file."""
    reader, writer = os.pipe()
    with open(reader, "rb") as complaints:
        try:
            redirect = [(os.POSIX_SPAWN_DUP2, writer, 2)]
            # With no ledger: as the first process on the default one, the trial would record "no limit".
            environment = {"LD_AUDIT": str(path), "HIP_DEVICE_MEMORY_SHARED_CACHE": f"{os.devnull}/none"}
            pid = os.posix_spawn(_TRIAL[0], _TRIAL, environment, file_actions=redirect)
        except OSError:
            return None  # no shell to try it in
        finally:
            os.close(writer)
        complaint = complaints.read()
    try:
        status = os.waitpid(pid, 0)[1]
    except ChildProcessError:
        status = 0  # SIGCHLD is ignored
    if b"audit interface" in complaint:
        return f"it is damaged or forbidden ({complaint.decode(errors='replace').splitlines()[0]})"
    return "it is damaged (it crashes a program that loads it)" if status else None
