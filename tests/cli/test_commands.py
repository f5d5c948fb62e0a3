import importlib.util

import pytest

from framework.cli.commands import SAME_ON_EVERY_RANK


@pytest.mark.parametrize("name", SAME_ON_EVERY_RANK)
def test_a_logger_that_other_ranks_silence_is_a_package(name):
    assert importlib.util.find_spec(name).submodule_search_locations
