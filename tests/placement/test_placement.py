import pytest

from placement.machines import Machine, make_gpu
from vgpu.base.units import GIB, MIB, Share, mask_of
from vgpu.errors import NoRoomError
from vgpu.placement.allocation import Booking, Turn
from vgpu.placement.policy import Policy, UserCaps
from vgpu.placement.resize import resized
from vgpu.placement.room import Bound
from vgpu.request.parse import Request
from vgpu.slices.book import new_record, placement_warnings
from vgpu.slices.environment import slice_variables, without_grant_variables


def refusal(machine, **request):
    with pytest.raises(NoRoomError) as caught:
        machine.book(**request)
    return caught.value


@pytest.mark.parametrize(
    ("model", "percent", "cus"),
    [
        ("mi300x", 25, 76),
        ("mi300x", 33, 100),
        ("mi300x", 67, 203),
        ("mi300x", 1, 8),
        ("mi300a", 1, 6),
        ("mi210", 1, 1),
        ("w7900", 1, 2),
        ("w7900", 10, 8),
        ("mi455x", 10, 24),
    ],
)
def test_percentages_round_down_then_become_valid(model, percent, cus):
    assert Machine(model).cus(cores=percent) == (f"0-{cus - 1}" if cus > 1 else "0")


def test_quarters_follow_one_another_and_each_gpu_counts_from_zero():
    machine = Machine("mi300x", "mi300x")
    assert [machine.cus(cores=25), machine.cus(cores=25)] == ["0-75", "76-151"]
    assert machine.cus(cores=25, gpu=1) == "0-75"
    assert machine.cus(cores=25, gpu="1,0") == "76-151;152-227"


def test_one_run_is_preferred_to_filling_a_gap():
    machine = Machine()
    machine.book("gone", cus=16)
    machine.book(cus=16)
    machine.release("gone")
    assert machine.cus(cus=24) == "32-55"
    assert machine.cus(cus=16) == "0-15"


def test_scattered_cus_are_dealt_evenly_over_the_xcds():
    machine = Machine()
    # Free are 0-11 and 16-27, so XCDs 0-3 have four CUs each and the others two.
    machine.book(cu_mask="0:12-15,28-303")
    assert machine.cus(cus=16) == "0-11,20-23"
    error = refusal(machine, cus=8, memory="1G")
    assert "8 are free, but not on every XCD" in error.problem
    assert "an XCD has none left" in refusal(machine, memory="1G").problem


@pytest.mark.parametrize(
    ("model", "percent", "cus"),
    [("mi300x", 25, "0-63"), ("mi300x", 10, "0-23"), ("mi300x", 100, "0-303"), ("w7900", 30, "0-23")],
)
def test_stripe_alignment_rounds_down(model, percent, cus):
    assert Machine(model).cus(cores=percent, align="stripe") == cus


def test_an_aligned_slice_starts_on_the_first_xcd():
    machine = Machine()
    machine.book(cores=25)
    assert machine.cus(cores=25, align="stripe") == "80-143"


