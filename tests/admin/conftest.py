import pytest

from cli.commands import ALICE, BOB, User


@pytest.fixture
def alice(bench):
    return User(bench, ALICE)


@pytest.fixture
def bob(bench):
    return User(bench, BOB)
