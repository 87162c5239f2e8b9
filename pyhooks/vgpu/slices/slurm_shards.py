"""Sizes a request from a Slurm job's shards.

A job's variables say how many shards it has, but not how many make a GPU. `scontrol` is asked for that.
"""

import re
import subprocess
from collections.abc import Mapping
from fractions import Fraction

from vgpu.base.options import option
from vgpu.base.units import WHOLE, Share, format_count, format_size
from vgpu.errors import VgpuError
from vgpu.hardware.topology import Gpu
from vgpu.request.parse import Request
from vgpu.slices.host import Host
from vgpu.slices.slurm import SHARDS

_TIMEOUT_SECONDS = 10
_OUTPUT_VARIABLES = ("SCONTROL_", "SLURM_JSON", "SLURM_YAML", "SLURM_CLUSTERS")
_COUNT = r"(\d{1,9})([kKM]?)"
_MULTIPLIERS = {"": 1, "k": 1 << 10, "K": 1 << 10, "M": 1 << 20}


def sized_by_shards(request: Request, host: Host) -> Request:
    """With no size, a task gets its part of the shards. A size stays as given, with a note if it is more."""
    outer = host.outer_limits()
    # A slice or a kernel cap has a size already.
    if any(bound.memory_bytes is not None for bound in (outer.bounds or {}).values()):
        return request
    has_size = request.memory is not None or request.names_cus
    try:
        fraction = _fraction_of_gpu(host.environ)
    except VgpuError as error:
        if has_size:
            return request
        raise VgpuError(
            f"cannot size the slice from the job's shards: {error.problem}", f"give {option('memory')}"
        ) from error
    if has_size:
        gpu = next(gpu for gpu in host.gpus() if outer.bounds is None or gpu.id in outer.bounds)
        return request._replace(notes=(*request.notes, *_excess_notes(request, fraction, gpu, host)))
    share = Share(*(fraction / _tasks_on_node(host.environ)).as_integer_ratio())
    # Where the admin allows no shared CUs, a job gets the same share of them as its own.
    return request._replace(memory=share, cores=None if host.policy().shared_cores_percent else share)


def _excess_notes(request: Request, fraction: Fraction, gpu: Gpu, host: Host) -> list[str]:
    card_bytes = gpu.memory_bytes or 0
    cus = request.cu_masks[0].bit_count() if request.cu_masks else request.cus
    memory = request.memory or (Share(cus, gpu.cus) if cus else request.cores or WHOLE)
    wanted_bytes = memory.of(card_bytes) if isinstance(memory, Share) else memory
    if wanted_bytes <= card_bytes * fraction:
        return []
    shards = format_count(int(host.environ[SHARDS]), "shard")
    return [
        f"this is more memory than the job's {shards} ({format_size(int(card_bytes * fraction))}),"
        " so another job may find no room (ask Slurm for more shards)"
    ]


def _fraction_of_gpu(environ: Mapping[str, str]) -> Fraction:
    """Of a step whose shards are on several GPUs, the least that it has of any."""
    if not re.fullmatch(r"[1-9][0-9]{0,8}", environ[SHARDS]):
        raise VgpuError(f"{SHARDS}={environ[SHARDS][:80]!r} is not a count")
    job, node = environ.get("SLURM_JOB_ID"), environ.get("SLURMD_NODENAME")
    if not job or not node:
        raise VgpuError(f"{SHARDS} is set, but SLURM_JOB_ID or SLURMD_NODENAME is not")
    step_shards = int(environ[SHARDS])
    pairs = _job_shards(environ, job, node)
    if not pairs:
        total = _shards_per_gpu(environ, node)
        pairs = [(total, total)]
    return min(Fraction(min(step_shards, held), total) for held, total in pairs)


def _job_shards(environ: Mapping[str, str], job: str, node: str) -> list[tuple[int, int]]:
    """Held and total shards on each of the job's GPUs. From 23.11, Slurm prints `GRES=shard:3(0/4,3/4)`."""
    # For the last task of an array, or a heterogeneous job, it prints other jobs too.
    for record in re.split(r"^JobId=", _scontrol(environ, "--details", "show", "job", job), flags=re.M):
        for nodes, gres in re.findall(r"^ +Nodes=(\S+) .* GRES=(\S*)", record, re.M):
            counts = ",".join(re.findall(r"\bshard:[^(,]*\(([0-9/,]+)\)", gres))
            if counts and record.startswith(f"{job} ") and node in _expand(environ, nodes):
                pairs = re.findall(r"\b([1-9]\d*)/([1-9]\d*)", counts)
                return [(int(held), int(total)) for held, total in pairs]
    return []


def _shards_per_gpu(environ: Mapping[str, str], node: str) -> int:
    """Before 23.11, Slurm gives only totals for each type: `Gres=gpu:a:2(S:0),shard:a:8(S:0)`."""
    text = _scontrol(environ, "--details", "show", "node", node)
    gres = "".join(re.findall(r"^ +Gres=(\S+)", text, re.M))
    index = (environ.get("SLURM_STEP_GPUS") or environ.get("SLURM_JOB_GPUS", "")).partition(",")[0]
    kind = "(?:[^:,(]+:)*"
    # GresUsed has the indices of the GPUs in use, by type.
    for name, indices in re.findall(r"\bshard:([^:,(]+):\w+\(IDX:([0-9,-]+)\)", text):
        if f"gpu:{name}:" in gres and index in _expand(environ, f"[{indices}]"):
            kind = f"{re.escape(name)}:"
    gpus, shards = (
        _sum_counts(rf"(?:^|,){name}:{kind}{_COUNT}(?=[(,]|$)", gres) for name in ("gpu", "shard")
    )
    if not gpus or not shards:
        raise VgpuError(f"Slurm lists no shards of a GPU on {node} (Gres={gres})")
    # Where they do not divide evenly, round towards the smaller shard.
    return -(-shards // gpus)


def _sum_counts(pattern: str, text: str) -> int:
    return sum(int(digits) * _MULTIPLIERS[suffix] for digits, suffix in re.findall(pattern, text))


def _tasks_on_node(environ: Mapping[str, str]) -> int:
    """The step's tasks share its shards. `2(x3),1` is two tasks on each of three nodes, then one."""
    position = _sum_counts(f"^{_COUNT}$", environ.get("SLURM_NODEID", ""))
    runs = re.findall(r"([1-9]\d{0,8})(?:\(x(\d{1,9})\))?", environ.get("SLURM_STEP_TASKS_PER_NODE", ""))
    for tasks, nodes in runs:
        position -= int(nodes or 1)
        if position < 0:
            return int(tasks)
    return 1


def _expand(environ: Mapping[str, str], names: str) -> list[str]:
    """A list such as `node[1-4],big`. scontrol expands it without asking the controller."""
    return _scontrol(environ, "show", "hostnames", names).split() if "[" in names else names.split(",")


def _scontrol(environ: Mapping[str, str], *words: str) -> str:
    try:
        done = subprocess.run(
            ["scontrol", *words],
            # These change what it prints, or which cluster it asks.
            env={name: value for name, value in environ.items() if not name.startswith(_OUTPUT_VARIABLES)},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
            timeout=_TIMEOUT_SECONDS,
            check=False,
        )
    except OSError as error:
        raise VgpuError(f"cannot run scontrol: {error.strerror}") from error
    except subprocess.TimeoutExpired as error:
        raise VgpuError(f"scontrol did not answer in {_TIMEOUT_SECONDS} s") from error
    if done.returncode:
        raise VgpuError(f"scontrol says: {' '.join((done.stderr or done.stdout).split())[:200]}")
    return done.stdout
