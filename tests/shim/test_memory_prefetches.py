"""VRAM that is taken with no allocation call: queues' save areas, and prefetches."""

import random

import pytest

from support import hip, svm
from support.bench import application_bytes
from support.client import GIB, MIB, OUT_OF_MEMORY, Out
from support.svm import MI300X_SAVE_AREA_BYTES as AREA_BYTES


def usage_of(held):
    (usage,) = held.usage().gpus.values()
    return usage


def live_queue_count(bench):
    return sum(queue.live for queue in bench.machine.books().compute_queues)


@pytest.mark.parametrize(("limit_gib", "areas_in_vram"), [(2, 0), (6, 1), (24, 4)])
def test_save_areas_take_a_32nd_of_the_limit_and_the_rest_stay_in_the_host(bench, limit_gib, areas_in_vram):
    held = bench.make_slice(limit_gib * GIB)
    client = held.client()
    block = client.allocate(2 * MIB)
    for priority in [-1, 0, 1] * 4:
        stream = client.check("hipStreamCreateWithPriority", Out(), 0, priority).value
        assert hip.copy_round_trip(client, block, stream)
    assert svm.migrated_bytes(bench) == areas_in_vram * AREA_BYTES
    client.fill()
    usage = usage_of(held)
    assert usage.use.used_bytes == bench.used_bytes() <= bench.peak_bytes() <= limit_gib * GIB
    assert usage.use.runtime_bytes >= areas_in_vram * AREA_BYTES
    assert usage.use.spilled_bytes == (live_queue_count(bench) - areas_in_vram) * AREA_BYTES > GIB
    assert (usage.refusal_count > 0, usage.peak_spilled_bytes) == (True, usage.use.spilled_bytes)


def test_the_processes_of_a_slice_share_the_room_for_save_areas(bench):
    held = bench.make_slice(24 * GIB)
    first, second = held.client(), held.client()
    queues = [svm.create_queue(first) for _ in range(5)]
    svm.create_queue(second)
    assert held.ledger_bytes() == bench.used_bytes()
    assert svm.migrated_bytes(bench) == 4 * AREA_BYTES

    spilled_bytes = usage_of(held).use.spilled_bytes
    first.check("hsa_queue_destroy", queues[-1])
    assert usage_of(held).use.spilled_bytes == spilled_bytes - AREA_BYTES
    first.check("hsa_queue_destroy", queues[0])
    assert held.ledger_bytes() == bench.used_bytes() < 4 * AREA_BYTES
    svm.create_queue(second)
    assert svm.migrated_bytes(bench) == 4 * AREA_BYTES

    first.kill()
    for _ in range(4):
        svm.create_queue(second)
    assert svm.migrated_bytes(bench) == 4 * AREA_BYTES
    assert usage_of(held).use.spilled_bytes == (live_queue_count(bench) - 4) * AREA_BYTES
    assert (held.ledger_bytes(), usage_of(held).refusal_count) == (bench.used_bytes(), 0)


def test_a_full_slice_gets_its_queues_and_keeps_its_reserve(bench):
    held = bench.make_slice(24 * GIB)
    client = held.client()
    client.allocate(application_bytes(24 * GIB) - 100 * MIB)
    svm.create_queue(client)
    assert (svm.migrated_bytes(bench), client.stderr) == (0, "")


def test_an_outer_slice_bounds_the_save_areas_of_an_inner_one(bench):
    outer, inner = bench.make_slice(6 * GIB), bench.make_slice(24 * GIB)
    client = inner.client(LD_AUDIT=f"{inner.link}:{outer.link}")
    for _ in range(3):
        svm.create_queue(client)
    assert svm.migrated_bytes(bench) == AREA_BYTES
    assert inner.ledger_bytes() == outer.ledger_bytes() == bench.used_bytes()


def test_an_apu_moves_nothing_so_nothing_is_charged(make_bench):
    bench = make_bench("mi300a")
    held = bench.make_slice(24 * GIB)
    client = held.client(HSA_XNACK="1")
    svm.create_queue(client)
    svm.prefetch(client, svm.anonymous(client, GIB), GIB)
    assert held.ledger_bytes() == bench.used_bytes() < 16 * MIB
    assert (usage_of(held).use.spilled_bytes, client.stderr) == (0, "")


