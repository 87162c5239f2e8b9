"""vLLM's platform layer, by which its server picks its batch sizes. The server needs PyTorch's ROCm build."""

import sys

import pytest

from support import need_module, unshare
from support.client import GIB
from support.devices import CUDA, ROCR

pytestmark = [pytest.mark.slow, pytest.mark.tree("rocm7")]

PROGRAM = """
import sys
sys.path.append("/usr/lib/python3/dist-packages")  # for Debian's amdsmi
from vllm.platforms.rocm import RocmPlatform
print(RocmPlatform.get_device_name(0), RocmPlatform.get_device_total_memory(0))
"""


def test_takes_a_slice_on_the_second_gpu_for_its_device_0(make_bench):
    need_module("vllm")
    bench = make_bench("mi210+mi300x")
    done = bench.vgpu_run(
        *("--gpu", "1", "--memory", "24G", "--", *unshare("--net"), sys.executable, "-c", PROGRAM),
        HOME=bench.folder,
        VLLM_NO_USAGE_STATS="1",
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.splitlines()[-1] == f"AMD_Instinct_MI300X {24 * GIB}"


@pytest.mark.parametrize("name", [CUDA, ROCR])
def test_accepts_a_launchers_choice_among_the_slices_gpus(make_bench, name):
    need_module("vllm")
    bench = make_bench("mi210+mi300x+mi210")
    launcher = [*unshare("--net"), "env", f"{name}=1"]
    done = bench.vgpu_run(
        *("--gpu", "2,1", "--memory", "24G", "--", *launcher, sys.executable, "-c", PROGRAM),
        HOME=bench.folder,
        VLLM_NO_USAGE_STATS="1",
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.splitlines()[-1] == f"AMD_Instinct_MI300X {24 * GIB}"
