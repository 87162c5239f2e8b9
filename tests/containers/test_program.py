"""Finding a container's first real program."""

import shutil

import pytest

from vgpu.preflight.command import UnenforceableError, check_program


@pytest.fixture
def check(tmp_path, toolchain):
    (tmp_path / "main.c").write_text("int main(void) { return 0; }\n")
    static = toolchain.build("static", tmp_path / "main.c", "-static")
    for name in ("bin", "app"):
        (tmp_path / name).mkdir()
    for source, name in (
        (static, "bin/tini"),
        (static, "app/job"),
        ("/bin/sh", "bin/job"),
        ("/bin/sh", "bin/env"),
    ):
        shutil.copy(source, tmp_path / name)
    (tmp_path / "bin/script").write_text("#!/bin/env job\n")
    (tmp_path / "bin/loop").write_text("#!/bin/loop\n")

    def open_file(path):
        file = tmp_path / path.lstrip("/")
        return file.open("rb") if file.is_file() else None

    return lambda line, path: check_program(line.split(), [f"PATH={path}"], "/app", open_file)


@pytest.mark.parametrize("line", ["job", "script", "tini -g job", "/run/podman-init -- env A=1 job"])
def test_the_verdict_is_on_the_program_that_does_the_work(check, line):
    check(line, "/bin:/app")
    for path in ("/app:/bin", ".:/bin"):
        with pytest.raises(UnenforceableError, match="job: it is statically linked"):
            check(line, path)


@pytest.mark.parametrize("line", ["", "absent", "loop"])
def test_what_cannot_start_is_left_to_the_engine(check, line):
    assert check(line, "/bin") is None
