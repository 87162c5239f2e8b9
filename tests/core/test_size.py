import re
from fractions import Fraction

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from vgpu_shim import UNLIMITED, ParseError, parse_size

MIB, GIB = 1 << 20, 1 << 30
seeded = settings(derandomize=True, deadline=None, database=None, max_examples=300)


@pytest.mark.parametrize(
    ("text", "size_bytes"),
    [
        ("4096m", 4 * GIB),
        ("4096M", 4 * GIB),
        ("4Gi", 4 * GIB),
        ("4GB", 4 * GIB),
        ("4gib", 4 * GIB),
        (" 16 GiB \r", 16 * GIB),
        ("0.5G", 512 * MIB),
        (".5g", 512 * MIB),
        ("08G", 8 * GIB),
        ("1t", 1024 * GIB),
        ("65536k", 64 * MIB),
        ("4294967296", 4 * GIB),
        ("4294967296B", 4 * GIB),
        ("0", UNLIMITED),
        ("0m", UNLIMITED),
        ("0.0G", UNLIMITED),
        ("", None),
        (" \r", None),
    ],
)
def test_sizes_as_people_write_them(text, size_bytes):
    assert parse_size(text) == size_bytes


@pytest.mark.parametrize(
    "text",
    [
        "lots",
        "G",
        ".",
        "-4G",
        "4GG",
        "4 0G",
        "1,5G",
        "4,096M",
        "1e9",
        "0x10",
        "4P",
        "4i",
        "50%",
        "4G\0x",
        "٤G",
    ],
)
def test_junk_is_an_error_and_never_unlimited(text):
    with pytest.raises(ParseError, match=r"is not a size.*such as 16G"):
        parse_size(text)


@pytest.mark.parametrize(
    ("text", "meant"), [("4096", "4096M"), ("16", "16G"), ("1.5", "1.5G"), ("0.5", "0.5G")]
)
def test_a_small_bare_number_gets_the_spelling_that_was_meant(text, meant):
    with pytest.raises(ParseError, match=re.escape(f"did you mean {meant}?")):
        parse_size(text)


@pytest.mark.parametrize("text", ["17T", "16.5T", str(1 << 64), f"{1 << 54}k", "9" * 10_000, "0.0000001k"])
def test_nothing_wraps_or_rounds_to_unlimited(text):
    with pytest.raises(ParseError) as caught:
        parse_size(text)
    assert len(str(caught.value)) < 200


@seeded
@given(
    whole=st.integers(1, 15),
    decimals=st.text("0123456789", max_size=30),
    power=st.integers(1, 4),
    suffix=st.sampled_from(["", "i", "B", "iB"]),
    case=st.sampled_from([str.lower, str.upper]),
)
def test_fractions_are_exact(whole, decimals, power, suffix, case):
    expected_bytes = int(Fraction(f"{whole}.{decimals}0") * 1024**power)
    assert parse_size(case(f"{whole}.{decimals}{' kmgt'[power]}{suffix}")) == expected_bytes


@seeded
@given(st.text("0123456789. kmgiB-x\r", max_size=8))
def test_only_a_zero_means_unlimited_and_only_a_blank_unset(text):
    try:
        size_bytes = parse_size(text)
    except ParseError:
        return
    assert (size_bytes is None) == (not text.strip())
    assert (size_bytes == UNLIMITED) == ("0" in text and not re.search("[1-9]", text))
