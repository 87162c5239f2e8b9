"""build.sh says what is wrong before it builds anything."""

import os
import subprocess
import sys

import pytest

from support import CHECKOUT


def build(*arguments, **variables):
    environment = {**os.environ, **{name: str(value) for name, value in variables.items()}}
    command = [CHECKOUT / "build.sh", *arguments]
    return subprocess.run(command, env=environment, cwd="/", capture_output=True, text=True, timeout=60)


@pytest.mark.parametrize("arguments", [(), ("tset",)])
def test_missing_or_unknown_command_shows_the_usage(arguments):
    done = build(*arguments)
    assert (done.returncode, done.stdout) == (2, "")
    assert "usage: ./build.sh" in done.stderr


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
