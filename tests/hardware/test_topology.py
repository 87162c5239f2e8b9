import shutil

import pytest

from hardware.trees import GIB, MI300X, MI300X_CPX, W7900, Tree, unpack_dump
from vgpu.hardware.topology import count_hidden_gpus, find_gpu, read_gpus
from vgpu_shim import select_visible


@pytest.fixture
def tree(tmp_path):
    return Tree(tmp_path)


def assert_each_is_selectable(gpus):
    """By its id here, and by its token in ROCr's grammar."""
    for gpu in gpus:
        assert not set(gpu.id) & set(",:;")
        assert find_gpu(gpus, gpu.id.upper()) is gpu
        assert select_visible(gpu.visible_token, [other.unique_id for other in gpus]) == [gpu.index]


@pytest.mark.parametrize(
    ("properties", "queues", "processes"),
    [
        (MI300X, 24, 13),
        (MI300X_CPX, 24, 6),
        (W7900 | {"gfx_target_version": 100100}, 24, 8),
        (W7900 | {"gfx_target_version": 100300}, 8, 4),
        (W7900, 8, 4),
        (W7900 | {"gfx_target_version": 110501}, 8, 4),
        (W7900 | {"gfx_target_version": 120001}, 4, 2),
        (W7900 | {"num_cp_queues": 14}, 14, 7),
        (W7900 | {"num_cp_queues": 1}, 1, 1),
    ],
    ids=["mi300x", "cpx", "rdna1", "rdna2", "rdna3", "apu", "rdna4", "num_kcq=2", "one-slot"],
)
def test_queue_slots_bound_the_processes_that_run_at_once(tree, properties, queues, processes):
    tree.add(properties)
    (gpu,) = read_gpus(tree.root)
    assert (gpu.queue_slots, gpu.process_slots) == (queues, processes)


def test_mixed_types_keep_their_own_shapes(tree):
    tree.add(MI300X, hive_id=7)
    tree.add(W7900, 48 * GIB)
    tree.add_pci(
        "0000:01:00.0", current_compute_partition="SPX", current_memory_partition="NPS1", numa_node=3
    )
    instinct, radeon = read_gpus(tree.root)
    assert (instinct.model.name, instinct.series, instinct.gfx) == ("MI300X", "CDNA3", "gfx942")
    assert (instinct.cus, instinct.xcds, instinct.engines_per_xcd, instinct.cus_per_wgp) == (304, 8, 4, 1)
    assert (instinct.compute_partition, instinct.memory_partition, instinct.partition) == (
        "SPX",
        "NPS1",
        None,
    )
    assert (instinct.numa_node, instinct.hive_id, instinct.gpu_id) == (3, 7, 1001)
    assert (radeon.cus, radeon.xcds, radeon.engines_per_xcd, radeon.cus_per_wgp) == (96, 1, 6, 2)
    assert (radeon.memory_bytes, radeon.pci_address, radeon.numa_node) == (48 * GIB, "0000:02:00.0", 0)
    assert radeon.id == radeon.visible_token == "GPU-00000000000000a2"


def test_nodes_are_in_numeric_order(tree):
    for _ in range(11):
        tree.add(W7900)
    assert [gpu.node for gpu in read_gpus(tree.root)] == list(range(1, 12))


def test_the_live_topology_wins_over_the_catalogue(tree):
    tree.add(MI300X, 196288 << 20, simd_count=1152)
    [gpu] = read_gpus(tree.root)
    assert (gpu.model.name, gpu.cus, gpu.memory_bytes) == ("MI300X", 288, 196288 << 20)


def test_an_unknown_chip_is_described_from_the_topology_alone(tree):
    tree.add(MI300X, device_id=0x7FFF)
    tree.add(W7900, device_id=0x7FFE, gfx_target_version=130001)
    twin, future = read_gpus(tree.root)
    assert (twin.model, twin.series, twin.cus, twin.xcds) == (None, "CDNA3", 304, 8)
    assert (future.model, future.series, future.gfx, future.cus_per_wgp) == (None, None, "gfx1301", 2)


@pytest.mark.parametrize("device_id", [0x74A1, 0x7FFF], ids=["known", "unknown"])
@pytest.mark.parametrize("shared_id", [True, False])
def test_partitions_get_ids_of_their_own(tree, device_id, shared_id):
    for partition in range(8):
        unique_id = 5 if shared_id else 5 + partition
        tree.add(
            MI300X_CPX, 24 * GIB, device_id=device_id, location_id=0x500 | partition, unique_id=unique_id
        )
    if not shared_id:  # kernels that give each its own ID also have this file
        tree.add_pci("0000:05:00.0", current_compute_partition="CPX")
    gpus = read_gpus(tree.root)
    assert [(gpu.pci_address, gpu.partition) for gpu in gpus] == [("0000:05:00.0", n) for n in range(8)]
    assert gpus[3].visible_token == ("3" if shared_id else "GPU-0000000000000008")
    assert_each_is_selectable(gpus)


