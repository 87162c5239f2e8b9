"""The real SMI libraries, and the tools built on them, list the slice's GPUs as HIP does."""

import json
import os
import re
import struct

import pytest

from support import hip, need_prefix, need_program, wait_for
from support.client import GIB, MIB, Out

QUARTER = range(76)
AMD_GPUS, AMD_GPU_TYPE = 2, 1
INVALID_INDEX, NOT_FOUND = 1, 31


def with_rocm_smi(bench, tenant, **variables):
    """A client that has started ROCm SMI: the tree's, or else conda-forge's."""
    if not os.environ.get("VGPU_TEST_TREE"):
        library = need_prefix("rocm-smi") / "lib" / "librocm_smi64.so"
        variables["LD_PRELOAD"] = f"{library}:{bench.environment['LD_PRELOAD']}"
    client = tenant.client(**variables)
    client.check("rsmi_init", 0)
    return client


def rocm_smi_view(client):
    """Each GPU's id in the driver, its total bytes and its used bytes."""
    return [
        (
            client.check("rsmi_dev_guid_get", index, Out()).value,
            client.check("rsmi_dev_memory_total_get", index, 0, Out()).value,
            client.check("rsmi_dev_memory_usage_get", index, 0, Out()).value,
        )
        for index in range(client.check("rsmi_num_monitor_devices", Out(4)).value)
    ]


def third_and_first(bench, mode="slice"):
    """8 GiB of GPU 2, then 1 GiB of GPU 0."""
    if mode == "slice":
        return bench.make_slice(
            [8 * GIB, GIB], QUARTER, gpus=[2, 0], variables={"ROCR_VISIBLE_DEVICES": "2,0"}
        )
    return bench.hami(
        ROCR_VISIBLE_DEVICES="2,0",
        HIP_DEVICE_MEMORY_LIMIT="1g",
        HIP_DEVICE_MEMORY_LIMIT_0="8g",
        HSA_CU_MASK="0-1:0-75",
    )


@pytest.mark.parametrize("mode", ["slice", "bare"])
def test_rocm_smi_lists_the_slices_gpus_in_its_order(make_bench, mode):
    bench = make_bench(count=3)
    first, _, third = (gpu.gpu_id for gpu in bench.gpus)
    tenant = third_and_first(bench, mode)
    watcher = with_rocm_smi(bench, tenant)
    assert rocm_smi_view(watcher) == [(third, 8 * GIB, 0), (first, GIB, 0)]
    assert watcher.call("rsmi_dev_id_get", 2, Out()).status == INVALID_INDEX
    assert tenant.usage().processes == ()

    worker = tenant.client()
    worker.allocate(3 * GIB)
    bench.client(ROCR_VISIBLE_DEVICES="2").allocate(5 * GIB)
    assert rocm_smi_view(watcher) == [(third, 8 * GIB, 3 * GIB), (first, GIB, 0)]
    worker.kill()
    assert rocm_smi_view(watcher)[0] == (third, 8 * GIB, 0)
    assert watcher.memory_info()[1] == 8 * GIB


def test_rocm_smi_follows_rocrs_variable_and_not_hips(make_bench):
    bench = make_bench(count=3)
    held = third_and_first(bench)
    for variables, totals in [
        ({"ROCR_VISIBLE_DEVICES": "1,0"}, [GIB]),
        ({"ROCR_VISIBLE_DEVICES": None}, [8 * GIB, GIB]),
        ({"HIP_VISIBLE_DEVICES": "1"}, [8 * GIB, GIB]),
    ]:
        assert [total for _, total, _ in rocm_smi_view(with_rocm_smi(bench, held, **variables))] == totals


