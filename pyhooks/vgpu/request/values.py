"""Single values of a request, from the command line, a file or Python."""

from __future__ import annotations

import re

import vgpu_shim
from vgpu.base.options import option
from vgpu.base.units import WHOLE, Share
from vgpu.errors import VgpuError


class RequestError(VgpuError):
    """A request is wrong in itself, whatever the machine."""


def bad_value(name: str, value: object, why: str, fix: str) -> RequestError:
    return RequestError(f"bad {name} {show(value)}: {why}", fix)


def show(value: object) -> str:
    """A user's value, quoted and cut short."""
    if isinstance(value, (list, dict)):
        return "[...]" if isinstance(value, list) else "{...}"
    text = repr(value) if not isinstance(value, int) or value.bit_length() < 256 else "a huge number"
    return text if len(text) <= 60 else f"{text[:57]}..."


def whole_number(value: object) -> int | None:
    """The value of 25, 25.0 or " 025", else None."""
    if isinstance(value, float):
        return int(value) if value.is_integer() else None
    if isinstance(value, str):
        match = re.fullmatch(r"([+-]?[0-9]{1,18})(\.0*)?", value.strip())
        return int(match[1]) if match else None
    return value if isinstance(value, int) and not isinstance(value, bool) else None


def parse_count(value: object, name: str, example: int, least: int = 1) -> int:
    count = whole_number(value)
    if count is None or not least <= count < 1 << 31:
        raise bad_value(name, value, f"it must be a whole number, at least {least}", f"for example {example}")
    return count


def parse_switch(value: object, name: str) -> bool:
    try:
        return bool(vgpu_shim.parse_switch(str(value)))
    except vgpu_shim.ParseError as error:
        raise bad_value(name, value, "it is neither on nor off", "write true or false") from error


def parse_percent(value: object, name: str, least: int = 1, most: int = 100) -> int:
    """A whole percentage, with or without its sign."""
    number = value.strip().removesuffix("%") if isinstance(value, str) else value
    percent = whole_number(number)
    if percent is not None and least <= percent <= most:
        return percent
    fix = "25 is a quarter of a GPU"
    if isinstance(value, (str, float)) and (
        fraction := re.fullmatch(r"0?[.,]([0-9]{1,2})", str(value).strip())
    ):
        fix = f"for that fraction write {int(fraction[1].ljust(2, '0')) or 1}"
    elif percent is not None and percent > most and name == option("cores"):
        fix = f"for a count of CUs use {option('cus')} {show(percent)}"
    raise bad_value(name, value, f"it must be a whole percentage from {least} to {most}", fix)


def parse_size(value: object, name: str) -> int:
    """Bytes, from text such as `16G` or from an int. 0 stays 0."""
    if isinstance(value, str):
        text = value
    elif (number := whole_number(value)) is not None:
        text = show(number)
    else:
        raise bad_value(name, value, "it is not a size", "write it with a unit, such as 16G")
    try:
        size_bytes = vgpu_shim.parse_size(text)
    except vgpu_shim.ParseError as error:
        raise RequestError(f"{name} {error.problem}", error.hint) from error
    if size_bytes is None:
        raise bad_value(name, value, "it is empty", "write a size such as 16G")
    return 0 if size_bytes == vgpu_shim.UNLIMITED else size_bytes


def parse_memory(value: object, name: str | None = None) -> int | Share:
    """Bytes, or a share of the GPU: `16G`, `512 MiB`, `25%`, or an int of bytes. 0 is the whole GPU."""
    name = name or option("memory")
    if isinstance(value, str) and value.strip().endswith("%"):
        return Share(parse_percent(value, name))
    return parse_size(value, name) or WHOLE


def parse_nonzero_memory(value: object, name: str) -> int | Share:
    """For ceilings and the admin file, where someone who writes 0 means none, and not the whole GPU."""
    if isinstance(value, str) and value.strip().lower() == "unlimited":
        return WHOLE
    is_share = isinstance(value, str) and value.strip().endswith("%")
    if not is_share and parse_size(value, name) == 0:
        raise bad_value(name, value, "it must be more than 0", "write a size, or 100% for the whole GPU")
    return parse_memory(value, name)
