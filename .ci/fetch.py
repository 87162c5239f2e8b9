"""Unpacks the conda-forge packages that the slow tests run against into .tools/."""

import asyncio
import os
from pathlib import Path

from rattler import VirtualPackage, install, solve

TOOLS = Path(__file__).resolve().parents[1] / ".tools"
PREFIXES = {
    "rocm-6.0.2": "hip-runtime-amd=6.0.2",
    "rocm-smi": "rocm-smi=7.0.2",
    "jemalloc": "libjemalloc=5",
    "podman": "podman=5.8 crun runc openssh",
    "apptainer": "apptainer=1.4",
    "compose": "docker-compose=5",
    # From 1.35 a kubelet refuses cgroup v1.
    "kubernetes": "etcd kubernetes-server=1.34 kubernetes-client=1.34 kubernetes-helm",
    **{f"glibc-{version}": f"sysroot_linux-64={version}" for version in ("2.17", "2.28", "2.34", "2.39")},
}


async def main() -> None:
    for name, package in PREFIXES.items():
        print(f"fetching {package}", flush=True)
        records = await solve(["conda-forge"], package.split(), virtual_packages=VirtualPackage.detect())
        await install(records, TOOLS / name, show_progress=False)


if __name__ == "__main__":
    asyncio.run(main())
    # rattler's threads can crash an interpreter that is shutting down.
    os._exit(0)
