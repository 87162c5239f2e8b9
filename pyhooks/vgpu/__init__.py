"""Share AMD GPUs between workloads. docs/python-api.md describes these names."""

import os

from vgpu.errors import VgpuError

# vgpu.enter starts the script again where it first started, and the script may change folder before the call.
try:
    _folder_at_import = os.getcwd()
except OSError:
    _folder_at_import = "."

TYPE_CHECKING = False  # as typing has it, which is slow to import
if TYPE_CHECKING:
    from vgpu.api import Device, Slice, SliceGpu, Usage, create, devices, join, kill, remove, reserve, resize
    from vgpu.errors import NoRoomError
    from vgpu.scripts.enter import enter
else:

    def __getattr__(name: str) -> object:
        # Loaded on demand, because vgpu-run imports this package too and starts often.
        if name not in __all__:
            raise AttributeError(f"module 'vgpu' has no attribute {name!r}")
        if name == "enter":
            from vgpu.scripts.enter import enter

            return enter
        from vgpu import api

        return getattr(api, name)


__all__ = [
    "Device",
    "NoRoomError",
    "Slice",
    "SliceGpu",
    "Usage",
    "VgpuError",
    "create",
    "devices",
    "enter",
    "join",
    "kill",
    "remove",
    "reserve",
    "resize",
]


def __dir__() -> list[str]:
    return list(__all__)
