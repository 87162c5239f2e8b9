"""Much static TLS, and no tunable set for it: the shim starts the program again."""

import struct
import sys

import pytest

from support import need_prefix, need_program
from support.checks import EVERY_GLIBC, Site, assert_limited, outcome
from support.toolchain import OLDEST_GLIBC, SUPPORT


@pytest.fixture
def bare(bench):
    return bench.hami(HIP_DEVICE_MEMORY_LIMIT="1024m")


def tls_library(toolchain, size_bytes):
    return toolchain.library("libtls.so", f"-DTLS_BYTES={size_bytes}", SUPPORT / "static_tls.c")


@pytest.mark.parametrize("glibc", EVERY_GLIBC)
def test_static_tls_loads_with_only_hamis_variables(bench, bare, glibc):
    site = Site(bench, glibc)
    # The oldest glibc ignores the tunable, so it can only show that the restart does no harm.
    library = tls_library(site.toolchain, 768 if glibc == OLDEST_GLIBC else 65536)
    client = bare.client(
        program=site.toolchain.client("-Wl,--no-as-needed", library), LD_PRELOAD=site.simulator
    )
    assert client.call("touch_tls").result == 1
    assert client.pid == client.process.pid
    assert_limited(bench, client)


def with_segment_list_at_the_end(library, folder):
    """As BOLT leaves a library, such as rustc's."""
    data = bytearray(library.read_bytes())
    (offset,), (count,) = struct.unpack_from("Q", data, 32), struct.unpack_from("H", data, 56)
    data += bytes(-len(data) % 8)
    struct.pack_into("Q", data, 32, len(data))
    (moved := folder / "libmoved.so").write_bytes(data + data[offset : offset + 56 * count])
    return moved


def odd_libraries(bench, shape):
    def build(name, size_bytes, *flags):
        return bench.toolchain.library(name, f"-DTLS_BYTES={size_bytes}", *flags, SUPPORT / "static_tls.c")

    if shape == "segment-list-at-the-end":
        return [with_segment_list_at_the_end(build("libtls.so", 24000), bench.folder)]
    if shape == "fixed-address":
        return [build("libtls.so", 24000, "-Wl,-Ttext-segment=0x30000000")]
    # The loader serves the last library first.
    greedy = build("libgreedy.so", 20000, '-DTLS_MODEL="global-dynamic"', "-mtls-dialect=gnu2")
    return [build("libtls.so", 24000), greedy]


@pytest.mark.parametrize("shape", ["segment-list-at-the-end", "fixed-address", "beside-tls-descriptors"])
def test_static_tls_loads_whatever_the_librarys_shape(bench, tenant, shape):
    preload = ":".join(map(str, odd_libraries(bench, shape)))
    for launcher in (bench, tenant):
        assert outcome(launcher.run(bench.program, "call touch_tls", LD_PRELOAD=preload)) == (0, "1 0\n", "")


@pytest.mark.slow
@pytest.mark.parametrize("glibc", [None, "2.28", "2.34", "2.39"])
def test_jemalloc_with_dynamic_tls_starts_with_only_hamis_variables(bench, bare, glibc):
    site = Site(bench, glibc)
    preload = f"{need_prefix('jemalloc')}/lib/libjemalloc.so.2:{site.simulator}"
    client = bare.client(program=site.toolchain.client(), LD_PRELOAD=preload)
    assert client.symbol("mallctl")
    assert_limited(bench, client)


SHOW = (
    'cat /proc/$$/comm; tr "\\0" "|" </proc/$$/cmdline; printf "[%s]" "$0" "$@"; read -r line; echo "$line"'
)
FROM_MEMORY = (
    "import os; fd = os.memfd_create('x'); os.write(fd, open('/bin/echo', 'rb').read());"
    "os.execve(fd, ['echo', 'from memory'], {**os.environ, 'GLIBC_TUNABLES': ''})"
)
STARTS = {
    "script": "echo input | ./plain '' 'a b' ./plain",
    "script-with-option": "echo input | ./with-option -e",
    "script-through-env": "echo input | ./through-env x",
    "script-on-path": 'echo input | PATH="$PWD:$PATH" plain x',
    "script-as-argument": "echo input | sh plain x",
    "script-as-interpreter": "echo input | ./nested x",
    "other-name": f"echo input | (exec -a -login sh -c '{SHOW}')",
    "link": f"echo input | ./link -c '{SHOW}'",
    "no-file": f'"$PYTHON" -c "{FROM_MEMORY}"',
}


@pytest.mark.parametrize("start", STARTS.values(), ids=STARTS)
def test_restarted_program_keeps_its_name_arguments_and_input(bench, bare, start):
    heads = {
        "plain": "/bin/sh",
        "with-option": "/bin/sh -e",
        "through-env": "/usr/bin/env sh",
        "nested": "./plain",
    }
    for name, interpreter in heads.items():
        (bench.folder / name).write_text(f"#!{interpreter}\n{SHOW}\n")
        (bench.folder / name).chmod(0o755)
    (bench.folder / "link").symlink_to("/bin/sh")
    command = (need_program("bash"), "-c", f'export LD_PRELOAD="$LIBRARY"; {start}')
    variables = {"LIBRARY": tls_library(bench.toolchain, 8192), "PYTHON": sys.executable}
    expected = bench.run(*command, **variables)
    assert expected.returncode == 0, expected.stderr
    assert outcome(bare.run(*command, **variables)) == outcome(expected)


def test_restart_keeps_the_users_tunables(bench, bare):
    theirs = "glibc.malloc.arena_max=2:glibc.rtld.optional_static_tls=600"
    library = tls_library(bench.toolchain, 8192)
    done = bare.run("printenv", "GLIBC_TUNABLES", LD_PRELOAD=library, GLIBC_TUNABLES=theirs)
    assert done.stdout.startswith(f"{theirs}:"), done.stderr


@pytest.mark.parametrize("glibc", EVERY_GLIBC)
def test_program_whose_code_has_run_is_never_restarted(bench, bare, glibc):
    toolchain = Site(bench, glibc).toolchain
    early = toolchain.library("libearly.so", SUPPORT / "early_dlopen.c", "-ldl")
    program = toolchain.client("-Wl,--no-as-needed", early)
    done = bare.run(program, "symbol absent", LIBRARY_TO_LOAD=tls_library(toolchain, 8192), LD_PRELOAD=None)
    assert outcome(done) == (0, "constructor\n0\n", "")


@pytest.mark.slow
@pytest.mark.parametrize("sanitizer", ["address", "thread"])
def test_program_built_with_a_sanitizer_starts(bench, bare, sanitizer):
    program = bench.toolchain.client(f"-fsanitize={sanitizer}")
    command = ("setarch", "x86_64", "--addr-no-randomize", program, "threads 2 call abs -3")
    assert outcome(bare.run(*command, LD_PRELOAD=None)) == (0, "3 0|3 0\n", "")
