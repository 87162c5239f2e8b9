"""A descendant that uses the GPU outside the slice is found; no other is accused."""

import shlex
import signal

import psutil

from support import DEADLINE_SECONDS, kill_descendants, unshare, wait_for
from support.client import GIB, MIB, OUT_OF_MEMORY, call_command

# The shell stays as the command, so the client is a descendant.
LOSES_SHIM = ["sh", "-c", 'env -u LD_AUDIT "$0"; echo "ended $?"']


def run(bench, *words):
    launcher = ["vgpu-run", "--name", "job", "--memory", "1G", *words]
    return bench.start([*launcher, bench.program], bench.command_environment)


def test_an_escape_is_reported_once(bench):
    client = run(bench, *LOSES_SHIM)
    client.allocate(2 * GIB)
    wait_for(lambda: client.stderr, "the report")
    client.open("/dev/kfd")
    client.allocate(GIB)
    assert client.finish() == 0
    (line,) = client.stderr.splitlines()
    assert f"process {client.pid} (client) escaped slice 'job'" in line
    assert "not limited" in line


def test_an_escape_is_killed_even_as_an_orphan(bench):
    script = 'exec 3<&0; (env -u LD_AUDIT setsid "$0" <&3 &); exec sleep 100'
    client = run(bench, "--on-escape", "kill", "sh", "-c", script)
    client.send("call hipMalloc o8 0x80000000")
    client.wait_until_dead()
    wait_for(lambda: "killed it" in client.stderr, "the report")
    assert client.process.poll() is None
    bench.wait_for_use(0)
    client.process.terminate()


def test_memory_that_passes_the_shim_by_is_an_escape(bench):
    """The shim is loaded, but wraps only the runtime's ioctl, not the program's own."""
    client = run(bench, "--on-escape", "kill")
    kfd, render = client.open("/dev/kfd"), client.open(f"/dev/dri/renderD{bench.gpus[0].render_minor}")
    gpu_id = bench.gpus[0].gpu_id.to_bytes(4, "little")
    client.check("ioctl", kfd, 0x40084B15, render.to_bytes(4, "little") + gpu_id)
    request = bytes(8) + (2 * GIB).to_bytes(8, "little") + bytes(16) + gpu_id + (1).to_bytes(4, "little")
    client.check("ioctl", kfd, 0xC0284B16, request)
    client.send(call_command("open", "/dev/kfd", 2))  # wakes the watch
    assert client.process.wait(DEADLINE_SECONDS) == 128 + signal.SIGKILL
    assert "the shim did not see" in client.stderr


def test_healthy_processes_are_left_alone(bench):
    """Forks that inherit the driver's descriptor, and execs that keep it, as data loaders do."""
    client = run(bench, "--on-escape", "kill")
    client.allocate(64 * MIB)
    forks = [client.fork() for _ in range(2)]
    forks[0].open("/dev/kfd", flags=2)
    for _ in range(40):
        client.call("close", client.open("/dev/kfd"))  # wakes the watch
        forks[0].exec()
    # Once it has caught a real escape, it has looked at the others too.
    script = f"env -u LD_AUDIT sh -c 'exec 5<{shlex.quote(str(bench.sysroot))}/dev/kfd; exec sleep 100'"
    client.call("system", script + " 2>/dev/null")
    assert [fork.call("getpid").result for fork in forks] == [fork.pid for fork in forks]
    assert wait_for(lambda: client.stderr).count("escaped") == 1


def test_a_child_that_keeps_only_ld_audit_stays_in_the_slice(bench):
    drop = ["-u", "HIP_DEVICE_MEMORY_LIMIT", "-u", "ROCR_VISIBLE_DEVICES", "-u", "HSA_CU_MASK"]
    client = run(bench, "--on-escape", "kill", "env", *drop)
    assert client.try_allocate(2 * GIB) == OUT_OF_MEMORY
    assert client.finish() == 0


def test_a_container_client_among_the_descendants_is_reported(bench):
    client = run(bench, "bash", "-c", """(exec -a docker sh -c 'sleep 100; :' run) & "$0"; kill $!""")
    wait_for(lambda: "starts a container" in client.stderr, "the report")
    kill_descendants(client.process.pid)


def test_with_a_foreign_proc_the_watch_says_so_and_kills_nothing(bench):
    launcher = [*unshare("--pid", "--fork"), "vgpu-run", "--on-escape", "kill"]
    client = bench.start([*launcher, bench.program], bench.command_environment)
    wait_for(lambda: "cannot watch" in client.stderr, "the warning")
    assert client.finish() == 0


def test_an_idle_supervisor_sleeps(bench):
    client = run(bench)
    supervisor = psutil.Process(client.process.pid)

    def wakeups_over_a_pause():
        before = supervisor.num_ctx_switches().voluntary
        client.call("usleep", 500_000)
        return supervisor.num_ctx_switches().voluntary - before

    wait_for(lambda: wakeups_over_a_pause() == 0, "half a second of sleep")
