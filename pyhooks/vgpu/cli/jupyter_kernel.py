"""What `vgpu-run --jupyter-kernel` adds: the notebook shows its messages, and no kernel outlives Jupyter."""

from __future__ import annotations

import contextlib
import io
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Sequence

import psutil

from vgpu.base import files
from vgpu.cli.frame import plain, say
from vgpu.errors import VgpuError
from vgpu.preflight.command import CommandError
from vgpu.supervisor.child import inherited_environment

_PARENT = "JPY_PARENT_PID"
_POLL_SECONDS = 0.5
_GRACE_SECONDS = 5.0

# Jupyter shows nothing of a kernel that fails to start, so this one answers each cell with the refusal.
# It runs in the kernel's Python, which has ipykernel and may lack vgpu.
_REFUSING_KERNEL = """
import os, sys
sys.path = [folder for folder in sys.path if folder]
from ipykernel.kernelapp import IPKernelApp
from ipykernel.kernelbase import Kernel

class RefusingKernel(Kernel):
    implementation, implementation_version = "vgpu", "1"
    language_info = {"name": "python", "mimetype": "text/x-python", "file_extension": ".py"}
    banner = os.environ["VGPU_REFUSAL"]

    async def do_execute(self, code, silent, *arguments, **options):
        error = {"ename": "VgpuError", "evalue": self.banner, "traceback": self.banner.splitlines()}
        if not silent:
            self.send_response(self.iopub_socket, "error", error)
        return {"status": "error", "execution_count": self.execution_count, **error}

IPKernelApp.launch_instance(kernel_class=RefusingKernel)
"""


class _NotebookStream(io.StringIO):
    """Writes to the pipe that ipykernel makes its stderr, and shows in the notebook and in Jupyter's log."""

    def __init__(self, command: Sequence[str]) -> None:
        super().__init__()
        self._command = command
        self._log = sys.stderr

    def write(self, text: str) -> int:
        with contextlib.suppress(psutil.Error, OSError):
            for child in psutil.Process().children():
                stderr = f"/proc/{child.pid}/fd/2"
                if child.cmdline() == self._command and _is_another_pipe(stderr):
                    with files.closing(os.open(stderr, os.O_WRONLY | os.O_NONBLOCK)) as pipe:
                        return os.write(pipe, text.encode())
        print(text, end="", file=self._log, flush=True)
        return len(text)


def _is_another_pipe(link: str) -> bool:
    return os.readlink(link).startswith("pipe:") and not os.path.samefile(link, "/proc/self/fd/2")


def run_kernel(run: Callable[[], int], command: Sequence[str]) -> int:
    """`run` books the slice and supervises `command`, which is a Python that starts ipykernel."""
    command, environment = list(command[1:] if "--" in command[:1] else command), inherited_environment()
    if os.environ.get(_PARENT) == str(os.getppid()):
        # ipykernel ends when its parent does, but that is now this process. So we watch Jupyter for it.
        os.environ[_PARENT] = str(os.getpid())
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())  # a thread inherits it
        threading.Thread(target=_end_with, args=[os.getppid()], daemon=True).start()
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    try:
        with contextlib.redirect_stderr(_NotebookStream(command)):
            return run()
    except VgpuError as error:
        if isinstance(error, CommandError) or "-f" not in command:
            raise
        say("vgpu-run", error)
        environment["VGPU_REFUSAL"] = (
            f"This kernel got no slice of a GPU, so it runs no code.\nvgpu-run: {plain(error)}\n"
            "Restart the kernel to try again, or choose another."
        )
    python = command[0]
    os.execvpe(python, [python, "-c", _REFUSING_KERNEL, *command[command.index("-f") :]], environment)


def _end_with(jupyter_pid: int) -> None:
    while os.getppid() == jupyter_pid:
        time.sleep(_POLL_SECONDS)
    # Jupyter gives each kernel a process group of its own.
    if os.getpgrp() == os.getpid():
        os.killpg(os.getpid(), signal.SIGTERM)
        time.sleep(_GRACE_SECONDS)
        os.killpg(os.getpid(), signal.SIGKILL)
