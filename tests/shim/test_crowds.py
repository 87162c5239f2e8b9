"""Many processes in one slice: races, kills at random moments, and the stated bounds."""

import fcntl
import random
import resource
import signal
import struct
import time

import psutil
import pytest

import vgpu_shim
from support import lacking
from support.bench import ACQUIRE_VM, application_bytes
from support.client import GIB, HIP, KIB, MIB, OUT_OF_MEMORY, Reply, call_command

ROOM_BYTES = application_bytes(GIB)
SECOND_US = 1_000_000


def zygote(tenant):
    """A process to fork light clients from."""
    client = tenant.client()
    assert client.symbol("drmIoctl")
    client.call("signal", signal.SIGCHLD, int(signal.SIG_IGN))
    return client


def spawn(parent, bench):
    child = parent.fork()
    return child, bench.open_driver(child)


def race(bench, racers, rounds):
    for _ in range(rounds):
        for client, route in racers:
            client.send(f"barrier gate {len(racers)} {route.allocate_command(600 * MIB)}")
        replies = [Reply.parse(client.receive()) for client, _ in racers]
        assert sorted(reply.status for reply in replies) == [0] + [OUT_OF_MEMORY] * (len(racers) - 1)
        assert 600 * MIB <= bench.used_bytes() <= ROOM_BYTES
        for (client, route), reply in zip(racers, replies, strict=True):
            if reply.status == 0:
                client.free(reply.value, route)
    assert bench.peak_bytes() <= ROOM_BYTES


def test_exactly_one_of_16_racers_wins_room_for_one(bench, tenant):
    bench.machine.delay("ALLOC_MEMORY_OF_GPU", 0.001)
    race(bench, [tenant.light_client() for _ in range(16)], rounds=200)


@pytest.mark.core
@pytest.mark.hardware
def test_exactly_one_of_16_hip_programs_wins_room_for_one(bench):
    tenant = bench.make_slice(GIB)
    race(bench, [(tenant.client(), HIP) for _ in range(16)], rounds=20)


def test_processes_that_start_together_share_one_new_ledger(bench):
    tenant = bench.hami(HIP_DEVICE_MEMORY_LIMIT="1024m")
    command = [bench.program, "barrier gate 8 call hipMalloc o8 0x25800000", "barrier gate 8 symbol main"]
    done = tenant.run("sh", "-c", 'for i in 1 2 3 4 5 6 7 8; do "$@" & done; wait', "sh", *command)
    assert sorted(line[0] for line in done.stdout.splitlines() if " " in line) == ["0"] + ["2"] * 7
    assert bench.peak_bytes() == 600 * MIB


def test_threads_racing_in_several_processes_stay_within_the_limit(bench):
    tenant = bench.make_slice(GIB)
    workers = [tenant.light_client() for _ in range(3)]
    for seed, (client, route) in enumerate(workers):
        client.send(f"threads 4 {route.churn_command(seed, 64 * MIB, steps=2000)}")
    results = [part.split() for client, _ in workers for part in client.receive().split("|")]
    grants, refusals, errors, _ = (sum(map(int, column)) for column in zip(*results, strict=True))
    assert (grants > 0, refusals > 0, errors) == (True, True, 0)
    assert ROOM_BYTES // 2 < bench.peak_bytes() <= ROOM_BYTES
    assert tenant.ledger_bytes() == bench.used_bytes()
    for client, route in workers:
        client.release(route)
    assert tenant.ledger_bytes() == bench.used_bytes() == 0


def assert_nobody_stalled_and_all_is_returned(bench, tenant, survivor, route):
    for result in survivor.stop_churning():
        assert result.grants > 0
        assert result.errors == 0
        assert result.longest_us < SECOND_US
    assert tenant.ledger_bytes() == bench.used_bytes()
    assert bench.peak_bytes() <= ROOM_BYTES
    survivor.release(route)
    survivor.fill(route, 256 * MIB)
    assert ROOM_BYTES - 2 * MIB < bench.used_bytes() <= ROOM_BYTES


