"""`vgpu setup` and its undoing. Each test leaves the machine as it found it."""

import os
import re
import stat

import pytest

from support import need_program
from support.bench import SCRIPTS
from vgpu.registry import logins
from vgpu.setup import layout
from vgpu_shim import shim_path

pytestmark = [pytest.mark.slow, pytest.mark.driver_only, pytest.mark.xdist_group("setup")]

_WATCHED = (
    *(
        "/run",
        "/var",
        "/etc/environment",
        "/etc/pam.d",
        "/etc/systemd/system",
        "/etc/tmpfiles.d",
        "/etc/vgpu",
    ),
    *("/usr/local/bin/vgpu", "/usr/local/bin/vgpu-run", "/usr/local/lib/vgpu"),
)


def files_of(machine):
    root = machine.path("/")
    tops = [root / top[1:] for top in _WATCHED]
    return {
        f"/{path.relative_to(root)}": (
            path.lstat().st_mode,
            not path.is_symlink() and path.is_file() and path.read_bytes(),
        )
        for top in tops
        for path in (top, *top.rglob("*"))
        if os.path.lexists(path)
    }


def test_a_dry_run_tells_what_setup_does_and_undo_takes_it_all_back(machine):
    machine.path("/etc/environment").write_text("LANG=C")
    before = files_of(machine)
    planned = machine.vgpu("setup", "--all-users", "--dry-run").stdout
    assert files_of(machine) == before
    done = machine.run("sh", "-c", "umask 077; vgpu setup --all-users").stdout
    assert done.startswith(planned.replace("would ", ""))
    after = files_of(machine)
    changed = {path for path in after if after[path] != before.get(path)} - {"/var/lib/vgpu-setup.json"}
    assert changed <= set(re.findall(r"/[\w./-]+", planned))
    assert {stat.S_IMODE(after[path][0]) for path in ("/run/vgpu", "/var/lib/vgpu")} == {0o1777}
    assert after["/usr/local/lib/vgpu/libvgpu.so"] == (stat.S_IFREG | 0o644, shim_path().read_bytes())
    for unit in layout.UNITS:
        assert f"ExecStart={SCRIPTS}/vgpu".encode() in after[f"/etc/systemd/system/{unit}"][1]
    assert (
        machine.run(need_program("systemctl"), "--root=/", "is-enabled", *layout.UNITS).stdout.split()
        == ["enabled"] * 2
    )

    machine.run("runuser", "-u", "alice", "--", "/usr/local/bin/vgpu-run", "--version")

    assert "nothing to change" in machine.vgpu("setup").stdout
    planned = machine.vgpu("setup", "--undo", "--dry-run").stdout
    assert files_of(machine) == after
    assert machine.run("sudo", "vgpu", "setup", "--undo").stdout == planned.replace("would ", "")
    assert files_of(machine) == before


def test_the_admins_edits_and_the_history_are_kept(machine):
    machine.path("/var/lib/vgpu").mkdir(0o750)
    machine.vgpu("setup", "--all-users")
    admin, shim = machine.path("/etc/vgpu/admin.toml"), machine.path("/usr/local/lib/vgpu/libvgpu.so")
    admin.write_text("shared_cores = 50\n")
    with machine.path("/etc/environment").open("a") as file:
        file.write("\nEDITOR=ed\n")
    machine.run(*machine.on_gpu("vgpu-run", "--memory", "1G", "true"))
    shim.write_bytes(shim.read_bytes() + b"of an older release")
    assert "keep /etc/vgpu/admin.toml" in machine.vgpu("setup").stdout
    assert shim.read_bytes() == shim_path().read_bytes()

    assert "keep /etc/vgpu/admin.toml" in machine.vgpu("setup", "--undo").stdout
    assert admin.read_text() == "shared_cores = 50\n"
    environment = machine.path("/etc/environment").read_text()
    assert ("vgpu" in environment, "EDITOR=ed" in environment) == (False, True)
    assert list(machine.path("/var/lib/vgpu").glob("history-*"))
    assert stat.S_IMODE(machine.path("/var/lib/vgpu").stat().st_mode) == 0o750
    machine.run("rm", "-r", "/etc/vgpu", "/var/lib/vgpu", "/var/lib/vgpu-setup.json")


