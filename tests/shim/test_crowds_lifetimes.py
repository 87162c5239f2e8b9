"""A charge lasts exactly as long as the driver's memory, whatever happens to its process or its ledger."""

import os
import shutil
import signal

import psutil
import pytest

import vgpu_shim
from support import lacking, need_program, need_root, unshare, wait_for
from support.bench import Launcher, application_bytes
from support.client import GIB, HIP, MIB, OUT_OF_MEMORY

ROOM_BYTES = application_bytes(GIB)
HELD_BYTES = 600 * MIB


def hold(client, bench):
    route = bench.open_driver(client)
    client.allocate(HELD_BYTES, route)
    return route


def assert_room(bench, client, room_bytes):
    """A newcomer gets just so much, which brings the driver to the limit. It then gives it back."""
    route = bench.open_driver(client)
    assert client.fill(route, 512 * MIB).size_bytes == room_bytes, client.stderr
    assert bench.used_bytes() == ROOM_BYTES
    client.release(route)


def assert_charged(tenant, **options):
    assert_room(tenant.bench, tenant.client(**options), ROOM_BYTES - HELD_BYTES)
    assert ledger_bytes(tenant) == tenant.bench.used_bytes() == HELD_BYTES


def assert_returned(tenant, **options):
    assert_room(tenant.bench, tenant.client(**options), ROOM_BYTES)
    assert ledger_bytes(tenant) == tenant.bench.used_bytes() == 0


def ledger_bytes(tenant):
    return sum(gpu.use.used_bytes for gpu in tenant.usage().gpus.values())


@pytest.mark.core
@pytest.mark.hardware
def test_later_process_sees_a_siblings_use_after_an_earlier_one_exits(bench, tenant):
    first, second, third = tenant.client(), tenant.client(), tenant.client()
    first.allocate(256 * MIB)
    second.memory_info()
    assert first.finish() == 0
    second.allocate(512 * MIB)
    assert third.memory_info() == (ROOM_BYTES - bench.used_bytes(), GIB)
    assert bench.used_bytes() >= 512 * MIB


@pytest.mark.core
@pytest.mark.hardware
def test_killed_programs_memory_returns_with_no_daemon(bench, tenant):
    victim, survivor = tenant.client(), tenant.client()
    victim.allocate(HELD_BYTES)
    assert survivor.try_allocate(HELD_BYTES) == OUT_OF_MEMORY
    victim.kill()
    survivor.allocate(HELD_BYTES)
    wait_for(lambda: HELD_BYTES <= bench.used_bytes() <= ROOM_BYTES, "the driver to free the victim's memory")


@pytest.mark.core
@pytest.mark.hardware
def test_children_forked_before_the_runtime_starts_share_the_limit(bench, tenant):
    parent = tenant.client()
    assert parent.symbol("hipMalloc")
    children = parent.fork(), parent.fork()
    children[0].allocate(HELD_BYTES)
    assert children[1].try_allocate(HELD_BYTES) == parent.try_allocate(HELD_BYTES) == OUT_OF_MEMORY
    assert HELD_BYTES <= bench.used_bytes() <= ROOM_BYTES


def test_forked_child_neither_returns_nor_keeps_its_parents_charge(bench, tenant):
    parent = tenant.client()
    hold(parent, bench)
    parent.fork().finish()
    assert_charged(tenant)
    orphan = parent.fork()
    parent.kill()
    assert_returned(tenant)
    hold(orphan, bench)
    assert_charged(tenant)


def test_forked_child_cannot_free_its_parents_memory(bench, tenant):
    parent = tenant.client()
    block = parent.allocate(HELD_BYTES)
    child = parent.fork()
    child.call("hipFree", block)
    child.try_allocate(HELD_BYTES)
    assert_charged(tenant)


def test_exec_returns_the_charge_and_stays_in_the_slice(bench, tenant):
    client = tenant.client()
    hold(client, bench)
    client.exec()
    assert_returned(tenant)
    hold(client, bench)
    assert_charged(tenant)


