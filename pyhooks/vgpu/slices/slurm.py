"""What Slurm has given the caller's job, from the job's variables."""

from collections.abc import Mapping

import vgpu_shim
from vgpu.slices.environment import CUDA_VISIBLE, HIP_VISIBLE, VISIBLE, parsed

SHARDS = "SLURM_SHARDS_ON_NODE"
SHARD_MEMORY = "SLURM_SHARD_MEM_PER_GPU"

_COUNTED_AFTER_ROCR = (CUDA_VISIBLE, HIP_VISIBLE, "GPU_DEVICE_ORDINAL")


def has_gpus(environ: Mapping[str, str]) -> bool:
    return "SLURM_STEP_GPUS" in environ or "SLURM_JOB_GPUS" in environ


def with_gpus_renumbered(environ: Mapping[str, str]) -> Mapping[str, str]:
    """By default Slurm writes the same GPU numbers into a variable for each vendor.

    HIP applies CUDA's to the GPUs that ROCr's has left, so 1 in both selects nothing. They mean one choice.
    """
    listed = environ.get(VISIBLE)
    if not listed or not has_gpus(environ):
        return environ
    from_zero = ",".join(map(str, range(listed.count(",") + 1)))
    return {**environ, **{name: from_zero for name in _COUNTED_AFTER_ROCR if environ.get(name) == listed}}


def has_shards_of_unknown_size(environ: Mapping[str, str]) -> bool:
    return bool(environ.get(SHARDS)) and not environ.get(SHARD_MEMORY)


def memory_caps(environ: Mapping[str, str]) -> dict[str, int]:
    """Slurm writes `0000:c1:00.0=16384M,...`. A size alone is for every GPU, and a bare number is MiB."""
    caps = {}
    for item in environ.get(SHARD_MEMORY, "").split(","):
        address, _, size = item.strip().rpartition("=")
        size_bytes = parsed(SHARD_MEMORY, f"{size}M" if size.isdecimal() else size, vgpu_shim.parse_size)
        if size_bytes is not None and size_bytes != vgpu_shim.UNLIMITED:
            caps[address.strip().lower() or "*"] = size_bytes
    return caps
