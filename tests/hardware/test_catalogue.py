import pytest

from vgpu.hardware.catalogue import UnknownModelError, find_model, gfx_name, identify, models


@pytest.mark.parametrize(
    ("spelling", "name"),
    [
        ("mi300x", "MI300X"),
        (" AMD Instinct MI300X ", "MI300X"),
        ("Mi-300X_hf", "MI300X HF"),
        ("radeon pro w7900", "W7900"),
        ("rx7900xt", "RX 7900 XT"),
        ("GFX1151", "8060S"),
    ],
)
def test_look_ups_ignore_case_punctuation_and_brand(spelling, name):
    assert find_model(spelling).name == name


@pytest.mark.parametrize("name", ["mi300", "", "h100", "gfx942"])
def test_an_unknown_name_lists_the_known_ones(name):
    with pytest.raises(UnknownModelError, match=r"choose from mi50, .*mi455x"):
        find_model(name)


@pytest.mark.parametrize("model", models(), ids=lambda model: model.key)
def test_every_entry_is_consistent(model):
    assert find_model(model.product) is model
    assert gfx_name(model.gfx_target_version) == model.gfx
    for device_id in model.device_ids + model.vf_device_ids:
        assert identify(device_id, model.cus or 1, None) is model
    assert (model.cus or 0) % (model.xcds * model.cus_per_wgp) == 0
    assert (model.shader_engines or 0) % model.xcds == 0
    assert all(model.xcds % xcds == 0 for xcds in model.xcds_per_partition.values())
    assert model.xcds_per_partition.get("SPX", 1) == model.xcds


@pytest.mark.parametrize(("version", "name"), [(90010, "gfx90a"), (90402, "gfx942"), (120500, "gfx1250")])
def test_architectures_are_spelt_in_hexadecimal(version, name):
    assert gfx_name(version) == name


def test_a_relative_with_the_same_chip_id_is_not_taken_for_a_known_model():
    assert identify(0x744C, 84, None).name == "RX 7900 XT"
    assert identify(0x73BF, 72, None) is None  # an RX 6800 XT
    assert identify(0x747E, 60, 0xD8) is None  # an RX 7800M
    assert identify(0x74FF, 304, None) is None
