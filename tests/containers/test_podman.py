"""The real HIP runtime in real containers, judged by the simulated driver's books."""

import json
import re
import shutil
import signal
import time

import pytest

import vgpu_shim
from admin.jobs import end_reasons
from cli.commands import assert_refused, booked, host_of
from containers.engine import MUSL, OWN_PRELOAD, STATIC, WORK
from support import hip, need_prefix, need_program, wait_for
from support.checks import assert_limited
from support.client import GIB, MIB, OUT_OF_MEMORY, Out, call_command
from support.devices import CUDA, HIP, ROCR, hip_devices
from support.images import CLIENT, USER_ID
from usage.scenes import change_record
from vgpu.containers import install
from vgpu.containers.client import RUN_SWITCHES

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("podman")]

QUARTER = ("--memory", "1G", "--cores", "25")
ONE_STEP = ("vgpu-run", *QUARTER, "--name", "web", "--")


def start_by(route, station):
    """The command that starts a container in a slice named web, up to the engine's other options."""
    if route == "one step":
        return [*ONE_STEP, "podman", "run", "--rm"]
    device = station.create("web", *QUARTER)
    if route == "arguments":
        return ["docker", "run", "--rm", *station.arguments("web")]
    return ["podman", f"--runtime={route.split()[-1]}", "run", "--rm", *device]


def masks(station):
    return {(queue.gpu, queue.mask) for queue in station.bench.machine.books().compute_queues}


def assert_confined(station, client):
    assert_limited(station.bench, client)
    client.finish()
    station.bench.wait_for_use(0)


@pytest.mark.parametrize("route", ["CDI on runc", "CDI on crun", "arguments", "one step"])
def test_any_user_is_limited_on_a_read_only_root(station, route):
    client = station.client(*start_by(route, station), "--user=tenant", "--read-only", "--cap-drop=all")
    assert_limited(station.bench, client)
    registry = host_of(station.bench).registry
    (entry,) = registry.live_entries()
    (process,) = registry.usage(entry.id).processes
    assert (process.uid, process.gpus[station.bench.gpus[0].gpu_id].used_bytes) == (
        USER_ID,
        station.bench.used_bytes(),
    )
    (seen,) = json.loads(station.run("vgpu", "ps", "--json", check=True).stdout)["gpus"]
    assert (seen["slices_bytes"], seen["outside_bytes"]) == (station.bench.used_bytes(), 0)
    client.check("hipDeviceReset")
    hip.stream(client)
    assert masks(station) == {(0, frozenset(range(76)))}
    assert client.finish() == 0
    assert booked(station.bench) == ([] if route == "one step" else ["web"])


def test_the_limit_holds_when_the_variables_are_changed_or_lost(station):
    start = start_by("arguments", station)
    raised = ["-eLD_AUDIT=", "-eHIP_DEVICE_MEMORY_LIMIT=99999m", "-eHSA_CU_MASK=0:0-303"]
    assert_confined(station, station.client(*start, *raised))
    assert_confined(station, station.client(*start, inside=("env", "-i", *station.simulator())))
    # As at a login: a setuid program, started by one user, runs a shell for another in a new environment.
    login = ("su", "--login", "root", "-c", 'exec /bin/env "$@"', "--", "sh", *station.simulator())
    client = station.client(*start, "--user=tenant", inside=login)
    assert client.call("getuid").result == 0
    hip.stream(client)
    assert masks(station) == {(0, frozenset(range(76)))}
    assert client.memory_info()[1] == GIB
    assert client.try_allocate(GIB) == OUT_OF_MEMORY


