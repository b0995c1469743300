"""A rank's weights go only to a peer that proves the token and has the same model."""

import pytest
import torch

from baton.core.addresses import LOOPBACK
from baton.core.errors import BatonError
from baton.worker.weights import peer_weights


def serve(chunks):
    return peer_weights.serve(chunks, LOOPBACK, "secret", b"float32")


def test_weights_of_several_chunks_arrive_whole():
    sent = [torch.rand(3), torch.rand(peer_weights.CHUNK_BYTES // 2 + 5)]
    received = [torch.zeros_like(weight) for weight in sent]
    source = serve(peer_weights.byte_chunks(sent))
    peer_weights.receive(received, source, LOOPBACK, "secret", b"float32")
    assert all(map(torch.equal, received, sent))


@pytest.mark.parametrize(("token", "signature"), [("wrong", b"float32"), ("secret", b"float16")])
def test_a_peer_with_another_token_or_signature_gets_nothing(token, signature):
    received = torch.zeros(8)
    source = serve(peer_weights.byte_chunks([torch.ones(8)]))
    with pytest.raises(BatonError, match="cannot copy the weights"):
        peer_weights.receive([received], source, LOOPBACK, token, signature)
    assert not received.any()


def test_the_receiver_fails_if_the_server_stops_halfway():
    def chunks():
        yield from peer_weights.byte_chunks([torch.ones(8)])
        raise BatonError("the weights have changed")

    with pytest.raises(BatonError, match="cannot copy the weights"):
        peer_weights.receive([torch.zeros(8)] * 2, serve(chunks()), LOOPBACK, "secret", b"float32")
