"""Allocations that need a loan, or memory that their slice has lent. The test plays the agent."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from simulator import kernels
from support import hip, wait_for
from support.bench import application_bytes
from support.client import GIB, MIB, OUT_OF_MEMORY, Out, Reply
from support.grants import LiveGrant
from vgpu_shim import changes
from vgpu_shim.grant import LOAN_SECONDS

HSA_INVALID_ALLOCATION, HSA_OUT_OF_RESOURCES = 0x1003, 0x1008


def borrower(bench, max_bytes=8 * GIB):
    return LiveGrant(bench.make_slice(GIB)).make_elastic().set(max_bytes=max_bytes)


def lender(bench):
    return LiveGrant(bench.make_slice(4 * GIB)).make_elastic().set(lent_bytes=3 * GIB)


def request_of(grant, client, after_ns=0):
    def pending():
        tick = grant.renew().tick(client)
        return tick if tick.wanted_bytes and tick.asked_at_ns > after_ns else None

    return wait_for(pending, "a request for memory")


def with_agent(grant, client, call, lends=True):
    """Makes the call, and meanwhile grants exactly what is asked for, or nothing."""
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(call)
        while not future.done():
            if (tick := grant.renew().tick(client)).wanted_bytes:
                if lends:
                    grant.set(borrowed_bytes=tick.wanted_bytes - GIB)
                grant.set(answered_at=tick.asked_at_ns)
            time.sleep(0.002)
        return future.result()


def status_of(client):
    return Reply.parse(client.receive()).status


@pytest.mark.core
def test_a_program_sees_its_guarantee_until_it_has_borrowed(bench):
    grant = borrower(bench)
    client = grant.held.client()
    assert client.memory_info() == (bench.room_bytes(GIB), GIB)
    block = with_agent(grant, client, lambda: client.allocate(3 * GIB))
    assert 3 * GIB <= bench.used_bytes() < 3 * GIB + 16 * MIB
    assert client.memory_info() == (0, bench.used_bytes() + 128 * MIB)
    assert (grant.tick(client).wanted_bytes, client.messages) == (0, [])

    grant.renew(0)
    assert client.memory_info() == (0, GIB)
    client.free(block)
    assert client.try_allocate(2 * GIB) == OUT_OF_MEMORY
    assert "no agent is running to lend it more (start vgpu agent, " in client.messages[0]
    assert client.try_allocate(512 * MIB) == 0


def test_every_route_borrows(bench):
    grant = borrower(bench, 64 * GIB)
    client = grant.held.client()
    pool = hip.hsa_pool(client)
    routes = {
        **hip.ALLOCATORS,
        "hsa": lambda c, size: c.call("hsa_amd_memory_pool_allocate", pool, size, 0, Out()),
        "managed": lambda c, size: c.call("hipMallocManaged", Out(), size, 1),
    }
    for name, allocate in routes.items():
        before_bytes = bench.used_bytes()
        assert with_agent(grant, client, lambda: allocate(client, 2 * GIB)).status == 0, name  # noqa: B023
        assert name == "managed" or bench.used_bytes() >= before_bytes + 2 * GIB, name
    assert grant.held.ledger_bytes() == bench.used_bytes() + 2 * GIB


def test_a_kernels_scratch_borrows(bench):
    grant = borrower(bench)
    client = grant.held.client()
    _, function = kernels.load_kernel(client, kernels.with_scratch(8192))
    with_agent(
        grant, client, lambda: (kernels.launch(client, function), client.check("hipDeviceSynchronize"))
    )
    assert GIB < bench.peak_bytes() <= 8 * GIB
    assert client.messages == []


def test_a_request_rings_and_a_sibling_that_takes_the_loan_makes_it_ask_again(bench):
    grant = borrower(bench)
    (first, route), (second, other_route) = grant.held.light_client(), grant.held.light_client()
    with grant.bell() as has_rung:
        first.send(route.allocate_command(2 * GIB))
        asked = request_of(grant, first)
        wait_for(has_rung, "the bell")
    assert asked.wanted_bytes == 2 * GIB + 128 * MIB
    second.allocate(512 * MIB, other_route)
    grant.set(borrowed_bytes=asked.wanted_bytes - GIB, answered_at=asked.asked_at_ns)
    again = request_of(grant, first, asked.asked_at_ns)
    assert again.wanted_bytes == asked.wanted_bytes + 512 * MIB
    grant.set(borrowed_bytes=again.wanted_bytes - GIB)
    assert (status_of(first), bench.used_bytes()) == (0, 2560 * MIB)


@pytest.mark.parametrize(
    ("case", "words"),
    [
        ("denied", "no free memory that it may borrow (try again later, use less, or run: vgpu resize"),
        ("silent", "the agent did not answer its request for a loan"),
        ("recalled", "its loan is being taken back"),
        ("ceiling", "of its ceiling of 2 GiB, of which 128 MiB is kept for the ROCm runtime (use less, "
                    "or run: vgpu resize test --max-memory 3G)"),
    ],
)  # fmt: skip
def test_a_refusal_says_why_there_was_no_loan(bench, case, words):
    grant = borrower(bench, 2 * GIB if case == "ceiling" else 8 * GIB)
    grant.change(changes.set_recalled, case == "recalled")
    client, route = grant.held.light_client()
    if case == "denied":
        status = with_agent(grant, client, lambda: client.try_allocate(2 * GIB, route), lends=False)
    else:
        status = client.try_allocate(2 * GIB, route)
    (line,) = client.messages
    assert words in line
    assert (status, bench.peak_bytes(), grant.tick(client).wanted_bytes) == (OUT_OF_MEMORY, 0, 0)


def test_a_recalled_slice_stops_growing_within_its_loan_and_says_why_it_ends(bench):
    grant = borrower(bench).set(borrowed_bytes=4 * GIB)
    client = grant.held.client()
    client.allocate(2 * GIB)
    grant.change(changes.set_recalled, True)
    assert client.try_allocate(64 * MIB) == OUT_OF_MEMORY
    wait_for(lambda: "is being ended: slice 'test' borrowed GPU memory" in client.stderr, "the reason")
    assert bench.peak_bytes() < 2 * GIB + 64 * MIB


def test_a_request_that_comes_to_fit_the_guarantee_is_made_again_as_a_lenders(bench):
    grant = lender(bench).set(max_bytes=8 * GIB)
    (first, route), (second, other_route) = grant.held.light_client(), grant.held.light_client()
    block = second.allocate(768 * MIB, other_route)
    first.send(route.allocate_command(3584 * MIB))
    asked = request_of(grant, first)
    second.free(block, other_route)
    assert request_of(grant, first, asked.asked_at_ns).wanted_bytes < 4 * GIB < asked.wanted_bytes
    grant.set(answered_at=asked.asked_at_ns, lent_bytes=0)
    assert (status_of(first), bench.used_bytes()) == (0, 3584 * MIB)


def test_hsa_calls_a_size_invalid_only_above_the_ceiling(bench):
    client = borrower(bench).renew(0).held.client()
    pool = hip.hsa_pool(client)
    statuses = [client.call("hsa_amd_memory_pool_allocate", pool, n * GIB, 0, Out()).status for n in (2, 9)]
    assert statuses == [HSA_OUT_OF_RESOURCES, HSA_INVALID_ALLOCATION]


def test_a_process_with_a_lower_limit_of_its_own_takes_no_loan(bench):
    grant = borrower(bench).set(borrowed_bytes=4 * GIB)
    client, route = grant.held.light_client(HIP_DEVICE_MEMORY_LIMIT="512m")
    assert client.try_allocate(600 * MIB, route) == OUT_OF_MEMORY
    assert grant.tick(client).asked_at_ns == 0
    assert "start with HIP_DEVICE_MEMORY_LIMIT=" in client.stderr


def test_an_inner_slice_borrows_through_the_outer_one(bench):
    grant, inner = borrower(bench), bench.make_slice(3 * GIB)
    client, route = grant.held.light_client(LD_AUDIT=f"{inner.link}:{grant.held.link}")
    with_agent(grant, client, lambda: client.allocate(2 * GIB, route))
    assert client.try_allocate(GIB, route) == OUT_OF_MEMORY
    assert inner.ledger_bytes() == grant.held.ledger_bytes() == bench.used_bytes() == 2 * GIB


@pytest.mark.core
def test_a_lender_sees_all_its_memory_and_waits_for_it(bench):
    grant = lender(bench)
    client = grant.held.client()
    client.check("hipInit", 0)
    others, route = bench.light_client()
    lent = others.allocate(3 * GIB, route)
    others.fill(route, 64 * GIB, GIB)
    free_bytes, total_bytes = client.memory_info()
    assert 3 * GIB <= free_bytes < total_bytes == 4 * GIB

    client.send(f"call hipMalloc o8 {3 * GIB}")
    asked = request_of(grant, client)
    assert 3 * GIB < asked.wanted_bytes <= 4 * GIB
    grant.set(answered_at=asked.asked_at_ns)  # which ends no lender's wait
    others.free(lent, route)
    grant.set(lent_bytes=4 * GIB - asked.wanted_bytes)
    assert (status_of(client), client.messages) == (0, [])


def test_a_lender_gets_the_last_page_of_its_guarantee(bench):
    grant = LiveGrant(bench.make_slice(512 * MIB)).make_elastic().set(lent_bytes=MIB)
    client, route = grant.held.light_client()
    client.send(route.allocate_command(application_bytes(512 * MIB)))
    assert request_of(grant, client).wanted_bytes == 512 * MIB
    grant.set(lent_bytes=0)
    assert status_of(client) == 0


def test_the_runtime_starts_and_runs_in_a_slice_that_has_lent_everything(bench):
    grant = lender(bench).set(lent_bytes=4 * GIB)
    client = grant.held.client()
    client.check("hipStreamSynchronize", hip.stream(client))
    assert grant.tick(client).asked_at_ns == 0
    assert bench.used_bytes() == grant.held.usage().gpus[grant.gpu_id].use.overdraft_bytes


@pytest.mark.slow
def test_a_lender_gives_up_on_an_agent_that_fails_and_waits_once_for_one_that_is_gone(bench):
    failing, gone = lender(bench), lender(bench).renew(0)
    (first, route), (second, other_route) = failing.held.light_client(), gone.held.light_client()
    failing.renew(recall_seconds=0.1)
    started = time.monotonic()
    first.send(route.allocate_command(2 * GIB))
    assert second.try_allocate(2 * GIB, other_route) == status_of(first) == OUT_OF_MEMORY
    assert time.monotonic() - started >= LOAN_SECONDS
    assert "3 GiB of that is lent and did not come back in time" in first.stderr
    assert "3 GiB of that is lent and no agent is running to get it back (start vgpu agent)" in second.stderr

    asked_at_ns = gone.tick(second).asked_at_ns
    assert second.try_allocate(2 * GIB, other_route) == OUT_OF_MEMORY
    assert gone.tick(second).asked_at_ns == asked_at_ns
    gone.renew()
    second.send(other_route.allocate_command(2 * GIB))
    request_of(gone, second, asked_at_ns)
    gone.set(lent_bytes=0)
    assert (status_of(second), bench.used_bytes()) == (0, 2 * GIB)


@pytest.mark.parametrize("field", ["lent_bytes", "borrowed_bytes"])
def test_whoever_takes_memory_away_sees_every_charge_that_it_missed(bench, field):
    grant = LiveGrant(bench.make_slice(GIB if field == "lent_bytes" else 64 * MIB)).renew(recall_seconds=0)
    wide, narrow = (0, 960 * MIB) if field == "lent_bytes" else (960 * MIB, 0)
    client, route = grant.set(**{field: wide}).held.light_client()
    client.send(route.churn_command(1, 32 * MIB))
    for _ in range(30):
        grant.renew().set(**{field: narrow})
        seen_bytes = grant.held.ledger_bytes()
        assert bench.used_bytes() <= max(seen_bytes, 64 * MIB)
        grant.set(**{field: wide})
    (churned,) = client.stop_churning()
    assert churned.grants
    assert bench.peak_bytes() > 64 * MIB