def test_the_limit_holds_after_an_ssh_login(station):
    prefix = need_prefix("podman")
    # The server runs on the client's pipes, so no network is involved.
    script = f"""
        export PATH={prefix}/bin:$PATH; mkdir -p /var/empty; echo sshd:x:9:9::/:/bin/false >>/etc/passwd
        ssh-keygen -q -t ed25519 -N '' -f /tmp/key
        printf 'HostKey /tmp/key\\nAuthorizedKeysFile /tmp/key.pub\\nStrictModes no\\n' >/tmp/server
        exec ssh -i /tmp/key -o "ProxyCommand=$(which sshd) -i -e -f /tmp/server" \\
            -o StrictHostKeyChecking=no tenant@box "env $*" """
    allocations = [f"'{call_command('hipMalloc', Out(), size_bytes)}'" for size_bytes in (GIB, 512 * MIB)]
    start = [*start_by("arguments", station), f"--volume={prefix}:{prefix}:ro", WORK]
    done = station.run(
        *start, "sh", "-c", script, "sh", *station.simulator(), CLIENT, *allocations, check=True
    )
    assert [line.split()[0] for line in done.stdout.splitlines()] == [str(OUT_OF_MEMORY), "0"]
    assert 512 * MIB <= station.bench.peak_bytes() < GIB


def test_the_limit_holds_in_a_user_namespace(station):
    mapped = ["--uidmap=0:100000:65536", "--gidmap=0:100000:65536"]
    start = start_by("CDI on runc", station)
    # Here the runtime wants each node at its own path on the host, which has none.
    path = station.engine.path("/etc/cdi/vgpu-web.json")
    spec = json.loads(path.read_text())
    del spec["devices"][0]["containerEdits"]["deviceNodes"]
    path.write_text(json.dumps(spec))
    assert_confined(station, station.client(*start, *mapped))


def test_a_restarted_program_keeps_its_name_arguments_and_other_auditors(station):
    script = """
        printf '#!/bin/sh\\ncat /proc/$$/comm; echo "$0|$1|$2|$LD_AUDIT"; exit 3\\n' >/tmp/job
        chmod +x /tmp/job
        env -i /tmp/job 'a b' ''; echo $?
        env -i LD_AUDIT=/.vgpu/vgpu-slice.so.1 /tmp/job 2>/dev/null
        env -i /lib64/ld-linux-x86-64.so.2 /bin/true; echo $?"""
    done = station.run(*start_by("CDI on runc", station), WORK, "sh", "-c", script, check=True)
    assert done.stdout.splitlines() == [
        *("job", "/tmp/job|a b||/.vgpu/vgpu-slice.so", "3"),
        *("job", "/tmp/job|||/.vgpu/vgpu-slice.so.1:/.vgpu/vgpu-slice.so", "0"),
    ]


def test_root_in_the_container_cannot_change_the_grant_and_has_only_its_nodes(make_station):
    station = make_station("mi300x:2")
    script = """
        ls /dev/kfd /dev/dri/*
        for file in /.vgpu/grant /.vgpu/slice/grant /.vgpu/vgpu-slice.so /etc/ld.so.preload; do
            touch /tmp/new; (: >>$file) || chmod 666 $file || rm $file || mv /tmp/new $file || echo kept
        done
        rm /.vgpu/slice/ledger || mv /.vgpu /moved || echo kept"""
    done = station.run("podman", "run", "--rm", *station.create("web", "--gpu=1"), WORK, "sh", "-c", script)
    assert done.stdout.split() == [
        f"/dev/dri/renderD{station.bench.gpus[1].render_minor}",
        "/dev/kfd",
        *["kept"] * 5,
    ]


def test_partitions_are_renumbered_in_the_container_and_not_on_the_host(make_station):
    station = make_station("mi300x-cpx")
    bench = station.bench
    assert bench.gpus[5].visible_token == "5"
    start = [
        "podman",
        "run",
        "--rm",
        *station.create("web", "--gpu=5,2", "--memory=2G", "--cu-mask=0:0-7;1:8-15"),
    ]
    cleared = ("env", "-u", "ROCR_VISIBLE_DEVICES")
    clients = [
        station.client(*start),
        station.client(*start, inside=cleared),
        bench.run_client("--slice", "web"),
        bench.start(
            [*station.engine.command("vgpu-run", "--slice=web", "--", *cleared, bench.program)],
            {**station.engine.environment, **station.environment},
        ),
    ]
    for client in clients:
        assert client.check("hipGetDeviceCount", Out(4)).value == 2
        for device, gpu in enumerate((5, 2)):
            client.check("hipSetDevice", device)
            hip.stream(client)
            before = bench.used_bytes(gpu)
            client.allocate(64 * MIB)
            assert bench.used_bytes(gpu) - before == 64 * MIB
    assert masks(station) == {(5, frozenset(range(8))), (2, frozenset(range(8, 16)))}


