"""What may have gone wrong with a prepared machine since, for `vgpu doctor`."""

from __future__ import annotations

from collections.abc import Iterator

from vgpu.registry import agents, logins
from vgpu.registry.locations import ADMIN_REGISTRY
from vgpu.setup import entrances, layout

_ALL_USERS = "sudo vgpu setup --all-users"


def is_set_up() -> bool:
    return _should_limit_logins() or layout.CODE_CHECKSUM.exists()


def find_flaws() -> Iterator[tuple[str, str]]:
    """Each with its fix, the worst first."""
    if _should_limit_logins():
        for path in layout.LOGIN_PATHS:
            if not (logins.is_on() if path == logins.SWITCH else path.is_file()):
                yield f"logins are not limited: {path} is missing", _ALL_USERS
        for line in reversed(entrances.missing_lines()):
            yield f"some programs are not limited: {line.path} lacks vgpu's line", _ALL_USERS
        # The agent of an older installation makes no socket.
        if not (agents.has_agent(ADMIN_REGISTRY, 0) and logins.SOCKET.exists()):
            fix = "sudo systemctl restart vgpu-agent"
            yield "logins are refused the GPU: no agent of root's serves them", fix
        yield from entrances.open_entrances()
    if not layout.has_this_installation():
        yield "the machine was set up with another version of vgpu", "sudo vgpu setup, after each upgrade"


def _should_limit_logins() -> bool:
    return logins.is_on() or entrances.ENVIRONMENT.is_there()
