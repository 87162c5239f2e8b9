"""Every route labels what a container mounts, or refuses.

No SELinux runs here. In a mount namespace its two status files say that it does; the labels are real
extended attributes, which root can set on any kernel.
"""

import json
import os
import re
import subprocess
from pathlib import Path

import pytest

from cli.commands import assert_refused
from compatibility import stored
from compatibility.install import FIRST_RELEASE, Install
from support import DEADLINE_SECONDS, need_module, need_root, unshare

pytestmark = pytest.mark.driver_only

SHARED = b"system_u:object_r:container_file_t:s0\0"
_PRETEND = """
list=$(mktemp)
{ cat /proc/filesystems; printf 'nodev\\tselinuxfs\\n'; } > "$list"
mount --bind "$list" /proc/filesystems
rm "$list"
if [ "$0" != unmounted ]; then
    mount -t tmpfs tmpfs /sys/fs
    mkdir /sys/fs/selinux
    printf %s "$0" > /sys/fs/selinux/enforce
fi
exec "$@"
"""
# A pod does not have the file that tells the first two apart.
ENFORCING, PERMISSIVE, IN_A_POD = "1", "0", "unmounted"


def with_selinux(mode):
    need_root()
    return [*unshare("--mount"), "sh", "-ec", _PRETEND, mode]


def without_labels(bench, mode):
    """Commands whose state is on ramfs, which stores no labels, as NFS does not."""
    mount = ["sh", "-c", 'mount -t ramfs ramfs "$0" && exec "$1"', bench.folder / "ramfs"]
    (bench.folder / "ramfs").mkdir()
    holder = bench.client(launcher=[*with_selinux(mode), *mount])
    enter = ["nsenter", f"--target={holder.pid}", "--mount", "--wd"]
    return Install(bench, prefix=enter, VGPU_STATE_DIR=bench.folder / "ramfs")


def labels(sources):
    """Of the mounts' sources, and of the entries of those that are folders."""
    paths = [path for source in map(Path, sources) for path in (source, *source.glob("*"))]
    assert {"vgpu-slice.so", "vgpu-preload.so", "ld.so.preload", "grant", "ledger"} <= {p.name for p in paths}
    return {label_of(path) for path in paths}


def label_of(path):
    has_label = "security.selinux" in os.listxattr(path, follow_symlinks=False)
    return os.getxattr(path, "security.selinux", follow_symlinks=False) if has_label else None


def sources_in(arguments):
    return re.findall(r"source=([^,]+),", arguments)


def doctor_says(install):
    results = json.loads(install.attempt("vgpu", "doctor", "--json").stdout)
    return next((result["status"], result["detail"]) for result in results if result["check"] == "selinux")


@pytest.fixture
def folder():
    with stored.machine_folder() as made:
        yield made


@pytest.mark.parametrize("mode", [ENFORCING, PERMISSIVE, None])
def test_arguments_and_cdi_specs(bench, mode):
    install = Install(bench, prefix=with_selinux(mode) if mode else ())
    install.output("vgpu", "create", "spec", "--memory=1G", "--cdi-dir=cdi")
    (device,) = json.loads((bench.folder / "cdi/vgpu-spec.json").read_text())["devices"]
    expected = {SHARED if mode else label_of(bench.state)}
    assert labels(mount["hostPath"] for mount in device["containerEdits"]["mounts"]) == expected
    install.output("vgpu", "create", "web", "--memory=1G")
    assert labels(sources_in(install.output("vgpu", "container-args", "web"))) == expected
    # The hook's link leads to Python, which containers have no business with.
    assert label_of((install.scripts / "python").resolve()) != SHARED
    if mode:
        assert doctor_says(install)[0] == "ok"


