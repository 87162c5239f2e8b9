import pytest


@pytest.fixture
def bench(request, make_bench):
    return make_bench(getattr(request, "param", "mi300x"))
