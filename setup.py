"""Hands the cffi builders and vgpu-run's launcher to setuptools; all other metadata is in pyproject.toml."""

import os
import shlex
import sysconfig
from pathlib import Path

from setuptools import Command, setup


class BuildLauncher(Command):
    """Takes the place of build_scripts. csrc/launcher/launcher.c says why vgpu-run is no entry point."""

    def initialize_options(self) -> None:
        self.build_dir = ""

    def finalize_options(self) -> None:
        self.build_dir = self.get_finalized_command("build").build_scripts

    def get_source_files(self) -> list[str]:
        return self.distribution.scripts

    def run(self) -> None:
        source, script = self.get_source_files()
        self.mkpath(self.build_dir)
        self.copy_file(script, str(Path(self.build_dir, ".vgpu-run.py")))
        compiler = shlex.split(os.environ.get("CC") or sysconfig.get_config_var("CC"))
        flags = shlex.split(" ".join(os.environ.get(name, "") for name in ("CFLAGS", "LDFLAGS")))
        self.spawn([*compiler, "-D_GNU_SOURCE=1", "-O2", *flags, source, "-o", f"{self.build_dir}/vgpu-run"])


setup(
    package_dir={"vgpu_shim": "shim/vgpu_shim", "vgpu": "pyhooks/vgpu"},
    cffi_modules=[f"shim/vgpu_shim/_build.py:{name}" for name in ("binding", "shim", "preload", "simulator")],
    scripts=["csrc/launcher/launcher.c", "csrc/launcher/start.py"],
    cmdclass={"build_scripts": BuildLauncher},
    options={"bdist_wheel": {"py_limited_api": "cp310"}},
)
