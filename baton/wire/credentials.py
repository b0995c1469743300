"""The cluster token and the TLS certificates that processes authenticate each other with."""

import ssl
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import grpc

from baton.core.errors import BatonError
from baton.core.settings import TlsSettings


@dataclass(frozen=True)
class Tls:
    """The PEM texts for mutual TLS. One certificate serves as both server and client."""

    certificate: str
    key: str
    authority: str
    name: str  # that a peer's certificate must carry, since addresses change too often to pin

    @classmethod
    def load(cls, settings: TlsSettings) -> Self | None:
        """Reads and checks the files that the settings name. Returns None if they name none."""
        certificate, key, authority = settings.tls_cert, settings.tls_key, settings.tls_ca
        if not (certificate or key or authority):
            return None
        if not (certificate and key and authority):
            raise BatonError("mutual TLS needs all of --tls-cert, --tls-key and --tls-ca")
        try:
            texts = [path.read_text() for path in (certificate, key, authority)]
            _test_handshake(certificate, key, authority, settings.tls_name)
        except ssl.SSLCertVerificationError as error:
            raise BatonError(
                f"peers would refuse {certificate}: {error.verify_message.rstrip('.')}; it must "
                f"be signed by --tls-ca, for servers and clients, and name {settings.tls_name!r} "
                "(--tls-name)"
            ) from error
        except (ssl.SSLError, UnicodeError) as error:
            raise BatonError(
                "--tls-cert, --tls-key and --tls-ca must be PEM files, and the key must be the "
                f"certificate's and have no passphrase: {error}"
            ) from error
        except OSError as error:
            raise BatonError(f"cannot read {error.filename}: {error.strerror}") from error
        return cls(texts[0], texts[1], texts[2], settings.tls_name)

    def for_server(self) -> grpc.ServerCredentials:
        pair = self.key.encode(), self.certificate.encode()
        return grpc.ssl_server_credentials([pair], self.authority.encode(), True)

    def for_client(self) -> grpc.ChannelCredentials:
        texts = self.authority, self.key, self.certificate
        return grpc.ssl_channel_credentials(*(text.encode() for text in texts))


@dataclass(frozen=True)
class Credentials:
    """What a process needs to connect to its peers and to accept connections from them."""

    token: str
    tls: Tls | None = None

    def __post_init__(self) -> None:
        if not (self.token.isascii() and self.token.isprintable()) or " " in self.token:
            raise BatonError("BATON_CLUSTER_TOKEN must be printable ASCII with no spaces")


def _test_handshake(certificate: Path, key: Path, authority: Path, name: str) -> None:
    """Runs a TLS handshake in memory, because gRPC reports a bad certificate with no detail."""
    to_server, to_client = ssl.MemoryBIO(), ssl.MemoryBIO()
    client, server = map(ssl.SSLContext, (ssl.PROTOCOL_TLS_CLIENT, ssl.PROTOCOL_TLS_SERVER))
    for context in (client, server):
        context.load_cert_chain(certificate, key, password="")
        context.load_verify_locations(authority)
        context.verify_mode = ssl.CERT_REQUIRED
    ends = (
        client.wrap_bio(to_client, to_server, server_hostname=name),
        server.wrap_bio(to_server, to_client, server_side=True),
    )
    for end in ends * 3:
        with suppress(ssl.SSLWantReadError):
            end.do_handshake()
