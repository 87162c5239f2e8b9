import pytest

from vgpu.base.options import named_as_flags


@pytest.fixture(autouse=True)
def messages_of_the_command_line():
    with named_as_flags():
        yield