def test_a_prefetch_of_ordinary_memory_is_charged_or_left_in_the_host(bench):
    held = bench.make_slice(GIB)
    client = held.client()
    first, second = svm.anonymous(client, 600 * MIB), svm.anonymous(client, 600 * MIB)
    svm.prefetch(client, first, 600 * MIB)
    svm.prefetch(client, second, 600 * MIB)
    assert held.ledger_bytes() == bench.used_bytes()
    assert svm.migrated_bytes(bench) == usage_of(held).use.managed_bytes == 600 * MIB
    assert "600 MiB requested" in client.stderr
    assert client.try_allocate(600 * MIB) == OUT_OF_MEMORY
    client.check("munmap", first, 600 * MIB)
    client.allocate(600 * MIB)
    assert held.ledger_bytes() == bench.used_bytes() <= bench.peak_bytes() <= GIB


def test_a_prefetch_that_the_driver_rejects_refunds_nothing(bench):
    held = bench.make_slice(GIB)
    client, route = held.light_client()
    start, to_gpu = svm.anonymous(client, 64 * MIB), (svm.PREFETCH, bench.gpus[0].gpu_id)
    assert svm.call(client, route.extra >> 32, svm.SET, start, 64 * MIB, to_gpu)[0] == 0
    assert svm.call(client, route.extra >> 32, svm.SET, start, 1 << 40, to_gpu)[0] != 0
    assert held.ledger_bytes() == bench.used_bytes() == 64 * MIB


def test_overlapping_prefetches_are_charged_once(make_bench):
    bench = make_bench(count=3)
    held = bench.make_slice([64 * MIB, 64 * MIB])
    client, route = held.light_client()
    start, dice = svm.anonymous(client, 100 * MIB), random.Random(1)
    for _ in range(150):
        first_mib = dice.randrange(100)
        size_bytes = dice.randint(1, min(30, 100 - first_mib)) * MIB
        location = (svm.PREFETCH, dice.choice([0, *(gpu.gpu_id for gpu in bench.gpus)]))
        assert (
            svm.call(client, route.extra >> 32, svm.SET, start + first_mib * MIB, size_bytes, location)[0]
            == 0
        )
        assert [held.ledger_bytes(0), held.ledger_bytes(1), 0] == [bench.used_bytes(gpu) for gpu in range(3)]
    assert 32 * MIB < bench.peak_bytes() <= 64 * MIB


def test_managed_memory_is_charged_again_only_on_another_gpu(make_bench):
    bench = make_bench(count=2)
    held = bench.make_slice([GIB, GIB])
    client = held.client()
    block = client.check("hipMallocManaged", Out(), 600 * MIB, 1).value

    def prefetch(offset_mib, size_mib, device):
        client.check("hipMemPrefetchAsync", block + offset_mib * MIB, size_mib * MIB, device, 0)
        client.check("hipDeviceSynchronize")
        charged = [held.usage().gpus[gpu.gpu_id].use.managed_bytes // MIB for gpu in bench.gpus]
        return charged, [svm.migrated_bytes(bench, gpu) // MIB for gpu in range(2)]

    assert prefetch(100, 500, 0) == ([600, 0], [500, 0])
    assert prefetch(0, 600, 0) == ([600, 0], [600, 0])
    assert prefetch(200, 400, 1) == ([600, 400], [200, 400])
    client.free(block)
    assert [held.ledger_bytes(0), held.ledger_bytes(1)] == [bench.used_bytes(0), bench.used_bytes(1)]


@pytest.mark.parametrize(("xnack", "warnings"), [("1", 1), ("0", 0), (None, 0)])
def test_page_faults_that_cannot_be_charged_are_reported(bench, xnack, warnings):
    client = bench.make_slice(GIB).client(HSA_XNACK=xnack)
    client.allocate(MIB)
    assert client.stderr.count("vgpu: XNACK is on") == warnings
