"""The tenants that a Radeon is said to run at once fit in its queue slots, by the driver's books."""

import pytest

from support import hip
from support.client import MIB


@pytest.mark.parametrize(("model", "tenants", "slots"), [("w7900", 4, 8), ("r9700", 2, 4)])
@pytest.mark.slow
def test_equal_tenants_with_many_streams_fill_the_slots_and_no_more(make_bench, model, tenants, slots):
    bench = make_bench(model)
    for _ in range(tenants):
        client = bench.run_client("--memory", "2G", "--cores", str(100 // tenants))
        block = client.allocate(MIB)
        hip.copy_round_trip(client, block)
        for _ in range(4):
            client.check("hipMemsetAsync", block, 1, MIB, hip.stream(client))
        client.check("hipDeviceSynchronize")
        assert client.messages == []
    assert len(bench.machine.books().compute_queues) == slots


def test_one_tenant_more_is_warned(make_bench):
    bench = make_bench("r9700")
    clients = [bench.run_client("--memory", "1G") for _ in range(3)]
    assert ["3 slices but runs 2 processes" in client.stderr for client in clients] == [False, False, True]