@pytest.mark.slow
def test_1000_kills_at_random_moments_wedge_nobody_and_leak_nothing(bench):
    tenant = bench.make_slice(GIB)
    parent, chance = zygote(tenant), random.Random(1)
    survivor, route = spawn(parent, bench)
    survivor.send(route.churn_command(0, 128 * MIB))
    gpu, victims = bench.gpus[0], []
    for seed in range(1002):
        if len(victims) == 2:
            time.sleep(chance.random() ** 4 / 500)
            victims.pop(chance.randrange(2)).kill()
        # Nothing waits for these two commands, so some victims die while they join.
        victim = parent.fork()
        kfd, node = victim.open("/dev/kfd"), victim.open(f"/dev/dri/renderD{gpu.render_minor}")
        victim.send(call_command("drmIoctl", kfd, ACQUIRE_VM, struct.pack("II", node, gpu.gpu_id)))
        victim.send(route._replace(extra=kfd << 32 | gpu.gpu_id).churn_command(seed, 128 * MIB))
        victims.append(victim)
    for victim in victims:
        victim.kill()
    assert next(iter(tenant.usage().gpus.values())).refusal_count > 0
    assert_nobody_stalled_and_all_is_returned(bench, tenant, survivor, route)


@pytest.mark.core
def test_kills_of_hip_programs_leak_nothing(bench):
    tenant, chance = bench.make_slice(GIB), random.Random(2)
    survivor = tenant.client()
    # ROCm 5 builds its first stream in the first allocation, which is no stall of the ledger's.
    survivor.free(survivor.allocate(4 * MIB))
    survivor.send(f"threads 2 {HIP.churn_command(0, 64 * MIB)}")
    for seed in range(8):
        victim = tenant.client()
        victim.memory_info()
        victim.send(f"threads 3 {HIP.churn_command(seed, 64 * MIB)}")
        time.sleep(chance.random() / 50)
        victim.kill()
    assert_nobody_stalled_and_all_is_returned(bench, tenant, survivor, HIP)


def test_process_stopped_at_random_moments_delays_nobody(bench):
    tenant, chance = bench.make_slice(GIB), random.Random(3)
    sleeper, sleeper_route = tenant.light_client()
    sleeper.send(sleeper_route.churn_command(1, 256 * MIB))
    parent = zygote(tenant)
    for _ in range(100):
        time.sleep(chance.random() / 1000)
        sleeper.signal(signal.SIGSTOP)
        newcomer, route = spawn(parent, bench)
        assert newcomer.fill(route, 256 * MIB).error == OUT_OF_MEMORY
        newcomer.kill()
        sleeper.signal(signal.SIGCONT)
    assert sleeper.stop_churning()[0].errors == 0
    assert bench.peak_bytes() <= ROOM_BYTES
    assert tenant.ledger_bytes() == bench.used_bytes()


@pytest.fixture
def many_descriptors():
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if hard < 4096:
        lacking("4096 descriptors (ulimit -n)")
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 4096), hard))
    yield
    resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))


@pytest.mark.usefixtures("many_descriptors")
def test_300_processes_of_40_tenants_start_together_while_one_tenant_is_stopped(bench):
    parents = [zygote(bench.make_slice(GIB)) for _ in range(40)]
    frozen, route = spawn(parents[0], bench)
    frozen.send(route.churn_command(1, 256 * MIB))
    time.sleep(0.01)
    frozen.signal(signal.SIGSTOP)
    gpu = bench.gpus[0]
    starters = [parents[index % 40].fork() for index in range(300)]
    for starter in starters:
        kfd, node = starter.open("/dev/kfd"), starter.open(f"/dev/dri/renderD{gpu.render_minor}")
        acquire = call_command("drmIoctl", kfd, ACQUIRE_VM, struct.pack("II", node, gpu.gpu_id))
        starter.send(f"barrier gate 300 {acquire}")
        starter.send(route._replace(extra=kfd << 32 | gpu.gpu_id).allocate_command(100 * MIB))
    assert {Reply.parse(starter.receive()).status for starter in starters} == {0}
    statuses = [Reply.parse(starter.receive()).status for starter in starters]
    assert {status for index, status in enumerate(statuses) if index % 40} == {0}
    assert bench.used_bytes() >= statuses.count(0) * 100 * MIB


