"""However a program reaches HIP, and on whichever glibc, it meets the limit."""

import os
import re
import subprocess

import pytest

from support import need_program
from support.bench import application_bytes
from support.checks import BINDING, EVERY_GLIBC, LIMIT_BYTES, Site
from support.client import MIB, OUT_OF_MEMORY, Out, Route
from support.toolchain import OLDEST_GLIBC

LM_ID_NEWLM = -1


@pytest.fixture(params=EVERY_GLIBC)
def site(request, bench):
    return Site(bench, request.param)


def load(client, path, flags=os.RTLD_NOW, namespace=None):
    function = ("dlopen",) if namespace is None else ("dlmopen", namespace)
    handle = client.call(*function, str(path), flags).result
    assert handle, client.call("strncpy", Out(400), client.call("dlerror").result, 400).buffers[0]
    return handle


def is_mapped(client, name):
    with open(f"/proc/{client.pid}/maps") as maps:
        return name in maps.read()


def relocations_of_hip_malloc(path):
    listing = subprocess.check_output([need_program("readelf"), "--relocs", "--wide", path], text=True)
    return set(re.findall(r"R_X86_64_(\w+) .* hipMalloc\b", listing))


LAZY = ("-fplt", "-Wl,-z,lazy")
EXECUTABLES = {
    "lazy": (LAZY, "JUMP_SLOT"),
    "z-now": (("-fplt", "-Wl,-z,now,-z,relro"), "JUMP_SLOT"),
    "no-plt": (("-fno-plt",), "GLOB_DAT"),
    "address-pie": (("-DBY_ADDRESS", "-fPIE", "-pie"), "GLOB_DAT"),
    "address-no-pie": (("-DBY_ADDRESS", "-fno-pie", "-no-pie", *LAZY), "JUMP_SLOT"),
    "pointer-in-data": (("-DBY_DATA", "-fPIE", "-pie"), "64"),
}


@pytest.mark.parametrize(("flags", "relocation"), EXECUTABLES.values(), ids=EXECUTABLES)
def test_executable(site, flags, relocation):
    arguments = (BINDING, *flags, *site.link_hip)
    assert relocations_of_hip_malloc(site.toolchain.client(*arguments)) == {relocation}
    site.assert_limited(site.client(*arguments), "bound_malloc", "bound_info")


def test_ld_bind_now(site):
    client = site.client(BINDING, *LAZY, *site.link_hip, LD_BIND_NOW="1")
    site.assert_limited(client, "bound_malloc", "bound_info")


LIBRARIES = {"lazy": LAZY, "no-plt": ("-fno-plt",)}


@pytest.mark.parametrize("flags", LIBRARIES.values(), ids=LIBRARIES)
@pytest.mark.parametrize("mode", [os.RTLD_LAZY, os.RTLD_NOW], ids=["RTLD_LAZY", "RTLD_NOW"])
def test_dlopen(site, flags, mode):
    client = site.client()
    site.assert_library_limited(client, load(client, site.library(*flags), mode))


def library_with_own_driver(site, flags):
    """A scope that puts libc ahead of LD_PRELOAD has to name the simulated driver itself."""
    return site.library(*flags, "-Wl,--no-as-needed", site.simulator)


@pytest.mark.parametrize("flags", LIBRARIES.values(), ids=LIBRARIES)
def test_deepbind(site, flags):
    client = site.client()
    handle = load(client, library_with_own_driver(site, flags), os.RTLD_LAZY | os.RTLD_DEEPBIND)
    site.assert_library_limited(client, handle)


@pytest.mark.parametrize("flags", LIBRARIES.values(), ids=LIBRARIES)
def test_dlmopen(site, flags):
    if site.glibc == OLDEST_GLIBC:
        pytest.skip("dlmopen crashes under any auditor on glibc 2.17")
    client = site.client(LD_PRELOAD=None)
    handle = load(client, library_with_own_driver(site, flags), os.RTLD_LAZY, LM_ID_NEWLM)
    site.assert_library_limited(client, handle)


@pytest.mark.parametrize("scope", ["handle", "RTLD_DEFAULT", "RTLD_NEXT"])
def test_dlsym(site, scope):
    client = site.client()
    handle = load(client, site.hip, os.RTLD_NOW | os.RTLD_GLOBAL)
    handle = {"handle": handle, "RTLD_DEFAULT": 0, "RTLD_NEXT": -1}[scope]
    site.assert_library_limited(client, handle, ("hipMalloc", "hipMemGetInfo"))


def test_dlvsym(site):
    client = site.client()
    handle = load(client, site.hip)
    found = (client.call("dlvsym", handle, name, "hip_4.2").result for name in ("hipMalloc", "hipMemGetInfo"))
    site.assert_limited(client, *found)


