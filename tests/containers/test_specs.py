"""What the commands write for an engine, with no engine."""

import json
import os
import shutil
from pathlib import Path

import pytest

import vgpu_shim
from cli.commands import ALICE, BOB, User, assert_refused, become, booked, folder_of, host_of
from support import need_root, unshare
from support.bench import SCRIPTS, Launcher
from support.checks import assert_limited
from support.client import GIB
from vgpu.containers.install import install_libraries


def create(bench, *options, name="web", **variables):
    done = bench.vgpu("create", name, *options, "--cdi-dir", "cdi", **variables)
    assert (done.returncode, done.stderr) == (0, "")
    return json.loads((bench.folder / f"cdi/vgpu-{name}.json").read_text())


def mounts_of(spec):
    return {mount["containerPath"]: mount for mount in spec["devices"][0]["containerEdits"]["mounts"]}


def ledger_of(arguments):
    (word,) = (word for word in arguments.split() if word.endswith("/ledger"))
    return word.split(",")[1].removeprefix("source=")


def test_a_spec_for_real_gpus_has_only_the_slices_own(make_bench):
    bench = make_bench(count=3)
    real = {"VGPU_SIMULATE": None, "VGPU_SYSROOT": bench.sysroot}
    spec = create(bench, "--gpu", "2", "--memory", "16G", "--cus", "16", **real)
    (device,) = spec["devices"]
    edits = device["containerEdits"]
    assert (spec["cdiVersion"], spec["kind"], device["name"]) == ("0.5.0", "amd.com/vgpu", "web")
    nodes = ["/dev/kfd", f"/dev/dri/renderD{bench.gpus[2].render_minor}"]
    assert [(node["path"], node["hostPath"]) for node in edits["deviceNodes"]] == list(
        zip(nodes, nodes, strict=True)
    )
    assert set(edits["env"]) >= {
        f"ROCR_VISIBLE_DEVICES={bench.gpus[2].visible_token}",
        "HIP_DEVICE_MEMORY_LIMIT=16384m",
        "HSA_CU_MASK=0:0-15",
        "LD_AUDIT=/.vgpu/vgpu-slice.so",
    }
    assert [path for path, mount in mounts_of(spec).items() if "ro" not in mount["options"]] == [
        "/.vgpu/slice/ledger"
    ]
    assert bench.vgpu("remove", "web", **real).returncode == 0
    assert not list((bench.folder / "cdi").glob("*.json"))


def test_the_groups_of_the_device_nodes_are_added(bench):
    need_root()
    real = {"VGPU_SIMULATE": None, "VGPU_SYSROOT": bench.sysroot}
    os.chown(bench.sysroot / "dev/kfd", 0, 109)
    os.chmod(bench.sysroot / "dev/kfd", 0o660)
    create(bench, **real)
    done = bench.vgpu("container-args", "web", "--json", **real)
    assert json.loads(done.stdout)[-1] == "--group-add=109"
    assert "unenforced" in done.stderr


@pytest.mark.parametrize(
    ("name", "folder", "words"), [("web", "admin.toml/cdi", "cannot write"), ("web-", "cdi", "CDI device")]
)
def test_no_slice_is_left_when_its_spec_cannot_be_written(bench, name, folder, words):
    assert_refused(bench.vgpu("create", name, "--cdi-dir", folder), words, status=1)
    assert booked(bench) == []


def test_arguments_that_a_shell_would_split_are_refused(bench):
    spaced = {"VGPU_STATE_DIR": bench.folder / "my state"}
    assert_refused(bench.vgpu("container-args", "web", **spaced), "no slice named", status=1)
    create(bench, **spaced)
    assert_refused(bench.vgpu("container-args", "web", **spaced), "--json", status=1)
    assert bench.vgpu("container-args", "web", "--json", **spaced).returncode == 0


def test_paths_and_variables_survive_a_resize_and_a_reboot(bench):
    spec = create(bench, "--memory", "512M", "--cores", "25")
    before = bench.vgpu("container-args", "web").stdout
    assert bench.vgpu("resize", "web", "--memory", "1G").returncode == 0
    shutil.rmtree(folder_of(bench, "web"))
    assert bench.vgpu("container-args", "web").stdout == before
    assert all(os.path.exists(mount["hostPath"]) for mount in mounts_of(spec).values())
    assert_limited(bench, bench.run_client("--slice", "web"))


@pytest.mark.parametrize("owner", [0, ALICE])
def test_other_users_of_the_host_cannot_write_the_ledger(bench, owner):
    need_root()
    user = User(bench, owner) if owner else bench
    assert user.vgpu("create", "web", "--memory", "1G").returncode == 0
    ledger = ledger_of(user.vgpu("container-args", "web").stdout)
    assert os.stat(ledger).st_mode & 0o777 == 0o666
    for path in (ledger, folder_of(bench, "web") / "ledger"):
        done = bench.run(*become(BOB, reads_anything=False), "sh", "-c", ': >>"$0"', path)
        assert "Permission denied" in done.stderr
    # The slice serves the host's processes as before.
    assert_limited(bench, user.run_client("--slice", "web"))
    (entry,) = host_of(bench).registry.live_entries()
    assert 0 < host_of(bench).registry.usage(entry.id).gpus[bench.gpus[0].gpu_id].use.used_bytes <= GIB


def test_a_damaged_copy_of_the_shim_is_replaced_by_rename(tmp_path):
    copy = install_libraries(tmp_path) / vgpu_shim.LINK_NAME
    inode = copy.stat().st_ino
    assert install_libraries(tmp_path) == copy.parent
    assert copy.stat().st_ino == inode
    copy.write_bytes(b"damaged")
    with copy.open("rb") as in_use:
        install_libraries(tmp_path)
        assert in_use.read() == b"damaged"
    assert copy.read_bytes() == vgpu_shim.shim_path().read_bytes()


def test_the_shim_is_not_installed_where_it_could_not_be_loaded(bench):
    (bench.folder / "noexec").mkdir()
    script = 'mount -t tmpfs -o noexec tmpfs noexec && "$0" create web && "$0" container-args web --json'
    moved = {"VGPU_STATE_DIR": bench.folder / "noexec", "XDG_DATA_HOME": bench.folder / "data"}
    launcher = Launcher(bench, bench.command_environment)
    done = launcher.run(*unshare("--mount"), "sh", "-c", script, SCRIPTS / "vgpu", **moved)
    (folder,) = Path(bench.folder, "data/vgpu").glob("lib-*")
    assert f"source={folder},target=/.vgpu," in done.stdout
