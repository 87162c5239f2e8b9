"""What is known about AMD's GPU models before one is seen. The live topology wins over it."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from functools import cache

from vgpu.errors import VgpuError
from vgpu_shim.tuples import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from typing import Any

_BRAND_WORDS = ("amd", "instinct", "radeon", "ai", "pro")
_FIRST_GFX_WITH_WGPS = 100000
# The hardware's compute queues less the kernel's own: 32 - 8; RDNA2 and RDNA3 16 - 8; RDNA4 8 - 4.
USUAL_QUEUE_SLOTS = 24
_FEWER_QUEUE_SLOTS = {range(100300, 120000): 8, range(120000, 120500): 4}


class UnknownModelError(VgpuError):
    """No model of the catalogue has that name."""


class Architecture(NamedTuple):
    series: str
    is_apu: bool


class Model(NamedTuple):
    """One product, unpartitioned, as one KFD node shows it (so half an MI250). None is unknown."""

    key: str
    name: str
    product: str
    aliases: tuple[str, ...]
    series: str
    gfx: str
    device_ids: tuple[int, ...]
    vf_device_ids: tuple[int, ...]
    id_is_shared: bool  # other products have the same chip ID
    revisions: tuple[int, ...]
    cus: int | None
    xcds: int
    shader_engines: int | None  # of all XCDs together
    arrays_per_engine: int
    memory_bytes: int | None  # nominal; for an APU, a usual share of system memory
    is_apu: bool
    has_xgmi: bool
    xcds_per_partition: Mapping[str, int]  # empty where the chip has no partition modes
    oldest_rocm: tuple[int, int]  # no earlier release runs it

    @property
    def gfx_target_version(self) -> int:
        digits = self.gfx.removeprefix("gfx")
        return int(digits[:-2]) * 10000 + int(digits[-2], 16) * 100 + int(digits[-1], 16)

    @property
    def cus_per_wgp(self) -> int:
        return cus_per_wgp(self.gfx_target_version)


def gfx_name(gfx_target_version: int) -> str:
    """Spell KFD's number as the compiler does: 90010 is gfx90a."""
    major, rest = divmod(gfx_target_version, 10000)
    return f"gfx{major}{rest // 100:x}{rest % 100:x}"


def cus_per_wgp(gfx_target_version: int) -> int:
    """How many CUs a mask must switch together."""
    return 2 if gfx_target_version >= _FIRST_GFX_WITH_WGPS else 1


def queue_slots(gfx_target_version: int) -> int:
    """KFD's `num_cp_queues` under the kernel's default settings."""
    fewer = (slots for versions, slots in _FEWER_QUEUE_SLOTS.items() if gfx_target_version in versions)
    return next(fewer, USUAL_QUEUE_SLOTS)


def find_architecture(gfx: str) -> Architecture | None:
    entry = _data()["architectures"].get(gfx.lower())
    return Architecture(entry["series"], entry.get("is_apu", False)) if entry else None


@cache
def models() -> tuple[Model, ...]:
    return tuple(_model(entry) for entry in _data()["models"])


def find_model(name: str) -> Model:
    """Look a model up, ignoring case, punctuation and brand: `mi300x` is `AMD Instinct MI300X`."""
    key = _key(name)
    for model in models():
        if key == model.key or key in model.aliases:
            return model
    known = ", ".join(model.key for model in models())
    raise UnknownModelError(f"unknown GPU model {name!r}", f"choose from {known}")


def identify(device_id: int, cus: int, revision: int | None) -> Model | None:
    """The model of a live chip, or None rather than a relative of it."""
    for model in models():
        if device_id not in model.device_ids and device_id not in model.vf_device_ids:
            continue
        revision_fits = revision is None or not model.revisions or revision in model.revisions
        if not model.id_is_shared or (cus == model.cus and revision_fits):
            return model
    return None


def _key(name: str) -> str:
    key = "".join(filter(str.isalnum, name.lower()))
    for word in _BRAND_WORDS:
        key = key.removeprefix(word)
    return key


@cache
def _data() -> Any:
    # Plain open(): importlib.resources would double the time that this module takes to load.
    with open(os.path.join(os.path.dirname(__file__), "catalogue.json"), "rb") as file:
        return json.load(file)


def _model(entry: dict[str, Any]) -> Model:
    def hexadecimals(field: str) -> tuple[int, ...]:
        return tuple(int(text, 16) for text in entry.get(field, ()))

    architecture = _data()["architectures"][entry["gfx"]]
    return Model(
        key=_key(entry["name"]),
        name=entry["name"],
        product=entry["product"],
        aliases=tuple(map(_key, entry.get("aliases", ()))),
        series=architecture["series"],
        gfx=entry["gfx"],
        device_ids=hexadecimals("device_ids"),
        vf_device_ids=hexadecimals("vf_device_ids"),
        id_is_shared=entry.get("id_is_shared", False),
        revisions=hexadecimals("revisions"),
        cus=entry["cus"],
        xcds=entry["xcds"],
        shader_engines=entry["shader_engines"],
        arrays_per_engine=entry["arrays_per_engine"],
        memory_bytes=entry["memory_gib"] and entry["memory_gib"] << 30,
        is_apu=entry.get("is_apu", architecture.get("is_apu", False)),
        has_xgmi=entry.get("has_xgmi", False),
        xcds_per_partition=entry.get("xcds_per_partition", {}),
        oldest_rocm=tuple(architecture["oldest_rocm"]),
    )