def test_a_spec_is_refused_while_its_card_is_in_another_mode(make_station):
    station = make_station("mi300x-dpx")
    start = ["podman", "run", "--rm", *station.create("web", "--gpu=1", *QUARTER)]
    station.bench.machine.switch_partition(0, "CPX")
    done = station.run(*start, "-e", "VGPU_ALLOW_UNENFORCED=1", WORK, "sh", "-c", "echo ran")
    assert done.returncode
    assert "ran" not in done.stdout
    assert "a GPU of slice 'web' has gone, or changed its partition mode" in done.stderr

    station.bench.machine.switch_partition(0, "DPX")
    station.client(*start).allocate(64 * MIB)
    assert (station.bench.used_bytes(0), station.bench.used_bytes(1) >= 64 * MIB) == (0, True)


def test_a_resize_and_an_upgrade_leave_a_container_running_and_able_to_restart(station, monkeypatch):
    bench = station.bench
    device = station.create("web", "--memory=512M", "--cores=25")
    station.run("podman", "run", "-d", "--name=app", *device, WORK, "sleep", "600", check=True)
    client = station.client_in("app")
    assert client.try_allocate(600 * MIB) == OUT_OF_MEMORY

    newer = bench.folder / "newer.so"
    newer.write_bytes(vgpu_shim.shim_path().read_bytes() + b"another release")
    monkeypatch.setattr(vgpu_shim, "shim_path", lambda: newer)
    parent = install.default_parent(host_of(bench))
    install.install_libraries(parent)
    assert len(list(parent.glob("lib-*"))) == 2
    hip.stream(client)
    station.run("vgpu", "resize", "web", "--memory=1G", "--cores=50", check=True)
    wait_for(lambda: masks(station) == {(0, frozenset(range(152)))}, "the queues to have the new CUs")
    assert_confined(station, client)

    # While it is stopped nothing holds the slice, which the host then uses.
    station.run("podman", "stop", "app", check=True)
    station.run("vgpu-run", "--slice=web", "--", "true", check=True)
    station.run("podman", "start", "app", check=True)
    assert_confined(station, station.client_in("app"))


def test_a_container_is_refused_the_gpu_once_its_slice_is_gone(station):
    start = [*start_by("CDI on runc", station), "-d", "--name=app", "-eVGPU_ALLOW_UNENFORCED=1"]
    station.run(*start, WORK, "env", "-uLD_PRELOAD", "busybox", "sleep", "600", check=True)
    wait_for(lambda: not host_of(station.bench).registry.live_entries()[0].is_held, "the static program")
    station.run("vgpu", "remove", "web", check=True)
    client = station.client_in("app")
    assert client.try_allocate(MIB) != 0
    wait_for(lambda: "refusing the GPU" in client.stderr, "the reason")
    assert station.bench.peak_bytes() == 0


@pytest.mark.parametrize("route", ["CDI on runc", "CDI on crun", "one step", "arguments"])
def test_the_images_own_preloads_are_kept(station, route):
    start = start_by(route, station)
    if route == "arguments":
        start[3:] = station.arguments("web", "--image", OWN_PRELOAD)
    command = ("env", "-i", "MARK=1", "sh", "-c", "echo $LD_AUDIT; true >>/etc/ld.so.preload || echo kept")
    done = station.run(*start, "--read-only", OWN_PRELOAD, *command, check=True)
    assert done.stdout.split() == ["marked", "/.vgpu/vgpu-slice.so", "kept"]


@pytest.mark.parametrize("route", ["CDI on runc", "CDI on crun", "one step"])
def test_musl_and_static_programs_are_refused(station, route):
    start = start_by(route, station)
    for words, reason in (([MUSL, "script"], "uses musl"), ([STATIC, "echo", "hello"], "statically linked")):
        done = station.run(*start, *words)
        assert done.returncode != 0
        assert done.stdout == ""
        assert ("refuses-musl-and-static" if "crun" in route else reason) in done.stderr
    assert station.run("podman", "ps", "--all", "--quiet").stdout == ""


