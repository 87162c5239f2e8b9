"""A simulated AMD kernel driver, on which the real ROCm runtime runs. It runs no GPU code."""

from vgpu.simulator.errors import SimulatorError
from vgpu.simulator.machine import Machine, open_machine

__all__ = ["Machine", "SimulatorError", "open_machine"]
