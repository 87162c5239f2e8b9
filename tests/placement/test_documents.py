"""One bound on the size of manifests and layouts, with their aliases written out."""

import resource
import subprocess

import pytest

from support.bench import SCRIPTS
from vgpu.kubernetes.documents import ManifestError, read_documents

KEYS = "{" + ", ".join(f"k{n}: 1" for n in range(2000)) + "}"
NESTED_ALIASES = "a0: &a0 x\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 10}]\n" for n in range(10))
TOO_LARGE = {
    "nested aliases": (NESTED_ALIASES, "200,000 values"),
    "aliases in pairs": (NESTED_ALIASES.replace("[", "!!pairs [{k: [").replace("]", "]}]"), "200,000 values"),
    "one mapping merged often": (f"b: &b {KEYS}\nl: [{'{<<: *b},' * 2000}]", "200,000 values"),
    "one long merge": (f"b: &b {KEYS}\nl: {{<<: [{'*b,' * 2000}]}}", "200,000 values"),
    "many merge keys": ("b: &b {}\nl:\n" + "  <<: *b\n" * 1000, "200,000 values"),
    "a long text repeated": (f"s: &s {'x' * 10_000}\nl: [{'*s,' * 1000}]", "4 MiB"),
    "a list in itself": ("&a [*a]", "100 deep"),
    "a list twice in itself": ("&a [*a, *a]", "200,000 values"),
    "deep": ("a: " + "[" * 200_000, "(100 deep|nesting depth)"),
    "flat": ("a: [" + "1," * 2_000_000 + "]", "200,000 values"),
    "flat json": ("[" + "1," * 2_000_000 + "1]", "200,000 values"),
    "many json documents": ("1 " * 2_000_000, "200,000 values"),
}


@pytest.mark.parametrize("form", TOO_LARGE)
def test_a_file_that_expands_too_far_is_refused(tmp_path, form):
    text, limit = TOO_LARGE[form]
    (tmp_path / "in.yaml").write_text(text)
    with pytest.raises(ManifestError, match=f"in.yaml.*{limit}"):
        read_documents(str(tmp_path / "in.yaml"))


@pytest.mark.parametrize("command", ["plan", "device-plugin --dry-run --layouts"])
def test_the_commands_refuse_it_in_little_memory(bench, command):
    done = subprocess.run(
        [SCRIPTS / "vgpu", *command.split(), "-"],
        input=NESTED_ALIASES,
        env=bench.command_environment,
        capture_output=True,
        text=True,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, (200_000_000, 200_000_000)),
    )
    assert done.returncode == 1
    assert done.stderr.startswith("vgpu: - holds more than 200,000 values")