def test_a_musl_program_runs_unharmed_when_allowed_and_is_reported(station):
    # The simulated driver, which a real machine does not have, is built for glibc.
    command = (MUSL, "busybox", "env", "-u", "LD_PRELOAD", "hello")
    device = station.create("web", *QUARTER)
    station.run("podman", "run", "--name=app", *device, "-eVGPU_ALLOW_UNENFORCED=1", *command, check=True)
    by_run = station.run("vgpu-run", "--slice=web", "--allow-unenforced", "podman", "run", "--rm", *command)
    for done in (station.run("podman", "logs", "app"), by_run):
        assert (done.returncode, done.stdout) == (0, "hello\n")
        assert "running it unenforced" in done.stderr
    assert_refused(station.run("vgpu", "container-args", "web", "--image", MUSL), "uses musl", status=1)


def test_one_step_passes_on_input_output_and_status(station):
    words = [
        "env",
        "A=1",
        "podman",
        "--log-level",
        "error",
        "container",
        "run",
        "--rm",
        "-i",
        "--device",
        "/dev/kfd",
    ]
    program = station.bench.folder / "program"
    shutil.copy("/bin/sh", program)
    done = station.engine.run(
        *(*ONE_STEP, *words, "-v", f"{program}:/bin/ls", "--entrypoint=ls", WORK, "-c", "cat; exit 7"),
        env=station.environment,
        input="typed\n",
    )
    assert (done.returncode, done.stdout, done.stderr) == (7, "typed\n", "")
    assert booked(station.bench) == []


def test_one_step_books_a_detached_container_until_it_ends(station):
    # Its only lasting process is static, so the shim's own hold on the slice does not help.
    idle = ("sh", "-c", "exec busybox sleep 600")
    sudo = [need_program("sudo"), "env", *map("=".join, station.engine.environment.items())]
    done = station.run(*ONE_STEP, *sudo, "docker", "run", "-d", "--name=app", WORK, *idle, check=True)
    assert re.fullmatch("[0-9a-f]{64}\n", done.stdout)
    assert booked(station.bench) == ["web"]
    station.run("podman", "restart", "app", check=True)
    assert_confined(station, station.client_in("app"))
    assert station.run("vgpu-run", "--cores=100", "--", "true").returncode == 125
    station.run("podman", "stop", "app", check=True)
    wait_for(lambda: booked(station.bench) == [], "the slice to end")


def test_one_step_kills_a_process_that_gets_past_the_shim(station):
    start = ["vgpu-run", *QUARTER, "--on-escape=kill", "podman", "run", "--rm"]
    client = station.client(*start, program=f"env -u LD_AUDIT /lib64/ld-linux-x86-64.so.2 {CLIENT}")
    client.send(call_command("open", "/dev/kfd", 2))
    client.wait_until_dead()
    assert client.finish() == 128 + signal.SIGKILL
    assert "escaped slice" in client.stderr


def test_one_step_refuses_what_it_cannot_limit(station):
    remote = station.run(*ONE_STEP, "docker", "run", WORK, DOCKER_HOST="ssh://gpu.invalid")
    assert_refused(remote, "DOCKER_HOST", "another machine")
    nested = station.run(*ONE_STEP, "sh", "-c", f"vgpu-run --memory=512M -- podman run --rm {WORK} true")
    assert (nested.returncode, "inside a slice" in nested.stderr) == (125, True), nested.stderr
    assert station.run(*ONE_STEP, "podman", "run", "--pull=never", "localhost/absent").returncode == 125
    assert booked(station.bench) == []


def test_every_switch_of_podman_run_is_known(engine):
    listing = engine.run("podman", "run", "--help", check=True).stdout
    switches = re.findall(r"^ +(?:(-\w), )?(--[\w-]+)  ", listing, re.MULTILINE)
    assert len(switches) > 15
    assert {name for names in switches for name in names if name} <= RUN_SWITCHES


