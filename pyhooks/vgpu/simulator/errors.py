"""The simulator's expected failures."""

from vgpu.errors import VgpuError


class SimulatorError(VgpuError):
    """A simulated machine cannot be made or used."""


class NoRuntimeError(SimulatorError):
    """No ROCm runtime was found, or none that knows the simulated model."""
