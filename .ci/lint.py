"""`./build.sh lint`: runs every check, and fails if any of them does."""

import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

C_FLAGS = {
    "core": ["-ffreestanding"],
    "audit": ["-ffreestanding", "-Icsrc/audit", "-Icsrc/core"],
    "binding": ["-Icsrc/core", "-isystem", sysconfig.get_path("include")],
    "launcher": ["-D_GNU_SOURCE=1"],
    "preload": ["-ffreestanding", "-Icsrc/core"],
    "sim": ["-D_GNU_SOURCE=1"],
}


def commands() -> list[list[str]]:
    python = [sys.executable, "-m"]
    found = [
        [*python, "mypy"],
        [str(Path(sys.executable).with_name("lint-imports")), "--no-cache"],
        [*python, "ruff", "check", ".", ".ci"],
        [*python, "ruff", "format", "--check"],
    ]
    compiler = [*shlex.split(os.environ.get("CC", "cc")), "-O2", "-S", "-o", os.devnull]
    tidy = shutil.which("clang-tidy")
    if not tidy:
        if os.environ.get("CI") == "true":
            sys.exit("lint: clang-tidy is not installed")
        print("lint: skipping clang-tidy, which is not installed")
    for folder, own_flags in C_FLAGS.items():
        flags = ["-std=gnu11", "-Wall", "-Wextra", *own_flags]
        for source in sorted(Path("csrc", folder).rglob("*.c")):
            found.append([*compiler, "-Werror", *flags, str(source)])
            if tidy:
                found.append([tidy, "--quiet", str(source), "--", *flags])
    return found


def passes(command: list[str]) -> bool:
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    if done.returncode != 0:
        print(f"$ {shlex.join(command)}\n{done.stdout}", flush=True)
    return done.returncode == 0


if __name__ == "__main__":
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        results = list(pool.map(passes, commands()))
    print(f"lint: {results.count(False)} of {len(results)} checks found problems")
    sys.exit(not all(results))