@pytest.mark.slow
@pytest.mark.usefixtures("many_descriptors")
def test_1024_processes_share_one_limit(bench):
    tenant = bench.make_slice(2 * GIB + 128 * MIB)
    parent, members = zygote(tenant), []
    for _ in range(1024):
        members.append(spawn(parent, bench))
        members[-1][0].allocate(2 * MIB, members[-1][1])
    assert tenant.ledger_bytes() == bench.used_bytes() == 2 * GIB
    assert len(tenant.usage().processes) == 1024
    latecomer, route = spawn(parent, bench)
    assert latecomer.try_allocate(2 * MIB, route) == OUT_OF_MEMORY
    for client, _ in members[::2]:
        client.kill()
    assert latecomer.fill(route).size_bytes == GIB
    assert bench.peak_bytes() == 2 * GIB


def test_process_past_the_last_slot_is_refused_and_told_why(bench):
    tenant = bench.make_slice(GIB)
    with tenant.ledger_path.open("rb+") as ledger:
        # The locks that so many live processes would hold, leaving the last slot.
        fcntl.lockf(ledger, fcntl.LOCK_EX, vgpu_shim.MAX_PROCESSES - 1, 1)
        last, extra = tenant.client(), tenant.client()
        last.allocate(64 * MIB)
        assert extra.try_allocate(64 * MIB) != 0
        assert f"{vgpu_shim.MAX_PROCESSES} processes" in extra.stderr
        assert bench.used_bytes() == 64 * MIB


@pytest.mark.slow
def test_each_of_64_gpus_has_its_own_limit(make_bench):
    bench = make_bench(count=64)
    limits = [GIB + index * 8 * MIB for index in range(64)]
    client = bench.make_slice(limits).client()
    for index, limit in enumerate(limits):
        client.check("hipSetDevice", index)
        assert client.memory_info()[1] == limit
        assert client.fill().error == OUT_OF_MEMORY
    used = [gpu.vram_bytes for gpu in bench.machine.books().gpus]
    assert used == [application_bytes(limit) for limit in limits]


@pytest.mark.slow
def test_a_million_live_allocations_are_counted_and_returned(bench):
    tenant = bench.make_slice(4 * GIB + 128 * MIB)
    client, route = tenant.light_client()
    filled = client.fill(route, 4 * KIB, 4 * KIB, most_blocks=1_500_000)
    assert (filled.blocks, filled.error) == (1 << 20, OUT_OF_MEMORY)
    assert tenant.ledger_bytes() == bench.used_bytes() == 4 * GIB
    client.release(route)
    assert tenant.ledger_bytes() == bench.used_bytes() == 0


def test_allocation_that_cannot_be_recorded_is_refused(bench):
    tenant = bench.make_slice(GIB)
    client, route = tenant.light_client()
    client.fill(route, 4 * KIB, 4 * KIB, most_blocks=500)
    mapped_bytes = psutil.Process(client.pid).memory_info().vms
    resource.prlimit(client.pid, resource.RLIMIT_AS, (mapped_bytes, resource.RLIM_INFINITY))
    statuses = [client.try_allocate(4 * KIB, route) for _ in range(2000)]
    assert set(statuses) == {0, OUT_OF_MEMORY}
    assert tenant.ledger_bytes() == bench.used_bytes() == (500 + statuses.count(0)) * 4 * KIB
