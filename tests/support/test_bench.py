"""The parts of the test bench whose faults the other tests would hide."""

import struct

import pytest

from support.bench import kfd_vram_bytes
from support.client import MIB, ByValue, ClientError, Out


def test_the_books_that_judge_real_hardware_agree_with_the_simulators(bench):
    parent = bench.client()
    parent.fork().allocate(64 * MIB)
    parent.allocate(32 * MIB)
    bench.machine.refresh_sysfs()
    assert kfd_vram_bytes(bench.sysroot, bench.gpus[0].gpu_id, bench.pids()) == bench.used_bytes() == 96 * MIB


def test_struct_passed_by_value_reaches_the_callee(bench):
    reply = bench.client().check("hipMalloc3D", Out(32), ByValue(struct.pack("3Q", 1024, 512, 16)))
    assert struct.unpack("4Q", reply.buffers[0])[1:] == (1024, 1024, 512)
    assert bench.used_bytes() == 8 * MIB


def test_client_that_crashes_fails_the_test(bench):
    with pytest.raises(ClientError, match="ended with status -9"):
        bench.client().call("raise", 9)
