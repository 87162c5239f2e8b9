"""What Slurm has given the caller's job, from the job's variables."""

from collections.abc import Mapping

import vgpu_shim
from vgpu.slices.environment import parsed

SHARD_MEMORY = "SLURM_SHARD_MEM_PER_GPU"


def memory_caps(environ: Mapping[str, str]) -> dict[str, int]:
    """Slurm writes `0000:c1:00.0=16384M,...`. A size alone is for every GPU, and a bare number is MiB."""
    caps = {}
    for item in environ.get(SHARD_MEMORY, "").split(","):
        address, _, size = item.strip().rpartition("=")
        size_bytes = parsed(SHARD_MEMORY, f"{size}M" if size.isdecimal() else size, vgpu_shim.parse_size)
        if size_bytes is not None and size_bytes != vgpu_shim.UNLIMITED:
            caps[address.strip().lower() or "*"] = size_bytes
    return caps
