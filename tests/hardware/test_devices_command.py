import json

import pytest

from hardware.trees import GIB, MI300X, W7900, Tree, run_vgpu, unpack_dump


@pytest.fixture
def tree(tmp_path):
    tree = Tree(tmp_path)
    tree.add(MI300X, hive_id=2**64 - 1)
    tree.add(W7900, 48 * GIB)
    return tree


def test_json_describes_each_gpu(tree):
    tree.add_pci("0000:01:00.0", current_memory_partition="NPS1")
    first, second = json.loads(run_vgpu(tree.root, "devices", "--json").stdout)
    assert first == {
        "index": 0,
        "id": "GPU-00000000000000a1",
        "model": "MI300X",
        "series": "CDNA3",
        "gfx": "gfx942",
        "device_id": "74a1",
        "cus": 304,
        "xcds": 8,
        "cus_per_wgp": 1,
        "memory_bytes": 192 * GIB,
        "apu": False,
        "compute_partition": "SPX",
        "memory_partition": "NPS1",
        "partition": None,
        "pci_address": "0000:01:00.0",
        "render_minor": 128,
        "numa_node": 0,
        "xgmi_hive": "ffffffffffffffff",
        "excluded": False,
        "silent": False,
        "bookable_memory_bytes": 191 * GIB,
        "free_memory_bytes": 191 * GIB,
        "free_cus": 304,
        "free_cu_list": "0-303",
        "shared_pool_cus": 0,
        "bookable_cus": 304,
        "borrowed_memory_bytes": 0,
        "borrowed_cus": 0,
        "still_held_cus": 0,
        "outside_memory_bytes": None,
        "outside_processes": [],
    }
    assert (second["model"], second["cus_per_wgp"], second["xgmi_hive"]) == ("W7900", 2, None)


def test_what_is_free_follows_the_registry_and_the_admin_file(tree):
    run_vgpu(tree.root, "create", "web", "--memory", "16G", "--cores", "25")
    tree.write("admin.toml", "excluded_gpus = [1]")
    lines = run_vgpu(tree.root, "devices").stdout.splitlines()
    assert " ".join(lines[1].split()) == "0 MI300X CDNA3 gfx942 8 no 304 228 192 GiB 175 GiB"
    assert lines[2].endswith("excluded")
    assert max(map(len, lines)) <= 80


def test_gpus_that_hip_will_not_see_are_named(tree):
    tree.add_pci("0000:41:00.0", vendor="0x10de", **{"class": "0x030200"})
    tree.add_pci("0000:41:00.1", vendor="0x10de", **{"class": "0x040300"})  # its audio
    tree.add_pci("0000:42:00.0", vendor="0x1a03", **{"class": "0x030000"})  # a server's console
    (tree.root / "dev/dri/renderD129").unlink()
    assert run_vgpu(tree.root, "devices").stdout.splitlines()[-3:] == [
        "",
        "The NVIDIA GPU at 0000:41:00.0 is not visible to HIP.",
        "Not listed: 1 GPU that this process may not use, as in a container.",
    ]


def test_a_machine_without_gpus(tmp_path):
    assert json.loads(run_vgpu(tmp_path, "devices", "--json").stdout) == []
    assert "--simulate" in run_vgpu(tmp_path, "devices").stdout
    (tmp_path / "old.json").write_text("kept")
    run_vgpu(tmp_path, "devices", "--record", tmp_path / "old.json", status=1)
    assert (tmp_path / "old.json").read_text() == "kept"


def test_what_a_real_dump_lacks_is_unknown(tmp_path):
    row = run_vgpu(unpack_dump("mi210-8gpu", tmp_path), "devices").stdout.splitlines()[1]
    assert " ".join(row.split()) == "0 MI210 CDNA2 gfx90a 1 no 104 104 unknown unknown"


def test_a_recording_replays_as_the_same_listing(tree):
    file = tree.root / "node 7.json"
    recorded = run_vgpu(tree.root, "devices", "--json", "--record", file).stdout
    replayed = run_vgpu(tree.root / "elsewhere", "devices", "--json", "--simulate", file).stdout
    assert json.loads(replayed) == [{**gpu, "outside_memory_bytes": 0} for gpu in json.loads(recorded)]


@pytest.mark.parametrize(
    ("dump", "gpus", "total_gib"),
    [("mi210-8gpu", 8, 64), pytest.param("mi300x-cpx", 63, 24, marks=pytest.mark.slow)],
)
def test_the_real_runtime_starts_on_a_replayed_dump(tmp_path, make_bench, dump, gpus, total_gib):
    run_vgpu(unpack_dump(dump, tmp_path), "devices", "--record", tmp_path / "dump.json")
    bench = make_bench(str(tmp_path / "dump.json"))
    assert len(bench.gpus) == gpus
    client = bench.client(ROCR_VISIBLE_DEVICES=bench.gpus[-1].visible_token)
    before_bytes = bench.used_bytes(gpus - 1)
    client.allocate(GIB)
    assert client.memory_info()[1] == total_gib * GIB
    assert bench.used_bytes(gpus - 1) >= before_bytes + GIB