def test_what_is_left_out_has_a_default():
    bookable_bytes = 191 * GIB
    assert Machine().book()[0][1:4] == (bookable_bytes, (1 << 304) - 1, True)
    assert Machine().book(cores=25)[0].memory_bytes == bookable_bytes // 4
    assert Machine().book(cus=152)[0].memory_bytes == bookable_bytes // 2
    assert Machine().book(cu_mask="0:0-37")[0].memory_bytes == bookable_bytes // 8
    assert Machine().book(memory="50%")[0][1:4] == (bookable_bytes // 2, (1 << 304) - 1, False)


@pytest.mark.parametrize(("total_mib", "held_mib"), [(196608, 1024), (24576, 768), (8192, 512), (512, 64)])
def test_memory_held_back(total_mib, held_mib):
    assert Policy().bookable_bytes(make_gpu(memory_bytes=total_mib * MIB)) == (total_mib - held_mib) * MIB


def test_slices_without_cores_share_what_nobody_holds_and_keep_it():
    machine = Machine()
    machine.book("first", cores=25)
    assert [machine.cus("a", memory="1G"), machine.cus("b", memory="1G")] == ["76-303", "76-303"]
    assert "228 shared CUs" in refusal(machine, cores=10).problem
    machine.release("first")
    assert machine.cus(cores=10) == "0-29"
    machine.release("a", "b")
    assert machine.cus(cores=50) == "30-181"


def test_a_bounded_pool_stays_where_it_is():
    machine = Machine(shared_cores_percent=25)
    machine.book("first", cores=25)
    assert machine.cus(memory="1G") == "76-151"
    machine.release("first")
    assert machine.cus(memory="1G") == "76-151"
    assert machine.cus(cores=50) == "152-303"
    assert not refusal(Machine(shared_cores_percent=0), memory="1G").waiting_helps


def test_pack_fills_one_gpu_and_spread_takes_the_emptiest():
    machine = Machine("mi300x", "mi300x", "mi300x")
    machine.book(gpu=1, cores=50)
    assert [machine.indices(cores=25) for _ in range(3)] == [[1], [1], [0]]
    assert [machine.indices(cores=30, policy="spread") for _ in range(3)] == [[2], [0], [2]]


def test_an_apu_is_the_last_resort():
    machine = Machine("8060s", "w7900")
    assert [machine.indices(), machine.indices()] == [[1], [0]]


def test_a_display_adapter_is_used_only_on_request():
    machine = Machine("8060s", "w7900")
    machine.gpus[0] = machine.gpus[0]._replace(cus=2)
    machine.book()
    assert refusal(machine).waiting_helps
    assert machine.indices(gpu=0) == [0]


def test_several_gpus_keep_to_one_hive_and_numa_node():
    machine = Machine()
    places = [(1, 0), (2, 0), (1, 1), (2, 1), (2, 1)]
    machine.gpus = [make_gpu(index=i, hive_id=hive, numa_node=numa) for i, (hive, numa) in enumerate(places)]
    assert machine.indices(gpus=2, cores=10) == [3, 4]
    assert machine.indices(gpus=3, cores=10) == [1, 3, 4]
    assert len(machine.indices(gpus=5, cores=10)) == 5


def test_several_gpus_are_of_one_kind_where_they_can_be():
    assert Machine("w7900", "mi210", "mi210").indices(gpus=2) == [1, 2]


def test_a_refusal_says_what_is_free_and_who_holds_the_rest():
    machine = Machine()
    machine.book("big", memory="159G", cores=75, uid=0)
    error = refusal(machine, memory="48G", cores=10)
    assert str(error) == (
        "cannot reserve 48 GiB on GPU 0: 32 GiB is free; held by big (root, 159 GiB) (lower --memory)"
    )
    assert error.waiting_helps
    assert "76 are free; held by big (root, 228 CUs)" in refusal(machine, memory="1G", cores=50).problem
    assert "free CUs: 228-303; held by big" in refusal(machine, cu_mask="0:0-7").problem


@pytest.mark.parametrize(
    ("model", "request_", "message"),
    [
        ("mi300x", {"memory": "192G"}, "191 GiB can be booked"),
        ("mi300x", {"cus": 305}, "it has 304 CUs"),
        ("mi300x", {"cu_mask": "0:300-310"}, "it has 304 CUs"),
        ("mi300x", {"cu_mask": "0:0-3"}, "XCD"),
        ("w7900", {"cu_mask": "0:1-4"}, "pair"),
        ("mi300x", {"gpus": 2}, "this machine has 1 GPU"),
        ("mi300x", {"gpu": "1"}, "there is no GPU '1'"),
        ("mi300x", {"gpu": "0,GPU-0000000000000001"}, "named twice"),
    ],
)
def test_what_could_never_fit_says_so_even_on_a_busy_gpu(model, request_, message):
    machine = Machine(model)
    machine.book()
    error = refusal(machine, **request_)
    assert message in error.problem
    assert not error.waiting_helps


def test_a_refusal_stays_short_on_a_large_machine():
    machine = Machine(*["mi300x"] * 64)
    for number in range(640):
        machine.book(f"s{number}", cores=10)
    assert len(str(refusal(machine, cores=10))) < 700
    assert "there is room on 0" in refusal(machine, cores=10, gpus=8).problem


def test_unknown_memory_is_not_guessed():
    machine = Machine()
    machine.gpus = [make_gpu(memory_bytes=None)]
    assert "does not give its size" in refusal(machine, cores=25).problem


def exported_variables(allocations, base):
    return slice_variables(new_record("job", "run", 0, allocations, Policy()), Policy(), base)


def test_a_lowered_limit_frees_nothing_until_the_program_does():
    machine = Machine()
    machine.book("shrunk", memory="1G")
    machine.bookings[0] = Booking(
        "shrunk", machine.bookings[0].allocation._replace(still_used_bytes=190 * GIB)
    )

    assert "shrunk (190 GiB still in use)" in refusal(machine, memory="2G").problem


def test_resizing_grows_into_free_memory_and_always_shrinks():
    machine = Machine(default_caps=UserCaps(memory_bytes=80 * GIB))
    machine.book("mine", memory="2G", uid=7)
    machine.book("other", memory="100G")

    def resize(memory):
        return [
            one.memory_bytes
            for one in resized(
                Request(memory=memory), machine.bookings[:1], machine.bookings[1:], machine.policy
            )
        ]

    assert resize(80 * GIB) == [80 * GIB]
    assert resize(Share(25)) == [191 * GIB // 4]
    with pytest.raises(NoRoomError, match="admin file allows"):
        resize(81 * GIB)
    with pytest.raises(NoRoomError, match="91 GiB is free; held by other"):
        resize(92 * GIB)
    machine.policy = Policy(held_back=Share(99), default_caps=UserCaps(memory_bytes=0))
    assert resize(GIB) == [GIB]


def test_an_outer_slice_is_the_card_of_those_inside_it():
    machine = Machine("mi300x", "mi300x", default_caps=UserCaps(slices=0))
    bounds = {machine.gpus[1].id: Bound("slice 'outer'", 16 * GIB, mask_of(range(76, 152)), is_slice=True)}
    [half] = machine.book(cores=50, gpu=0, bounds=bounds, uid=7)
    assert (half.gpu.index, half.memory_bytes, half.cu_mask) == (1, 8 * GIB, mask_of(range(76, 114)))
    assert "8 GiB is free" in refusal(machine, memory="9G", bounds=bounds).problem
    assert "slice 'outer' allows 16 GiB" in refusal(machine, memory="17G", bounds=bounds).problem
    assert "slice 'outer' has 76 CUs" in refusal(machine, cu_mask="0:0-7", bounds=bounds).problem
    assert "slice 'outer' has 1 GPU" in refusal(machine, gpus=2, bounds=bounds).problem


def test_jobs_under_a_memory_cap_get_it_and_share_the_cus():
    machine = Machine()
    bounds = {machine.gpus[0].id: Bound("dmem.max", 64 * GIB)}
    for _ in range(2):
        assert machine.book(bounds=bounds)[0][1:4] == (64 * GIB, (1 << 304) - 1, False)
    assert refusal(machine, memory="64G", bounds=bounds).waiting_helps
    assert not refusal(machine, memory="65G", bounds=bounds).waiting_helps
    # Three such caps make the whole card. The last job gives up what is held back, and is not refused.
    assert machine.book(bounds=bounds)[0].memory_bytes == 63 * GIB
    assert refusal(machine, bounds=bounds).waiting_helps


def test_slices_that_never_run_together_overlap():
    machine = Machine()
    machine.book("neighbour", cores=10)
    assert machine.cus("app", cores=60, turn=Turn("pod", "app")) == "30-211"
    machine.release("neighbour")
    assert machine.cus("small", cores=20, turn=Turn("pod", "init 0")) == "30-89"
    assert machine.cus("large", cores=75, turn=Turn("pod", "init 1")) == "0-227"
    assert refusal(machine, cores=50, turn=Turn("pod", "app")).waiting_helps
    assert machine.cus(cores=25) == "228-303"


def test_excluded_gpus_are_never_given():
    machine = Machine("mi300x", "mi300x", "mi300x", excluded_gpus=frozenset({"0", "0000:02:00.0"}))
    assert machine.indices(cores=10) == [2]
    assert "excluded" in refusal(machine, gpu=1).problem
    assert "excludes 2" in refusal(machine, gpus=2).problem


@pytest.mark.parametrize(
    "caps", [UserCaps(memory_bytes=3 * GIB), UserCaps(cores_percent=75), UserCaps(slices=2)]
)
def test_a_users_cap_counts_all_their_gpus_and_nobody_elses(caps):
    machine = Machine("mi300x", "mi300x", caps_by_user={"7": caps})
    machine.book("pair", gpus=2, memory="1G", cores=25, uid=7)
    machine.book("theirs", memory="1G", cores=25, uid=8)
    machine.book("single", memory="1G", cores=25, uid=7)
    error = refusal(machine, memory="1G", cores=5, uid=7)
    assert "3 GiB and 228 CUs are held by pair, single" in error.problem
    assert error.waiting_helps


def test_variables_of_a_quarter():
    assert exported_variables(Machine().book(memory="16G", cores=25), {}) == {
        "HIP_DEVICE_MEMORY_LIMIT": "16384m",
        "HIP_VISIBLE_DEVICES": "0",
        "HSA_CU_MASK": "0:0-75",
        "ROCR_VISIBLE_DEVICES": "GPU-0000000000000001",
    }


def test_variables_count_gpus_in_the_slices_order():
    assert exported_variables(Machine("mi300x", "w7900").book(gpu="1,0", cores=50), {}) == {
        "GPU_MAX_HW_QUEUES": "3",  # half of the W7900's 8 slots, less one
        "HIP_DEVICE_MEMORY_LIMIT": "24064m",
        "HIP_DEVICE_MEMORY_LIMIT_0": "24064m",
        "HIP_DEVICE_MEMORY_LIMIT_1": "97792m",
        "HIP_VISIBLE_DEVICES": "0,1",
        "HSA_CU_MASK": "0:0-47;1:0-151",
        "ROCR_VISIBLE_DEVICES": "GPU-0000000000000002,GPU-0000000000000001",
    }


def test_a_whole_gpu_needs_no_mask_and_inherits_none():
    assert "HSA_CU_MASK" not in exported_variables(Machine().book(), {})
    kept = {"HIP_DEVICE_MEMORY_SHARED_CACHE": "x", "PATH": "y"}
    stale = {"HSA_CU_MASK": "0:0-7", "HIP_DEVICE_MEMORY_LIMIT": "1G", "HIP_DEVICE_MEMORY_LIMIT_12": "1G"}
    assert without_grant_variables(kept | stale) == kept


@pytest.mark.parametrize(("percent", "queues"), [(1, "1"), (10, "1"), (15, "2"), (20, "3"), (25, None)])
def test_small_slices_get_fewer_queues_unless_the_user_chose(percent, queues):
    allocations = Machine().book(cores=percent)
    assert exported_variables(allocations, {}).get("GPU_MAX_HW_QUEUES") == queues
    assert "GPU_MAX_HW_QUEUES" not in exported_variables(allocations, {"GPU_MAX_HW_QUEUES": "8"})


@pytest.mark.parametrize(
    ("model", "mode", "slots"),
    [("mi300x", "SPX", 13), ("mi300x", "CPX", 6), ("w7900", None, 4), ("r9700", None, 2)],
)
def test_the_first_tenant_too_many_is_warned(model, mode, slots):
    machine = Machine()
    machine.gpus = [make_gpu(model, mode)]
    warnings = [
        placement_warnings(machine.book(memory="1G"), machine.bookings[:-1]) for _ in range(slots + 1)
    ]
    assert not any(warnings[:-1])
    assert f"has {slots + 1} slices but runs {slots}" in warnings[-1][0]