def test_zombie_holds_nothing(bench, tenant):
    child = tenant.client().fork()
    hold(child, bench)
    child.kill()
    assert psutil.Process(child.pid).status() == psutil.STATUS_ZOMBIE
    assert_returned(tenant)


def test_stopped_process_keeps_its_charge(bench, tenant):
    client = tenant.client()
    hold(client, bench)
    client.signal(signal.SIGSTOP)
    wait_for(lambda: psutil.Process(client.pid).status() == psutil.STATUS_STOPPED)
    assert_charged(tenant)


def test_charge_outlives_the_thread_that_made_it(bench, tenant):
    client = tenant.client()
    assert client.threads(1, HIP.allocate_command(HELD_BYTES))[0].startswith("0 ")
    assert_charged(tenant)


def test_closing_every_descriptor_loses_no_charge(bench, tenant):
    client = tenant.client()
    hold(client, bench)
    client.close_descriptors()
    assert_charged(tenant)


def test_descriptors_that_the_host_closed_and_reused_are_left_alone(bench, tenant):
    client, victim = tenant.client(), tenant.client()
    bench.open_driver(client)
    hold(victim, bench)
    client.close_descriptors()
    own = bench.folder / "own"
    own.write_text("the host's")
    descriptors = [client.open(str(own)) for _ in range(80)]
    assert_room(bench, client, ROOM_BYTES - HELD_BYTES)
    victim.kill()
    assert_room(bench, client, ROOM_BYTES)
    assert {os.readlink(f"/proc/{client.pid}/fd/{fd}") for fd in descriptors} == {str(own)}
    assert own.read_text() == "the host's"


def test_reused_pid_inherits_nothing(bench, tenant):
    parent = tenant.client(launcher=unshare("--pid", "--fork", "--mount-proc"))
    assert parent.call("getpid").result == 1
    first = parent.fork()
    pid = first.call("getpid").result
    hold(first, bench)
    first.kill()
    parent.call("wait", None)
    last_pid = str(pid - 1)
    parent.call("write", parent.open("/proc/sys/kernel/ns_last_pid"), last_pid, len(last_pid))
    second = parent.fork()
    assert second.call("getpid").result == pid
    assert_returned(tenant)
    hold(second, bench)
    assert_charged(tenant)


def test_pid_namespaces_share_one_limit_though_their_pids_are_equal(bench, tenant):
    launcher = unshare("--pid", "--fork", "--mount-proc")
    anchor, holder = tenant.client(), tenant.client(launcher=launcher)
    assert holder.call("getpid").result == 1 != anchor.call("getpid").result
    hold(holder, bench)
    assert_charged(tenant, launcher=launcher)
    holder.kill()
    assert_returned(tenant, launcher=launcher)


@pytest.mark.parametrize("kind", ["slice", "bare"])
def test_several_users_share_one_limit(bench, kind):
    need_root()
    # Other users may not be able to enter the checkout or the runtime's folder.
    public = bench.folder / "public"
    public.mkdir()
    public.chmod(0o1777)
    drm = psutil.Process(bench.light_client()[0].pid).memory_maps()
    shutil.copy(next(part.path for part in drm if "/libdrm.so" in part.path), public / "libdrm.so")
    program, shim, simulator = (
        shutil.copy(path, public)
        for path in (bench.program, vgpu_shim.shim_path(), vgpu_shim.simulator_path())
    )
    if kind == "slice":
        tenant = bench.make_slice(GIB)
        tenant.link.unlink()
        tenant.link.symlink_to(shim)
        for path, mode in {tenant.folder: 0o755, tenant.grant_path: 0o644, tenant.ledger_path: 0o666}.items():
            path.chmod(mode)
    else:
        cache = public / "cache"
        bare = bench.hami(LD_AUDIT=shim, HIP_DEVICE_MEMORY_LIMIT="1g", HIP_DEVICE_MEMORY_SHARED_CACHE=cache)
        tenant = Launcher(bench, bare.environment, cache)
    tenant.environment.update(LD_PRELOAD=simulator, LD_LIBRARY_PATH=str(public))
    variables = [f"{name}={tenant.environment.pop(name)}" for name in ("LD_AUDIT", "LD_PRELOAD")]

    def as_user(uid):
        become = [need_program("setpriv"), f"--reuid={uid}", f"--regid={uid}", "--clear-groups"]
        return {"program": program, "launcher": [*become, "env", *variables]}

    holder = tenant.client(**as_user(61001))
    hold(holder, bench)
    assert_charged(tenant, **as_user(61002))
    holder.kill()
    assert_returned(tenant, **as_user(61003))


