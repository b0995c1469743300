"""One rank's weights, sent to another over a socket that serves once.

The borrower sends a proof of the cluster token, made from the nonce in the address. The lender
then sends every weight's bytes, in the model's order.
"""

import hmac
import logging
import secrets
import socket
from collections.abc import Iterable, Iterator
from threading import Thread

import torch
from torch import Tensor

from baton.core.addresses import Endpoint
from baton.core.errors import BatonError
from baton.core.weight_updates import WeightSource
from baton.wire import sockets
from baton.wire.sockets import listen

log = logging.getLogger(__name__)

CHUNK_BYTES = 16 << 20
TIMEOUT_S = 30.0  # without progress


def chunks(weights: Iterable[Tensor]) -> Iterator[Tensor]:
    for weight in weights:
        yield from weight.view(-1).view(torch.uint8).split(CHUNK_BYTES)


def lend(copies: Iterable[Tensor], endpoint: Endpoint, token: str, terms: str) -> WeightSource:
    """Returns the address. `copies` are chunks on the host; both sides must have equal `terms`."""
    listener = listen(endpoint.host)
    listener.settimeout(TIMEOUT_S)
    nonce = secrets.token_hex(16)
    address = WeightSource(endpoint.advertised_host, listener.getsockname()[1], nonce)

    def serve() -> None:
        expected = _proof(token, nonce, terms)
        try:
            with listener, listener.accept()[0] as connection:
                connection.settimeout(TIMEOUT_S)
                with sockets.deadline(connection, TIMEOUT_S):
                    _receive(connection, memoryview(given := bytearray(len(expected))))
                if not hmac.compare_digest(given, expected):
                    raise BatonError("the borrower has another BATON_CLUSTER_TOKEN, model or dtype")
                for chunk in copies:
                    connection.sendall(chunk.numpy().data)
        except (OSError, BatonError) as error:
            log.warning("could not lend the weights: %s", error)

    Thread(target=serve, name="lend", daemon=True).start()
    return address


def borrow(weights: Iterable[Tensor], source: WeightSource, token: str, terms: str) -> None:
    host, port, nonce = source.host, source.port, source.nonce
    stage = torch.empty(CHUNK_BYTES, dtype=torch.uint8)
    try:
        with socket.create_connection((host, port), TIMEOUT_S) as connection:
            connection.sendall(_proof(token, nonce, terms))
            for chunk in chunks(weights):
                _receive(connection, stage[: len(chunk)].numpy().data)
                chunk.copy_(stage[: len(chunk)])
    except OSError as error:
        raise BatonError(f"cannot borrow the weights from {host}: {error}") from error


def _proof(token: str, nonce: str, terms: str) -> bytes:
    return hmac.digest(token.encode(), f"{nonce} {terms}".encode(), "sha256")


def _receive(connection: socket.socket, into: memoryview) -> None:
    while into:
        if not (size := connection.recv_into(into)):
            raise ConnectionResetError("the peer closed the connection")
        into = into[size:]
