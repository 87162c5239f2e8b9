import pytest


@pytest.fixture
def bench(make_bench):
    return make_bench("mi300x")
