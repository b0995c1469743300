import gc
import logging
import os
import signal

import pytest
from hypothesis import HealthCheck, settings

from tests.support import checkpoints
from tests.support.server import Server

# Both are read on import, and any test module may be the first to import torch or Triton.
os.environ.setdefault("GOMP_SPINCOUNT", "0")  # many processes share few cores
if not os.path.exists("/dev/nvidiactl"):
    os.environ["TRITON_INTERPRET"] = "1"

# A shell's background job ignores Ctrl-C, and so would the commands that tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=[*HealthCheck]
)
settings.register_profile("unseeded", settings.get_profile("seeded"), derandomize=False)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--fast", action="store_true", help="leave out the tests marked `model`")


def pytest_configure(config):
    if config.option.fast:
        config.option.markexpr = f"({config.option.markexpr}) and not model"


def pytest_collection_finish():
    """Spares every full collection the million objects of torch, transformers and the tests."""
    gc.collect()
    gc.freeze()


def pytest_unconfigure():
    gc.unfreeze()  # or Triton's bindings report the frozen objects as leaks


@pytest.fixture(autouse=True)
def restore_log_levels():
    """A command that a test runs in this process may set them, which would silence later tests."""
    loggers = map(logging.getLogger, ("baton", "router", "transfer", "prefill_node", "decode_node"))
    levels = {logger: logger.level for logger in loggers}
    yield
    for logger, level in levels.items():
        logger.setLevel(level)


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    return checkpoints.write_random(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def tiny_reference(tiny_model):
    from tests.support.reference import Reference

    return Reference(tiny_model)


@pytest.fixture(scope="session")
def tiny_server(tiny_model):
    """One prefill and one decode node, shared by every test that leaves them as it found them."""
    with Server(tiny_model, "--served-model-name tiny --max-num-batched-tokens 32") as server:
        yield server
