import pytest

from tests.support.sim import open_world


@pytest.fixture
async def world():
    """A test that takes this must take `autojump_clock` too."""
    async with open_world() as world:
        yield world
        await world.assert_clean()
