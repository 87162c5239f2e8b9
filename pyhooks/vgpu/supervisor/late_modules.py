"""The modules that `vgpu-run` leaves out of its start, and may need later."""

import importlib

_NAMES = (
    "vgpu.base.inotify",
    "vgpu.registry.loans",
    "vgpu.request.durations",
    "vgpu.slices.census",
    "vgpu.slices.countdown",
    "vgpu.supervisor.alarm",
    "vgpu.supervisor.escapes",
)


def load_late_modules() -> None:
    """Call it before a long wait. After an upgrade, an import would mix the modules of two versions."""
    for name in _NAMES:
        importlib.import_module(name)
