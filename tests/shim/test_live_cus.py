"""Changes of a grant's CUs, loans and priority reach the queues of running programs."""

import errno
import os
import time

import pytest

from shim.test_compute import masked_stream, use_every_kind_of_queue
from shim.test_cu_count import COOPERATIVE_LAUNCH, counts, launch_cooperatively
from simulator import kernels
from support import hip, wait_for
from support.client import GIB, MIB, Out, Reply
from support.grants import LiveGrant, bits
from vgpu_shim import changes

# They also fit the MI210 of older runtimes.
FIRST, SECOND, THIRD = (frozenset(range(start, start + 32)) for start in (0, 32, 64))


def queues(bench):
    return [queue for queue in bench.machine.books().compute_queues if queue.live]


def wait_for_masks(bench, *masks):
    expected = {frozenset(mask) for mask in masks}
    wait_for(lambda: {queue.mask for queue in queues(bench) if not queue.paused} == expected, "the masks")


def wait_for_note(grant, client, cus):
    wait_for(lambda: grant.tick(client).cu_mask == bits(cus), "the ledger's note")


def let_it_tick(grant, client):
    """Returns once the process has read the grant as it is now."""
    for flag in (False, True):
        said = client.stderr.count("is being ended")
        grant.change(changes.set_recalled, flag)
        time.sleep(0 if flag else 0.03)
    wait_for(lambda: client.stderr.count("is being ended") > said, "a tick")
    grant.change(changes.set_recalled, False)


def best_effort(bench):
    return LiveGrant(bench.make_slice(GIB)).make_elastic().set(cus=())


@pytest.mark.core
@pytest.mark.parametrize("start", [FIRST, None], ids=["part", "whole"])
def test_a_resize_reaches_every_queue_with_one_call_each(bench, start):
    grant = LiveGrant(bench.make_slice(GIB, start))
    client = grant.held.client()
    use_every_kind_of_queue(client)
    told = counts(client)
    for cus in (SECOND, SECOND | THIRD, range(80, 88)):
        calls = bench.machine.books().gpus[0].mask_changes
        grant.set(cus=cus)
        wait_for_note(grant, client, cus)
        assert {queue.mask for queue in queues(bench)} == {frozenset(cus)}
        assert bench.machine.books().gpus[0].mask_changes == calls + len(queues(bench))
    use_every_kind_of_queue(client)
    assert {queue.mask for queue in queues(bench)} == {frozenset(range(80, 88))}
    assert (counts(client), client.messages) == (told, [])


def test_priority_changes_without_a_mask_and_goes_back_to_the_programs_own(bench):
    grant = LiveGrant(bench.make_slice(GIB, FIRST))
    client = grant.held.client()
    use_every_kind_of_queue(client)
    own, calls = [queue.priority for queue in queues(bench)], bench.machine.books().gpus[0].mask_changes
    grant.set(cus=FIRST)
    for priority, expected in (("low", [0] * len(own)), ("high", [15] * len(own)), (None, own)):
        grant.change(changes.set_priority, priority)
        wait_for(lambda: [queue.priority for queue in queues(bench)] == expected, "priorities")  # noqa: B023
    assert bench.machine.books().gpus[0].mask_changes == calls
    assert hip.copy_round_trip(client, client.allocate(MIB))


def test_a_streams_own_mask_keeps_its_meaning_and_gets_no_loan(bench):
    grant = LiveGrant(bench.make_slice(GIB, range(76))).make_elastic()
    client = grant.held.client()
    assert masked_stream(client, range(8, 24)).status == masked_stream(client, range(72)).status == 0
    wait_for_masks(bench, range(76), range(8, 24))
    grant.set(cus=SECOND | THIRD)
    wait_for_masks(bench, SECOND | THIRD, range(40, 56))
    grant.renew().set(borrowed_cus=bits(FIRST))
    wait_for_masks(bench, FIRST | SECOND | THIRD, range(40, 56))
    assert counts(client) == {72}


