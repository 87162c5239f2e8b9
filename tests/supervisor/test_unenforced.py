"""What the shim cannot limit is refused, with the cause, before it starts."""

import contextlib
import os
import shlex
import shutil
from pathlib import Path

import pytest

import vgpu_shim
from cli.commands import VGPU_RUN, assert_refused
from support import need_program, need_root, unshare
from support.bench import Launcher
from vgpu.preflight.command import UnenforceableError, check_command

HELLO = '#include <stdio.h>\nint main(void) { return puts("ran") < 0; }\n'


def executable(path, content, mode=0o755):
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    path.chmod(mode)
    return path


def make_program(kind, bench, toolchain):
    source = toolchain.folder / "hello.c"
    source.parent.mkdir(exist_ok=True)
    if not source.exists():
        executable(source.with_suffix(f".{os.getpid()}"), HELLO).rename(source)
    flags = {"statically": ["-static"], "static-pie": ["-static-pie"]}.get(kind, [])
    compiler = need_program("musl-gcc") if kind == "musl" else None
    content = toolchain.build("hello", source, *flags, compiler=compiler).read_bytes()
    if kind == "x86-64":
        content = content[:18] + (183).to_bytes(2, "little") + content[20:]
    path = executable(
        bench.folder / "program", content, {"setuid": 0o4755, "setgid": 0o2755}.get(kind, 0o755)
    )
    if kind == "capabilities":
        need_root()
        os.setxattr(path, "security.capability", bytes.fromhex("01000002 00200000") + bytes(12))
    return path


@pytest.mark.parametrize(
    "kind", ["statically", "static-pie", "musl", "setuid", "setgid", "capabilities", "x86-64"]
)
def test_a_command_that_cannot_load_the_shim_is_refused(bench, toolchain, kind):
    program, cause = make_program(kind, bench, toolchain), kind.removesuffix("-pie")
    assert_refused(bench.vgpu_run(program), str(program), cause, "--allow-unenforced")

    script = executable(bench.folder / "script", f"#! {program} -x\n")
    nested = executable(bench.folder / "nested", f"#!{script}\n")
    by_env = executable(bench.folder / "by-env", "#!/usr/bin/env -S program -x\n")
    env = shutil.which("env")
    pinned = [shutil.which("taskset"), "-c", "0", shutil.which("timeout"), "-k", "1", "5", "program"]
    behind_env = ([env, "-u", "A", "B=1", "program"], [env, "-S", "B=1 program -x"])
    for argv in ([script], [nested], [by_env], *behind_env, pinned):
        with pytest.raises(UnenforceableError, match=cause):
            check_command(str(argv[0]), list(map(str, argv)), {"PATH": str(bench.folder)})


def test_allow_unenforced_runs_it_with_a_warning(bench, toolchain):
    done = bench.vgpu_run("--allow-unenforced", make_program("statically", bench, toolchain))
    assert (done.returncode, done.stdout) == (0, "ran\n")
    assert "unenforced" in done.stderr


def test_ordinary_commands_pass(bench, toolchain):
    program = make_program("dynamic", bench, toolchain)
    assert bench.vgpu_run("/lib64/ld-linux-x86-64.so.2", program).stdout == "ran\n"
    # The kernel ignores a script's setuid bit.
    assert (
        bench.vgpu_run(executable(bench.folder / "script", "#!/bin/sh\necho ran\n", 0o4755)).stdout == "ran\n"
    )
    loop = executable(bench.folder / "loop", f"#!{bench.folder}/loop\n")
    assert_refused(bench.vgpu_run(loop), "levels", status=126)


def test_container_clients_are_refused(bench):
    for name in ("docker", "podman"):
        executable(bench.folder / name, "#!/bin/sh\necho ran\n")
    assert_refused(bench.vgpu_run("./docker", "compose", "up"), "container")
    assert_refused(
        bench.vgpu_run("env", "A=1", "./podman", "--remote", "container", "exec", "x"), "container"
    )
    assert bench.vgpu_run("./docker", "ps").stdout == "ran\n"


