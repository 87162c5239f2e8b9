"""Print the path of the shim, for LD_AUDIT."""

from __future__ import annotations

import argparse

import vgpu_shim
from vgpu.preflight.shim import check_shim

EXAMPLES = """
  LD_AUDIT=$(vgpu shim-path) HIP_DEVICE_MEMORY_LIMIT=4096m python train.py
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It takes none."""


def run(arguments: argparse.Namespace) -> int:
    check_shim(vgpu_shim.shim_path())
    print(vgpu_shim.shim_path())
    return 0