def test_undo_never_leaves_logins_with_a_line_that_names_a_missing_shim(machine):
    environment, sudo = machine.path("/etc/environment"), machine.path("/etc/pam.d/sudo")
    environment.write_text("")
    before = files_of(machine)
    machine.vgpu("setup", "--all-users")
    shim = "/usr/local/lib/vgpu/vgpu-login.so"
    environment.write_text(f'export LD_AUDIT="{shim}"\nLD_AUDIT={shim}:other.so\n')
    sudo.write_text(sudo.read_text().replace(" ", "\t", 2).replace("\n", "  # for vgpu\n", 1))
    assert "/etc/environment still names it" in machine.vgpu("setup", "--undo").stdout
    assert environment.read_text() == f"LD_AUDIT={shim}:other.so\n"
    assert machine.path(shim).is_file()
    environment.write_text("")
    machine.vgpu("setup", "--undo")
    assert files_of(machine) == before


def test_where_systemd_runs_the_services_are_started_and_stopped(machine):
    """systemctl is a stand-in that notes its arguments."""
    machine.path("/run/systemd/system").mkdir(parents=True)
    machine.path("/run/systemctl").write_text('#!/bin/sh\necho "$*" >>/run/systemd/calls\n')
    machine.path("/run/systemctl").chmod(0o755)
    setup = ("env", "PATH=/run", SCRIPTS / "vgpu", "setup")
    machine.run(*setup)
    machine.path(layout.CODE_CHECKSUM).write_text("of an older release")
    machine.run(*setup)
    machine.run(*setup, "--undo")
    units = " ".join(layout.UNITS)
    calls = machine.path("/run/systemd/calls").read_text().splitlines()
    assert calls == [*["daemon-reload", f"restart {units}"] * 2, f"stop {units}", "daemon-reload"]
    machine.run("rm", "-r", "/run/systemd", "/run/systemctl")


def test_on_a_full_disk_setup_stops_whole_and_undo_still_lifts_the_limits(machine):
    def on_a_full_disk(*options):
        done = machine.run("prlimit", "--fsize=0", "vgpu", "setup", *options, check=False)
        assert (done.returncode, len(done.stderr.splitlines())) == (1, 1)

    before = files_of(machine)
    on_a_full_disk("--all-users")
    assert files_of(machine) == before
    machine.vgpu("setup", "--all-users")
    on_a_full_disk("--undo")
    assert not machine.path(logins.SWITCH).is_symlink()
    machine.vgpu("setup", "--undo")
    assert files_of(machine) == before


def test_what_setup_refuses_changes_nothing(machine):
    def assert_refused(words, *command):
        before = files_of(machine)
        done = machine.run(*command, check=False)
        assert (done.returncode, len(done.stderr.splitlines()), files_of(machine)) == (1, 1, before)
        assert words in done.stderr

    assert_refused("use sudo", "runuser", "-u", "alice", SCRIPTS / "vgpu", "setup")
    machine.client(lambda line: ["sh", "-c", line], ["vgpu-run", "--memory", "1G", "--"])
    assert_refused("would be lost", "vgpu", "setup")
    machine.end_clients()
    machine.path("/etc/environment").write_text("LD_AUDIT=/opt/other.so\n")
    assert_refused("sets LD_AUDIT already", "vgpu", "setup", "--all-users")
    machine.path("/etc/environment").write_text("")


def test_one_file_that_others_can_change_spoils_an_installation(machine):
    for flaw, words in (
        ("chown alice module.py", "module.py belongs to alice"),
        ("chgrp alice module.py; chmod g+w module.py", "module.py can be written by its group"),
        ("ln -sf /home/bob/module.py .", "/home/bob belongs to bob"),
    ):
        machine.run("sh", "-c", f"mkdir -p /run/site/package; cd /run/site/package; touch module.py; {flaw}")
        done = machine.run("env", "PYTHONPATH=/run/site", "vgpu", "setup", "--dry-run", check=False)
        machine.run("rm", "-r", "/run/site")
        assert (done.returncode, words in done.stderr) == (1, True)
