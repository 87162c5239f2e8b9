"""The out-of-memory line says who refused, numbers the GPU as the commands do, and gives a fix that works."""

import errno
import os
import random
import re
import shlex

import pytest

from support.client import GIB, MIB, OUT_OF_MEMORY
from vgpu.base.units import format_size

PR_SET_NAME = 15


def test_the_line_and_the_report_agree_and_the_fix_works(make_bench):
    bench = make_bench("mi210:4")
    # As in a container, which lacks the other GPUs' render nodes.
    hidden = ",".join(str(gpu.render_minor) for gpu in bench.gpus[:2])
    options = ("--name", "train", "--gpu", "2", "--memory", "2G", "--report")
    client = bench.run_client(*options, "--", "env", f"VGPU_SIM_HIDDEN={hidden}", "env")
    client.allocate(GIB)
    assert client.try_allocate(1536 * MIB) == OUT_OF_MEMORY
    used = format_size(bench.used_bytes(2))
    assert client.messages == [
        f"vgpu: out of memory on GPU 2: 1.5 GiB requested, and slice 'train' is using {used} of its 2 GiB, of"
        " which 128 MiB is kept for the ROCm runtime (use less, or run: vgpu resize train --memory 3G)"
    ]
    assert bench.vgpu(*shlex.split(re.search(r"run: vgpu (.*)\)", client.messages[0])[1])).returncode == 0
    client.allocate(1536 * MIB)
    assert client.finish() == 0
    assert "vgpu-run: GPU 2: peak" in client.stderr


def test_sizes_are_spelt_as_the_commands_spell_them_and_the_advised_limit_fits(bench):
    chance = random.Random(3)
    for shift in (13, 15, 17, 19, 22, 25):
        size_bytes = chance.randrange(1 << shift - 1, 1 << shift) * 4096
        held = bench.make_slice(16 * MIB)
        client, route = held.light_client()
        assert client.try_allocate(size_bytes, route) == OUT_OF_MEMORY
        assert f": {format_size(size_bytes)} requested" in client.stderr
        amount, unit = re.search(r"--memory (\d+)([MG])\)", client.stderr).groups()
        held.resize(int(amount) * {"M": MIB, "G": GIB}[unit])
        client.allocate(size_bytes, route)
        client.kill()


@pytest.mark.parametrize(
    ("variables", "size_gib", "fix"),
    [
        ({}, 2, "use less, or start with HIP_DEVICE_MEMORY_LIMIT=3G"),
        ({"KUBERNETES_SERVICE_HOST": "api"}, 2, "use less, or give the container 3 GiB of GPU memory"),
        ({}, 500, "use less: the whole GPU has 192 GiB"),
    ],
)
def test_the_fix_suits_what_set_the_limit(make_bench, variables, size_gib, fix):
    variables = {"KUBERNETES_SERVICE_HOST": None, **variables}
    client, route = make_bench("mi300x").hami(HIP_DEVICE_MEMORY_LIMIT="1G", **variables).light_client()
    assert client.try_allocate(size_gib * GIB, route) == OUT_OF_MEMORY
    assert "and the slice is using 0 bytes of its 1 GiB" in client.stderr
    assert client.stderr.endswith(f"({fix})\n")


@pytest.mark.core
def test_a_refusal_by_the_card_names_the_holders(make_bench):
    bench = make_bench("mi210")
    held = bench.make_slice(32 * GIB)
    outsiders = []
    for launcher, size_gib in ((bench, 1), (bench, 40), (held, 8), (bench, 2), (bench, 10)):
        outsider, route = launcher.light_client()
        outsider.call("prctl", PR_SET_NAME, "a\x1b[2J\nb")
        outsider.allocate(size_gib * GIB, route)
        outsiders.append(f"PID {outsider.pid} (a?[2J?b, uid {os.geteuid()}) holds {size_gib} GiB")
    client = held.client()
    assert client.try_allocate(8 * GIB) == OUT_OF_MEMORY
    (line,) = client.messages
    assert "GPU 0: 8 GiB requested, and slice 'test' has room, but the card refused it with" in line
    assert f" free; {outsiders[1]}, {outsiders[4]}, {outsiders[3]} (vgpu ps" in line
    assert [gpu.refusal_count for gpu in held.usage().gpus.values()] == [0]
    client.allocate(GIB)


def test_a_driver_that_refuses_with_room_to_spare_blames_no_neighbour(bench):
    neighbour, route = bench.light_client()
    neighbour.allocate(GIB, route)
    client, route = bench.make_slice(4 * GIB).light_client()
    bench.machine.fail_next("ALLOC_MEMORY_OF_GPU", errno.ENOMEM)
    assert client.try_allocate(GIB, route) == OUT_OF_MEMORY
    assert "dmem.max" in client.stderr
    assert "PID" not in client.stderr