@pytest.mark.core
def test_a_loan_is_noted_without_waking_the_agent_and_lapses_by_itself(bench):
    grant = LiveGrant(bench.make_slice(GIB, FIRST)).make_elastic().set(borrowed_cus=bits(SECOND))
    client = grant.held.client()
    hip.stream(client)
    grant.renew()
    wait_for_masks(bench, FIRST | SECOND)
    # Making the stream was work, which rings the bell at the tick that first sees it.
    client.check("hipDeviceSynchronize")
    let_it_tick(grant, client)
    assert (grant.tick(client).cu_mask, counts(client)) == (bits(FIRST | SECOND), {32})
    with grant.bell() as has_rung:
        grant.renew().set(borrowed_cus=bits(THIRD))
        wait_for_note(grant, client, FIRST | THIRD)
        assert not has_rung()
    assert {queue.mask for queue in queues(bench)} == {FIRST | THIRD}
    grant.renew(0.1)
    wait_for_note(grant, client, FIRST)
    assert {queue.mask for queue in queues(bench)} == {FIRST}


def test_a_process_keeps_to_its_own_tighter_mask(bench):
    grant = LiveGrant(bench.make_slice(GIB, FIRST)).make_elastic().set(borrowed_cus=bits(SECOND))
    client = grant.held.client(HSA_CU_MASK="0:8-23")
    hip.stream(client)
    grant.renew().set(cus=range(16, 32))
    wait_for_masks(bench, range(16, 24))
    grant.set(cus=THIRD)
    wait_for_masks(bench, range(64, 80))


def test_inner_slices_stay_within_the_outer_one_and_a_whole_one_follows_it(bench):
    outer = LiveGrant(bench.make_slice(GIB, FIRST)).make_elastic()
    whole, part = (LiveGrant(bench.make_slice(GIB, cus)) for cus in (FIRST, range(16, 32)))
    clients = [outer.held.client(LD_AUDIT=f"{inner.held.link}:{outer.held.link}") for inner in (whole, part)]
    for client in clients:
        hip.stream(client)
    outer.renew().set(cus=FIRST | SECOND, borrowed_cus=bits(THIRD))
    wait_for_masks(bench, FIRST | SECOND | THIRD, range(16, 32))
    outer.set(cus=range(24), borrowed_cus=0)
    wait_for_masks(bench, range(24), range(16, 24))
    whole.set(cus=range(16))
    for grant, client, cus in [(outer, 0, range(16)), (whole, 0, range(16)), (part, 1, range(16, 24))]:
        wait_for_note(grant, clients[client], cus)


def test_cus_stay_noted_until_the_driver_has_taken_the_change(bench):
    grant = LiveGrant(bench.make_slice(GIB, FIRST)).make_elastic()
    client = grant.held.client()
    hip.stream(client)
    bench.machine.fail_next("SET_CU_MASK", errno.EBUSY, count=1 << 20)
    grant.set(cus=SECOND)
    wait_for(lambda: "did not take a change" in client.stderr, "the warning")
    assert grant.tick(client).cu_mask == bits(FIRST | SECOND)
    bench.machine.fail_next("SET_CU_MASK", errno.EBUSY, count=1)
    wait_for_note(grant, client, SECOND)
    assert ({queue.mask for queue in queues(bench)}, len(client.messages)) == ({SECOND}, 1)


def test_half_a_change_and_a_loan_that_leaves_an_xcd_open_are_not_applied(bench):
    grant = best_effort(bench).set(borrowed_cus=bits(range(4)))
    client = grant.held.client()
    (agent,) = hip.hsa_gpus(client)
    client.check("hsa_queue_create", agent, 64, 0, None, None, -1, -1, Out())
    grant.renew().change(os.pwrite, b"\xff", 4096 + 128)
    let_it_tick(grant, client)
    assert all(queue.paused for queue in queues(bench))
    assert grant.tick(client).cu_mask == 0
    grant.set(cus=FIRST, borrowed_cus=0)
    wait_for_masks(bench, FIRST)


@pytest.mark.core
def test_best_effort_work_runs_only_while_it_has_a_loan(bench):
    grant = best_effort(bench)
    client = grant.held.client()
    block = client.allocate(MIB)
    assert (counts(client), hip.attribute(client, COOPERATIVE_LAUNCH)) == ({bench.gpus[0].cus}, 0)
    for cus in (range(16), range(32, 64)):
        since_ns = time.time_ns()
        packets = sum(queue.packets for queue in queues(bench))
        client.send(f"call hipMemset {block} 7 {MIB}")
        client.send("call hipDeviceSynchronize")
        wait_for(lambda: grant.tick(client).activity.active_at_ns > since_ns, "waiting work")  # noqa: B023
        assert all(queue.paused for queue in queues(bench))
        assert sum(queue.packets for queue in queues(bench)) == packets
        grant.renew().set(borrowed_cus=bits(cus))
        assert [Reply.parse(client.receive()).status for _ in range(2)] == [0, 0]
        grant.set(borrowed_cus=0)
        wait_for_note(grant, client, ())
    ran_with = {mask for queue in queues(bench) for mask in queue.ran_with}
    assert ran_with == {frozenset(range(16)), frozenset(range(32, 64))}


