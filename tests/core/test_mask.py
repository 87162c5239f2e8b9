import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from vgpu_shim import (
    Geometry,
    ParseError,
    cu_set_problem,
    format_cu_list,
    parse_cu_list,
    parse_cu_mask,
    repair_cu_set,
    select_visible,
)

MI300X, W7900, MI455X = Geometry(304, 8, False), Geometry(96, 1, True), Geometry(256, 8, True)
GEOMETRIES = [MI300X, W7900, MI455X, Geometry(228, 6, False), Geometry(104, 1, False)]
seeded = settings(derandomize=True, deadline=None, database=None, max_examples=200)
cu_sets = st.frozensets(st.integers(0, 1023), min_size=1, max_size=60)


@pytest.mark.parametrize(
    ("text", "masks"),
    [
        ("", {}),
        ("0:0-3", {0: {0, 1, 2, 3}}),
        (" 0 : 1, 2, ;\r", {0: {1, 2}}),
        ("0-1:0XF0", {0: {4, 5, 6, 7}, 1: {4, 5, 6, 7}}),
        ("2,0:0x100000001;1:5", {0: {0, 32}, 1: {5}, 2: {0, 32}}),
        ("0:1022-99999999999999999999", {0: {1022, 1023}}),
    ],
)
def test_what_rocr_accepts_is_accepted(text, masks):
    assert parse_cu_mask(text) == masks


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("0-75", "lacks the colon"),
        ("0xff", "lacks the colon"),
        (":0-7", "malformed GPU index"),
        ("GPU-ab:0-7", "malformed GPU index"),
        ("junk;0:0-75", "malformed GPU index"),
        ("0:0-7;;1:0-7", "malformed GPU index"),
        ("0:", "malformed CU list"),
        ("0:ff", "malformed CU list"),
        ("0:1,,2", "malformed CU list"),
        ("0:-3", "malformed CU list"),
        ("0:3-", "malformed CU list"),
        ("0:0-7:1", "malformed CU list"),
        ("0:7-0", "backwards"),
        ("0:0x0", "selects no CU"),
        ("0:5000", "selects no CU"),
        ("0:0-7,7", "names a CU twice"),
        ("0:0-7;0:8-15", "names a GPU twice"),
    ],
)
def test_what_rocr_drops_or_misreads_is_refused(text, problem):
    with pytest.raises(ParseError, match=problem):
        parse_cu_mask(text)


@seeded
@given(cu_sets)
def test_a_set_survives_being_written_in_either_form(cus):
    assert parse_cu_list(format_cu_list(cus)) == cus
    assert parse_cu_mask(f"3:{sum(1 << cu for cu in cus):#x}") == {3: cus}


def is_honoured(cus, geometry):
    return (
        max(cus) < geometry.cu_count
        and {cu % geometry.xcd_count for cu in cus} == set(range(geometry.xcd_count))
        and (not geometry.paired or all(cu ^ 1 in cus for cu in cus))
    )


@seeded
@given(st.sampled_from(GEOMETRIES), st.data())
def test_a_repaired_set_is_valid_stays_inside_and_keeps_a_valid_one(geometry, data):
    some_cus = st.frozensets(st.integers(0, geometry.cu_count + 3), min_size=1, max_size=80)
    within, cus = repair_cu_set(data.draw(some_cus), geometry), data.draw(some_cus)
    repaired = repair_cu_set(cus, geometry, within)
    assert is_honoured(within, geometry)
    assert is_honoured(repaired, geometry)
    assert repaired <= within
    assert repair_cu_set(repaired, geometry, within) == repaired
    assert (cu_set_problem(cus, geometry) is None) == is_honoured(cus, geometry)


@pytest.mark.parametrize(
    ("geometry", "given_cus", "repaired"),
    [
        (MI300X, "0-2", "0-7"),
        (MI300X, "80-82", "80-87"),
        (MI300X, "300-303", "296-303"),
        (W7900, "0-22", "0-21"),
        (W7900, "1-4", "2-3"),
        (W7900, "5", "4-5"),
        (MI455X, "9", "8-15"),
    ],
)
def test_a_repair_stays_close(geometry, given_cus, repaired):
    assert format_cu_list(repair_cu_set(parse_cu_list(given_cus), geometry)) == repaired


@pytest.mark.parametrize(
    ("text", "indices"),
    [
        (None, [0, 1, 2, 3]),
        ("", []),
        ("3, 1,", [3, 1]),
        ("0x2,01", [2, 1]),
        ("1,1,2", [1]),
        ("1,junk,2", [1]),
        ("1,4,2", [1]),
        ("-1", []),
        ("gpu-084CAFEAE17E7696,1", [0, 1]),
        ("GPU-084c", [0]),
        ("GPU-ab", []),
        ("GPU-0000000000000000", []),
        ("GPU-XX", []),
    ],
)
def test_visible_devices_end_at_the_first_bad_token(text, indices):
    assert select_visible(text, [598046273873802902, 0xAB << 56, 0xAB << 56, 0]) == indices
