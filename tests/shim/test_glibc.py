"""The one built shim on other glibcs, under the real runtime. test_bindings.py runs on each of them too."""

import os

import pytest

from support import need_prefix
from support.checks import Site, assert_limited
from support.client import GIB, Out
from support.toolchain import OLDEST_GLIBC, OTHER_GLIBCS, SUPPORT

pytestmark = pytest.mark.slow


@pytest.fixture(params=OTHER_GLIBCS)
def site(request, bench):
    return Site(bench, request.param)


def test_shim_loads_quietly_and_limits_memory(site):
    client = site.client()
    version = client.call("confstr", os.confstr_names["CS_GNU_LIBC_VERSION"], Out(32), 32).buffers[0]
    assert version.rstrip(b"\0").decode() == f"glibc {site.glibc}"
    assert client.stderr == ""
    assert_limited(site.bench, client)
    assert client.finish() == 0


def test_variables_alone_limit_memory(site):
    tenant = site.bench.hami(HIP_DEVICE_MEMORY_LIMIT="1024m", LD_PRELOAD=site.simulator)
    assert_limited(site.bench, tenant.client(program=site.toolchain.client()))


def test_queues_get_their_mask(site):
    tenant = site.bench.make_slice(GIB, range(16, 48))
    client = tenant.client(program=site.toolchain.client(), LD_PRELOAD=site.simulator)
    client.check("hipStreamSynchronize", client.check("hipStreamCreate", Out()).value)
    masks = {queue.mask for queue in site.bench.machine.books().compute_queues}
    assert masks == {frozenset(range(16, 48))}


# No auditor leaves room for these on the oldest glibc, which has no tunable to add any.
newer_glibcs = pytest.mark.parametrize("glibc", [None, *sorted(set(OTHER_GLIBCS) - {OLDEST_GLIBC})])


@newer_glibcs
def test_jemalloc_with_dynamic_tls_starts(bench, glibc):
    site = Site(bench, glibc)
    client = site.client(LD_PRELOAD=f"{need_prefix('jemalloc')}/lib/libjemalloc.so.2:{site.simulator}")
    assert client.symbol("mallctl")
    assert_limited(bench, client)


@newer_glibcs
def test_library_with_large_static_tls_loads(bench, glibc):
    site = Site(bench, glibc)
    client = site.client("-Wl,--no-as-needed", site.toolchain.library("libtls.so", SUPPORT / "static_tls.c"))
    assert client.call("touch_tls").result == 1
    assert_limited(bench, client)
