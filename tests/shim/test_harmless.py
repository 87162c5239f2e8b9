"""Programs behave in a slice as they do outside one."""

import os
import re
import resource
import signal
import struct
import subprocess
import sys
from pathlib import Path

import pytest

from support import CHECKOUT, lacking, need_module, need_program, wait_for
from support.checks import LIMIT_BYTES, assert_limited, outcome
from support.client import MIB
from support.toolchain import SUPPORT

# Whatever a shim could disturb: signals, threads, descriptors, errno-driven code, locks, children.
PYTHON_PROGRAM = """
import ctypes, multiprocessing, os, signal, sqlite3, subprocess, sys, threading
status = dict(line.split(":", 1) for line in open("/proc/self/status"))
print([status[key] for key in ("Threads", "SigBlk", "SigCgt")], signal.getsignal(signal.SIGUSR1))
print([os.open("/dev/null", os.O_RDONLY) for _ in range(20)], os.umask(0))
threads = [threading.Thread(target=subprocess.check_call, args=(["true"],)) for _ in range(4)]
[thread.start() for thread in threads], [thread.join() for thread in threads]
with multiprocessing.get_context("fork").Pool(2) as pool:
    print(pool.map(abs, [-1, -2]), ctypes.CDLL("libm.so.6").lround(ctypes.c_double(2.6)))
print("to stderr", file=sys.stderr)
sys.exit(7)
"""
COMMANDS = {
    "true": ["true"],
    "sh": [
        "sh",
        "-c",
        "echo a b | tr a-z A-Z | (read x y; echo $y $x >&2); exec 3>&1 9>&1; echo c >&9; exit 3",
    ],
    "bash": [
        "bash",
        "-c",
        "trap 'echo caught' USR1; kill -USR1 $$; exec {fd}< <(echo x); echo $fd; cat <&$fd",
    ],
    "closed-stdio": ["sh", "-c", "sh -c 'echo lost || exit 5' <&- >&- 2>&-; echo $?"],
    "few-descriptors": ["sh", "-c", "ulimit -n 8; ulimit -f 0; sh -c 'exit 4'"],
    "python": [sys.executable, "-c", PYTHON_PROGRAM],
}


def under_vgpu_run(bench, *command, **variables):
    return bench.vgpu_run("--memory", str(LIMIT_BYTES), "--", *command, **variables)


def assert_same_under_vgpu_run(bench, *command, **variables):
    bare = bench.run(*command, **variables)
    assert outcome(under_vgpu_run(bench, *command, **variables)) == outcome(bare)
    return bare


@pytest.mark.hardware
@pytest.mark.parametrize("command", COMMANDS.values(), ids=COMMANDS)
def test_program_behaves_as_in_a_bare_run(bench, command):
    need_program(command[0])
    bare = assert_same_under_vgpu_run(bench, *command)
    assert bare.returncode < 125, bare.stderr
    assert outcome(bench.hami(HIP_DEVICE_MEMORY_LIMIT="1g").run(*command)) == outcome(bare)


@pytest.mark.slow
def test_cpu_only_torch_imports_and_computes(bench):
    need_module("torch")
    program = "import torch; print((torch.ones(300, 300) @ torch.ones(300, 300)).sum().item())"
    assert assert_same_under_vgpu_run(bench, sys.executable, "-c", program).stdout == "27000000.0\n"


@pytest.mark.core
def test_library_whose_constructor_calls_hip_starts_as_usual(bench):
    flags = ("-DFROM_CONSTRUCTOR", bench.runtime.hip_library)
    library = bench.toolchain.library("libbinding.so", SUPPORT / "binding.c", *flags)
    load = f"import ctypes; ctypes.CDLL({str(library)!r})"
    assert assert_same_under_vgpu_run(bench, sys.executable, "-c", load).stdout == "constructor: 0 0\n"


@pytest.fixture
def jemalloc(bench):
    found = re.search(r"=> (\S+/libjemalloc\.so\.2)$", bench.run("/sbin/ldconfig", "-p").stdout, re.MULTILINE)
    return found[1] if found else lacking("jemalloc (Debian: libjemalloc2)")


def test_jemalloc_program_starts_and_is_limited(bench, jemalloc):
    client = bench.run_client("--memory", str(LIMIT_BYTES), LD_PRELOAD=jemalloc)
    assert client.symbol("mallctl")
    assert_limited(bench, client)


def test_4_kib_of_static_tls_loads_and_the_users_tunables_survive(bench):
    library = bench.toolchain.library("libtls.so", SUPPORT / "static_tls.c")
    program = bench.toolchain.client("-Wl,--no-as-needed", library)
    done = under_vgpu_run(bench, program, "call touch_tls")
    assert outcome(done) == (0, "1 0\n", "")
    done = under_vgpu_run(bench, "printenv", "GLIBC_TUNABLES", GLIBC_TUNABLES="glibc.malloc.arena_max=2")
    assert "glibc.malloc.arena_max=2" in done.stdout.strip().split(":")


