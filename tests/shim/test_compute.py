"""No queue reaches the driver outside its grant, or with an XCD left open."""

import errno
import resource
import struct

import pytest

from support import hip
from support.client import GIB, MIB, Out
from vgpu_shim import parse_cu_list

GRANT = frozenset(range(76, 100))
QUARTER = frozenset(range(76, 152))


def use_every_kind_of_queue(client):
    block = client.allocate(MIB)
    urgent = client.check("hipStreamCreateWithPriority", Out(), 0, -1).value
    for stream in (0, hip.stream(client), urgent):
        client.check("hipMemsetAsync", block, 7, MIB, stream)
        client.check("hipStreamSynchronize", stream)


def masks(bench, gpu=0):
    """The mask of each compute queue, having checked that none ever ran on other CUs."""
    queues = [queue for queue in bench.machine.books().compute_queues if queue.gpu == gpu]
    assert all(None not in queue.ran_with for queue in queues)
    return {queue.mask for queue in queues}


def masked_stream(client, cus):
    words = sum(1 << cu for cu in cus).to_bytes(40, "little")
    return client.call("hipExtStreamCreateWithCUMask", Out(), 10, words)


@pytest.mark.core
@pytest.mark.parametrize("mode", ["slice", "bare"])
@pytest.mark.parametrize(
    "variables",
    [{}, {"HSA_CU_MASK": None}, {"HSA_CU_MASK": "0:0-303"}, {"HSA_CU_MASK_SKIP_INIT": "1"}],
    ids=["as-given", "unset", "widened", "skipped"],
)
def test_every_queue_gets_the_grant_whatever_the_program_sets(bench, mode, variables):
    exported = {"HSA_CU_MASK": "0:76-99"}
    tenant = bench.make_slice(GIB, GRANT, variables=exported) if mode == "slice" else bench.hami(**exported)
    client = tenant.client()
    for name, value in variables.items():
        client.check("setenv", name, value, 1) if value else client.check("unsetenv", name)
    use_every_kind_of_queue(client)
    assert masks(bench) == {GRANT}
    assert len(bench.machine.books().compute_queues) >= 3
    assert client.stderr == ""


@pytest.mark.parametrize("value", ["0xffff", "0x7", "0x" + "f" * 76, "0xff" + "0" * 70])
def test_hips_global_mask_stays_inside_the_grant(bench, value):
    use_every_kind_of_queue(bench.make_slice(GIB, QUARTER).client(ROC_GLOBAL_CU_MASK=value))
    assert masks(bench)
    assert all(queue.cus_reached <= QUARTER for queue in bench.machine.books().compute_queues)


@pytest.mark.parametrize(
    ("asked", "given"),
    [("0-15", "76-91"), ("64-87", "140-151"), ("80-95", "76-151"), ("4-6", "80-87"), ("0-303", "76-151")],
)
def test_bit_k_of_a_stream_mask_is_the_slices_kth_cu(bench, asked, given):
    client = bench.make_slice(GIB, QUARTER).client()
    block = client.allocate(MIB)
    hip.stream(client)
    stream = masked_stream(client, parse_cu_list(asked))
    assert stream.status == 0
    client.check("hipMemsetAsync", block, 7, MIB, stream.value)
    client.check("hipStreamSynchronize", stream.value)
    assert masks(bench) == {QUARTER, parse_cu_list(given)}


def test_a_radeon_counts_and_masks_in_pairs(make_bench):
    bench = make_bench("w7900")
    client = bench.make_slice(GIB, range(24, 48)).client()
    assert hip.attribute(client, hip.CU_COUNT) == 12
    hip.stream(client)
    assert masked_stream(client, {1, 2}).status == 0
    assert masks(bench) == {frozenset(range(24, 48)), frozenset(range(26, 30))}


def test_a_program_can_narrow_its_own_mask(bench):
    held = bench.make_slice(GIB, QUARTER, variables={"HSA_CU_MASK": "0:76-151"})
    use_every_kind_of_queue(held.client(HSA_CU_MASK="0:0-91"))
    assert masks(bench) == {frozenset(range(76, 92))}


def test_a_mask_stays_with_its_gpu_when_a_child_renumbers(make_bench):
    bench = make_bench(count=4)
    tenant = bench.hami(ROCR_VISIBLE_DEVICES="3,1", HSA_CU_MASK="0:0-7;1:8-23")
    use_every_kind_of_queue(tenant.client())
    use_every_kind_of_queue(tenant.client(ROCR_VISIBLE_DEVICES="1"))
    assert (masks(bench, 3), masks(bench, 1)) == ({frozenset(range(8))}, {frozenset(range(8, 24))})


def test_indices_skip_a_gpu_that_the_container_lacks(make_bench):
    bench = make_bench(count=3)
    hidden = bench.machine.environment(bench.command_environment, bench.runtime, hidden_gpus=[0])
    client = bench.hami(**hidden, HSA_CU_MASK="0:0-7;1:8-23", HIP_DEVICE_MEMORY_LIMIT_1="1g").client()
    client.check("hipSetDevice", 1)
    use_every_kind_of_queue(client)
    assert (masks(bench, 2), client.memory_info()[1]) == ({frozenset(range(8, 24))}, GIB)


def test_each_partition_has_its_own_limit_and_mask(make_bench):
    bench = make_bench("mi300x-cpx")
    held = bench.make_slice(
        [GIB, 2 * GIB], range(4, 12), gpus=[5, 2], variables={"ROCR_VISIBLE_DEVICES": "5,2"}
    )
    client = held.client()
    client.check("hipSetDevice", 1)
    use_every_kind_of_queue(client)
    assert (masks(bench, 2), client.memory_info()[1]) == ({frozenset(range(4, 12))}, 2 * GIB)


