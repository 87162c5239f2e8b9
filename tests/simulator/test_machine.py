"""Specs, machine folders, and finding a runtime."""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

import vgpu_shim
from support import CHECKOUT
from support.client import GIB, Out
from vgpu.errors import VgpuError
from vgpu.hardware import recording, sysfs
from vgpu.hardware.topology import read_gpus
from vgpu.simulator import open_machine
from vgpu.simulator.errors import NoRuntimeError
from vgpu.simulator.runtime import fetched_prefix, find_runtime, runtime_at
from vgpu.simulator.spec import parse_spec, presets


def fake_rocm(prefix: Path, version: str, folder: str = "lib") -> Path:
    (prefix / folder).mkdir(parents=True)
    (prefix / folder / f"libamdhip64.so.{version}").touch()
    (prefix / folder / f"libamdhip64.so.{version[0]}").symlink_to(f"libamdhip64.so.{version}")
    return prefix


@pytest.fixture
def nothing_installed(monkeypatch, tmp_path):
    """An environment in which no real ROCm is found."""
    monkeypatch.setattr("vgpu.simulator.runtime._USUAL_PREFIXES", ())
    monkeypatch.setattr(sys, "base_prefix", str(tmp_path))
    return {"HOME": str(tmp_path)}


@pytest.mark.parametrize(
    ("typed", "canonical"),
    [
        ("MI300X:1", "mi300x"),
        ("AMD Instinct MI300X : 02", "mi300x:2"),
        ("mi300x-spx+mi300x", "mi300x:2"),
        ("mi300x_CPX:2", "mi300x-cpx:2"),
        ("mi300x@16GiB:2", "mi300x@16384m:2"),
        ("mi300x@192G", "mi300x"),
        ("mi210, w7900:2", "mi210+w7900:2"),
        ("gfx1151", "8060s"),
        ("MI300X:2 + Clock@100us", "mi300x:2+clock"),
        ("mi210+w7900+clock@2ms", "mi210+w7900+clock@2000us"),
    ],
)
def test_each_machine_has_one_name(typed, canonical):
    assert parse_spec(typed) == parse_spec(canonical)
    assert parse_spec(typed).text == canonical


@pytest.mark.parametrize(
    ("typed", "message"),
    [
        ("", "such as mi300x:2"),
        ("h100", "unknown GPU model 'h100'"),
        ("mi300x+", "unknown GPU model ''"),
        ("mi300x:0", "count '0'"),
        ("mi300x:two", "count 'two'"),
        ("mi300x:²", "count"),
        ("mi300x-cpx:17", "136 GPUs.*128 at most"),
        ("mi300x:999999999", "128 at most"),
        ("mi210-cpx", "cannot be partitioned"),
        ("mi300x-tpx", "it has SPX, DPX, QPX, CPX"),
        ("mi300x@lots", "lots"),
        ("mi300x@16", "16"),
        ("mi300x@0", "choose from 64M"),
        ("mi300x@2T", "choose from 64M"),
        ("clock", "write mi300x[+]clock"),
        ("mi300x+clock@5", "stall '5'.*0us to 1000ms"),
        ("mi300x+clock@1001ms", "stall '1001ms'"),
        ("clock+mi300x", "write mi300x[+]clock"),
        ("mi300xhf", "knows too little"),
        ("absent.json", "no such file"),
        ("/dev/zero", "no such file"),
        (__file__, "not JSON"),
    ],
)
def test_a_bad_spec_is_explained_and_leaves_nothing(tmp_path, typed, message):
    with pytest.raises(VgpuError, match=message):
        open_machine(typed, tmp_path)
    assert list(tmp_path.iterdir()) == []


def test_every_preset_is_discovered_as_its_own_model(tmp_path):
    models = presets()
    wanted = {"mi210", "mi300x", "mi300a", "mi325x", "mi355x", "mi455x", "w7900", "r9700", "8060s"}
    assert wanted <= {model.key for model in models}
    gpus = read_gpus(open_machine("+".join(model.key for model in models), tmp_path).sysroot)
    assert [(gpu.model, gpu.cus, gpu.xcds, gpu.memory_bytes) for gpu in gpus] == [
        (model, model.cus, model.xcds, model.memory_bytes) for model in models
    ]


def test_partitions_and_sizes(tmp_path):
    gpus = read_gpus(open_machine("mi300x-qpx@16G:2", tmp_path).sysroot)
    assert [(gpu.partition, gpu.cus, gpu.xcds, gpu.memory_bytes) for gpu in gpus] == [
        (partition, 76, 2, 4 * GIB) for partition in [0, 1, 2, 3] * 2
    ]
    assert [len({getattr(gpu, key) for gpu in gpus}) for key in ("id", "unique_id", "hive_id")] == [8, 2, 1]


def test_racers_join_one_machine_that_all_can_read(tmp_path):
    script = f"""from vgpu.simulator import open_machine
print(open_machine("mi210:2", {str(tmp_path)!r}).folder.stat().st_ino)"""
    racers = [
        subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE, umask=0o77) for _ in range(4)
    ]
    inodes = {int(racer.communicate()[0]) for racer in racers}
    (folder,) = tmp_path.iterdir()
    assert inodes == {folder.stat().st_ino}
    assert all(path.stat().st_mode & 0o004 for path in folder.rglob("*"))


