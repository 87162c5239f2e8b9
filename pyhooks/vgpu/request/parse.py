"""What a user asked for, checked once at the edge. Whether it fits is placement's business."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

import vgpu_shim
from vgpu.base.options import option
from vgpu.base.units import GIB, WHOLE, Share, format_count, format_size, mask_of
from vgpu.request.resources import Sizing, read_resources, with_defaults
from vgpu.request.values import (
    RequestError,
    bad_value,
    parse_count,
    parse_memory,
    parse_nonzero_memory,
    parse_percent,
    parse_switch,
    show,
)
from vgpu_shim.tuples import NamedTuple

__all__ = ["ALIGNMENTS", "POLICIES", "Request", "RequestError", "parse_lend", "parse_memory", "parse_request"]

POLICIES = ("pack", "spread")
ALIGNMENTS = ("none", "stripe")
_LENDABLE = ("cores", "memory")
_BEST_EFFORT_BYTES = GIB


class Request(NamedTuple):
    """Amounts are for each GPU. At most one of `cores`, `cus` and `cu_masks` is set."""

    gpu_count: int = 1
    gpu_selectors: tuple[str, ...] = ()  # indices or ids, in the slice's order
    memory: int | Share | None = None  # bytes, or a share
    cores: Share | None = None
    cus: int | None = None
    cu_masks: tuple[int, ...] = ()  # one for each GPU
    spread: bool = False
    align_stripes: bool = False
    notes: tuple[str, ...] = ()  # what was accepted but has no effect, to tell the user
    asks_for_one_gpu: bool = False  # a `gpu_count` of 1 is otherwise only the default
    max_memory: int | Share | None = None
    max_cores: Share | None = None
    lend: frozenset[str] | None = None  # None leaves it to the admin file
    best_effort: bool = False
    drops_ceilings: bool = False  # in a resize, those that it does not name

    @property
    def names_cus(self) -> bool:
        return bool(self.cores or self.cus or self.cu_masks)

    @property
    def is_elastic(self) -> bool:
        return bool(self.max_memory or self.max_cores or self.lend or self.best_effort)

    @property
    def summary(self) -> str:
        """The guarantee that it asks for, for people to read."""
        amounts = []
        if self.memory is not None:
            memory = self.memory
            amounts.append(
                f"{memory.of(100)} % of the memory" if isinstance(memory, Share) else format_size(memory)
            )
        if self.cores:
            amounts.append(f"{self.cores.of(100)} % of the CUs")
        elif self.names_cus:
            amounts.append(format_count(self.cus or self.cu_masks[0].bit_count(), "CU"))
        where = (
            f"GPU {','.join(self.gpu_selectors)}"
            if self.gpu_selectors
            else format_count(self.gpu_count, "GPU")
        )
        return f"{' and '.join(amounts)} on {where}" if amounts else f"all of {where}"

    def as_best_effort(self) -> Request:
        """With no size, it books little memory and borrows the rest, as it does its CUs."""
        request = self._replace(best_effort=True, max_cores=self.max_cores or WHOLE)
        if self.memory is not None:
            return request
        note = f"with no {option('memory')}, a best-effort slice has 1 GiB of its own and borrows the rest"
        return request._replace(
            memory=_BEST_EFFORT_BYTES, max_memory=self.max_memory or WHOLE, notes=(*self.notes, note)
        )


def parse_request(
    *,
    gpus: int | str | None = None,
    gpu: int | str | Iterable[int | str] | None = None,
    memory: int | str | None = None,
    cores: int | str | None = None,
    cus: int | str | None = None,
    cu_mask: str | None = None,
    limits: Mapping[str, object] | Iterable[str] | None = None,
    policy: str | None = None,
    align: str | None = None,
    max_memory: int | str | None = None,
    max_cores: int | str | None = None,
    lend: str | Iterable[str] | None = None,
    best_effort: bool | None = None,
) -> Request:
    """Check a request. Each argument is the option of that name, as text or as a Python value."""
    _only_one({option("gpus"): gpus, option("gpu"): gpu})
    _only_one({option("cores"): cores, option("cus"): cus, option("cu_mask"): cu_mask})
    selectors = () if gpu is None else _parse_selectors(gpu)
    sizing = Sizing(
        gpu_count=None if gpus is None else _parse_gpu_count(gpus),
        memory=None if memory is None else parse_memory(memory),
        cores=None if cores is None else Share(parse_percent(cores, option("cores"))),
    )
    if resources := _parse_limits(limits or ()):
        sizing = _add_resources(sizing, resources, names_cus=cus is not None or cu_mask is not None)
    if selectors and sizing.gpu_count not in (None, len(selectors)):
        named = f"{option('gpu')} names {format_count(len(selectors), 'GPU')}"
        raise RequestError(f"{named} but {option('limits')} asks for {sizing.gpu_count}", "leave one out")
    gpu_count = len(selectors) or sizing.gpu_count
    cu_masks = () if cu_mask is None else parse_cu_masks(cu_mask, gpu_count)
    request = Request(
        gpu_count=gpu_count or len(cu_masks) or 1,
        gpu_selectors=selectors,
        memory=sizing.memory,
        cores=sizing.cores,
        cus=None if cus is None else parse_count(cus, option("cus"), 64),
        cu_masks=cu_masks,
        spread=_choice(policy, option("policy"), POLICIES) == "spread",
        align_stripes=_choice(align, option("align"), ALIGNMENTS) == "stripe",
        notes=sizing.notes,
        asks_for_one_gpu=not selectors and (gpu_count or len(cu_masks)) == 1,
        max_memory=None if max_memory is None else parse_nonzero_memory(max_memory, option("max_memory")),
        max_cores=None if max_cores is None else Share(parse_percent(max_cores, option("max_cores"))),
        lend=None if lend is None else parse_lend(lend, option("lend")),
    )
    if best_effort is None or not parse_switch(best_effort, option("best_effort")):
        return request
    if request.names_cus:
        raise RequestError(
            f"a slice with {option('best_effort')} has no CUs of its own",
            f"ask for none, and bound what it borrows with {option('max_cores')}",
        )
    return request.as_best_effort()


def parse_lend(value: object, name: str) -> frozenset[str]:
    """`cores`, `memory`, both, or `none`: in a list, or between commas."""
    items = list(value) if isinstance(value, Iterable) and not isinstance(value, (str, Mapping)) else [value]
    words = {word.lower() for item in items for word in str(item).replace(",", " ").split()}
    if words == {"none"} or not items or value is False:
        return frozenset()
    if not words or not words <= set(_LENDABLE):
        fix = "write cores, memory, cores,memory or none"
        raise bad_value(name, ",".join(map(str, items)), "that cannot be lent", fix)
    return frozenset(words)


def _only_one(options: Mapping[str, object]) -> None:
    given = [name for name, value in options.items() if value is not None]
    if len(given) > 1:
        raise RequestError(f"{' and '.join(given)} ask for the same thing", "leave one out")


def _choice(value: object, name: str, choices: tuple[str, ...]) -> str:
    choice = choices[0] if value is None else str(value).strip().lower()
    if choice not in choices:
        raise bad_value(name, value, "there is no such choice", f"write {' or '.join(choices)}")
    return choice


def _parse_gpu_count(value: int | str) -> int:
    """Docker's flag of this name also takes a list."""
    if isinstance(value, str) and ("," in value or value.startswith("device=")):
        raise bad_value(option("gpus"), value, "it is a count", f"choose GPUs like {option('gpu', '0,1')}")
    return parse_count(value, option("gpus"), 2)