def test_thread_with_the_smallest_stack_starts_and_allocates(bench):
    program = bench.toolchain.client(SUPPORT / "small_stack.c")
    client, route = bench.make_slice(LIMIT_BYTES).light_client(program=program)
    assert client.call("allocate_on_small_stack", 64 * MIB, route.extra).status == 0
    assert client.call("allocate_on_small_stack", LIMIT_BYTES, route.extra).status == 2
    assert bench.used_bytes() == 64 * MIB


@pytest.mark.core
@pytest.mark.hardware
def test_gpu_program_gains_no_thread_no_signal_handler_and_no_output(bench):
    def facts(client):
        status = Path(f"/proc/{client.pid}/status").read_text()
        return re.findall(r"^(?:Threads|SigBlk|SigIgn|SigCgt):.*", status, re.MULTILINE)

    limited, bare = bench.make_slice(LIMIT_BYTES).client(), bench.client()
    for client in (limited, bare):
        client.free(client.allocate(64 * MIB))
    # A thread that the runtime needed only to start may still be on its way out.
    wait_for(lambda: facts(limited) == facts(bare), "the same threads and signal state")
    assert (limited.finish(), limited.stdout, limited.stderr) == (bare.finish(), bare.stdout, bare.stderr)


def test_refusal_with_a_closed_stderr_pipe_does_not_kill_the_program(bench):
    client, route = bench.make_slice(LIMIT_BYTES).light_client()
    ends = client.check("pipe", bytes(8)).buffers[0]
    client.call("dup2", ends[4], 2)
    client.check("close", ends[0])
    assert client.try_allocate(LIMIT_BYTES, route) == 2
    assert client.finish() == 0


def test_refusal_with_stderr_at_its_size_limit_does_not_kill_the_program(bench):
    client, route = bench.make_slice(LIMIT_BYTES).light_client()
    client.allocate(MIB, route)
    log = bench.folder / "log"
    log.touch()
    os.truncate(log, 1 << 40)
    client.call("dup2", client.open(str(log), os.O_WRONLY | os.O_APPEND), 2)
    client.check("setrlimit", resource.RLIMIT_FSIZE, struct.pack("2Q", 1 << 40, 1 << 40))
    assert client.try_allocate(LIMIT_BYTES, route) == 2
    assert client.finish() == 0


def test_refusal_leaves_the_program_a_sigpipe_of_its_own(bench):
    client, route = bench.make_slice(LIMIT_BYTES).light_client()
    pipe_signal = (1 << signal.SIGPIPE - 1).to_bytes(128, "little")
    client.check("sigprocmask", signal.SIG_BLOCK, pipe_signal, None)
    ends = client.check("pipe", bytes(8)).buffers[0]
    client.call("dup2", ends[4], 2)
    client.check("close", ends[0])
    assert client.call("write", 2, "x", 1).status == -1
    assert client.try_allocate(LIMIT_BYTES, route) == 2
    assert client.check("sigpending", bytes(128)).buffers == [pipe_signal]


def test_a_ledger_in_a_deep_folder_is_found(bench):
    """Short paths are kept in another buffer than long ones."""
    deep = bench.folder.joinpath(*["d" * 200] * 6)
    deep.mkdir(parents=True)
    variables = {
        "HIP_DEVICE_MEMORY_LIMIT": str(LIMIT_BYTES),
        "HIP_DEVICE_MEMORY_SHARED_CACHE": deep / "ledger",
    }
    assert_limited(bench, bench.hami_client(**variables))


def calls_in(group):
    listed = subprocess.check_output([need_program("systemd-analyze"), "syscall-filter", group], text=True)
    names = re.findall(r"(?m)^ +([@\w-]+)$", listed)
    return {call for name in names for call in (calls_in(name) if name.startswith("@") else [name])}


@pytest.mark.driver_only
def test_a_hardened_service_may_make_every_system_call_of_the_shim():
    """It is killed for any other, and with --all-users the shim is in each service of a user."""
    macros = subprocess.check_output(["cc", "-dM", "-E", "-"], input="#include <sys/syscall.h>", text=True)
    names = {number: name for name, number in re.findall(r"#define __NR_(\w+) (\d+)", macros)}
    numbers = re.findall(r"NR_\w+ = (\d+)", (CHECKOUT / "csrc/core/sys.h").read_text())
    used = {names[number] for number in numbers}
    assert {"mmap", "futex"} <= used
    assert used <= calls_in("@system-service") - calls_in("@privileged") - calls_in("@resources")
