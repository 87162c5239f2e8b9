"""A small client of the real HIP runtime. It knows nothing of slices."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from cffi import FFI

from vgpu.base.units import GIB, MIB
from vgpu.errors import VgpuError

SMALLEST_BLOCK_BYTES = 2 * MIB

_OUT_OF_MEMORY = 2
_CU_COUNT_ATTRIBUTE = 63
_TO_DEVICE, _TO_HOST = 1, 2
_DECLARATIONS = """
int hipGetDeviceCount(int *);
int hipSetDevice(int);
int hipDeviceGetName(char *, int, int);
int hipDeviceGetPCIBusId(char *, int, int);
int hipDeviceGetAttribute(int *, int, int);
int hipMemGetInfo(size_t *, size_t *);
int hipMalloc(void **, size_t);
int hipFree(void *);
int hipMemcpy(void *, const void *, size_t, int);
int hipStreamCreate(void **);
int hipStreamSynchronize(void *);
int hipGetLastError(void);
const char *hipGetErrorName(int);
"""


class Hip:
    """Calls other than `device_count` and `select` concern the selected device."""

    def __init__(self, library: Path) -> None:
        self._ffi = FFI()
        self._ffi.cdef(_DECLARATIONS)
        try:
            self._library: Any = self._ffi.dlopen(str(library))
        except OSError as error:
            raise VgpuError(f"cannot load HIP: {error}", "run vgpu doctor") from error
        self._device = 0
        self._blocks: list[Any] = []

    def device_count(self) -> int:
        return int(self._get("hipGetDeviceCount", "int *")[0])

    def select(self, device: int) -> None:
        self._call("hipSetDevice", device)
        self._device = device

    def name(self) -> str:
        return self._text("hipDeviceGetName")

    def pci_address(self) -> str:
        return self._text("hipDeviceGetPCIBusId").lower()

    def processor_count(self) -> int:
        """CUs, or pairs of them on a Radeon."""
        return int(self._get("hipDeviceGetAttribute", "int *", _CU_COUNT_ATTRIBUTE, self._device)[0])

    def free_and_total_bytes(self) -> tuple[int, int]:
        total = self._ffi.new("size_t *")
        return int(self._get("hipMemGetInfo", "size_t *", total)[0]), int(total[0])

    def start_stream(self) -> None:
        self._call("hipStreamSynchronize", self._get("hipStreamCreate", "void **")[0])

    def allocate(self, size_bytes: int) -> bool:
        """False for hipErrorOutOfMemory."""
        block = self._ffi.new("void **")
        status = self._library.hipMalloc(block, size_bytes)
        if status == _OUT_OF_MEMORY:
            self._library.hipGetLastError()
            return False
        self._check("hipMalloc", status)
        self._blocks.append(block[0])
        return True

    def fill(self, max_bytes: int) -> tuple[int, bool]:
        """Allocate until refused, or until past `max_bytes`. Returns the total, and whether refused."""
        total_bytes, block_bytes = 0, GIB
        while total_bytes <= max_bytes and block_bytes >= SMALLEST_BLOCK_BYTES:
            if self.allocate(block_bytes):
                total_bytes += block_bytes
            else:
                block_bytes //= 2
        return total_bytes, total_bytes <= max_bytes

    def check_copy(self) -> None:
        """Send bytes to the newest block and back."""
        sent, received = os.urandom(4096), self._ffi.new("char[4096]")
        self._call("hipMemcpy", self._blocks[-1], sent, len(sent), _TO_DEVICE)
        self._call("hipMemcpy", received, self._blocks[-1], len(sent), _TO_HOST)
        if bytes(self._ffi.buffer(received)) != sent:
            raise VgpuError("data copied to the GPU and back came back changed")

    def free_all(self) -> None:
        while self._blocks:
            self._call("hipFree", self._blocks.pop())

    def _text(self, function: str) -> str:
        return os.fsdecode(self._ffi.string(self._get(function, "char[256]", 256, self._device)))

    def _get(self, function: str, kind: str, *arguments: Any) -> Any:
        result = self._ffi.new(kind)
        self._call(function, result, *arguments)
        return result

    def _call(self, function: str, *arguments: Any) -> None:
        self._check(function, getattr(self._library, function)(*arguments))

    def _check(self, function: str, status: int) -> None:
        if status:
            name = os.fsdecode(self._ffi.string(self._library.hipGetErrorName(status)))
            raise VgpuError(f"{function} failed with {name}", "run vgpu doctor")
