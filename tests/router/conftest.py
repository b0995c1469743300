from contextlib import ExitStack

import pytest

from baton.checkpoint.tokenizer import Tokenizer
from tests.support.equipped import FLAGS, KEY, Both, write_equipped
from tests.support.server import Server


@pytest.fixture(scope="session")
def equipped_model(tiny_model, tmp_path_factory):
    return write_equipped(tiny_model, tmp_path_factory.mktemp("equipped"))


@pytest.fixture(scope="session")
def spell(equipped_model):
    tokenizer = Tokenizer(equipped_model)
    return lambda text: tokenizer.encode(text, add_special_tokens=False)


@pytest.fixture(scope="session")
def both(equipped_model):
    with ExitStack() as stack:
        servers = [
            stack.push(Server(equipped_model, FLAGS + more, admin_key=KEY, OMP_NUM_THREADS="1"))
            for more in ([], ["--mixed", "1"])
        ]
        yield Both(*(server.wait() for server in servers))
