"""Ordinary memory that the driver moves into VRAM."""

import errno

import pytest

from support import svm
from support.bench import kfd_vram_bytes
from support.client import GIB, MIB, OUT_OF_MEMORY, Out
from support.svm import MI300X_SAVE_AREA_BYTES

LAST_PREFETCH_LOCATION = 4


@pytest.mark.parametrize(
    ("model", "use_svm", "area_bytes"),
    [("mi300x", None, MI300X_SAVE_AREA_BYTES), ("mi300x", "0", 0), ("mi300a", None, 0)],
)
def test_a_queue_takes_vram_for_its_save_area_until_it_is_destroyed(make_bench, model, use_svm, area_bytes):
    bench = make_bench(model)
    client = bench.client(HSA_USE_SVM=use_svm)
    svm.create_queue(client)
    before_bytes = svm.migrated_bytes(bench)
    queue = svm.create_queue(client)
    assert svm.migrated_bytes(bench) == before_bytes + area_bytes
    bench.machine.refresh_sysfs()
    assert kfd_vram_bytes(bench.sysroot, bench.gpus[0].gpu_id, [client.pid]) == bench.used_bytes()
    client.check("hsa_queue_destroy", queue)
    assert svm.migrated_bytes(bench) == before_bytes
    client.kill()
    assert bench.used_bytes() == 0


def test_allocations_evict_prefetched_memory_and_a_full_card_takes_none(make_bench):
    bench = make_bench("mi300x@1G")
    client, route = bench.light_client()

    def prefetch(size_bytes):
        location = (svm.PREFETCH, bench.gpus[0].gpu_id)
        assert (
            svm.call(client, route.extra >> 32, svm.SET, svm.anonymous(client, GIB), size_bytes, location)[0]
            == 0
        )

    prefetch(512 * MIB)
    block = client.allocate(768 * MIB, route)
    assert bench.used_bytes() == bench.peak_bytes() == GIB
    assert client.try_allocate(512 * MIB, route) == OUT_OF_MEMORY
    prefetch(300 * MIB)
    client.free(block, route)
    assert bench.used_bytes() == 512 * MIB


def test_attributes_follow_parts_of_a_range_and_end_with_the_mapping(bench):
    client, route = bench.light_client()
    kfd, gpu_id, start = route.extra >> 32, bench.gpus[0].gpu_id, svm.anonymous(client, 8 * MIB)

    def ask(first_mib, count_mib, *attributes):
        return svm.call(client, kfd, svm.GET, start + first_mib * MIB, count_mib * MIB, *attributes)

    asked = (svm.PREFETCH, 7), (svm.ACCESS, gpu_id), (svm.SET_FLAGS, 0)
    assert ask(0, 8, *asked) == (
        0,
        [(svm.PREFETCH, svm.NOWHERE), (svm.NO_ACCESS, gpu_id), (svm.SET_FLAGS, 3)],
    )
    svm.call(client, kfd, svm.SET, start, 8 * MIB, (svm.PREFETCH, gpu_id), (svm.ACCESS_IN_PLACE, gpu_id))
    svm.call(client, kfd, svm.SET, start + 2 * MIB, MIB, (svm.PREFETCH, 0), (svm.SET_FLAGS, 8))
    assert bench.used_bytes() == 7 * MIB
    assert ask(2, 1, *asked)[1] == [(svm.PREFETCH, 0), (svm.ACCESS_IN_PLACE, gpu_id), (svm.SET_FLAGS, 11)]
    assert ask(3, 5, asked[0])[1] == [(svm.PREFETCH, gpu_id)]
    assert ask(0, 8, asked[0], asked[2])[1] == [(svm.PREFETCH, svm.NOWHERE), (svm.SET_FLAGS, 3)]
    client.check("munmap", start + 4 * MIB, 2 * MIB)
    assert bench.used_bytes() == 5 * MIB
    assert ask(0, 8, asked[0])[0] == errno.EFAULT
    assert ask(0, 1, (svm.NO_ACCESS, gpu_id))[0] == errno.EINVAL
    assert svm.call(client, kfd, svm.SET, start, MIB, (svm.PREFETCH, gpu_id + 1))[0] == errno.EINVAL


def test_hip_reports_where_managed_memory_was_last_prefetched(make_bench):
    client = make_bench(count=2).client()
    block = client.check("hipMallocManaged", Out(), 4 * MIB, 1).value
    for device in (1, 0, -1):
        client.check("hipMemPrefetchAsync", block, 4 * MIB, device, 0)
        client.check("hipDeviceSynchronize")
        answer = client.check("hipMemRangeGetAttribute", Out(4), 4, LAST_PREFETCH_LOCATION, block, 4 * MIB)
        assert answer.value == device % (1 << 32)
