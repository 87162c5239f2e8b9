"""Read the admin file. A mistake in it stops all booking, since guessing could lift a cap."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Mapping

from vgpu.base.text import did_you_mean
from vgpu.base.units import Share
from vgpu.errors import VgpuError
from vgpu.placement.policy import Policy, UserCaps
from vgpu.request.parse import parse_lend
from vgpu.request.values import (
    bad_value,
    parse_count,
    parse_nonzero_memory,
    parse_percent,
    parse_size,
    parse_switch,
    show,
)
from vgpu_shim import UNLIMITED
from vgpu_shim.tuples import TYPE_CHECKING

if TYPE_CHECKING:
    from typing import Any

ADMIN_FILE = "/etc/vgpu/admin.toml"

_LIMIT_BYTES = 1 << 20
_MOST_LIBRARY_NAME_BYTES = 1023  # the shim's room for them
_KEYS = (
    "held_back_memory",
    "shared_cores",
    "least_shared_cores",
    "excluded_gpus",
    "overtake_seconds",
    "card_cus_for",
    "each_user",
    "groups",
    "users",
)
_TIME_KEYS = ("time", "max_time", "idle_timeout", "max_idle_timeout")
_LOGIN_KEYS = ("login_memory", "login_cores", "login_gpus")
_CAP_KEYS = (
    "memory",
    "cores",
    "slices",
    "max_memory",
    "max_cores",
    "lend",
    "best_effort",
    *_TIME_KEYS,
    *_LOGIN_KEYS,
)
_QUOTE_THE_NAME = 'quote a name that has a dot, a space or an @, as in [users."jo.doe"]'
_MOST_PERCENT = 100_000
_PCI_ADDRESS = r"[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]"
_GPU_NAME = rf"0|[1-9][0-9]*|gpu-[0-9a-f]{{16}}(-\w+)*|pci-[0-9a-f.-]+(-\w+)*|[0-9a-f]{{4,8}}:{_PCI_ADDRESS}"


class AdminFileError(VgpuError):
    """The admin file cannot be used."""


def load_policy(environ: Mapping[str, str]) -> Policy:
    """Read $VGPU_ADMIN_FILE, which must exist, else the machine's admin file if there is one."""
    path = environ.get("VGPU_ADMIN_FILE")
    if not path:
        path = ADMIN_FILE
        try:
            os.lstat(path)
        except (FileNotFoundError, NotADirectoryError):
            return Policy()
        except OSError:
            pass  # a file that may be there but cannot be read is reported below
    return read_admin_file(path)


def read_admin_file(path: str) -> Policy:
    # Imported here because it is slow to import, and most machines have no admin file.
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib

    try:
        with open(path, "rb") as file:
            data = file.read(_LIMIT_BYTES + 1)
        if len(data) > _LIMIT_BYTES:
            raise VgpuError("it is larger than 1 MiB")
        return _parse(tomllib.loads(data.decode("utf-8-sig")))
    except OSError as error:
        raise AdminFileError(
            f"cannot read the admin file {path}: {error.strerror}", "make it a file that every user can read"
        ) from error
    except UnicodeDecodeError as error:
        raise AdminFileError(
            f"admin file {path} is not UTF-8", "save it as UTF-8, as TOML requires"
        ) from error
    except (ValueError, RecursionError) as error:
        fix = _QUOTE_THE_NAME if "table declaration" in str(error) else 'write lines like memory = "64G"'
        fix = "retype its no-break spaces" if "\xa0".encode() in data else fix
        raise AdminFileError(f"admin file {path} is not TOML: {error}", fix) from error
    except VgpuError as error:
        raise AdminFileError(f"admin file {path}: {error.problem}", error.hint) from error


