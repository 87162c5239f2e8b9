"""Builds and runs the parsers' fuzz target. As a program, it is `./build.sh fuzz [SECONDS]`."""

from __future__ import annotations

import argparse
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from support import CHECKOUT
from support.toolchain import Toolchain

CORE = CHECKOUT / "csrc" / "core"
# Older sanitizer runtimes cannot cope with the address randomisation of newer kernels.
FIXED_ADDRESSES = ("setarch", "x86_64", "--addr-no-randomize")
SEEDS = (
    b"s4096m",
    b"s 1.5 GiB\r",
    b"s0",
    b"m0,2-3:0-75,80;1:0xff00",
    b"c0-75,80,82-303",
    b"c0xfffff0",
    b"v1,GPU-1234567890abcdef,5",
    b"g\x00\x18\x00\x01\x00\x00\x00",
    b"l\x00\x0c\x00\x02\x00\x00\x00",
)


def build_with_core(toolchain: Toolchain, source: str, sanitizers: str) -> Path:
    sources = [CHECKOUT / "tests" / "core" / source, *sorted(CORE.glob("*.c"))]
    flags = (f"-fsanitize={sanitizers}", "-fno-sanitize-recover=all", f"-iquote{CORE}", "-pthread")
    return toolchain.build(Path(source).stem, *flags, *sources, compiler="clang")


def build_target(toolchain: Toolchain) -> Path:
    return build_with_core(toolchain, "fuzz_parsers.c", "fuzzer,address,undefined")


def fuzz_command(target: Path, folder: Path, *options: str) -> list[str | Path]:
    """The corpus grows in `folder`, and an input that fails is saved there."""
    corpus = folder / "corpus"
    corpus.mkdir(parents=True, exist_ok=True)
    for index, seed in enumerate(SEEDS):
        (corpus / f"seed-{index}").write_bytes(seed)
    limits = ("-max_len=256", "-timeout=20", f"-artifact_prefix={folder}/")
    return [*FIXED_ADDRESSES, target, *limits, *options, corpus]


def main() -> int:
    parser = argparse.ArgumentParser(prog="build.sh fuzz")
    parser.add_argument("seconds", nargs="?", type=int, default=60)
    seconds = max(parser.parse_args().seconds, 1)
    if not shutil.which("clang"):
        sys.exit("build.sh: fuzzing needs clang and its runtime (Debian: apt install clang libclang-rt-dev)")
    with tempfile.TemporaryDirectory() as built:
        target = build_target(Toolchain(Path(built)))
        return subprocess.call(
            fuzz_command(target, CHECKOUT / "build" / "fuzz", f"-max_total_time={seconds}")
        )


if __name__ == "__main__":
    sys.exit(main())
