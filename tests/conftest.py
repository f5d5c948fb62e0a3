import gc
import logging
import os

import huggingface_hub.constants
import pytest
import torch
import transformers
from hypothesis import settings

from framework import errors
from tests.support.ranks import Pools

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")
transformers.logging.disable_progress_bar()
torch.set_num_threads(1)  # at toy sizes more threads only wait for each other


def pytest_configure(config):
    # Only slow tests download. Left online, importing bitsandbytes would ask the hub for a kernel on some CPUs.
    if "not slow" in config.option.markexpr:
        os.environ["HF_HUB_OFFLINE"] = "1"
        huggingface_hub.constants.HF_HUB_OFFLINE = True


def pytest_collection_finish():
    gc.freeze()  # or every full collection would scan all that the imports have made


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return torch.device("cuda", 0) if request.param == "cuda" else torch.device("cpu")


@pytest.fixture(scope="session")
def on_ranks():
    """`on_ranks(count, device, function, *args)` gives each rank's `function(world, *args)`."""
    pools = Pools()
    yield pools.run
    pools.close()


@pytest.fixture
def warnings_logged(caplog):
    errors._warn.cache_clear()
    caplog.set_level(logging.INFO, "framework")
    return lambda: [
        text for name, level, text in caplog.record_tuples if name.startswith("framework") and level == logging.WARNING
    ]