def test_rocm_smi_tells_partitions_apart(make_bench):
    bench = make_bench("mi300x-cpx")
    held = bench.make_slice([GIB, 2 * GIB], gpus=[5, 2], variables={"ROCR_VISIBLE_DEVICES": "5,2"})
    listed = with_rocm_smi(bench, held)
    assert listed.check("rsmi_num_monitor_devices", Out(4)).value == 2
    ids = [listed.check("rsmi_dev_guid_get", index, Out()).value for index in range(2)]
    assert ids == [bench.gpus[5].gpu_id, bench.gpus[2].gpu_id]
    # This one passes its index on to other exported functions, which must not translate it again.
    assert [listed.check("rsmi_dev_partition_id_get", index, Out(4)).value for index in range(2)] == [5, 2]


def handles(client, function, *leading):
    count, found = client.check(function, *leading, struct.pack("I", 64), Out(8 * 64)).buffers
    (count,) = struct.unpack("I", count)
    assert client.check(function, *leading, Out(4), None).value == count
    return struct.unpack_from(f"{count}Q", found)


def amd_smi_gpus(client):
    client.check("amdsmi_init", AMD_GPUS)
    sockets = handles(client, "amdsmi_get_socket_handles")
    return [gpu for socket in sockets for gpu in handles(client, "amdsmi_get_processor_handles", socket)]


def kfd_id(client, gpu):
    return struct.unpack_from("Q", client.check("amdsmi_get_gpu_kfd_info", gpu, Out(256)).buffers[0])[0]


def address(gpu):
    domain, bus, device, function = (int(part, 16) for part in re.split("[:.]", gpu.pci_address))
    return domain << 16 | bus << 8 | device << 3 | function


@pytest.mark.tree("rocm7")
@pytest.mark.parametrize("mode", ["slice", "bare"])
def test_amd_smi_hands_out_only_the_slices_gpus(make_bench, mode):
    bench = make_bench(count=3)
    client = third_and_first(bench, mode).client()
    client.allocate(3 * GIB)
    used_bytes = bench.used_bytes(2)
    bench.client(ROCR_VISIBLE_DEVICES="2").allocate(5 * GIB)
    third, first = amd_smi_gpus(client)
    assert [kfd_id(client, third), kfd_id(client, first)] == [bench.gpus[2].gpu_id, bench.gpus[0].gpu_id]
    assert (
        client.check("amdsmi_get_gpu_memory_total", third, 0, Out()).value
        == client.memory_info()[1]
        == 8 * GIB
    )
    assert client.check("amdsmi_get_gpu_memory_usage", third, 0, Out()).value == used_bytes
    assert client.check("amdsmi_get_gpu_vram_usage", third, Out(16)).value == used_bytes // MIB << 32 | 8192

    by_address = [
        client.call("amdsmi_get_processor_handle_from_bdf", address(gpu), Out()) for gpu in bench.gpus
    ]
    assert [(reply.status, reply.value) for reply in by_address] == [(0, first), (NOT_FOUND, 0), (0, third)]
    xgmi = 2
    nearest = client.check("amdsmi_get_link_topology_nearest", third, xgmi, Out(4096)).buffers[0]
    assert struct.unpack_from("I4xQ", nearest) == (1, first)
    outsider = bench.client(ROCR_VISIBLE_DEVICES="1,2")
    for device in range(2):
        outsider.check("hipSetDevice", device)
        hip.copy_round_trip(outsider, outsider.allocate(MIB))
    used = client.check("amdsmi_get_gpu_compute_process_gpus", outsider.pid, b"\xff" * 4, struct.pack("I", 1))
    assert used.values == [0, 1]


@pytest.mark.tree("rocm7")
def test_amd_smi_lists_only_the_slices_partitions_of_a_card(make_bench):
    bench = make_bench("mi300x-cpx")
    held = bench.make_slice([GIB, 2 * GIB], gpus=[5, 2], variables={"ROCR_VISIBLE_DEVICES": "5,2"})
    client = held.client()
    gpus = amd_smi_gpus(client)
    assert [kfd_id(client, gpu) for gpu in gpus] == [bench.gpus[5].gpu_id, bench.gpus[2].gpu_id]
    (socket,) = handles(client, "amdsmi_get_socket_handles")
    by_type = client.check(
        "amdsmi_get_processor_handles_by_type", socket, AMD_GPU_TYPE, Out(64), struct.pack("I", 8)
    )
    assert (by_type.values[1], list(struct.unpack_from("2Q", by_type.buffers[0]))) == (2, gpus)