@pytest.mark.parametrize(
    ("model", "mask", "used", "flaw"),
    [
        ("mi300x", "0:0-2", "0-7", "XCD"),
        ("w7900", "0:0-22", "0-21", "pair"),
        ("w7900", "0:1-4", "2-3", "pair"),
    ],
)
def test_a_mask_that_the_hardware_would_ignore_is_mended_with_one_warning(
    make_bench, model, mask, used, flaw
):
    bench = make_bench(model)
    client = bench.hami_client(HSA_CU_MASK=mask)
    use_every_kind_of_queue(client)
    assert masks(bench) == {parse_cu_list(used)}
    (warning,) = client.stderr.splitlines()
    assert flaw in warning
    assert warning.endswith(f"using CUs {used}")


@pytest.mark.parametrize(
    "mask", ["0-75", "0:75-0", "0:0x0", "0:1,1", "0:1,,2", "0:304-400", "1:0-75", "500:0-7"]
)
def test_a_mask_that_rocr_would_drop_refuses_the_gpu(bench, mask):
    client = bench.hami_client(HSA_CU_MASK=mask)
    assert client.call("hipStreamCreate", Out()).status != 0
    assert bench.machine.books().queues == []
    (line,) = client.stderr.splitlines()
    assert line.startswith("vgpu: refusing the GPU: HSA_CU_MASK")


def create_queue(client, agent, private_bytes=-1):
    return client.call("hsa_queue_create", agent, 64, 0, None, None, private_bytes, -1, Out())


def test_a_queue_whose_mask_the_driver_rejects_is_not_handed_out(bench):
    client = bench.make_slice(GIB, GRANT).client()
    (agent,) = hip.hsa_gpus(client)
    bench.machine.fail_next("SET_CU_MASK", errno.EINVAL, count=100)
    assert create_queue(client, agent).status != 0
    queues = bench.machine.books().compute_queues
    # ROCr 7 crashes if its own utility queue is refused, so that one stays.
    assert sum(queue.live for queue in queues) == (bench.runtime.version >= (7,))
    assert not any(queue.packets for queue in queues)
    assert "did not take its CU mask" in client.stderr


def test_a_hip_program_gets_errors_if_the_driver_rejects_its_masks(bench):
    client = bench.make_slice(GIB, GRANT).client()
    # HIP 7 aborts at a queue's error if that would leave a core dump.
    client.check("setrlimit", resource.RLIMIT_CORE, bytes(16))
    block = client.allocate(MIB)
    bench.machine.fail_next("SET_CU_MASK", errno.EINVAL, count=100)
    stream = client.call("hipStreamCreate", Out())
    packets = [queue.packets for queue in bench.machine.books().compute_queues]
    assert stream.status != 0 or client.call("hipMemsetAsync", block, 7, MIB, stream.value).status != 0
    assert [queue.packets for queue in bench.machine.books().compute_queues] == packets
    assert client.finish() == 0


@pytest.mark.tree("rocm7")
def test_work_on_the_default_stream_ends_in_an_error_too(bench):
    client = bench.make_slice(GIB, GRANT).client()
    client.check("setrlimit", resource.RLIMIT_CORE, bytes(16))
    block = client.allocate(MIB)
    bench.machine.fail_next("SET_CU_MASK", errno.EINVAL, count=100)
    client.call("hipMemset", block, 7, MIB)
    assert client.call("hipMemset", block, 7, MIB).status != 0
    assert client.call("hipDeviceSynchronize").status != 0
    assert client.finish() == 0


def test_the_next_queue_is_granted_after_one_was_refused(bench):
    client = bench.make_slice(GIB, GRANT).client()
    (agent,) = hip.hsa_gpus(client)
    assert create_queue(client, agent).status == 0
    bench.machine.fail_next("SET_CU_MASK", errno.EINVAL)
    assert create_queue(client, agent).status != 0
    assert create_queue(client, agent).status == 0
    assert [queue.mask for queue in bench.machine.books().compute_queues if queue.live] == [GRANT] * 3


def test_the_sixth_argument_of_hsa_queue_create_reaches_the_runtime(bench):
    """It is the scratch that each thread may need, and 1 MiB is more than any queue can have."""
    client = bench.make_slice(GIB, GRANT).client()
    (agent,) = hip.hsa_gpus(client)
    assert [create_queue(client, agent, size).status for size in (MIB, 0)] == [0x1008, 0]


def test_a_drm_compute_queue_is_refused_since_it_has_no_mask(bench):
    client, _ = bench.make_slice(GIB, GRANT).light_client()
    render_node = client.open(f"/dev/dri/renderD{bench.gpus[0].render_minor}")
    reply = client.call("drmIoctl", render_node, 0xC0486456, struct.pack("3I60x", 1, 0, 1))
    assert (reply.status, reply.errno) == (-1, errno.EPERM)


@pytest.mark.parametrize(
    ("granted", "variable", "priority"),
    [("bare", "0", 15), ("bare", "1", 0), ("high", None, 15), ("low", "0", 0), ("high", "1", 0)],
)
def test_priority_reaches_every_queue_and_a_variable_can_only_lower_a_grants(
    bench, granted, variable, priority
):
    tenant = bench.hami() if granted == "bare" else bench.make_slice(GIB, priority=granted)
    use_every_kind_of_queue(tenant.client(AMD_TASK_PRIORITY=variable))
    assert {queue.priority for queue in bench.machine.books().compute_queues} == {priority}
