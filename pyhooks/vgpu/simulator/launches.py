"""The program behind `Load`: it launches an empty kernel through the real HIP, as its stdin says.

Each command and each reply is one line of JSON.
"""

from __future__ import annotations

import ctypes
import json
import math
import os
import sys
import threading
import time
from collections.abc import Sequence
from typing import Any

from vgpu.errors import VgpuError
from vgpu.simulator.errors import SimulatorError
from vgpu.simulator.runtime import find_runtime

_SOURCE = b'extern "C" __global__ void kernel() {}'
_GROUP_ITEMS = 256
_BLOCKING_SYNC = 4  # without it HIP spins while it waits


def _check(library: ctypes.CDLL, function: str, *arguments: Any) -> None:
    if status := getattr(library, function)(*arguments):
        raise SimulatorError(f"{function} failed with status {status}", "run vgpu doctor")


def _compile(compiler: ctypes.CDLL) -> ctypes.Array[ctypes.c_char]:
    program, size_bytes = ctypes.c_void_p(), ctypes.c_size_t()
    _check(compiler, "hiprtcCreateProgram", ctypes.byref(program), _SOURCE, b"kernel.hip", 0, None, None)
    _check(compiler, "hiprtcCompileProgram", program, 0, None)
    _check(compiler, "hiprtcGetCodeSize", program, ctypes.byref(size_bytes))
    code = ctypes.create_string_buffer(size_bytes.value)
    _check(compiler, "hiprtcGetCode", program, code)
    return code


class _Launcher:
    """Its public methods are the commands."""

    def __init__(self) -> None:
        runtime = find_runtime()
        self._hip = ctypes.CDLL(str(runtime.hip_library))
        # Early releases have the compiler inside HIP's own library.
        compiler = min(runtime.library_folder.glob("libhiprtc.so*"), default=runtime.hip_library)
        _check(self._hip, "hipSetDeviceFlags", _BLOCKING_SYNC)
        self._code = _compile(ctypes.CDLL(str(compiler)))
        module, self._kernel = ctypes.c_void_p(), ctypes.c_void_p()
        _check(self._hip, "hipModuleLoadData", ctypes.byref(module), self._code)
        _check(self._hip, "hipModuleGetFunction", ctypes.byref(self._kernel), module, b"kernel")
        self._stream = ctypes.c_void_p()
        _check(self._hip, "hipStreamCreate", ctypes.byref(self._stream))
        self._stopped = threading.Event()
        self._requests: list[tuple[int, int]] = []

    def launch(self, workgroups: int) -> None:
        shape = (workgroups, 1, 1, _GROUP_ITEMS, 1, 1)
        arguments = (ctypes.c_void_p * 1)()
        _check(self._hip, "hipModuleLaunchKernel", self._kernel, *shape, 0, self._stream, arguments, None)

    def wait(self) -> None:
        _check(self._hip, "hipStreamSynchronize", self._stream)

    def start(self, *plan: Any) -> None:
        self.stop()
        self._stopped, self._requests = threading.Event(), []
        threading.Thread(target=self._repeat, args=(self._stopped, self._requests, *plan)).start()

    def stop(self) -> list[tuple[int, int]]:
        """It does not wait for the request under way, whose queue may be paused."""
        self._stopped.set()
        return self._requests[:]

    def _repeat(
        self,
        stopped: threading.Event,
        requests: list[tuple[int, int]],
        workgroups: int,
        launches: int,
        rest_seconds: float,
        spells: Sequence[tuple[float, float]] | None,
    ) -> None:
        for begin, end in [(0, math.inf)] if spells is None else spells:
            stopped.wait(begin - time.monotonic())
            while time.monotonic() < end and not stopped.is_set():
                started_ns = time.monotonic_ns()
                for _ in range(launches):
                    self.launch(workgroups)
                self.wait()
                requests.append((started_ns, time.monotonic_ns()))
                stopped.wait(rest_seconds)


def _fail(error: BaseException | None) -> None:
    print(f"vgpu: {error}", file=sys.stderr, flush=True)
    os._exit(1)


def main() -> None:
    threading.excepthook = lambda failure: _fail(failure.exc_value)
    try:
        launcher = _Launcher()
        for command, *arguments in map(json.loads, sys.stdin):
            print(json.dumps([os.getpid(), getattr(launcher, command)(*arguments)]), flush=True)
    except (VgpuError, OSError) as error:
        _fail(error)
    os._exit(0)  # HIP's own exit would wait for the launches


if __name__ == "__main__":
    main()