def _parse(document: dict[str, Any]) -> Policy:
    _check_table(document, "the file", _KEYS)
    default_caps = UserCaps(**_parse_caps(document.get("each_user", {}), "each_user"))
    groups, users = (
        {
            name: _parse_caps(table, f"{kind}.{name}")
            for name, table in _check_table(document.get(kind, {}), kind).items()
        }
        for kind in ("groups", "users")
    )
    return Policy(
        held_back=_parse_held_back(document["held_back_memory"]) if "held_back_memory" in document else None,
        shared_cores_percent=parse_percent(document.get("shared_cores", 100), "shared_cores", least=0),
        least_shared_cores_percent=parse_percent(
            document.get("least_shared_cores", Policy().least_shared_cores_percent),
            "least_shared_cores",
            least=0,
        ),
        excluded_gpus=parse_gpu_names(document.get("excluded_gpus", []), "excluded_gpus"),
        default_caps=default_caps,
        caps_by_user={name: default_caps._replace(**fields) for name, fields in users.items()},
        caps_by_group={name: default_caps._replace(**fields) for name, fields in groups.items()},
        fields_by_user=users,
        overtake_seconds=parse_count(
            document.get("overtake_seconds", Policy().overtake_seconds), "overtake_seconds", 300, least=0
        ),
        card_cus_for=_parse_library_names(document.get("card_cus_for", [])),
    )


def _check_table(table: object, where: str, keys: tuple[str, ...] | None = None) -> dict[str, Any]:
    if not isinstance(table, dict):
        raise bad_value(where, table, "it must be a table", "put caps under [each_user] or [users.NAME]")
    for key in table:
        if keys is not None and key not in keys:
            fix = did_you_mean(key, keys) or f"choose from {', '.join(keys)}"
            if key in _KEYS:
                fix = "move it above the first [table]"
            elif key in _CAP_KEYS:
                fix = "move it under [each_user], [groups.NAME] or [users.NAME]"
            elif "." in where and isinstance(table[key], dict):
                fix = _QUOTE_THE_NAME
            raise VgpuError(f"unknown key {show(key)} in {where}", fix)
    return table


def _parse_held_back(value: object) -> int | Share:
    if isinstance(value, str) and value.strip().endswith("%"):
        return Share(parse_percent(value, "held_back_memory", least=0, most=99))
    return parse_size(value, "held_back_memory")


def _parse_library_names(value: object) -> tuple[str, ...]:
    names: list[Any] = value if isinstance(value, list) else [value]
    for name in names:
        if not isinstance(name, str) or not re.fullmatch(r"[\w.+-]+", name, re.ASCII):
            raise bad_value("card_cus_for", name, "it is no part of a file name", 'write ["libmylib"]')
    if len(",".join(names)) > _MOST_LIBRARY_NAME_BYTES:
        raise bad_value("card_cus_for", names, "it is too long", f"use {_MOST_LIBRARY_NAME_BYTES} characters")
    return tuple(names)


def parse_gpu_names(value: object, option: str) -> frozenset[str]:
    names = set()
    for item in value if isinstance(value, list) else [value]:
        name = str(item).strip().lower()
        name = f"0000:{name}" if re.fullmatch(_PCI_ADDRESS, name) else name  # as lspci prints it
        if not re.fullmatch(_GPU_NAME, name):
            raise bad_value(
                option, item, "it names no GPU", "list indices, ids or PCI addresses from vgpu devices"
            )
        names.add(name)
    return frozenset(names)


def _parse_caps(table: object, where: str) -> dict[str, Any]:
    """The fields of UserCaps that the table sets."""
    fields: dict[str, Any] = {}
    for key, value in _check_table(table, where, _CAP_KEYS).items():
        option = f"{where}.{key}"
        lifted = isinstance(value, str) and value.strip().lower() == "unlimited"
        if key == "memory":
            fields["memory_bytes"] = None if lifted else parse_size(value, option)
        elif key == "cores":
            fields["cores_percent"] = None if lifted else parse_percent(value, option, 0, _MOST_PERCENT)
        elif key == "max_memory":
            fields[key] = UNLIMITED if lifted else parse_nonzero_memory(value, option)
        elif key == "max_cores":
            percent = _MOST_PERCENT if lifted else parse_percent(value, option, 1, _MOST_PERCENT)
            fields["max_cores_percent"] = percent
        elif key == "lend":
            fields[key] = parse_lend(value, option)
        elif key == "best_effort":
            fields[key] = parse_switch(value, option)
        elif key == "login_memory":
            fields[key] = parse_nonzero_memory(value, option)
        elif key == "login_cores":
            fields["login_cores_percent"] = parse_percent(value, option, least=0)
        elif key == "login_gpus":
            fields[key] = parse_count(value, option, 2)
        elif key in _TIME_KEYS:
            from vgpu.request.durations import parse_duration

            fields[f"{key}_seconds"] = parse_duration(value, option, least_seconds=1)
        else:
            fields[key] = None if lifted else parse_count(value, option, 4, least=0)
    return fields
