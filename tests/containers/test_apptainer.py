"""The real HIP runtime under the real Apptainer, judged by the simulated driver's books."""

import re
import shutil
from pathlib import Path

import pytest

from cli.commands import ALICE, assert_refused, booked
from containers.engine import MUSL_LOADER, Station
from support import hip, need_prefix, need_program, new_public_folder, wait_for
from support.checks import assert_limited
from support.client import GIB, MIB
from support.images import CLIENT, Image
from support.sandbox import Sandbox
from vgpu.containers.apptainer import VALUE_OPTIONS

pytestmark = [pytest.mark.slow, pytest.mark.driver_only, pytest.mark.xdist_group("apptainer")]

IN_SLICE = ("vgpu-run", "--memory", "1G", "--cores", "25", "--name", "job")


class Site(Sandbox):
    """Apptainer, and images as folders: `work` has glibc and the client, and `bare` has static busybox."""

    def __init__(self, folder, toolchain, runtime):
        self.folder, self.toolchain, self.runtime = folder, toolchain, runtime
        self.prefix = need_prefix("apptainer")
        work, bare = Image(folder / "work"), Image(folder / "bare")
        self.work, self.bare = work.root, bare.root
        work.add_client(toolchain, runtime)
        for name in ("dev", "proc", "sys", "var/tmp"):
            (work.root / name).mkdir(parents=True)
        # The image has a preloaded library of its own.
        (folder / "marker.c").write_text("int vgpu_test_marker;\n")
        work.copy(toolchain.library("libimage.so", folder / "marker.c", "-w"), "/lib/libimage.so")
        work.write("/etc/ld.so.preload", "/lib/libimage.so\n")
        (folder / "hello.c").write_text("int main(void) { return 7; }\n")
        hello = toolchain.build("returns-7", folder / "hello.c", compiler=need_program("musl-gcc"))
        work.copy(hello, "/opt/real-hello")
        work.copy(MUSL_LOADER, MUSL_LOADER)
        (work.root / "bin/hello").symlink_to("/opt/real-hello")
        self._as_user = []
        super().__init__([Path("/tmp"), folder], [self.prefix / "bin"])
        self.environment["TMPDIR"] = "/tmp"  # containers inherit it, and HIP needs it to exist
        # A user namespace may mount /proc only where one with nothing mounted over it is in view.
        self.run("mount", "--mkdir", "-t", "proc", "proc", "/run/whole-proc", check=True)
        with self.path("/etc/passwd").open("a") as users, self.path("/etc/group").open("a") as groups:
            users.write(f"alice:x:{ALICE}:{ALICE}::/run/home:/bin/sh\n")
            groups.write(f"alice:x:{ALICE}:\n")
        # A user with no privileges, who can still read the checkout and ROCm wherever they are.
        self._as_user = ["unshare", f"--map-user={ALICE}", f"--map-group={ALICE}"]

    def command(self, *words):
        return super().command(*self._as_user, *words)


@pytest.fixture(scope="module")
def site(toolchain, rocm):
    folder = new_public_folder()
    try:
        with Site(folder, toolchain, rocm) as started:
            yield started
    finally:
        shutil.rmtree(folder)


@pytest.fixture
def station(site):
    station = Station(site, "mi300x:2")
    yield station
    station.bench.close()


def client_of(station, *words, **variables):
    environment = {**station.engine.environment, **station.environment, **variables}
    return station.bench.start(station.engine.command(*words), environment)


@pytest.mark.parametrize(
    "start",
    [
        ["apptainer", "exec"],
        ["singularity", "-q", "exec", "--rocm", "-eB", "/var/tmp"],
        ["nice", "env", "A=1", "apptainer", "exec", "--containall", "--rocm", "--env", "LD_AUDIT="],
    ],
    ids=" ".join,
)
def test_a_container_is_limited(site, station, start):
    client = client_of(station, *IN_SLICE, *start, site.work, CLIENT)
    assert client.call("dlsym", None, "vgpu_test_marker").result
    hip.stream(client)
    assert_limited(station.bench, client)
    assert {queue.mask for queue in station.bench.machine.books().compute_queues} == {frozenset(range(76))}
    assert client.finish() == 0
    assert ([line for line in client.messages if line.startswith("vgpu-run")], booked(station.bench)) == (
        [],
        [],
    )
    assert "ld.so" not in client.stderr


