"""build.sh says what is wrong before it builds anything."""

import os
import shutil
import subprocess
import sys

import pytest

from support import CHECKOUT

REFUSING_APT = """#!/bin/sh
[ "$1" = indextargets ] && exec echo file:/no-archive/
printf 'W: a warning\\nE: Release file is expired\\nE: another error\\n' >&2
exit 100
"""


def build(*arguments, **variables):
    environment = {**os.environ, **{name: str(value) for name, value in variables.items()}}
    command = [CHECKOUT / "build.sh", *arguments]
    return subprocess.run(command, env=environment, cwd="/", capture_output=True, text=True, timeout=60)


@pytest.mark.parametrize("arguments", [(), ("tset",)])
def test_missing_or_unknown_command_shows_the_usage(arguments):
    done = build(*arguments)
    assert (done.returncode, done.stdout) == (2, "")
    assert "usage: ./build.sh" in done.stderr


@pytest.mark.parametrize(
    ("arguments", "message"), [((), "--tree needs a name"), (("rocm8",), "there is no tree 'rocm8'")]
)
def test_a_wrong_tree_is_named(arguments, message):
    done = build("bench", "--tree", *arguments)
    assert done.returncode != 0
    assert message in done.stderr


def test_a_tree_that_apt_refuses_costs_one_line_and_leaves_nothing(tmp_path):
    shutil.copytree(CHECKOUT / ".ci", tmp_path / ".ci")
    apt = tmp_path / "apt-get"
    apt.write_text(REFUSING_APT)
    apt.chmod(0o755)
    environment = {**os.environ, "PATH": f"{tmp_path}:{os.environ['PATH']}"}
    command = [tmp_path / ".ci/tree", "install", "rocm7"]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stdout) == (3, "")
    assert done.stderr == "tree: going without rocm7, which apt cannot supply: E: Release file is expired\n"
    assert list((tmp_path / ".tools/trees").iterdir()) == []


def test_missing_python_is_named(tmp_path):
    done = build("demo", VGPU_VENV=tmp_path / "venv", PYTHON="no-such-python")
    assert done.returncode == 1
    assert "Python 3.10 or later at no-such-python" in done.stderr


def test_missing_compiler_is_named(tmp_path):
    (tmp_path / "bin").mkdir()
    python = tmp_path / "bin" / "python"
    python.write_text(f'#!/bin/sh\nexec "{sys.executable}" "$@"\n')
    python.chmod(0o755)
    done = build("demo", VGPU_VENV=tmp_path, CC="no-such-cc")
    assert done.returncode == 1
    assert "C compiler as 'no-such-cc'" in done.stderr
