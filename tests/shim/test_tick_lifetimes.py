"""The tick beside destroyed queues, fork, exit, containers and the runtime's own events."""

import contextlib
import itertools
import threading
import time

import pytest

from shim.test_live_cus import FIRST, SECOND, THIRD, queues, wait_for_masks, wait_for_note
from support import hip, unshare, wait_for
from support.client import GIB, Out
from support.grants import LiveGrant, bits

HSA_NOT_EQUAL = 1


@pytest.fixture
def grant(bench):
    return LiveGrant(bench.make_slice(GIB, FIRST)).make_elastic()


@contextlib.contextmanager
def changing_loans(grant):
    """Each tick then has a mask to send to every queue."""
    done = threading.Event()

    def change():
        for cus in itertools.cycle((SECOND, THIRD, ())):
            grant.renew().set(borrowed_cus=bits(cus))
            if done.wait(0.007):
                return

    thread = threading.Thread(target=change)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def make_queue(client):
    (agent,) = hip.hsa_gpus(client)
    return client.check("hsa_queue_create", agent, 64, 0, None, None, -1, -1, Out()).value


@pytest.mark.core
def test_queues_go_and_the_program_exits_while_ticks_change_them(bench, grant):
    client = grant.held.client()
    hip.stream(client)
    # The tick is then in the driver, with the queues in hand, for much of the time.
    bench.machine.delay("SET_CU_MASK", 0.002)
    with changing_loans(grant):
        for _ in range(30):
            client.check("hsa_queue_destroy", make_queue(client))
        assert (client.finish(), client.messages) == (0, [])
    masks = {mask for queue in bench.machine.books().compute_queues for mask in queue.masks}
    assert {FIRST} < masks <= {FIRST, FIRST | SECOND, FIRST | THIRD}


def test_a_runtime_that_shuts_down_lets_go_and_the_next_one_ticks(bench, grant):
    client = grant.held.client()
    for cus in (SECOND, THIRD):
        queue = make_queue(client)
        grant.renew().set(borrowed_cus=bits(cus))
        wait_for_masks(bench, FIRST | cus)
        client.check("hsa_queue_destroy", queue)
        client.check("hsa_shut_down")
        wait_for_note(grant, client, ())
        assert queues(bench) == []


def test_a_child_that_is_forked_during_a_tick_gets_a_tick_of_its_own(bench, grant):
    parent = grant.held.client()
    hip.stream(parent)
    bench.machine.delay("SET_CU_MASK", 0.005)
    with changing_loans(grant):
        children = [parent.fork() for _ in range(8)]
    for child in children[1:]:
        child.kill()
    children[0].exec()
    hip.stream(children[0])
    grant.set(cus=SECOND, borrowed_cus=0)
    for client in (parent, children[0]):
        wait_for_note(grant, client, SECOND)
    assert {(queue.pid, queue.mask) for queue in queues(bench)} == {
        (parent.pid, SECOND),
        (children[0].pid, SECOND),
    }


def test_a_program_in_namespaces_of_its_own_follows_its_grant(bench, grant):
    launcher = unshare(
        "--pid", "--fork", "--mount-proc", "--ipc", "--time", "--boottime=9000", "--monotonic=9000"
    )
    client = grant.held.client(launcher=launcher)
    hip.stream(client)
    grant.renew().set(cus=SECOND, borrowed_cus=bits(THIRD))
    wait_for_masks(bench, SECOND | THIRD)
    grant.renew(0)
    wait_for_masks(bench, SECOND)


@pytest.mark.core
def test_no_signal_is_lost_between_two_waits(grant):
    """Before ROCm 6.3 the thread that ticks also runs the program's handlers. Each of these sets a flag."""
    client = grant.held.client()
    hip.hsa_gpus(client)
    for step in range(40):
        flag = client.store(bytes(16))
        signal = client.check("hsa_signal_create", 0, 0, None, Out()).value
        client.check(
            "hsa_amd_signal_async_handler", signal, HSA_NOT_EQUAL, 0, client.symbol("collect_handle"), flag
        )
        time.sleep(0.008 + step / 10_000)
        client.call("hsa_signal_store_screlease", signal, 1)
        wait_for(lambda: client.load(flag, 1) != b"\0", "the handler")  # noqa: B023
