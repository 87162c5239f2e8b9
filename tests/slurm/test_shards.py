"""What one node with Debian 12's Slurm cannot show: later versions, several nodes, and a failing scontrol."""

import pytest

from cli.commands import assert_refused, dry_run, variable_of
from support.client import MIB
from vgpu.placement.policy import Policy

# In the layout that Slurm 26.05 prints. The first record is another task of the same array.
JOBS = """JobId=71 ArrayJobId=7 ArrayTaskId=0 JobName=train
     Nodes=gpu1 CPU_IDs=0 Mem=0 GRES=shard:4(4/4,0/4)

JobId=7 ArrayJobId=7 ArrayTaskId=1 JobName=train
   JOB_GRES=shard:16
     Nodes=gpu1,gpu3 CPU_IDs=0 Mem=0 GRES=shard:3(0/4,3/8)
     Nodes=gpu2 CPU_IDs=0-1 Mem=0 GRES=nic:1(IDX:0),shard:mi300x:10(6/6,4/6)
   TresPerNode=gres/shard:3
"""


def job(bench, scontrol, **variables):
    script = bench.folder / "scontrol"
    script.write_text(f"#!/bin/sh\n{scontrol}\n")
    script.chmod(0o755)
    return {
        "PATH": f"{bench.folder}:{bench.command_environment['PATH']}",
        "SLURM_JOB_ID": "7",
        "SLURMD_NODENAME": "gpu1",
        "SLURM_SHARDS_ON_NODE": "3",
        **variables,
    }


@pytest.mark.parametrize(
    ("variables", "parts", "whole"),
    [
        ({}, 3, 8),
        ({"SLURM_SHARDS_ON_NODE": "1"}, 1, 8),
        ({"SLURMD_NODENAME": "gpu2", "SLURM_SHARDS_ON_NODE": "10"}, 4, 6),
        ({"SLURMD_NODENAME": "gpu3", "SLURM_NODEID": "2", "SLURM_STEP_TASKS_PER_NODE": "4(x2),3"}, 1, 8),
    ],
)
def test_a_later_slurm_gives_the_shards_of_each_gpu(bench, variables, parts, whole):
    (gpu,) = dry_run(bench, **job(bench, f"echo '{JOBS}'", **variables))["gpus"]
    assert gpu["memory_bytes"] == Policy().bookable_bytes(bench.gpus[0]) * parts // whole // MIB * MIB


def test_a_slice_in_a_job_is_not_divided_again(bench):
    done = bench.vgpu_run("--memory", "1G", "vgpu-run", "--dry-run", **job(bench, f"echo '{JOBS}'"))
    assert "HIP_DEVICE_MEMORY_LIMIT=1024m" in done.stdout, done.stderr


def test_without_an_answer_only_a_command_with_a_size_runs(bench):
    variables = job(bench, "echo Unable to contact slurm controller >&2; exit 1")
    assert_refused(bench.vgpu_run("true", **variables), "job's shards", "Unable to contact", "--memory")
    done = bench.vgpu_run("--memory", "1G", "true", **variables)
    assert (done.returncode, done.stderr) == (0, "")
    assert_refused(
        bench.vgpu_run("true", **{**variables, "SLURM_SHARDS_ON_NODE": "-1"}), "'-1' is not a count"
    )


def test_slurm_s_copies_of_one_choice_all_count_from_the_slice_s_first_gpu(make_bench):
    bench = make_bench(count=2)
    names = ("SLURM_JOB_GPUS", "ROCR_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL")
    client = bench.run_client("--memory", "1G", **dict.fromkeys(names, "1"))
    client.allocate(256 * MIB)
    assert (bench.used_bytes(0), bench.used_bytes(1) >= 256 * MIB) == (0, True)
    assert variable_of(client, "GPU_DEVICE_ORDINAL") == "0"
