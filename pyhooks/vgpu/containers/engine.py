"""Questions to a container engine, asked through the client that the user named."""

from __future__ import annotations

import contextlib
import functools
import json
import os
import subprocess
import tarfile
import tempfile
from collections.abc import Mapping, Sequence
from typing import BinaryIO

from vgpu.containers import layout
from vgpu.containers.client import ClientCommand, is_local, remote_setting
from vgpu.errors import VgpuError
from vgpu.preflight.command import MOST_PRELOAD_BYTES, UnenforceableError, check_program

# The options of `run` that decide which image it is, and which file in it is started.
_IMAGE_OPTIONS = frozenset(
    {"-v", "--volume", "--mount", "--volumes-from", "--entrypoint", "-w", "--workdir", "-e", "--env"}
    | {"--platform", "--arch", "--os", "--variant", "--rootfs", "--pull", "-q", "--quiet", "--authfile"}
    | {"--creds", "--tls-verify", "--cert-dir", "--decryption-key", "--disable-content-trust"}
)
_NOT_RUNNING = ("exited", "stopped", "dead", "created", "configured", "initialized", "removing")
_MAX_LINKS = 16
_HEAD_BYTES = max(MOST_PRELOAD_BYTES, 1 << 20)


class Engine:
    def __init__(self, command: ClientCommand, environ: Mapping[str, str]) -> None:
        self._command = command
        self._environ = environ

    def require_local(self) -> None:
        setting = remote_setting(self._command, self._environ)
        if setting is None and self._command.is_docker:
            address = self._ask("context", "inspect", "--format={{.Endpoints.docker.Host}}")
            if "://" in address and not is_local(address):
                setting = f"its context ({address})"
        if setting is not None:
            raise VgpuError(
                f"{setting} sends {self._command.program} to another machine, which this slice is not on",
                "run vgpu there",
            )

    def examine_image(self) -> tuple[bytes, UnenforceableError | None]:
        """The image's own /etc/ld.so.preload, and why its program cannot be limited, if it cannot.

        An engine copies files only from a container, so this creates one without starting it. It may pull.
        """
        created = self._run(self._command.words("create", ["--network=none"], _IMAGE_OPTIONS), stderr=None)
        if created.returncode or not created.stdout.split():
            return b"", UnenforceableError(f"cannot read the image {self._command.operands[0]}")
        container = created.stdout.split()[-1]
        preloads = b""
        try:
            if (file := self._open(container, layout.PRELOAD_LIST)) is not None:
                with file:
                    preloads = file.read(MOST_PRELOAD_BYTES)
            self._check_program(container)
        except UnenforceableError as error:
            return preloads, error
        finally:
            self._ask("rm", "--volumes", container)
        return preloads, None

    def find_labelled(self, label: str) -> str | None:
        return self._ask("ps", "--all", "--quiet", "--no-trunc", f"--filter=label={label}") or None

    def running_pid(self, container: str) -> int | None:
        """None once the container has ended; 0 while it is restarting."""
        answer = self._ask("container", "inspect", "--format={{.State.Status}} {{.State.Pid}}", container)
        status, _, pid = answer.partition(" ")
        return int(pid) if pid.isdigit() and status not in _NOT_RUNNING else None

    def stop(self, container: str, at_once: bool) -> None:
        """Otherwise it gets its own stop signal and timeout."""
        self._ask("stop", *(["-t", "0"] if at_once else []), container)

    def _check_program(self, container: str) -> None:
        try:
            (details,) = json.loads(self._ask("container", "inspect", container))
            argv = [details["Path"], *(details["Args"] or [])]
            variables, folder = details["Config"]["Env"] or [], details["Config"]["WorkingDir"]
        except (ValueError, KeyError, TypeError) as error:
            raise UnenforceableError(f"cannot inspect the image {self._command.operands[0]}") from error
        check_program(argv, variables, folder, functools.partial(self._open, container))

    def _open(self, container: str, path: str, links_left: int = _MAX_LINKS) -> BinaryIO | None:
        """A copy of a container's file: its first bytes, padded with zeros to the real size."""
        with (
            subprocess.Popen(
                [*self._command.engine, "cp", f"{container}:{path}", "-"],
                env=self._environ,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
            ) as copy,
            contextlib.suppress(tarfile.TarError),
            tarfile.open(fileobj=copy.stdout, mode="r|") as archive,
        ):
            member = archive.next()
            if member and member.issym() and links_left:
                return self._open(
                    container, os.path.join(os.path.dirname(path), member.linkname), links_left - 1
                )
            if member and member.isfile() and (content := archive.extractfile(member)):
                file = tempfile.TemporaryFile()  # noqa: SIM115
                file.write(content.read(_HEAD_BYTES))
                file.truncate(member.size)
                # Read to the end: a client that gets SIGPIPE may leave the image mounted.
                while copy.stdout and copy.stdout.read(_HEAD_BYTES):
                    pass
                file.seek(0)
                return file
        return None

    def _ask(self, *words: str) -> str:
        """Empty if the engine fails."""
        done = self._run([*self._command.engine, *words], stderr=subprocess.DEVNULL)
        return "" if done.returncode else done.stdout.strip()

    def _run(self, words: Sequence[str], stderr: int | None) -> subprocess.CompletedProcess[str]:
        return subprocess.run(
            words,
            env=self._environ,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=stderr,
            errors="replace",
            check=False,
        )
