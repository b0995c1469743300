"""Copies one rank's weights to the same rank of another node, by a gloo broadcast.

The serving rank opens a group of two, for one use. The receiver first broadcasts a proof of the
cluster token, so the proof arrives on the same connection that will carry the weights. If it is
valid, the server broadcasts the bytes of every weight, in the model's order.
"""

import logging
from collections.abc import Iterable, Iterator
from contextlib import closing, suppress
from threading import Thread

import torch
from torch import Tensor

from baton.core.addresses import with_port
from baton.core.errors import BatonError
from baton.core.weight_updates import WeightSource, WeightTransportKind, WeightTransportSpec
from baton.distributed.weight_transports import BroadcastError, BroadcastWeightTransport
from baton.wire import auth

log = logging.getLogger(__name__)

CHUNK_BYTES = 16 << 20
_SERVER_RANK, _RECEIVER_RANK, _WORLD_SIZE = 0, 1, 2


def byte_chunks(weights: Iterable[Tensor]) -> Iterator[Tensor]:
    """Yields uint8 views that cover the weights, each of at most `CHUNK_BYTES`."""
    for weight in weights:
        yield from weight.view(-1).view(torch.uint8).split(CHUNK_BYTES)


def serve(chunks: Iterable[Tensor], host: str, token: str, signature: bytes) -> WeightSource:
    """Serves host copies of `byte_chunks` in the background, and returns where.

    `signature` describes the weights. A receiver with another signature is refused.
    """
    transport = _open_transport("", auth.PROOF_BYTES, _SERVER_RANK, host)
    challenge = auth.new_challenge()

    def run() -> None:
        try:
            with closing(transport):
                transport.broadcast(transport.bucket, _RECEIVER_RANK)
                proof = transport.bucket.numpy().tobytes()
                if not auth.is_valid_proof(proof, token, challenge, signature):
                    raise BatonError("the peer has another BATON_CLUSTER_TOKEN, model or dtype")
                for chunk in chunks:
                    transport.broadcast(chunk)
                # gloo drops unsent data when it closes, so wait until the receiver has it all.
                with suppress(BroadcastError):  # its own close can drop the acknowledgement
                    transport.broadcast(transport.bucket[:1], _RECEIVER_RANK)
        except BatonError as error:
            reason = error.reason if isinstance(error, BroadcastError) else error
            log.warning("could not send the weights to a peer: %s", reason)

    source = WeightSource(host, int(transport.address.rpartition(":")[2]), challenge.hex())
    Thread(target=run, name="serve-weights", daemon=True).start()
    return source


def receive(
    weights: Iterable[Tensor], source: WeightSource, host: str, token: str, signature: bytes
) -> None:
    """Overwrites `weights` with those that a peer serves. `host` is this process's address."""
    address = with_port(source.host, source.port)
    proof = auth.prove(token, bytes.fromhex(source.nonce), signature)
    try:
        with closing(_open_transport(address, CHUNK_BYTES, _RECEIVER_RANK, host)) as transport:
            transport.broadcast(torch.tensor(list(proof), dtype=torch.uint8), _RECEIVER_RANK)
            for chunk in byte_chunks(weights):
                transport.transfer(len(chunk))
                chunk.copy_(transport.bucket[: len(chunk)])
            transport.broadcast(transport.bucket[:1], _RECEIVER_RANK)
    except BroadcastError as error:
        raise BatonError(f"cannot copy the weights from {source.host}: {error.reason}") from error


def _open_transport(
    address: str, bucket_bytes: int, rank: int, host: str
) -> BroadcastWeightTransport:
    spec = WeightTransportSpec(WeightTransportKind.GLOO, address, bucket_bytes, rank, _WORLD_SIZE)
    return BroadcastWeightTransport(spec, host)
