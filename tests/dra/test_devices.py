"""What is published of a GPU. tests/cluster shows that the real API server and scheduler agree."""

import random

import pytest

from placement.machines import SHAPES, make_gpu
from vgpu.base.units import GIB, MIB
from vgpu.kubernetes.dra import devices
from vgpu.kubernetes.dra.claim import Result
from vgpu.kubernetes.dra.placing import place_results
from vgpu.kubernetes.elastic import Terms
from vgpu.placement.allocation import Allocation, Booking
from vgpu.placement.fit import explain_mask_fault
from vgpu.placement.policy import Policy
from vgpu.placement.room import find_room
from vgpu.request.resources import parse_quantity

POLICY = Policy()


def test_on_every_model_whatever_the_scheduler_may_allocate_gets_valid_cus(tmp_path):
    chance = random.Random(1)
    for gpu in (make_gpu(*shape) for shape in SHAPES):
        bookings = []
        for _ in range(12):
            free = devices.obtainable(find_room(gpu, bookings, POLICY), POLICY)
            if not free.cus or (bookings and chance.random() < 0.3):
                bookings.pop(chance.randrange(len(bookings)))
                continue
            rules = devices.describe(gpu, free, POLICY, tmp_path)["capacity"]["computeUnits"]["requestPolicy"]
            least, step = int(rules["validRange"]["min"]), int(rules["validRange"].get("step", 0))
            assert least + step <= free.cus
            asked = chance.choice([free.cus, chance.randint(0, free.cus // 3)])
            consumed = devices.consumed_by(0, asked, gpu, POLICY)
            assert consumed.cus == next(n for n in range(least, free.cus + 1, step or 1) if n >= asked)
            (one,) = place_results([Result("r", "d", consumed)], Terms(), {"d": gpu}, bookings, POLICY)
            assert (one.cus, explain_mask_fault(one.cu_mask, gpu)) == (consumed.cus, None)
            bookings.append(Booking("", one))


def test_free_cus_that_miss_an_xcd_are_not_offered():
    gpu, on_four_xcds = make_gpu(), 0x0F0F
    taken = Booking("", Allocation(gpu, GIB, gpu.all_cus_mask & ~on_four_xcds, exclusive=True))
    assert devices.obtainable(find_room(gpu, [taken], POLICY), POLICY) == (190 * GIB, 0)


def test_attributes_are_spelt_as_amds_driver_spells_them(tmp_path):
    gpu = make_gpu("mi300x", "CPX", id="PCI-0000-01-00.0-p3", partition=3, memory_partition="NPS4")
    card = tmp_path / "sys/devices/pci0000:40/0000:40:01.1" / gpu.pci_address
    files = {
        card / "product_name": "AMD Instinct MI300X (OAM)\n",
        tmp_path / "sys/module/amdgpu/version": "6.19.014.31400000\n",
        tmp_path / "sys/devices/virtual/kfd/kfd/topology/nodes/1/properties": "simd_count 152\n",
    }
    for path, text in files.items():
        path.parent.mkdir(parents=True)
        path.write_text(text)
    (tmp_path / "sys/bus/pci/devices").mkdir(parents=True)
    (tmp_path / "sys/bus/pci/devices" / gpu.pci_address).symlink_to(card)

    device = devices.describe(gpu, devices.whole(gpu, POLICY), POLICY, tmp_path)
    assert device["name"] == "pci-0000-01-00-0-p3-38cu"
    assert device["attributes"] == {
        "type": {"string": "amdgpu-partition"},
        "uuid": {"string": gpu.id},
        "productName": {"string": "AMD_Instinct_MI300X_OAM"},
        "brand": {"string": "Instinct"},
        "architecture": {"string": "gfx942"},
        "deviceID": {"string": "0x74a1"},
        "driverVersion": {"version": "6.19.14"},
        "driverVersionFull": {"string": "6.19.014.31400000"},
        "partitionProfile": {"string": "cpx_nps4"},
        "numaNode": {"int": 0},
        "resource.kubernetes.io/pciBusID": {"string": gpu.pci_address},
        "resource.kubernetes.io/pcieRoot": {"string": "pci0000:40"},
    }
    values = {name: parse_quantity(capacity["value"]) for name, capacity in device["capacity"].items()}
    assert values == {"memory": 23808 * MIB, "computeUnits": 38, "simdUnits": 152}


@pytest.mark.parametrize(
    ("model", "asked", "consumed"),
    [
        ("mi300x", (None, None), (191 * GIB, 304)),
        ("mi300x", (10**9, 76), (954 * MIB, 76)),
        ("mi300x", (1, 0), (16 * MIB, 8)),
        ("w7900", (GIB, 25), (GIB, 26)),
    ],
)
def test_requests_are_rounded_up(model, asked, consumed):
    assert devices.consumed_by(*asked, make_gpu(model), POLICY) == consumed
