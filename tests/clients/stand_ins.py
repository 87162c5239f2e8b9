"""Stand-ins for ROCm libraries that JAX and CuPy link and the tests do not use.

Debian has no rocprofiler-sdk or roctracer, and the others would be 1.7 GB more to download. A call into a
stand-in aborts with the function's name unless ANSWERS has it, so no test passes on a made-up result.
"""

import importlib.util
import re
import subprocess
from pathlib import Path

from support import need_module, need_program

# Each library, and what its functions' names start with.
LIBRARIES = {
    "libhipblas.so.3": "hipblas(?!Lt)",
    "libhipblaslt.so.1": "hipblasLt|_ZNK?13hipblaslt_ext",
    "libhiprand.so.1": "hiprand",
    "libhipsolver.so.1": "hipsolver",
    "libhipsparse.so.4": "hipsparse",
    "librccl.so.1": "nccl",
    "librocprofiler-sdk.so.1": "rocprofiler_",
    "librocsolver.so.0": "rocsolver_",
    "libroctracer64.so.4": "roctracer_",
}
# The calls that JAX makes as it starts, and the status that each returns.
ANSWERS = {"hipblasLtCreate": 0, "hipblasLtDestroy": 0, "rocprofiler_force_configure": 1}

_MACROS = r"""
#include <stdio.h>
#include <stdlib.h>
#define ANSWER(name, status) int name(void) { return status; }
#define ABORT(name) void name(void) { fputs(#name " has only a stand-in\n", stderr); abort(); }
"""


def build_stand_ins(toolchain, folder, *packages):
    """Fills `folder` with libraries that define what the Python packages' shared objects import."""
    objects = [file for package in packages for file in _folder_of(package).rglob("*.so")]
    listing = subprocess.check_output([need_program("nm"), "-D", "--undefined-only", *objects], text=True)
    for soname, prefix in LIBRARIES.items():
        imports = re.findall(rf" U ((?:{prefix})\w*)@?([\w.]*)", listing)
        source, versions = folder / f"{soname}.c", folder / f"{soname}.map"
        source.write_text(_MACROS + "\n".join({_definition(name) for name, _ in imports}))
        # The loader wants each version that is imported to exist. It accepts a function that has none.
        versions.write_text("".join({f"{version} {{}};" for _, version in imports if version}) or "{};")
        library = toolchain.library(soname, source, f"-Wl,-soname,{soname},--version-script={versions}")
        (folder / soname).symlink_to(library)


def _folder_of(package):
    need_module(package)
    return Path(importlib.util.find_spec(package).submodule_search_locations[0])


def _definition(name):
    return f"ANSWER({name}, {ANSWERS[name]})" if name in ANSWERS else f"ABORT({name})"
