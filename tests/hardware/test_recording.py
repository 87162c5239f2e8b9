import json

import pytest

from hardware.trees import GIB, MI300X, MI300X_CPX, W7900, Tree, unpack_dump
from vgpu.hardware.recording import RecordingError, record, replay
from vgpu.hardware.topology import read_gpus


def replayed(text, folder, encoding="utf-8"):
    (folder / "machine.json").write_text(text, encoding)
    replay(folder / "machine.json", folder / "replayed")
    return read_gpus(folder / "replayed")


@pytest.fixture
def tree(tmp_path):
    tree = Tree(tmp_path / "real")
    tree.add(MI300X_CPX, 24 * GIB, location_id=0x501, hive_id=2**64 - 1)
    tree.add(W7900, 48 * GIB, unique_id=0)
    tree.add_pci(
        "0000:05:00.0", current_compute_partition="CPX", current_memory_partition="NPS4", numa_node=-1
    )
    return tree


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_replay_shows_the_same_gpus(tree, tmp_path, encoding):
    assert replayed(record(tree.root).replace("\n", "\r\n"), tmp_path, encoding) == read_gpus(tree.root)


def test_a_null_is_an_absent_file(tree, tmp_path):
    gpus = replayed(record(tree.root).replace('"NPS4"', "null"), tmp_path)
    assert gpus[0].memory_partition is None


def test_a_recording_made_in_a_container_has_no_gaps(tree, tmp_path):
    (tree.root / "dev/dri/renderD128").unlink()
    [gpu] = replayed(record(tree.root), tmp_path)
    assert gpu == read_gpus(tree.root)[0]._replace(node=1)


@pytest.mark.parametrize(("dump", "memory_bytes"), [("mi210-8gpu", 64 * GIB), ("older-kernel", 17163091968)])
def test_what_a_real_dump_lacks_is_filled_in(tmp_path, dump, memory_bytes):
    sysroot = unpack_dump(dump, tmp_path / "real")
    gpus = replayed(record(sysroot), tmp_path)
    assert len({gpu.gpu_id for gpu in gpus} - {None}) == len(gpus)
    expected = [gpu._replace(gpu_id=None, memory_bytes=memory_bytes) for gpu in read_gpus(sysroot)]
    assert [gpu._replace(gpu_id=None) for gpu in gpus] == expected


def test_a_machine_without_gpus_is_not_recorded(tmp_path):
    with pytest.raises(RecordingError, match="no AMD GPU"):
        record(tmp_path)


def nodes(**properties):
    gpu = {"node": 1, "properties": MI300X | {"drm_render_minor": 128} | properties}
    return [{"node": 0, "properties": {"cpu_cores_count": 8}}, gpu]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format": "other"}, "not a recorded topology"),
        ({"version": 2}, "version 2"),
        ({"nodes": []}, "no GPU"),
        ({"nodes": nodes()[1:]}, "no CPU"),
        ({"nodes": nodes() * 2}, "same number"),
        ({"nodes": nodes() * 300}, "more than 256"),
        ({"nodes": nodes(unique_id=1.6e19)}, "unique_id in node 1's properties must be a whole number"),
        ({"nodes": nodes(simd_per_cu=0)}, "simd_per_cu"),
        ({"nodes": nodes(drm_render_minor=0)}, "drm_render_minor"),
        ({"nodes": nodes(device_id=1)}, "memory size"),
        ({"nodes": nodes(**{"two words": 1})}, "not a key"),
        ({"pci_devices": {"../../../../outside": {"revision": "1"}}}, "not a PCI address"),
    ],
)
def test_a_bad_recording_is_refused_before_anything_is_written(tree, tmp_path, change, message):
    with pytest.raises(RecordingError, match=message):
        replayed(json.dumps(json.loads(record(tree.root)) | change), tmp_path)
    assert not (tmp_path / "replayed").exists()


@pytest.mark.parametrize(
    "text", ["", "[]", '{"format": ', "[" * 100_000], ids=["empty", "list", "cut", "deep"]
)
def test_other_files_are_refused(tmp_path, text):
    with pytest.raises(RecordingError, match="vgpu devices --record"):
        replayed(text, tmp_path)