@pytest.mark.parametrize(
    ("line", "starts_one"),
    [
        ("timeout 60 docker run -d image", True),
        ("nohup nice -n 5 podman run image", True),
        ("sh -c 'docker run -d image'", True),
        ("bash -eo pipefail -lc 'cd /tmp&&if true; then A=1 exec nice podman run image; fi'", True),
        ("sh -c 'echo one\ndocker \\\n  compose up'", True),
        ("sh -c 'docker ps; make run'", False),
        ("sh -c 'echo \"then; docker run\" docker run'", False),
        ("sh -c 'docker run \"'", False),
        ("sh script -c 'docker run image'", False),
        ("timeout 60", False),
    ],
)
def test_a_container_client_is_found_behind_launchers_and_shells(tmp_path, line, starts_one):
    for name in ("docker", "podman"):
        executable(tmp_path / name, "#!/bin/sh\n")
    argv, environment = shlex.split(line), {"PATH": f"{tmp_path}:{os.defpath}"}
    with pytest.raises(UnenforceableError, match="container") if starts_one else contextlib.nullcontext():
        check_command(shutil.which(argv[0]), argv, environment)


@pytest.mark.parametrize(("word", "fix"), [("A=1", "env"), ("python train.py", "sh -c")])
def test_shell_syntax_in_place_of_a_command_is_explained(bench, word, fix):
    assert_refused(bench.vgpu_run("--", word), word, fix, status=127)


@pytest.mark.parametrize("damage", ["missing", "folder", "empty", "truncated", "zeroed"])
def test_a_missing_or_damaged_shim_is_refused(bench, damage):
    package = bench.folder / "packages" / "vgpu_shim"
    shutil.copytree(Path(vgpu_shim.__file__).parent, package)
    shim = package / vgpu_shim.shim_path().name
    content = shim.read_bytes()
    shim.unlink()
    if damage == "folder":
        shim.mkdir()
    elif damage != "missing":
        kept = b"" if damage == "empty" else content[:5000]
        shim.write_bytes(kept.ljust(len(content), b"\0") if damage == "zeroed" else kept)
    assert_refused(bench.vgpu_run("echo", "ran", PYTHONPATH=package.parent), str(shim), "reinstall")
    if damage == "truncated":
        done = bench.vgpu_run("--allow-unenforced", "echo", "ran", PYTHONPATH=package.parent)
        assert (done.returncode, done.stdout) == (0, "ran\n")


@pytest.mark.parametrize(
    ("name", "cause"), [("file/state", "directory"), ("a:b", "':'"), ("x" * 220, "too long")]
)
def test_an_unusable_state_folder_is_named(bench, name, cause):
    (bench.folder / "file").touch()
    real = {"VGPU_SIMULATE": None, "VGPU_SYSROOT": bench.sysroot, "VGPU_STATE_DIR": bench.folder / name}
    assert_refused(bench.vgpu_run("echo", "ran", **real), str(bench.folder / name), cause, "VGPU_STATE_DIR")
    assert not list(bench.folder.glob("*/echo-*"))


@pytest.mark.parametrize(("option", "works"), [("ro", False), ("size=4k", False), ("noexec", True)])
def test_the_state_folder_s_mount(bench, option, works):
    state = bench.folder / "mounted"
    state.mkdir()
    script = f'mount -t tmpfs -o {option} none "$VGPU_STATE_DIR" && exec "$0" grep -c /grant /proc/self/maps'
    real = {"VGPU_SIMULATE": None, "VGPU_SYSROOT": bench.sysroot, "VGPU_STATE_DIR": state}
    done = Launcher(bench, bench.command_environment).run(
        *unshare("--mount"), "sh", "-c", script, VGPU_RUN, **real
    )
    if works:
        assert (done.returncode, done.stderr) == (0, "")
    else:
        assert_refused(done, str(state))
