"""The cffi builders of the four native parts. setup.py hands them to setuptools."""

from __future__ import annotations

from pathlib import Path

from cffi import FFI

# setuptools runs this in the project's root and wants paths relative to it.
_CSRC = Path("csrc")
_WARNINGS = ["-std=gnu11", "-Wall", "-Wextra", "-fvisibility=hidden"]


def _files(pattern: str, *folders: str) -> list[str]:
    return sorted(str(path) for folder in folders for path in (_CSRC / folder).rglob(pattern))


def _library(name: str, folders: tuple[str, ...], compile_flags: list[str], link_flags: list[str]) -> FFI:
    """A plain shared library: the linker discards the Python module that cffi wraps around it."""
    builder = FFI()
    builder.set_source(
        f"vgpu_shim.{name}",
        "",
        sources=_files("*.c", *folders),
        depends=_files("*.[hlm]*", *folders),
        include_dirs=[str(_CSRC / folder) for folder in folders],
        extra_compile_args=[*_WARNINGS, "-O2", "-ffunction-sections", "-fdata-sections", *compile_flags],
        extra_link_args=[
            "-Wl,--gc-sections",
            f"-Wl,--version-script={_CSRC / 'exports.map'}",
            *link_flags,
        ],
    )
    return builder


binding = FFI()
binding.cdef(Path("shim/vgpu_shim/_core.cdef").read_text())
binding.set_source(
    "vgpu_shim._core",
    "".join(f'#include "{Path(header).name}"\n' for header in _files("*.h", "core", "binding")),
    sources=_files("*.c", "core", "binding"),
    depends=_files("*.h", "core", "binding"),
    include_dirs=[str(_CSRC / "core"), str(_CSRC / "binding")],
    extra_compile_args=_WARNINGS,
)

# With no libc there is nobody to call for a smashed stack or a checked copy.
_FREESTANDING = ["-ffreestanding", "-fno-stack-protector", "-U_FORTIFY_SOURCE", "-fno-strict-aliasing"]
# Two segments and no RELRO: every mapping and mprotect adds to the start of every process.
_NO_LIBC = ["-nostdlib", "-Wl,-z,defs", "-Wl,-z,noseparate-code", "-Wl,-z,norelro", "-Wl,--as-needed"]

# With no debug sections, which are most of the file: every vgpu-run compares it with its copy.
shim = _library(
    "libvgpu", ("audit", "core"), _FREESTANDING, [*_NO_LIBC, "-Wl,-S", f"-Wl,-T,{_CSRC / 'audit/startup.ld'}"]
)

# It restarts the process, so its constructor must run before any other.
preload = _library("libvgpupreload", ("preload", "core"), _FREESTANDING, [*_NO_LIBC, "-Wl,-z,initfirst"])

simulator = _library("libvgpusim", ("sim",), ["-D_GNU_SOURCE=1", "-pthread"], ["-pthread", "-ldl"])
