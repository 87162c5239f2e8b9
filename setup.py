"""Hands the four cffi builders to setuptools; all other metadata is in pyproject.toml."""

from setuptools import setup

setup(
    package_dir={"vgpu_shim": "shim/vgpu_shim", "vgpu": "pyhooks/vgpu"},
    cffi_modules=[f"shim/vgpu_shim/_build.py:{name}" for name in ("binding", "shim", "preload", "simulator")],
    options={"bdist_wheel": {"py_limited_api": "cp310"}},
)
