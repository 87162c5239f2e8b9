"""Ray's look-up of GPUs. Ray itself is never started: it would probe an outside address."""

import os
import sys

import pytest

from support import need_module, unshare
from support.devices import CUDA, hip_devices

pytestmark = pytest.mark.slow

PROGRAM = """
import os, sys
sys.path.append("/usr/lib/python3/dist-packages")  # for Debian's amdsmi
from ray._private.accelerators.amd_gpu import AMDGPUAcceleratorManager as manager
ids = manager.get_current_process_visible_accelerator_ids()
print(ids, manager.get_current_node_num_accelerators(), flush=True)
manager.set_current_process_visible_accelerator_ids(ids[1:])
os.execv(sys.argv[-1], sys.argv[-1:])
"""


def test_finds_the_slices_gpus_and_gives_a_worker_the_second(make_bench):
    need_module("ray")
    bench = make_bench(count=4)
    command = [*unshare("--net"), sys.executable, "-c", PROGRAM]
    worker = bench.run_client("--memory", "1G", "--", *command, HOME=bench.folder, **{CUDA: "3,1"})
    assert hip_devices(bench, worker) == [1]
    ids, _, count = worker.stdout.strip().rpartition(" ")
    assert ids == "['0', '1']"
    if os.environ.get("VGPU_TEST_TREE") == "rocm7":  # only that has AMD SMI
        assert count == "2"