def _parse_selectors(value: int | str | Iterable[int | str]) -> tuple[str, ...]:
    items = value.split(",") if isinstance(value, str) else value if isinstance(value, Iterable) else [value]
    selectors = tuple(str(item).strip() for item in items)
    if not selectors or not all(selectors):
        raise bad_value(
            option("gpu"),
            value,
            "a GPU is left blank",
            f"give indices or ids, such as {option('gpu', '0,1')}",
        )
    return selectors


def _parse_limits(limits: Mapping[str, object] | Iterable[str]) -> dict[str, object]:
    if isinstance(limits, Mapping):
        return {str(name): value for name, value in limits.items()}
    resources: dict[str, object] = {}
    for text in [limits] if isinstance(limits, str) else limits:
        # kubectl's own --limits takes a comma list, but "16,384" is one mistaken value.
        for pair in text.split(",") if text.count("=") > 1 else [text]:
            name, equals, value = (part.strip() for part in pair.partition("="))
            if not equals:
                raise bad_value(
                    option("limits"), text, "it must be RESOURCE=VALUE", "for example amd.com/gpumem=16384"
                )
            if resources.setdefault(name, value) != value:
                raise RequestError(f"{option('limits')} gives {show(name)} twice", "leave one out")
    return resources


def _add_resources(flags: Sizing, resources: Mapping[str, object], names_cus: bool) -> Sizing:
    stated = read_resources(resources)
    if stated.gpu_count == 0:
        raise RequestError(f"{option('limits')} asks for 0 GPUs", "ask for at least 1")
    _only_one({option("gpus"): flags.gpu_count, option("limits"): stated.gpu_count})
    _only_one({option("memory"): flags.memory, option("limits"): stated.memory})
    _only_one(
        {
            option("cores"): flags.cores,
            f"{option('cus')} or {option('cu_mask')}": names_cus or None,
            option("limits"): stated.cores,
        }
    )
    merged = Sizing(
        flags.gpu_count or stated.gpu_count,
        flags.memory or stated.memory,
        flags.cores or stated.cores,
        stated.notes,
    )
    sizing = with_defaults(merged, resources)
    return sizing._replace(cores=None) if names_cus else sizing


def parse_cu_masks(text: object, gpu_count: int | None) -> tuple[int, ...]:
    """One CU set for each GPU of the slice, from HSA_CU_MASK's syntax."""
    if not isinstance(text, str) or not text.strip():
        raise bad_value(option("cu_mask"), text, "it must be GPU:CUS", "write it like 0:0-75")
    try:
        sets = vgpu_shim.parse_cu_mask(text)
    except vgpu_shim.ParseError as error:
        raise RequestError(f"{option('cu_mask')} {error.problem}", error.hint) from error
    positions = range(gpu_count or len(sets))
    if set(sets) != set(positions):
        has = f"the slice has {format_count(len(positions), 'GPU')}, counted from 0"
        fix = f"give each a set, and choose the GPUs themselves with {option('gpu')}"
        raise bad_value(
            option("cu_mask"), text, f"it names GPU {vgpu_shim.format_cu_list(sets)}, but {has}", fix
        )
    return tuple(mask_of(sets[position]) for position in positions)
