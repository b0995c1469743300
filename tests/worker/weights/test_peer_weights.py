import pytest
import torch

from baton.core.addresses import Endpoint
from baton.core.errors import BatonError
from baton.worker.weights import peer_weights


@pytest.mark.parametrize(("token", "terms"), [("wrong", "float32"), ("secret", "float16")])
def test_weights_are_lent_only_for_the_same_token_and_terms(token, terms):
    ours, theirs = [torch.ones(8)], [torch.zeros(8)]

    def lend():
        return peer_weights.lend(peer_weights.chunks(ours), Endpoint(), "secret", "float32")

    with pytest.raises(BatonError, match="cannot borrow"):
        peer_weights.borrow(theirs, lend(), token, terms)
    assert not theirs[0].any()
    peer_weights.borrow(theirs, lend(), "secret", "float32")
    assert theirs[0].all()
