"""Share AMD GPUs between workloads. docs/python-api.md describes these names."""

from vgpu.errors import VgpuError

TYPE_CHECKING = False  # as typing has it, which is slow to import
if TYPE_CHECKING:
    from vgpu.api import Device, Slice, SliceGpu, Usage, create, devices, join, kill, remove, reserve, resize
    from vgpu.errors import NoRoomError
else:

    def __getattr__(name: str) -> object:
        # Loaded on demand, because vgpu-run imports this package too and starts often.
        if name not in __all__:
            raise AttributeError(f"module 'vgpu' has no attribute {name!r}")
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
    "join",
    "kill",
    "remove",
    "reserve",
    "resize",
]


def __dir__() -> list[str]:
    return list(__all__)
