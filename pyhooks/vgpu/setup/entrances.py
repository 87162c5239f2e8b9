"""The ways into a machine, and the line of configuration that gives each of them the login's shim."""

from __future__ import annotations

import re
from collections.abc import Iterator
from pathlib import Path

from vgpu.registry.locations import ADMIN_REGISTRY, LOGIN_SHIM, SETUP_FOLDER
from vgpu.setup.items import File, Line, read_if_there

ENVIRONMENT = Line(Path("/etc/environment"), f"LD_AUDIT={LOGIN_SHIM}")
"""pam_env reads it for logins and cron, and systemd for a user's services."""
PAM_VARIABLES = File(SETUP_FOLDER / "pam_env.conf", f"LD_AUDIT DEFAULT={LOGIN_SHIM}\n".encode())
"""For services that do not read /etc/environment, and so must not get its other variables."""

# Whatever goes wrong with an optional module, the session opens.
_PAM_RULE = f"session optional pam_env.so conffile={PAM_VARIABLES.path} readenv=0 user_readenv=0"
_PAM_FOLDER, _VENDOR_PAM_FOLDER = Path("/etc/pam.d"), Path("/usr/lib/pam.d")
_PAM_SERVICES = ("sshd", "login", "su", "su-l", "cron", "crond", "sudo", "sudo-i", "runuser", "runuser-l")
_PAM_INCLUDE = re.compile(r"^\s*(?:@include|-?session\s+(?:include|substack))\s+(\S+)", re.MULTILINE)
_SSHD_CONFIG = Path("/etc/ssh/sshd_config")


def missing_lines() -> list[Line]:
    """Of the programs that this machine has."""
    pam = [_pam_line(name) for name in _PAM_SERVICES if not _sets_variable(name)]
    lines = [line for line in (*pam, *_container_lines()) if line.path.exists()]
    return [line for line in (*lines, ENVIRONMENT) if not line.is_there()]


def added_lines() -> list[Line]:
    lines = (ENVIRONMENT, *map(_pam_line, _PAM_SERVICES), *_container_lines())
    return [line for line in lines if line.is_there_in_any_form()]


def open_entrances() -> Iterator[tuple[str, str]]:
    """Those that setup cannot close, each with its fix."""
    for name in _PAM_SERVICES:
        if _pam_rules(name) and not (_PAM_FOLDER / name).exists() and not _sets_variable(name):
            fix = f"copy {_VENDOR_PAM_FOLDER / name} to {_PAM_FOLDER}, and run vgpu setup again"
            yield f"whoever comes in by {name} is not limited", fix
    paths = (*sorted(Path(f"{_SSHD_CONFIG}.d").glob("*.conf")), _SSHD_CONFIG)
    texts = [read_if_there(path) for path in paths]
    first_setting = re.search(rb"(?im)^\s*UsePAM[\s=]+(\w+)", b"\n".join(texts))
    # A user may be unable to read the file that has it.
    if all(texts) and not (first_setting and first_setting[1].lower() == b"yes"):
        yield "SSH logins are not limited, as sshd does not use PAM", f"set UsePAM yes in {_SSHD_CONFIG}"


def _pam_line(service: str) -> Line:
    return Line(_PAM_FOLDER / service, _PAM_RULE)


def _container_lines() -> Iterator[Line]:
    """These pass LD_AUDIT on to their containers, which then need the shim and the agent's socket."""
    for folder in ("/etc", "/usr/local/etc"):
        for name in ("apptainer", "singularity"):
            for bound in (SETUP_FOLDER, ADMIN_REGISTRY):
                yield Line(Path(folder, name, f"{name}.conf"), f"bind path = {bound}")


def _pam_rules(service: str) -> str:
    texts = (read_if_there(folder / service) for folder in (_PAM_FOLDER, _VENDOR_PAM_FOLDER))
    return re.sub(r"#.*", "", next(filter(None, texts), b"").decode(errors="replace"))


def _sets_variable(service: str, depth: int = 8) -> bool:
    """An `auth` rule does not count: pam_rootok, for one, ends that list before it."""
    rules = _pam_rules(service)
    for options in re.findall(r"(?m)^\s*-?session\s.*pam_env\.so(.*)", rules):
        reads_other = re.search(rf"\sreadenv=0|\senvfile=(?!{ENVIRONMENT.path}(\s|$))", options)
        if not reads_other or str(PAM_VARIABLES.path) in options:
            return True
    return depth > 0 and any(_sets_variable(name, depth - 1) for name in _PAM_INCLUDE.findall(rules))