def answer_of(launcher, *command, **variables):
    done = launcher.run(*command, "--json", **variables)
    assert done.returncode == 0, done.stderr
    answer = json.loads(done.stdout[re.search(r"^[\[{]", done.stdout, re.MULTILINE).start() :])
    return answer.get("gpu_data", answer) if isinstance(answer, dict) else answer


@pytest.fixture
def mixed(make_bench):
    return make_bench("mi355x+mi210+mi300x")


@pytest.mark.tree("rocm7")
def test_amd_smi_shows_the_slice_and_all_else_as_it_is(mixed):
    held = third_and_first(mixed)
    cards = answer_of(mixed, "amd-smi", "static")
    expected = [cards[2], cards[0]]
    for number, (card, size_mib) in enumerate(zip(expected, [8192, 1024], strict=True)):
        card["gpu"], card["vram"]["size"]["value"], card["asic"]["num_compute_units"] = number, size_mib, 72
    assert answer_of(held, "amd-smi", "static") == expected
    whole = answer_of(held, "amd-smi", "static", "--asic", VGPU_REPORT_CUS="card")
    assert [card["asic"]["num_compute_units"] for card in whole] == [304, 256]

    client = held.client()
    by_hip = [client.check("hipDeviceGetPCIBusId", Out(13), 13, n).buffers[0][:-1].decode() for n in range(2)]
    listed = answer_of(held, "amd-smi", "list", "-e")
    assert [(gpu["hip_id"], gpu["bdf"]) for gpu in listed] == list(enumerate(by_hip))


@pytest.mark.tree("rocm7")
def test_rocm_smi_shows_the_slice_and_all_else_as_it_is(mixed):
    held = third_and_first(mixed)
    cards, shown = (answer_of(launcher, "rocm-smi", "--showallinfo") for launcher in (mixed, held))
    assert {name: shown[name] for name in shown if name != "system"} == {
        "card0": cards["card2"],
        "card1": cards["card0"],
    }
    memory = answer_of(held, "rocm-smi", "--showmeminfo", "vram")
    assert [int(card["VRAM Total Memory (B)"]) for card in memory.values()] == [8 * GIB, GIB]

    worker = mixed.client(ROCR_VISIBLE_DEVICES="2")
    hip.copy_round_trip(worker, worker.allocate(GIB))
    assert f"PID {worker.pid} is using 1 DRM device(s):\n0 \n" in held.run("rocm-smi", "--showpidgpus").stdout


@pytest.mark.tree("rocm7")
def test_nvtop_draws_the_slices_memory(make_bench):
    bench = make_bench(count=2)
    held = bench.make_slice(8 * GIB, gpus=[1], variables={"ROCR_VISIBLE_DEVICES": "1"})
    held.client().allocate(3 * GIB)
    bench.client(ROCR_VISIBLE_DEVICES="1").allocate(5 * GIB)
    tmux = [need_program("tmux"), "-S", bench.folder / "tmux", "-f", "/dev/null"]
    nvtop = ["nvtop", "--no-plot", "--config-file", bench.folder / "nvtop.ini"]
    assert held.run(*tmux, "new-session", "-d", "-x", "200", "-y", "30", *nvtop).returncode == 0

    def figures():
        found = re.findall(r"([\d.]+)Gi/([\d.]+)Gi", bench.run(*tmux, "capture-pane", "-p").stdout)
        return len(found) == 2 and found

    try:
        assert wait_for(figures, "nvtop to draw both GPUs") == [("0.000", "192.000"), ("3.000", "8.000")]
    finally:
        bench.run(*tmux, "kill-server")
