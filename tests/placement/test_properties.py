"""Whatever is booked and released, in any order: allocations are disjoint, valid and never overbooked."""

import itertools
import random
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from placement.machines import SHAPES, Machine, make_gpu
from vgpu.base.units import cus_of, mask_of
from vgpu.errors import NoRoomError
from vgpu.hardware.geometry import valid_count
from vgpu.placement.allocation import Turn
from vgpu.placement.cus import choose_cus
from vgpu.slices.environment import grant_variables
from vgpu_shim import Geometry, cu_set_problem, parse_cu_mask, parse_size


def random_request(rng, gpu):
    request = {"gpus": rng.choice([1, 1, 2]), "policy": rng.choice(["pack", "spread"])}
    first = rng.randrange(gpu.cus)
    request |= rng.choice(
        [
            {"cores": rng.randint(1, 100)},
            {"cores": rng.randint(1, 20)},
            {"cores": rng.randint(1, 40), "align": "stripe"},
            {"cus": rng.randint(1, gpu.cus // 3)},
            {"cu_mask": f"0:{first}-{first + rng.randrange(24)}", "gpus": 1},
            {},
        ]
    )
    return request | rng.choice(
        [{}, {"memory": f"{rng.randint(1, 30)}%"}, {"memory": f"{rng.randint(16, 9000)}M"}]
    )


def run_together(one, other):
    return not (one.turn and other.turn and one.turn.group == other.turn.group and one.turn != other.turn)


def assert_sound(machine):
    for gpu in machine.gpus:
        here = [booking for booking in machine.bookings if booking.allocation.gpu.id == gpu.id]
        for one, other in itertools.combinations(here, 2):
            if run_together(one, other) and (one.allocation.exclusive or other.allocation.exclusive):
                assert not one.allocation.cu_mask & other.allocation.cu_mask
        for names in itertools.product(["init", "app"], repeat=2):
            running = [None, Turn("a", names[0]), Turn("b", names[1])]
            booked_bytes = sum(booking.allocation.memory_bytes for booking in here if booking.turn in running)
            assert booked_bytes <= machine.policy.bookable_bytes(gpu) < gpu.memory_bytes
            overdrafts = [machine.policy.overdraft_bytes([b.allocation]) for b in here if b.turn in running]
            assert booked_bytes + sum(overdrafts) <= gpu.memory_bytes


def assert_valid_as_exported(allocations):
    variables = grant_variables(allocations)
    masks = parse_cu_mask(variables["HSA_CU_MASK"]) if "HSA_CU_MASK" in variables else {}
    for position, (gpu, memory_bytes, cu_mask, *_) in enumerate(allocations):
        cus = masks.get(position, frozenset(range(gpu.cus)))
        assert cus == cus_of(cu_mask)
        assert max(cus) < gpu.cus
        assert {cu % gpu.xcds for cu in cus} == set(range(gpu.xcds))
        assert gpu.cus_per_wgp == 1 or all(cu ^ 1 in cus for cu in cus)
        limit = variables.get(f"HIP_DEVICE_MEMORY_LIMIT_{position}", variables["HIP_DEVICE_MEMORY_LIMIT"])
        assert parse_size(limit) == memory_bytes


@pytest.mark.parametrize(("model", "mode"), SHAPES)
@pytest.mark.slow
def test_any_sequence_of_bookings_and_releases(model, mode):
    rng = random.Random(f"{model} {mode}")
    machine = Machine(shared_cores_percent=rng.choice([20, 50, 100]))
    machine.gpus = [make_gpu(model, mode, index) for index in range(2)]
    placed = 0
    for step in range(300):
        if machine.bookings and rng.random() < 0.35:
            machine.release(rng.choice(machine.bookings).slice_name)
            continue
        turn = Turn(rng.choice("ab"), rng.choice(["init", "app"])) if rng.random() < 0.3 else None
        try:
            allocations = machine.book(str(step), turn=turn, **random_request(rng, machine.gpus[0]))
        except NoRoomError:
            continue
        placed += 1
        assert len({allocation.gpu.id for allocation in allocations}) == len(allocations)
        assert_valid_as_exported(allocations)
        assert_sound(machine)
    assert placed > 40


@pytest.mark.parametrize(("model", "mode"), SHAPES)
def test_every_percentage_gives_the_stated_count(model, mode):
    gpu = make_gpu(model, mode)
    for percent in range(1, 101):
        machine = Machine()
        machine.gpus = [gpu]
        cus = max(1, percent * gpu.cus // 100)
        expected = max(cus - cus % gpu.cus_per_wgp, gpu.xcds, gpu.cus_per_wgp)
        assert machine.book(cores=percent)[0].cu_mask == (1 << expected) - 1


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(
    st.sampled_from(["mi300x", "mi300a", "mi455x", "w7900"]),
    st.randoms(use_true_random=True),
    st.integers(1, 90),
)
def test_no_other_choice_gives_the_poorest_xcd_more(model, rng, wanted):
    gpu = make_gpu(model)
    width, count = gpu.cus_per_wgp, valid_count(gpu, wanted)
    densities = [rng.random() for _ in range(gpu.xcds)]
    starts = [cu for cu in range(0, gpu.cus, width) if rng.random() < densities[cu % gpu.xcds]]
    free = {start + offset for start in starts for offset in range(width)}

    def poorest(cus):
        counts = Counter(cu % gpu.xcds for cu in cus)
        return min(counts[xcd] for xcd in range(gpu.xcds))

    chosen = cus_of(choose_cus(gpu, mask_of(free), count))
    if len(free) < count or poorest(free) == 0:
        assert not chosen
    else:
        assert chosen <= free
        assert len(chosen) == count
        assert poorest(chosen) == min(poorest(free), count // gpu.xcds)
        assert cu_set_problem(chosen, Geometry(gpu.cus, gpu.xcds, width > 1)) is None
