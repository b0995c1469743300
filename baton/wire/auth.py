"""How a process proves to a peer that it holds the cluster token, `BATON_CLUSTER_TOKEN`.

gRPC calls carry the token in a header, which mutual TLS protects. A raw connection answers a
challenge with an HMAC. ZeroMQ sockets use CURVE keys that are derived from the token.
"""

import hmac
import secrets

import zmq
from zmq.utils import z85

CHALLENGE_BYTES = 16
PROOF_BYTES = 32


def authorization_header(token: str) -> str:
    """Returns the value of a gRPC call's `authorization` metadata."""
    return f"Bearer {token}"


def is_authorized(header: str, token: str) -> bool:
    return hmac.compare_digest(header.encode(), authorization_header(token).encode())


def new_challenge() -> bytes:
    return secrets.token_bytes(CHALLENGE_BYTES)


def prove(token: str, challenge: bytes, subject: bytes) -> bytes:
    """Answers a challenge without revealing the token.

    `subject` names what the caller wants access to. The proof is valid for nothing else.
    """
    return hmac.digest(token.encode(), challenge + subject, "sha256")


def is_valid_proof(proof: bytes, token: str, challenge: bytes, subject: bytes) -> bool:
    return hmac.compare_digest(proof, prove(token, challenge, subject))


def curve_keypair(token: str) -> tuple[bytes, bytes]:
    """Returns the (public, secret) CURVE keys of every listening ZeroMQ socket in the cluster.

    Both keys are secrets here. CURVE never sends the server's public key, and a client cannot
    complete the handshake without it. So a handshake proves that both sides hold the token.
    """
    # This label is shorter than a challenge, so no proof can ever equal the key.
    secret_key = z85.encode(hmac.digest(token.encode(), b"curve key", "sha256"))
    return zmq.curve_public(secret_key), secret_key