def test_books_from_before_a_reboot_are_void(bench):
    client = bench.client()
    client.allocate(GIB, bench.open_driver(client))
    assert open_machine(bench.spec, bench.machine.folder.parent).books().gpus[0].vram_bytes == GIB
    (bench.machine.folder / "stamp").write_text("another boot")
    assert open_machine(bench.spec, bench.machine.folder.parent).books().processes == []


def test_a_link_in_a_shared_machine_is_not_followed(bench, tmp_path):
    first = bench.client()
    bench.open_driver(first)
    first.kill()
    (tmp_path / "0").write_text("precious")
    shutil.rmtree(bench.machine.folder / "processes")
    (bench.machine.folder / "processes").symlink_to(tmp_path)
    assert bench.client().call("open", "/dev/kfd", os.O_RDWR).status == -1
    bench.machine.reset()
    assert (tmp_path / "0").read_text() == "precious"


def test_a_recording_replays_as_the_same_machine(tmp_path, monkeypatch):
    original = open_machine("mi300x-dpx+w7900", tmp_path)
    (tmp_path / "my node").write_text(recording.record(original.sysroot))
    monkeypatch.chdir(tmp_path)
    replayed = open_machine("my node", tmp_path)
    assert replayed.spec == str(tmp_path / "my node")
    assert read_gpus(replayed.sysroot) == read_gpus(original.sysroot)
    assert replayed.books() == original.books()


@pytest.mark.parametrize(
    ("dump", "count"),
    [("mi210-8gpu", 8), ("older-kernel", 2), pytest.param("mi300x-cpx", 63, marks=pytest.mark.slow)],
)
def test_the_runtime_runs_on_a_real_machines_topology(make_bench, tmp_path, dump, count):
    archive = CHECKOUT.parent / "shared" / "data" / f"{dump}.tar.gz"
    if not archive.exists():
        pytest.skip("the dumps of real machines are not part of the repository")
    with tarfile.open(archive) as file:
        file.extractall(tmp_path / sysfs.TOPOLOGY)
    (tmp_path / "node.json").write_text(recording.record(tmp_path))
    bench = make_bench(str(tmp_path / "node.json"))
    client = bench.client()
    assert client.check("hipGetDeviceCount", Out(4)).value == count
    client.check("hipSetDevice", count - 1)
    client.check("hipMemset", client.allocate(GIB), 0, GIB)
    assert bench.used_bytes(count - 1) >= GIB


def test_the_environment_keeps_what_is_there_and_nests(tmp_path):
    machine = open_machine("mi210", tmp_path)
    runtime = runtime_at(fake_rocm(tmp_path / "rocm", "6.2.1"))
    base = {"LD_PRELOAD": "a.so b.so", "LD_LIBRARY_PATH": "/mine", "OTHER": "1"}
    environment = machine.environment(base, runtime)
    assert environment == {
        "LD_PRELOAD": f"a.so:b.so:{vgpu_shim.simulator_path()}",
        "LD_LIBRARY_PATH": f"/mine:{tmp_path}/rocm/lib",
        "OTHER": "1",
        "VGPU_SIM_MACHINE": str(machine.folder),
    }
    assert machine.environment(environment, runtime) == environment


def test_a_library_path_with_a_space_is_still_preloaded(tmp_path, monkeypatch):
    (tmp_path / "my env").mkdir()
    copy = Path(shutil.copy(vgpu_shim.simulator_path(), tmp_path / "my env"))
    monkeypatch.setattr(vgpu_shim, "simulator_path", lambda: copy)
    environment = open_machine("mi210", tmp_path).driver_environment(os.environ)
    assert subprocess.run(["sh", "-c", "test -c /dev/dri/renderD128"], env=environment).returncode == 0


def test_runtimes_are_found_in_order(tmp_path, nothing_installed):
    environ = nothing_installed
    with pytest.raises(NoRuntimeError, match="vgpu sim fetch"):
        find_runtime(environ)
    fake_rocm(fetched_prefix(environ), "6.3.42134-9a63ab0")
    assert find_runtime(environ).version == (6, 3)
    environ["ROCM_PATH"] = str(fake_rocm(tmp_path / "debian", "5.2.21153", "lib/x86_64-linux-gnu"))
    assert find_runtime(environ).version == (5, 2)
    environ["VGPU_ROCM_PATH"] = str(fake_rocm(tmp_path / "chosen", "7.1.0") / "lib")
    assert find_runtime(environ).version == (7, 1)
    with pytest.raises(NoRuntimeError, match=r"VGPU_ROCM_PATH: there is no libamdhip64\.so under /nowhere"):
        find_runtime(environ | {"VGPU_ROCM_PATH": "/nowhere"})


def test_a_runtime_too_old_for_the_model_is_named_or_passed_over(tmp_path, nothing_installed):
    environ = nothing_installed | {"ROCM_PATH": str(fake_rocm(tmp_path / "old", "5.2.0"))}
    machine = open_machine("mi210+mi300x", tmp_path)
    with pytest.raises(
        NoRuntimeError, match=r"ROCm 5.2 in .* too old for the MI300X \(gfx942\).*vgpu sim fetch"
    ):
        machine.environment(environ)
    fake_rocm(fetched_prefix(environ), "6.3.0")
    assert machine.find_runtime(environ).version == (6, 3)
    with pytest.raises(
        NoRuntimeError, match=r"too old for the MI355X \(gfx950\), which needs 7.0 or later \(set"
    ):
        open_machine("mi355x", tmp_path).environment(environ)
