"""Measure what vgpu costs. Each case alternates with its baseline, so that both meet the same noise."""

from __future__ import annotations

import argparse
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import agent_cost
import elastic_calls
import lending
import monitoring
import placing
import shim_calls
import start_up
import waiting
from comparison import OURS, Figure, Row
from stage import Options
from support.client import ClientError
from support.toolchain import Toolchain
from vgpu.errors import VgpuError
from vgpu.simulator.runtime import find_runtime

GROUPS: dict[str, Callable[[Options], Iterator[Row]]] = {
    "hip": shim_calls.hip_allocation,
    "driver": shim_calls.driver_allocation,
    "work": shim_calls.gpu_work,
    "start": start_up.plain_programs,
    "supervisor": start_up.supervisor,
    "placement": placing.crowded_machine,
    "booking": placing.crowded_registry,
    "waiting": waiting.crowd,
    "daemon": monitoring.daemon,
    "elastic-wake": lending.waking_owners,
    "elastic-sharing": lending.four_quarters,
    "elastic-memory": elastic_calls.allocations,
    "elastic-ticks": elastic_calls.idle_ticks,
    "elastic-agent": agent_cost.crowds,
}
# `--only elastic` runs all of these. Their baseline is fixed slices.
ELASTIC = [name for name in GROUPS if name.startswith("elastic-")]
_ELASTIC_HEADING = ("Elastic slices (model: by the simulator's clock)", "Fixed")


def _library(text: str) -> Path:
    path = Path(text).absolute()
    try:
        with path.open("rb") as file:
            is_elf = file.read(4) == b"\x7fELF"
    except OSError as error:
        raise argparse.ArgumentTypeError(f"cannot read {text!r}: {error.strerror}") from None
    if not is_elf:
        raise argparse.ArgumentTypeError(f"{text!r} is no shared library (name an LD_AUDIT library)")
    return path


def _cell(figure: Figure | None, unit: str) -> str:
    if figure is None:
        return ""
    digits = {"x": 2, "%": 2, "ms": 1, "MB": 1, "/s": 1}.get(unit, 0)
    spread = f" ({figure.low:.{digits}f}-{figure.high:.{digits}f})" if figure.low != figure.high else ""
    return f"{figure.median:.{digits}f} {unit}{spread}"


def _print_line(case: str, baseline: str, target: str, cells: Sequence[str]) -> None:
    print(f"{case:52}{baseline:10}{target:17}{''.join(f'{cell:26}' for cell in cells)}".rstrip(), flush=True)


def _target(row: Row) -> str:
    if row.target is None:
        return ""
    return f"{'>' * row.is_target_least}{row.target:g} {row.unit}{' MISSED' * row.is_missed}"


def main() -> int:
    parser = argparse.ArgumentParser("./build.sh bench", description=__doc__)
    parser.add_argument(
        "--against", type=_library, action="append", default=[], metavar="FILE", help="add a column"
    )
    parser.add_argument("--only", choices=[*GROUPS, "elastic"], action="append", help="run these cases alone")
    parser.add_argument("--rounds", type=int, default=25, help="how often to alternate (default: 25)")
    arguments = parser.parse_args()
    if arguments.rounds < 1:
        parser.error(f"--rounds {arguments.rounds} is too few (give 1 or more)")
    columns = list(dict.fromkeys([OURS, *(path.name for path in arguments.against)]))
    if len(columns) <= len(arguments.against):
        parser.error("two columns would have the same name (rename one --against file)")

    names = [name for word in arguments.only or GROUPS for name in (ELASTIC if word == "elastic" else [word])]
    missed_count, heading = 0, None
    try:
        runtime = find_runtime()
        print(f"ROCm {'.'.join(map(str, runtime.version))} on a simulated MI300X. Median, and quartiles.")
        with tempfile.TemporaryDirectory() as folder:
            options = Options(runtime, Toolchain(Path(folder)), arguments.rounds, arguments.against)
            for name in names:
                if heading != (wanted := _ELASTIC_HEADING if name in ELASTIC else ("", "No shim")):
                    _print_line(*(heading := wanted), "Target", columns)
                for row in GROUPS[name](options):
                    cells = [_cell(row.figures.get(column), row.unit) for column in columns]
                    _print_line(row.case, row.baseline, _target(row), cells)
                    missed_count += row.is_missed
    except (VgpuError, ClientError) as error:
        print(f"bench: {error}", file=sys.stderr)
        return 1
    print(f"Targets missed: {missed_count}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