def test_functions_fetched_through_the_runtimes_own_lookup_are_limited(site):
    client = site.client()
    if not client.symbol("hipGetProcAddress"):
        pytest.skip("this ROCm has no hipGetProcAddress")
    found = (
        client.check("hipGetProcAddress", name, Out(), 600, 0, Out(4)).values[1]
        for name in ("hipMalloc", "hipMemGetInfo")
    )
    site.assert_limited(client, *found)


def bundle(site, tag, *, with_rocr):
    """A copy of the runtime with hashed names, as auditwheel puts it in a wheel."""
    folder = site.bench.folder
    names = {b"libamdhip64.so": f"libhip-{tag}.so"}
    if with_rocr:
        names[b"libhsa-runtime64.so"] = f"libhsa-runti{tag}.so"
    sources = [site.hip, site.bench.runtime.library_folder / "libhsa-runtime64.so.1"]
    for source, new_name in zip(sources, names.values(), strict=False):
        content = source.read_bytes()
        # Only the dynamic section's names, which carry a number: the version records hash the bare ones.
        for old, new in names.items():
            assert len(old) == len(new)
            content = content.replace(b"\0" + old + b".", b"\0" + new.encode() + b".")
        (folder / f"{new_name}.1").write_bytes(content)
    return folder / f"libhip-{tag}.so.1"


def bundled_client(site):
    folders = [str(site.bench.folder), site.slice.environment.get("LD_LIBRARY_PATH")]
    return site.client(LD_LIBRARY_PATH=":".join(filter(None, folders)))


def test_runtime_bundled_in_a_wheel_is_limited(site):
    client = bundled_client(site)
    handle = load(client, bundle(site, "a1b2", with_rocr=True))
    assert not is_mapped(client, "libamdhip64")
    assert not is_mapped(client, "libhsa-runtime64")
    site.assert_library_limited(client, handle, ("hipMalloc", "hipMemGetInfo"))


@pytest.mark.parametrize("with_rocr", [False, True], ids=["one-rocr", "two-rocrs"])
def test_two_bundled_copies_share_one_budget(site, with_rocr):
    client = bundled_client(site)
    first, second = (load(client, bundle(site, tag, with_rocr=with_rocr)) for tag in ("a1b2", "c3d4"))
    allocators = [client.call("dlsym", handle, "hipMalloc").result for handle in (first, second)]
    assert allocators[0] != allocators[1]
    client.allocate(512 * MIB, Route(allocators[0], 0))
    assert client.try_allocate(512 * MIB, Route(allocators[1], 0)) == OUT_OF_MEMORY
    site.assert_library_limited(client, second, ("hipMalloc", "hipMemGetInfo"))


def test_runtime_unloaded_and_reloaded(site):
    client = site.client()
    # The compiler library aborts at its own second load, shim or no shim.
    load(client, max(site.bench.runtime.library_folder.glob("libamd_comgr.so*")))
    # Enough to use up the shim's hooks, and its records of libraries, more than once.
    for _ in range(50):
        client.check("dlclose", load(client, site.hip))
        assert not is_mapped(client, "libamdhip64")
    site.assert_library_limited(client, load(client, site.hip), ("hipMalloc", "hipMemGetInfo"))


def test_charges_outlive_the_library_that_made_them(site):
    client = site.client()
    kfd = client.open("/dev/kfd")
    node = client.open(f"/dev/dri/renderD{site.bench.gpus[0].render_minor}")
    gpu_id = site.bench.gpus[0].gpu_id.to_bytes(4, "little")
    allocation = bytes(8) + (16 * MIB).to_bytes(8, "little") + bytes(16) + gpu_id + b"\x01\0\0\xf0"
    requests = [(0x40084B15, node.to_bytes(4, "little") + gpu_id), *[(0xC0284B16, allocation)] * 100]
    for request in requests:
        handle = load(client, "libdrm.so.2")
        client.call(client.call("dlsym", handle, "drmIoctl").result, kfd, *request)
        client.check("dlclose", handle)
        assert not is_mapped(client, "libdrm")
    assert site.bench.used_bytes() == application_bytes(LIMIT_BYTES)


def test_library_that_calls_hip_from_its_constructor_is_limited(site):
    client = site.client("-Wl,--no-as-needed", site.library("-DFROM_CONSTRUCTOR"), site.link_hip[1])
    assert client.stdout == "constructor: 0 0\n"
    total = client.load(client.symbol("constructor_total_bytes"), 8)
    assert int.from_bytes(total, "little") == LIMIT_BYTES
    site.assert_limited(client, "bound_malloc", "bound_info")
