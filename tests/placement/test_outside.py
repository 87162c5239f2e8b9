"""Placement beside memory that is in no slice, and what a user under a cap gets."""

import random

import pytest

from placement.machines import Machine
from vgpu.base.units import GIB, MIB
from vgpu.errors import NoRoomError
from vgpu.placement.outside import Holder, Outside
from vgpu.placement.policy import UserCaps
from vgpu.placement.quotas import OverCapError
from vgpu.placement.room import Bound

ALICE = 61001


def test_a_gpu_with_an_outsider_comes_last_and_the_emptier_of_those_first():
    machine = Machine(*["mi210"] * 4)
    machine.outside = {0: Outside(60 * GIB), 2: Outside(8 * GIB)}
    assert machine.indices(memory="1G") == [1]
    assert machine.indices(memory="1G", policy="spread") == [3]
    assert machine.indices(memory="1G", gpus=3) == [1, 2, 3]


def test_only_the_chosen_gpu_is_measured_while_it_has_no_outsider():
    machine = Machine(*["mi210"] * 4)
    machine.book(memory="1G")
    assert machine.measured == [0]


def test_a_refusal_names_the_holders_and_waiting_may_help():
    machine = Machine("mi210")
    holders = tuple(Holder(pid, 12 * GIB, "a\x1b[2J\nb", 0) for pid in range(1, 6))
    machine.outside = {0: Outside(60 * GIB, holders)}
    for request in ({"memory": "8G"}, {}, {"cores": 25}):
        with pytest.raises(NoRoomError) as refusal:
            machine.book(**request)
        assert refusal.value.waiting_helps
        assert refusal.value.problem.isprintable()
        assert "3.93 GiB is free; 60 GiB is in use outside any slice, by PID 1 (a" in refusal.value.problem
        assert refusal.value.problem.endswith("root, 12 GiB) and 2 more")


@pytest.mark.parametrize("desktop_mib", [300, 900, 3000])
def test_a_desktop_leaves_the_whole_gpu_and_four_quarters(desktop_mib):
    machine = Machine("w7900", held_back=512 * MIB)
    machine.outside = {0: Outside(desktop_mib * MIB)}
    total_bytes = machine.gpus[0].memory_bytes
    for requests in ([{}], [{"memory": "100%"}], [{"cores": 25}] * 4):
        booked_bytes = sum(machine.book(**request)[0].memory_bytes for request in requests)
        if desktop_mib <= 512:
            assert booked_bytes == total_bytes - 512 * MIB
        else:
            assert 0 <= total_bytes - desktop_mib * MIB - booked_bytes <= 512 * MIB
        machine.release("job")


def test_limits_overdrafts_and_outsiders_fit_in_the_card_together():
    chance = random.Random(7)
    for _ in range(50):
        machine = Machine("mi210")
        outside_bytes = chance.randrange(GIB + 1, 62 * GIB)
        machine.outside = {0: Outside(outside_bytes)}
        for size_mib in (chance.randrange(16, 30000), 4096, 4096, 512, 512, 512, 512, 16):
            try:
                machine.book(memory=f"{size_mib}M")
            except NoRoomError:
                continue
        promised_bytes = sum(
            one.allocation.memory_bytes + machine.policy.overdraft_bytes([one.allocation])
            for one in machine.bookings
        )
        assert 0 < promised_bytes <= 64 * GIB - outside_bytes


def test_a_slice_inside_a_slice_is_not_measured():
    machine = Machine("mi210")
    machine.outside = {0: Outside(60 * GIB)}
    bounds = {machine.gpus[0].id: Bound("slice 'outer'", 16 * GIB, is_slice=True)}
    assert machine.book(bounds=bounds)[0].memory_bytes == 16 * GIB
    assert machine.measured == []


@pytest.mark.parametrize(
    ("caps", "request_", "memory_mib", "cus", "exclusive"),
    [
        (UserCaps(16 * GIB), {}, 16384, 304, False),
        (UserCaps(16 * GIB), {"gpus": 2}, 8192, 304, False),
        (UserCaps(16 * GIB), {"cores": 50}, 16384, 152, True),
        (UserCaps(64 * GIB), {"cores": 25}, 48896, 76, True),
        (UserCaps(None, 25), {}, 48896, 76, True),
        (UserCaps(64 * GIB, 25), {}, 65536, 76, True),
        (UserCaps(16 * GIB, 50), {"gpus": 2}, 8192, 76, True),
        (UserCaps(16 * GIB, 0), {}, 16384, 304, False),
        (UserCaps(16 * GIB, 1), {}, 16384, 304, False),  # less than one CU on each XCD
        (UserCaps(500 * GIB, 200), {}, 195584, 304, True),
    ],
)
def test_with_no_size_a_user_gets_the_allowance(caps, request_, memory_mib, cus, exclusive):
    for one in Machine("mi300x", "mi300x", default_caps=caps).book(uid=ALICE, **request_):
        assert (one.memory_bytes // MIB, one.cus, one.exclusive) == (memory_mib, cus, exclusive)


def test_the_allowance_is_what_the_users_slices_leave():
    machine = Machine(default_caps=UserCaps(16 * GIB), shared_cores_percent=0)
    machine.book("first", uid=ALICE, memory="6G", cores=10)
    with pytest.raises(OverCapError):
        machine.book(uid=ALICE, memory="11G", cores=10)
    (rest,) = machine.book(uid=ALICE)
    assert (rest.memory_bytes, rest.cus) == (10 * GIB, 15)
    with pytest.raises(OverCapError, match="16 GiB in all") as refusal:
        machine.book(uid=ALICE)
    assert refusal.value.waiting_helps