@pytest.mark.parametrize("mode", [ENFORCING, IN_A_POD])
def test_files_that_cannot_be_labelled_are_given_to_no_container(bench, mode):
    install = without_labels(bench, mode)
    done = install.attempt("vgpu", "create", "web", "--memory=1G", "--cdi-dir=cdi")
    assert_refused(done, "SELinux", "cannot label", status=1)
    assert (install.slices(), list(bench.folder.glob("cdi/*.json"))) == ({}, [])
    install.output("vgpu", "create", "web", "--memory=1G")
    assert_refused(install.attempt("vgpu", "container-args", "web"), "SELinux", "container-selinux", status=1)
    install.output("vgpu-run", "--slice=web", "true")
    status, detail = doctor_says(install)
    assert (status, "containers are refused" in detail) == ("warning", True)


def test_permissive_refuses_nothing_and_the_doctor_warns(bench):
    install = without_labels(bench, PERMISSIVE)
    install.output("vgpu", "create", "web", "--memory=1G", "--cdi-dir=cdi")
    status, detail = doctor_says(install)
    assert (status, "once SELinux is enforcing" in detail) == ("warning", True)


def run_hook(bench, folder, hook, mounts):
    process = {"args": ["/absent"], "cwd": "/", "selinuxLabel": "system_u:system_r:container_t:s0:c1,c2"}
    (folder / "config.json").write_text(
        json.dumps({"root": {"path": "."}, "process": process, "mounts": mounts})
    )
    container = bench.client(launcher=unshare("--mount"))
    state = json.dumps({"bundle": str(folder), "pid": container.pid})
    subprocess.run(
        [*with_selinux(ENFORCING), *hook["args"]], input=state.encode(), timeout=DEADLINE_SECONDS, check=True
    )


@pytest.mark.parametrize("route", ["hook", "container-args"])
def test_what_an_older_release_left_unlabelled(make_bench, folder, route):
    bench = make_bench("mi300x")
    stored.restore(FIRST_RELEASE, "root", folder)
    (device,) = json.loads((folder / "cdi/vgpu-boxed.json").read_text())["devices"]
    (hook,) = device["containerEdits"]["hooks"]
    mounts = [
        {"destination": mount["containerPath"], "source": mount["hostPath"]}
        for mount in device["containerEdits"]["mounts"]
    ]
    if route == "hook":
        run_hook(bench, folder, hook, mounts)
    else:
        (folder / "state/standing/lib-0-planted").symlink_to(bench.folder)
        install = Install(bench, prefix=with_selinux(ENFORCING), VGPU_STATE_DIR=folder / "state")
        install.output("vgpu", "container-args", "boxed")
        assert label_of(bench.folder / "admin.toml") != SHARED
    assert labels(mount["source"] for mount in mounts) == {SHARED}


@pytest.mark.slow
def test_the_device_plugin_labels_new_slices_and_those_that_it_makes_again(make_bench, folder):
    need_module("kubernetes")
    install = Install(make_bench("mi300x"), prefix=with_selinux(IN_A_POD), VGPU_STATE_DIR=folder / "state")
    resource = "amd.com/gpu-quarter"
    pod = {
        "metadata": {"name": "serve", "namespace": "team", "uid": "1"},
        "spec": {"containers": [{"name": "app", "resources": {"limits": {resource: "1"}}}]},
        "status": {"phase": "Pending"},
    }
    with stored.device_plugin(install, folder, "stock", [pod]) as (_, kubelet):
        answer = kubelet.allocate(resource, kubelet.healthy(resource)[:1], pod, "app")
    sources = [mount.host_path for mount in answer.mounts]
    assert labels(sources) == {SHARED}
    stored.reboot(folder)
    for path in Path(sources[0]).iterdir():  # as a relabel of the disk at boot does
        os.setxattr(path, "security.selinux", b"system_u:object_r:var_lib_t:s0\0", follow_symlinks=False)
    with stored.device_plugin(install, folder, "stock", [pod]):
        assert labels(sources) == {SHARED}


@pytest.mark.slow
@pytest.mark.xdist_group("podman")
def test_vgpu_run_with_podman(station):
    """The container's own /.vgpu, as the host sees it."""
    client = station.client(*with_selinux(IN_A_POD), "vgpu-run", "--memory=1G", "--", "podman", "run", "--rm")
    assert labels(f"/proc/{client.pid}/root/.vgpu{inner}" for inner in ("", "/slice")) == {SHARED}