@pytest.fixture
def on_overlayfs(bench):
    """A process of a container whose ledger lies on overlayfs, as its /tmp usually does."""
    for name in ("lower", "upper", "work", "merged"):
        (bench.folder / name).mkdir()
    mount = "mount -t overlay overlay -o lowerdir=lower,upperdir=upper,workdir=work merged"
    if bench.run(*unshare("--mount"), "sh", "-c", mount).returncode != 0:
        lacking("a temporary folder in which overlayfs can be mounted")
    script = f'{mount} && LD_AUDIT="$SHIM" exec "$0"'
    return bench.client(
        launcher=[*unshare("--mount"), "sh", "-c", script],
        SHIM=vgpu_shim.shim_path(),
        HIP_DEVICE_MEMORY_LIMIT="1024m",
        HIP_DEVICE_MEMORY_SHARED_CACHE=bench.folder / "merged" / "cache",
    )


def test_ledger_on_overlayfs_counts_the_living_and_not_the_dead(bench, on_overlayfs):
    holder = on_overlayfs.fork()
    hold(holder, bench)
    holder.fork().finish()
    assert_room(bench, on_overlayfs.fork(), ROOM_BYTES - HELD_BYTES)
    holder.fork()
    holder.kill()
    assert_room(bench, on_overlayfs.fork(), ROOM_BYTES)


def test_ledger_on_overlayfs_holds_the_limit_after_descriptors_are_closed(bench, on_overlayfs):
    holder = on_overlayfs.fork()
    hold(holder, bench)
    holder.close_descriptors()
    assert_room(bench, on_overlayfs.fork(), ROOM_BYTES - HELD_BYTES)


def replace_with_copy(path):
    shutil.copy(path, path.with_name("copy"))
    path.with_name("copy").replace(path)


def replace_with_empty_file(path):
    path.unlink()
    path.touch()


@pytest.mark.parametrize("damage", [os.unlink, replace_with_empty_file, replace_with_copy])
def test_ledger_deleted_or_replaced_opens_no_second_budget(bench, tenant, damage):
    holder, victim = tenant.client(), tenant.client()
    holder.allocate(256 * MIB)
    victim.allocate(256 * MIB)
    damage(tenant.ledger_path)
    victim.kill()
    holder.fill(first_bytes=256 * MIB)
    assert bench.used_bytes() == ROOM_BYTES
    newcomer = tenant.client()
    assert newcomer.try_allocate(HELD_BYTES) != 0
    assert bench.peak_bytes() == ROOM_BYTES
    holder.release()
    assert bench.used_bytes() == 256 * MIB


@pytest.mark.core
@pytest.mark.hardware
def test_new_limit_needs_no_file_deleted(bench):
    for limit_bytes in (GIB, 2 * GIB, GIB // 2):
        client = bench.hami_client(HIP_DEVICE_MEMORY_LIMIT=f"{limit_bytes // MIB}m")
        assert client.memory_info()[1] == limit_bytes
        client.fill()
        assert application_bytes(limit_bytes) - 4 * MIB <= bench.used_bytes() <= limit_bytes
        client.kill()


def test_login_that_keeps_only_the_audit_variable_shares_the_budget(bench):
    tenant = bench.make_slice(GIB, variables={"HIP_DEVICE_MEMORY_LIMIT": "1024m"})
    hold(tenant.client(), bench)
    assert_charged(tenant, HIP_DEVICE_MEMORY_LIMIT=None, GLIBC_TUNABLES=None)
