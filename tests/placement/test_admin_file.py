import re

import pytest

from placement.machines import make_gpu
from support import CHECKOUT
from vgpu.base.units import GIB, Share
from vgpu.errors import VgpuError
from vgpu.placement import admin_file
from vgpu.placement.admin_file import load_policy
from vgpu.placement.policy import Policy, UserCaps

EXAMPLE = """
held_back_memory = "2G"
shared_cores = 25
excluded_gpus = [3, "GPU-00000000000000AB", "c1:00.0"]

[each_user]
memory = "64 GiB"
cores = "50%"

[users.root]
memory = "unlimited"
slices = 4

[users.54321]
cores = 200

[users.not-on-this-machine]
slices = 0
"""


@pytest.fixture
def load(tmp_path):
    def load(text, encoding="utf-8"):
        (tmp_path / "admin.toml").write_text(text, encoding)
        return load_policy({"VGPU_ADMIN_FILE": str(tmp_path / "admin.toml")})

    return load


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n")])
def test_every_setting(load, encoding, newline):
    policy = load(EXAMPLE.replace("\n", newline), encoding)
    assert policy.bookable_bytes(make_gpu()) == 190 * GIB
    assert policy.shared_cores_percent == 25
    assert policy.caps_for(1000) == UserCaps(64 * GIB, 50, None)
    assert policy.caps_for(0) == UserCaps(None, 50, 4)
    assert policy.caps_for(54321) == UserCaps(64 * GIB, 200, None)
    assert policy.excludes(make_gpu(index=3))
    assert policy.excludes(make_gpu(id="GPU-00000000000000ab-p2"))
    assert policy.excludes(make_gpu(pci_address="0000:c1:00.0"))
    assert not policy.excludes(make_gpu())


@pytest.mark.parametrize(("value", "bookable_gib"), [("0", 192), ('"25%"', 144), ('"1T"', 0)])
def test_held_back_memory(load, value, bookable_gib):
    assert load(f"held_back_memory = {value}").bookable_bytes(make_gpu()) == bookable_gib * GIB


def test_the_file_is_optional_unless_it_is_named(load, tmp_path, monkeypatch):
    monkeypatch.setattr(admin_file, "ADMIN_FILE", str(tmp_path / "admin.toml"))
    assert load_policy({}) == load("") == Policy()
    load("shared_cores = 5")
    assert load_policy({}).shared_cores_percent == 5
    with pytest.raises(VgpuError, match="cannot read the admin file"):
        load_policy({"VGPU_ADMIN_FILE": str(tmp_path / "absent.toml")})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("held_back_memory = 2G", 'line 1.*"64G"'),
        ("held_back_memory = 1024", "1024M"),
        ("shared_core = 5", r"did you mean shared_cores\?"),
        ("overtake_seconds = -1", "overtake_seconds -1"),
        ('card_cus_for = ["a,b"]', "no part of a file name"),
        ("shared_cores = 150", "0 to 100"),
        ("shared_cores = true", "shared_cores True"),
        ('excluded_gpus = ["0, 1"]', "names no GPU"),
        ("[each_user]\nshared_cores = 5", "above the first"),
        ('[users]\nmemory = "1G"', r"\[users.NAME\]"),
        ('[users.first.last]\nmemory = "1G"', "unknown key 'last' in users.first.*quote a name"),
        ('[groups.domain users]\nmemory = "1G"', "line 1.*quote a name"),
        ('[each_user]\nmemory = "lots"', "each_user.memory 'lots'"),
        ('max_time = "1d"', r"move it under \[each_user\]"),
        ("[users.bob]\nmax_memory = 0", "users.bob.max_memory 0: it must be more than 0"),
        ('[each_user]\nlogin_memory = "0G"', "each_user.login_memory '0G': it must be more than 0"),
        ("[each_user]\nslices = -1", "at least 0"),
        pytest.param("#" * (2 << 20), "larger than 1 MiB", id="huge"),
    ],
)
def test_mistakes_name_the_file_and_the_fix(load, text, message):
    with pytest.raises(VgpuError, match=f"admin.toml.*{message}"):
        load(text)


def test_other_encodings_are_refused(load):
    with pytest.raises(VgpuError, match="UTF-8"):
        load(EXAMPLE, "utf-16")


def test_each_key_comes_from_the_user_then_their_first_group_then_each_user(load):
    policy = load("""
        [each_user]
        memory = "4G"
        slices = 2
        [groups.not-on-this-machine]
        slices = 0
        [groups.root]
        memory = "16G"
        login_memory = "25%"
        login_gpus = 2
        [groups.0]
        slices = 9
        [users.root]
        login_gpus = 3
        login_cores = 0
    """)
    assert policy.caps_for(54321) == UserCaps(4 * GIB, slices=2)
    assert policy.caps_for(0) == UserCaps(
        16 * GIB, slices=2, login_memory=Share(25), login_cores_percent=0, login_gpus=3
    )


@pytest.mark.parametrize(
    "line", ['login_memory = "much"', "login_cores = 101", "login_gpus = 0", "logins = 1"]
)
def test_a_mistake_in_a_groups_table_is_named(load, line):
    with pytest.raises(VgpuError, match=r"groups\.staff"):
        load(f"[groups.staff]\n{line}")


def test_the_file_of_vgpu_setup_sets_nothing_and_its_examples_are_valid(load):
    text = (CHECKOUT / "pyhooks/vgpu/setup/admin.toml").read_text()
    assert load(text) == Policy()
    assert load(re.sub(r"(?m)^#(?=\S)", "", text)).caps_by_group["staff"].login_memory == 8 * GIB
