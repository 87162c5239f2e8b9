#!python
"""Started by the `vgpu-run` in this folder, which keeps the workload's PYTHONPATH away from it."""

import gc
import os
import sys


def start() -> int:
    gc.disable()  # until the imports are done
    del sys.path[0]  # this folder, where other packages put scripts with any name
    # PYTHONPATH is also the way to an installation by `pip install --target` or by Spack.
    folders = [folder for folder in os.environ.get("VGPU_HELD_PYTHONPATH", "").split(":") if folder]
    if installs := [folder for folder in folders if os.path.exists(f"{folder}/vgpu_shim/_core.abi3.so")]:
        sys.path = [installs[0], *sys.path, *folders]
    from vgpu.cli.run import main

    return main()


sys.exit(start())