def test_a_container_renumbers_gpus_but_keeps_their_ids(tree):
    folders = [tree.add(MI300X_CPX, location_id=0x500 | n, unique_id=5) for n in range(3)]
    on_host = read_gpus(tree.root)
    (folders[0] / "properties").unlink()  # the device cgroup makes the read fail
    (tree.root / "dev/dri/renderD129").unlink()
    [gpu] = read_gpus(tree.root)
    assert (gpu.index, gpu.id, gpu.visible_token) == (0, on_host[2].id, "GPU-0000000000000005")
    assert count_hidden_gpus(tree.root) == 2


def test_gpus_without_a_unique_id_are_named_by_address_and_selected_by_index(tree):
    tree.add(W7900, unique_id=0)
    tree.add(W7900, unique_id=None, domain=0x1F)
    gpus = read_gpus(tree.root)
    assert [gpu.id for gpu in gpus] == ["PCI-0000-01-00.0", "PCI-001f-02-00.0"]
    assert_each_is_selectable(gpus)


def test_cards_that_claim_one_unique_id_are_told_apart(tree):
    tree.add(W7900, unique_id=9)
    tree.add(W7900, unique_id=9)
    assert_each_is_selectable(read_gpus(tree.root))


def test_a_virtual_function_keeps_its_pci_function(tree):
    tree.add(MI300X, device_id=0x74B5, location_id=0x311)
    [gpu] = read_gpus(tree.root)
    assert (gpu.model.name, gpu.pci_address, gpu.partition) == ("MI300X", "0000:03:02.1", None)


def test_partitions_that_each_report_the_whole_domain_get_their_share(tree):
    for partition in range(8):
        tree.add(MI300X_CPX, 48 * GIB, location_id=0x500 | partition, unique_id=5)
    tree.add_pci("0000:05:00.0", current_memory_partition="NPS4", compute_partition_mem_alloc_mode="ALL")
    assert sum(gpu.memory_bytes for gpu in read_gpus(tree.root)) == 192 * GIB


def test_apus_are_recognised_by_model_or_architecture(tree):
    tree.add(MI300X, device_id=0x74A0, simd_count=912, num_xcc=6, array_count=24)
    tree.add(W7900, device_id=0x164E, gfx_target_version=100306, simd_count=4)
    tree.add(W7900)
    assert [gpu.is_apu for gpu in read_gpus(tree.root)] == [True, True, False]


def test_only_what_rocr_needs_is_required(tree):
    folder = tree.add(W7900, device_id=None, location_id=None, unique_id=None, hive_id=None)
    shutil.rmtree(folder / "io_links")
    shutil.rmtree(tree.root / "dev")
    [gpu] = read_gpus(tree.root)
    assert (gpu.cus, gpu.model, gpu.pci_address, gpu.numa_node, gpu.hive_id) == (96, None, None, None, None)


def test_a_damaged_node_does_not_hide_the_others(tree):
    (tree.add(MI300X) / "properties").write_bytes(b"\xff\x00simd_count lots\nsimd_per_cu\n" + b"9" * 9000)
    tree.add(MI300X, simd_per_cu=0)
    tree.add(W7900, simd_arrays_per_engine=0, num_xcc=0)
    assert [gpu.node for gpu in read_gpus(tree.root)] == [3]


def test_no_driver_means_no_gpus(tmp_path):
    assert read_gpus(tmp_path) == []


def test_real_mi210_node(tmp_path):
    gpus = read_gpus(unpack_dump("mi210-8gpu", tmp_path))
    assert {(gpu.model.name, gpu.gfx, gpu.cus, gpu.memory_bytes) for gpu in gpus} == {
        ("MI210", "gfx90a", 104, None)
    }
    assert [gpu.numa_node for gpu in gpus] == [0] * 4 + [1] * 4
    assert len({gpu.hive_id for gpu in gpus}) == 2
    assert [gpu.pci_address for gpu in gpus[:3]] == ["0000:63:00.0", "0000:43:00.0", "0000:03:00.0"]
    assert_each_is_selectable(gpus)


def test_real_mi300x_node_in_cpx_mode(tmp_path):
    gpus = read_gpus(unpack_dump("mi300x-cpx", tmp_path))
    assert len(gpus) == 63
    assert {(gpu.model.name, gpu.compute_partition, gpu.cus, gpu.xcds) for gpu in gpus} == {
        ("MI300X", "CPX", 38, 1)
    }
    assert len({gpu.pci_address for gpu in gpus}) == 8
    assert_each_is_selectable(gpus)


def test_real_node_with_an_older_kernel(tmp_path):
    gpus = read_gpus(unpack_dump("older-kernel", tmp_path))
    assert [(gpu.model, gpu.gfx, gpu.cus, gpu.memory_bytes) for gpu in gpus] == [
        (None, None, 64, 17163091968)
    ] * 2
    assert_each_is_selectable(gpus)