def test_the_runtime_cannot_end_a_pause(bench):
    grant = best_effort(bench)
    client = grant.held.client()
    (agent,) = hip.hsa_gpus(client)
    queue = client.check("hsa_queue_create", agent, 64, 0, None, None, -1, -1, Out()).value
    usual = queues(bench)[-1].priority
    client.check("hsa_amd_queue_set_priority", queue, 2)
    raised = queues(bench)[-1].priority
    assert [change.paused for one in queues(bench) for change in one.changes] == [True] * len(queues(bench))
    grant.renew().set(borrowed_cus=bits(FIRST))
    wait_for(lambda: not any(one.paused for one in queues(bench)), "the queues to resume")
    assert (queues(bench)[-1].priority, queues(bench)[-1].mask) == (raised, FIRST)
    assert raised > usual


@pytest.mark.slow
def test_work_that_is_paused_with_no_agent_says_so_once(bench):
    grant = best_effort(bench).renew(0)
    client = grant.held.client()
    client.send(f"call hipMemset {client.allocate(MIB)} 7 {MIB}")
    wait_for(lambda: client.messages, "the warning")
    let_it_tick(grant, client)
    assert sum("no agent is lending any (start vgpu agent)" in line for line in client.messages) == 1
    assert grant.activity().busy_seconds == 0


def test_a_process_with_no_tick_never_borrows_and_keeps_its_cus_noted(bench):
    grant = LiveGrant(bench.make_slice(GIB, FIRST)).make_elastic().set(borrowed_cus=bits(SECOND))
    client = grant.held.client(HSA_ENABLE_INTERRUPT="0")
    use_every_kind_of_queue(client)
    grant.set(cus=THIRD)
    assert {queue.mask for queue in queues(bench)} == {FIRST}
    assert (grant.tick(client).is_fresh, grant.tick(client).cu_mask) == (False, bits(FIRST))


def test_best_effort_is_refused_to_a_process_that_cannot_tick(bench):
    client = best_effort(bench).set(borrowed_cus=bits(FIRST)).held.client(HSA_ENABLE_INTERRUPT="0")
    assert client.call("hipStreamCreate", Out()).status != 0
    (line,) = client.messages
    assert "this process cannot borrow (unset HSA_ENABLE_INTERRUPT" in line
    assert (bench.machine.books().queues, client.finish()) == ([], 0)


def test_a_cooperative_queue_takes_no_loan_and_keeps_enough_cus(bench):
    grant = LiveGrant(bench.make_slice(GIB, FIRST)).make_elastic()
    client = grant.held.client()
    _, function = kernels.load_kernel(client, kernels.EMPTY)
    assert launch_cooperatively(client, function, 32) == 0
    grant.renew().set(cus=SECOND, borrowed_cus=bits(THIRD))
    wait_for_masks(bench, SECOND | THIRD, SECOND)
    grant.set(cus=(), borrowed_cus=0)
    wait_for_note(grant, client, SECOND)
    assert [queue.mask for queue in queues(bench) if not queue.paused] == [SECOND]
    grant.set(cus=range(16))
    wait_for_masks(bench, range(16), SECOND)
    assert launch_cooperatively(client, function, 32) == 0
    client.check("hipDeviceSynchronize")
    (line,) = client.messages
    assert "keeps its former CUs for cooperative launches" in line


def test_a_first_cooperative_launch_after_a_shrink_is_refused(bench):
    grant = LiveGrant(bench.make_slice(GIB, FIRST))
    client = grant.held.client()
    _, function = kernels.load_kernel(client, kernels.EMPTY)
    grant.set(cus=range(16))
    wait_for_note(grant, client, range(16))
    statuses = [launch_cooperatively(client, function, 32), client.call("hipDeviceSynchronize").status]
    assert any(statuses)
    assert bench.machine.books().gpus[0].launches == 0
    assert "refusing cooperative launches on GPU 0: this process was told of 32 CUs" in client.messages[0]
    assert client.finish() == 0
