#!python
"""Started by the `vgpu-run` in this folder, which keeps the workload's Python variables away from it."""

import gc
import os
import sys

_HELD_PREFIX = "VGPU_HELD_"


def start() -> int:
    gc.disable()  # until the imports are done
    # Python has read its variables by now, so they can have their names back.
    for name in [name for name in os.environ if name.startswith(_HELD_PREFIX)]:
        os.environ[name.removeprefix(_HELD_PREFIX)] = os.environ.pop(name)
    scripts = sys.path.pop(0)  # where other packages put scripts with any name
    # Python does not look here after `pip install --user` if the workload moves or forbids that folder.
    sys.path.append("{}/../lib/python{}.{}/site-packages".format(scripts, *sys.version_info))
    _use_install_on_pythonpath()
    from vgpu.cli.run import main

    return main()


def _use_install_on_pythonpath() -> None:
    """As after `pip install --target`, or with Spack. Only vgpu's own packages come before the usual ones."""
    folders = [folder for folder in os.environ.get("PYTHONPATH", "").split(":") if folder]
    if installs := [folder for folder in folders if os.path.exists(f"{folder}/vgpu_shim/_core.abi3.so")]:
        from importlib.machinery import ModuleSpec, PathFinder

        class Finder:
            def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
                return PathFinder.find_spec(name, installs) if name in ("vgpu", "vgpu_shim") else None

        sys.meta_path.insert(0, Finder())
        sys.path += folders


sys.exit(start())
