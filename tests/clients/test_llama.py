"""Debian's HIP build of llama.cpp in a slice. No GPU code runs, so the text it writes is not judged."""

import re

import pytest

from clients.llama_model import LAYERS, write_model
from support import need_module, unshare
from support.client import GIB, MIB

pytestmark = [pytest.mark.slow, pytest.mark.tree("llama")]

# Long enough that llama.cpp multiplies with rocBLAS, which loads code and takes a workspace of its own.
PROMPT = "a" * 64


@pytest.fixture
def bench(make_bench):
    """Debian's build has no code for the MI300X."""
    return make_bench("mi210")


@pytest.fixture
def complete(bench):
    need_module("gguf")
    write_model(bench.folder / "model.gguf")

    def run(limit_bytes, *options):
        return bench.vgpu_run(
            *("--memory", str(limit_bytes), "--cores", "25", "--", *unshare("--net")),
            *("llama-completion", "--offline", "--verbose", "--threads", "1", "--no-warmup", "-no-cnv"),
            *("--model", "model.gguf", "--prompt", PROMPT, "--predict", "2", *options),
            HOME=bench.folder,
        )

    return run


def last_figure(pattern, log):
    """llama.cpp logs the trials of its fitting first, and what it did last."""
    return float(re.findall(pattern, log)[-1])


@pytest.mark.parametrize(
    ("limit_bytes", "options", "margin_bytes"),
    [(2 * GIB, (), GIB), (GIB, ("--fit-target", "192"), 192 * MIB)],
    ids=["default-margin", "small-margin"],
)
def test_puts_as_many_layers_on_the_gpu_as_fit_the_slice(bench, complete, limit_bytes, options, margin_bytes):
    done = complete(limit_bytes, *options)
    assert done.returncode == 0, done.stderr
    assert f"Total VRAM: {limit_bytes // MIB} MiB" in done.stderr
    assert "vgpu: out of memory" not in done.stderr

    assert 0 < last_figure(r"offloaded (\d+)/", done.stderr) < LAYERS
    buffers = (rf"ROCm0 {kind} buffer size = +([\d.]+) MiB" for kind in ("model", "KV", "compute"))
    planned_bytes = sum(last_figure(pattern, done.stderr) for pattern in buffers) * MIB
    free_bytes = last_figure(r"- (\d+) MiB free", done.stderr) * MIB
    assert 0 <= free_bytes - margin_bytes - planned_bytes < 100 * MIB, "one more layer takes 94 MiB"
    assert planned_bytes <= bench.peak_bytes() <= limit_bytes

    books = bench.machine.books()
    assert books.gpus[0].launches > 0
    assert frozenset().union(*(queue.cus_reached for queue in books.compute_queues)) == set(range(26))
    assert bench.used_bytes() == 0


def test_puts_the_whole_model_into_a_slice_with_room(bench, complete):
    done = complete(3 * GIB)
    assert done.returncode == 0, done.stderr
    assert last_figure(r"offloaded (\d+)/", done.stderr) == LAYERS + 1
    assert (bench.folder / "model.gguf").stat().st_size < bench.peak_bytes() <= 3 * GIB


@pytest.mark.parametrize(
    ("limit_bytes", "options", "message"),
    [
        (GIB, (), "failed to load model"),
        (2 * GIB, ("--ctx-size", "65536"), "failed to allocate buffer for kv cache"),
    ],
    ids=["weights", "context"],
)
def test_fails_cleanly_when_forced_past_the_slice(bench, complete, limit_bytes, options, message):
    done = complete(limit_bytes, "--fit", "off", "--n-gpu-layers", "99", *options)
    assert done.returncode == 1, done.stderr
    assert "vgpu: out of memory on GPU 0" in done.stderr
    assert "cudaMalloc failed: out of memory" in done.stderr
    assert message in done.stderr
    assert bench.peak_bytes() <= limit_bytes
    assert bench.used_bytes() == 0
