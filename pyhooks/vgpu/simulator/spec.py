"""What `--simulate` names: cards from the catalogue, or a recorded machine, and whether it has a clock."""

from __future__ import annotations

import os
import re
import zlib
from typing import NamedTuple

import vgpu_shim
from vgpu.base.units import GIB, MIB
from vgpu.hardware import catalogue
from vgpu.simulator.errors import SimulatorError

MAX_GPUS = 128  # there are no more render nodes

_EXAMPLE = "write MODEL[-MODE][@SIZE][:COUNT], such as mi300x:2; vgpu sim models lists the models"
_SMALLEST_GPU_BYTES = 64 * MIB
_LARGEST_CARD_BYTES = 1023 * GIB  # the driver maps no larger buffer
_LONGEST_SPEC = 4096
_LONGEST_NAME = 64
_RECORDING_BYTES_COMPARED = 32 * MIB
_USUAL_STALL_US, _LONGEST_STALL_US = 100, 1_000_000


class Cards(NamedTuple):
    """Some identical cards."""

    model: catalogue.Model
    mode: str | None  # the compute partition mode, where the chip has any
    memory_bytes: int  # of each card
    number: int

    @property
    def partitions(self) -> int:
        return self.model.xcds // self.model.xcds_per_partition[self.mode] if self.mode else 1

    def __str__(self) -> str:
        mode = f"-{self.mode.lower()}" if self.mode and self.partitions > 1 else ""
        size = "" if self.memory_bytes == self.model.memory_bytes else f"@{self.memory_bytes // MIB}m"
        return f"{self.model.key}{mode}{size}" + (f":{self.number}" if self.number > 1 else "")


class Spec(NamedTuple):
    text: str  # one spelling for each machine, valid from any folder
    name: str  # fit for a file name inside LD_AUDIT
    cards: tuple[Cards, ...]  # empty for a recording, whose path is `recording`
    recording: str = ""
    stall_us: int | None = None  # of each change of a queue; None on a machine with no clock


def presets() -> list[catalogue.Model]:
    """The models of which the catalogue knows enough."""
    return [
        model for model in catalogue.models() if model.cus and model.shader_engines and model.memory_bytes
    ]


def parse_spec(text: str) -> Spec:
    if not text.strip() or len(text) > _LONGEST_SPEC or "\0" in text:
        raise SimulatorError(f"cannot simulate {text!r:.60}", _EXAMPLE)
    hardware, _, last = text.rpartition("+")
    word, has_stall, stall = last.strip().lower().partition("@")
    if word != "clock" or not hardware.strip():
        return _parse_hardware(text)
    spec, stall_us = _parse_hardware(hardware), _parse_stall(stall) if has_stall else _USUAL_STALL_US
    suffix = "+clock" if stall_us == _USUAL_STALL_US else f"+clock@{stall_us}us"
    return spec._replace(
        text=spec.text + suffix, name=spec.name + suffix.replace("@", "-"), stall_us=stall_us
    )


def _parse_stall(text: str) -> int:
    match = re.fullmatch(r"([0-9]{1,9})(us|ms)", text)
    stall_us = int(match[1]) * (1000 if match[2] == "ms" else 1) if match else None
    if stall_us is None or stall_us > _LONGEST_STALL_US:
        raise SimulatorError(
            f"a clock cannot have the stall {text!r:.40}", "choose from 0us to 1000ms, as in mi300x+clock@2ms"
        )
    return stall_us


def _parse_hardware(text: str) -> Spec:
    if "/" in text or text.lower().endswith(".json"):
        return _recording(text)
    try:
        cards = _merged([_parse_cards(part) for part in re.split("[+,]", text)])
    except catalogue.UnknownModelError:
        if os.path.isfile(text):
            return _recording(text)
        raise
    count = sum(group.number * group.partitions for group in cards)
    if count > MAX_GPUS:
        raise SimulatorError(f"{text!r:.60} has {count} GPUs", f"a machine holds {MAX_GPUS} at most")
    canonical = "+".join(map(str, cards))
    name = re.sub("[:@]", "-", canonical)
    if len(name) > _LONGEST_NAME:
        name = f"{name[:_LONGEST_NAME]}-{zlib.crc32(name.encode()):08x}"
    return Spec(canonical, name, cards)


def _recording(text: str) -> Spec:
    path = os.path.realpath(os.path.expanduser(text))
    if not os.path.isfile(path):
        raise SimulatorError(
            f"cannot simulate {text}: there is no such file", "vgpu devices --record FILE makes one"
        )
    try:
        with open(path, "rb") as file:
            checksum = zlib.crc32(file.read(_RECORDING_BYTES_COMPARED))
    except OSError as error:
        raise SimulatorError(f"cannot read {text}: {error.strerror}") from error
    return Spec(path, f"recorded-{checksum:08x}", (), path)


def _merged(groups: list[Cards]) -> tuple[Cards, ...]:
    merged: list[Cards] = []
    for group in groups:
        if merged and merged[-1]._replace(number=group.number) == group:
            group = group._replace(number=group.number + merged.pop().number)
        merged.append(group)
    return tuple(merged)


def _parse_cards(text: str) -> Cards:
    rest, has_count, count = text.partition(":")
    rest, has_size, size = rest.partition("@")
    if rest.strip().lower() == "clock":
        raise SimulatorError("a clock comes once, after the cards and a plus sign", "write mi300x+clock")
    if has_count and not re.fullmatch(r"\s*0*[1-9][0-9]{0,8}\s*", count):
        raise SimulatorError(f"the count {count!r:.40} in {text!r:.60} is not a number from 1 up", _EXAMPLE)
    model, mode = _parse_model(rest.strip())
    if model not in presets():
        raise SimulatorError(
            f"the catalogue knows too little of the {model.name} to simulate it",
            "vgpu devices --record FILE saves a real one for --simulate FILE",
        )
    cards = Cards(model, mode, model.memory_bytes or 0, int(count) if has_count else 1)
    return cards._replace(memory_bytes=_parse_memory(size, cards)) if has_size else cards


def _parse_model(text: str) -> tuple[catalogue.Model, str | None]:
    match = re.fullmatch(r"(.*?)[-_ ]?([sdtqc]px)", text, re.IGNORECASE)
    model = catalogue.find_model(match[1] if match else text)
    modes = model.xcds_per_partition
    mode = match[2].upper() if match else "SPX"
    if mode not in modes and mode != "SPX":
        hint = f"it has {', '.join(modes)}" if modes else "it cannot be partitioned"
        raise SimulatorError(f"the {model.name} has no {mode} mode", hint)
    return model, mode if modes else None


def _parse_memory(text: str, cards: Cards) -> int:
    try:
        size_bytes = vgpu_shim.parse_size(text)
    except vgpu_shim.ParseError as error:
        raise SimulatorError(f"the card's size {error.problem}", error.hint) from None
    smallest = _SMALLEST_GPU_BYTES * cards.partitions
    if size_bytes is None or not smallest <= size_bytes <= _LARGEST_CARD_BYTES:
        raise SimulatorError(
            f"a card cannot have the size {text!r:.40}",
            f"choose from {smallest // MIB}M to {_LARGEST_CARD_BYTES // GIB}G",
        )
    return size_bytes // MIB * MIB
