"""The real monitoring tools, as Debian builds them, on a simulated machine."""

import re

import pytest

pytestmark = pytest.mark.tree("rocm7")


def test_rocminfo_lists_the_gpus(make_bench):
    done = make_bench("mi300x,mi355x").run("rocminfo")
    assert re.findall(r"^ +Name: +(gfx\w+)", done.stdout, re.MULTILINE) == ["gfx942", "gfx950"], done.stderr