def test_the_limit_survives_a_cleared_environment(site, station):
    command = ["apptainer", "exec", "--cleanenv", site.work, "env", "-i", *station.simulator(), CLIENT]
    assert_limited(station.bench, client_of(station, *IN_SLICE, *command))


def test_an_image_file_runs_by_its_name(site, station):
    image, script = site.folder / "work.sif", site.work / ".singularity.d/runscript"
    script.parent.mkdir(exist_ok=True)
    script.write_text('#!/bin/sh\nexec "$@"\n')
    script.chmod(0o755)
    site.run("apptainer", "build", "--mksquashfs-args=-noI -noD -noF", image, site.work, check=True)
    assert_limited(station.bench, client_of(station, *IN_SLICE, image, CLIENT))


@pytest.mark.parametrize(
    ("options", "variables"),
    [
        ([], {"CUDA_VISIBLE_DEVICES": "1"}),
        (["--cleanenv", "--env", "HIP_VISIBLE_DEVICES=1"], {}),
        (["--cleanenv"], {"APPTAINERENV_ROCR_VISIBLE_DEVICES": "1"}),
    ],
)
def test_a_choice_of_gpu_means_the_same_as_without_vgpu(site, station, options, variables):
    client = client_of(station, *IN_SLICE, "apptainer", "exec", *options, site.work, CLIENT, **variables)
    client.allocate(512 * MIB)
    assert (client.memory_info()[1], station.bench.used_bytes(0)) == (GIB, 0)
    assert station.bench.used_bytes(1) >= 512 * MIB


def test_programs_that_cannot_load_the_shim_are_refused(site, station):
    assert_refused(station.run(*IN_SLICE, "apptainer", "exec", site.work, "hello"), "/bin/hello", "musl")
    assert_refused(station.run(*IN_SLICE, "apptainer", "shell", site.bare), "/bin/sh", "statically linked")
    assert_refused(station.run(*IN_SLICE, "apptainer", "exec", "/none.sif", "true"), "cannot read", "no such")
    done = station.run(*IN_SLICE, "--allow-unenforced", "apptainer", "exec", site.bare, "sh", "-c", "exit 7")
    assert (done.returncode, "running it unenforced" in done.stderr) == (7, True), done.stderr


def test_the_command_of_an_image_from_docker_is_checked(site, station):
    archive = Image(site.folder / "docker").save(site.folder / "docker.tar", "localhost/a:1", ["sleep", "0"])
    image = site.folder / "from-docker"
    site.run("apptainer", "build", "--sandbox", image, f"docker-archive:{archive}", check=True)
    assert_refused(station.run(*IN_SLICE, "apptainer", "run", image), "/bin/sleep", "statically linked")


def test_a_site_that_forbids_mounts_is_refused(site, station):
    settings = site.folder / "no-binds.conf"
    settings.write_text("user bind control = no\n")
    done = station.run(*IN_SLICE, "apptainer", "-c", settings, "exec", site.work, "true")
    assert_refused(done, "cannot mount the shim", "user bind control")


def test_a_writable_image_needs_its_mount_points(site, station):
    command = ["apptainer", "exec", "--writable", "--no-home", site.work, "true"]
    assert_refused(station.run(*IN_SLICE, *command), "first make the folder /.vgpu")
    assert station.run(*IN_SLICE, "--allow-unenforced", *command).returncode == 0


def test_a_container_that_a_script_starts_is_reported(site, station):
    script = station.bench.folder / "job.sh"
    script.write_text(f"apptainer exec --cleanenv {site.work} {CLIENT}\n")
    client = client_of(station, *IN_SLICE, "sh", script)
    wait_for(lambda: "starts a container, which the slice does not reach" in client.stderr, "the report")


def test_every_option_with_a_value_is_known(site):
    shown = "".join(site.run("apptainer", verb, "--help").stdout for verb in ("run", "shell"))
    options = re.findall(r"^ +(?:(-\w), )?(--[a-z-]+)( \w+)?  ", shown, re.M)
    assert len(options) > 100
    for short, long, value in options:
        assert {name in VALUE_OPTIONS for name in (short, long) if name} == {bool(value)}, long