def test_a_containers_own_choice_of_gpus_is_kept(make_station):
    station = make_station("mi300x:4")
    bench = station.bench
    (bench.folder / "gpus.env").write_text(f"{ROCR}=3,2,1\n")
    chosen = ["--env-file", str(bench.folder / "gpus.env"), "-e", f"{CUDA}=2,0"]
    for options in (chosen, ["--privileged", *chosen]):
        client = station.client("vgpu-run", "--memory=1G", "--", "podman", "run", "--rm", *options)
        assert (hip_devices(bench, client), client.memory_info()[1]) == ([1, 3], GIB)


def test_in_a_standing_slice_a_containers_variables_count_its_gpus(make_station):
    station = make_station("mi300x:4")
    by_cdi = station.create("web", "--gpu=3,1", "--memory=1G")
    for route, name in [(by_cdi, HIP), (by_cdi, CUDA), (station.arguments("web"), ROCR)]:
        client = station.client("podman", "run", "--rm", *route, "-e", f"{name}=1")
        assert hip_devices(station.bench, client) == [1], name
    assert station.run("podman", "run", "--rm", *by_cdi, WORK, "sh", "-c", f"echo ${HIP}").stdout == "0,1\n"


@pytest.mark.parametrize("route", ["CDI on runc", "one step"])
def test_vgpu_kill_ends_a_container_whose_first_process_ignores_sigterm(station, route):
    client = station.client(*start_by(route, station), "--user=tenant")
    client.allocate(512 * MIB)
    done = station.run("vgpu", "kill", "web", "--grace=0.2", check=True)
    assert done.stdout == "web: ended 1 process, 1 by SIGKILL\n"
    assert client.process.wait() == 128 + signal.SIGKILL
    station.bench.wait_for_use(0)
    assert booked(station.bench) == ([] if route == "one step" else ["web"])


def start_detached(station, script="exec busybox sleep 600"):
    """A container that its engine restarts whenever it ends."""
    words = ["podman", "run", "-d", "--name=app", "--restart=always", "--stop-timeout=1", WORK]
    station.run(*ONE_STEP, *words, "sh", "-c", script, check=True)


def is_running(station):
    return station.run("podman", "inspect", "--format={{.State.Running}}", "app").stdout == "true\n"


# vgpu cannot find a static program to signal, as an ordinary user cannot find Docker's.
@pytest.mark.parametrize(
    "script", ["exec busybox sleep 600", "busybox sleep 600; true"], ids=["static", "shell"]
)
def test_vgpu_kill_has_the_engine_stop_a_detached_container_for_good(station, script):
    start_detached(station, script)
    assert station.run("vgpu", "kill", "web", "--grace=0.2", check=True).stdout.startswith("web: ended ")
    assert (is_running(station), booked(station.bench)) == (False, [])
    assert end_reasons(station.bench) == {"web": "killed"}


def test_a_detached_container_keeps_its_time_limit_with_no_agent(station):
    start_detached(station)
    client = station.client_in("app")
    client.allocate(512 * MIB)
    change_record(station.bench, "web", created_at=time.time() - 12, time_limit_seconds=12)
    wait_for(lambda: booked(station.bench) == [], "the time limit")
    assert "slice 'web' ends this process in" in client.stderr
    station.bench.wait_for_use(0)
    assert not is_running(station)
    assert end_reasons(station.bench) == {"web": "time-limit"}


def test_it_warns_if_nothing_could_stop_a_detached_container_at_its_time_limit(station):
    # As sudo does when it needs a password, this fails once its caller has left the terminal's session.
    (sudo := station.bench.folder / "sudo").write_text(
        '#!/bin/sh\n[ "$(readlink /proc/$PPID/fd/2)" != /dev/null ] && exec "$@"\n'
    )
    sudo.chmod(0o755)
    words = [sudo, "podman", "run", "-d", WORK, "sh", "-c", "exec busybox sleep 600"]
    done = station.run("vgpu-run", *QUARTER, "--time=1h", "--", *words, check=True)
    assert "only root's agent can keep the time limits" in done.stderr
    assert station.run("vgpu-run", *QUARTER, "--time=1h", "--", *words[1:], check=True).stderr == ""
