"""Programs whose start or unwinding an audit library can break."""

from support import need_program
from support.client import GIB


def test_a_program_that_uses_a_librarys_large_thread_local_starts(bench):
    (bench.folder / "work.c").write_text("__thread char work[16384] = {0, 7};")
    (bench.folder / "main.c").write_text("extern __thread char work[]; int main(void) { return work[1]; }")
    library = bench.toolchain.library("libwork.so", bench.folder / "work.c")
    program = bench.toolchain.program("main", bench.folder / "main.c", library)
    assert [tenant.run(program).returncode for tenant in (bench, bench.hami(), bench.make_slice(GIB))] == [
        7
    ] * 3


def test_an_exception_from_an_agent_visitor_is_caught(bench):
    (source := bench.folder / "throw.cc").write_text(
        'extern "C" { int hsa_init(); int hsa_iterate_agents(int (*)(long, void *), void *); }'
        "int main() { hsa_init();"
        "try { hsa_iterate_agents([](long, void *) -> int { throw 7; }, 0); } catch (int n) { return n; } }"
    )
    rocr = bench.runtime.library_folder / "libhsa-runtime64.so.1"
    program = bench.toolchain.build(
        "throw", source, rocr, "-Wl,--allow-shlib-undefined", compiler=need_program("c++")
    )
    assert [tenant.run(program).returncode for tenant in (bench, bench.make_slice(GIB))] == [7, 7]
