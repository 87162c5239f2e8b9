"""The released commit, built so that its own chart runs it on the rig."""

from __future__ import annotations

import shutil
import sys

import vgpu_shim
from compatibility.install import released_source, run
from support import CHECKOUT

_BUILD = """
import runpy
builders = runpy.run_path("shim/vgpu_shim/_build.py")
for name in ("binding", "shim", "preload"):
    builders[name].compile()
"""


def build_released(folder):
    """Returns its chart, and the variables with which the chart's pods run its code."""
    source = released_source(folder)
    run(sys.executable, "-c", _BUILD, cwd=source)
    for library in source.glob("vgpu_shim/*.so"):
        library.rename(source / "shim/vgpu_shim" / f"{library.name.partition('.')[0]}.abi3.so")
    # An upgrade leaves the kernel as it is, so both versions get today's simulated driver.
    shutil.copy(vgpu_shim.simulator_path(), source / "shim/vgpu_shim")
    shutil.copy(CHECKOUT / "pyhooks/vgpu/simulator/layout.py", source / "pyhooks/vgpu/simulator")
    return source / "deploy/helm/vgpu", {"PYTHONPATH": f"{source}/shim:{source}/pyhooks"}
