"""A real node's gRPC port, under mutual TLS, and `baton doctor` against it."""

import asyncio
import socket
import subprocess
from contextlib import suppress
from dataclasses import replace

import pytest
import trustme

from baton.core.addresses import Endpoint
from baton.core.errors import BatonError
from baton.core.messages import Subscribe
from baton.core.settings import TlsSettings
from baton.node.health import HealthState
from baton.node.link import Frame, FrameKind, RankLink
from baton.node.server import NodeServer
from baton.wire import codec, streams
from baton.wire.credentials import Credentials, Tls
from tests.support.server import BATON, Server, environment, tokens

pytestmark = pytest.mark.model

SUBSCRIBE = codec.encode([Subscribe()])


def certificates(folder, name="baton"):
    authority = trustme.CA()
    leaf = authority.issue_cert(name)
    paths = [folder / f"{kind}.pem" for kind in ("cert", "key", "ca")]
    pems = leaf.cert_chain_pems[0], leaf.private_key_pem, authority.cert_pem
    for pem, path in zip(pems, paths, strict=True):
        pem.write_to_path(path)
    return TlsSettings(*paths)


def flags_of(tls):
    return [f"--tls-cert={tls.tls_cert}", f"--tls-key={tls.tls_key}", f"--tls-ca={tls.tls_ca}"]


@pytest.fixture(scope="module")
def tls(tmp_path_factory):
    return certificates(tmp_path_factory.mktemp("tls"))


@pytest.fixture(scope="module")
def member(tls):
    return Credentials("right", Tls.load(tls))


@pytest.fixture(scope="module")
def server(tiny_model, tls):
    with Server(tiny_model, flags_of(tls), BATON_CLUSTER_TOKEN="right") as server:
        server.address = server.nodes()["decode-0"]["address"]
        yield server


def exchange(server, credentials, data=SUBSCRIBE, incarnation=None):
    async def talk():
        outbox = asyncio.Queue()
        outbox.put_nowait(data)
        async with streams.dial(server.address, credentials, outbox, incarnation) as stream:
            return codec.decode(await stream.receive())

    return asyncio.run(talk())


def assert_undisturbed(server):
    answer = server.complete("a", max_tokens=2)
    assert (len(tokens(answer)), [a["transport"] for a in server.attempts(answer)]) == (2, ["shm"])
    assert "lost" not in server.log


def test_a_member_is_told_who_the_node_is(server, member):
    info, *_ = exchange(server, member)
    assert info.incarnation == server.nodes()["decode-0"]["incarnation"]


def test_a_wrong_token_or_a_stale_peer_is_refused(server, member):
    with pytest.raises(streams.StreamClosedError, match="BATON_CLUSTER_TOKEN"):
        exchange(server, replace(member, token="wrong"))
    with pytest.raises(streams.StreamClosedError, match="restarted"):
        exchange(server, member, incarnation="earlier")
    assert_undisturbed(server)


def test_a_delivery_needs_the_same_proof_as_a_stream(server, member):
    current = server.nodes()["decode-0"]["incarnation"]

    def deliver(credentials, incarnation=current):
        asyncio.run(streams.deliver(server.address, credentials, incarnation, b""))

    deliver(member)
    with pytest.raises(streams.StreamClosedError, match="BATON_CLUSTER_TOKEN"):
        deliver(replace(member, token="wrong"))
    with pytest.raises(streams.StreamClosedError, match="restarted"):
        deliver(member, "earlier")


def test_the_token_is_not_enough_without_a_certificate_of_the_cluster(server, member, tmp_path):
    foreign = replace(Tls.load(certificates(tmp_path)), authority=member.tls.authority)
    for tls in (None, foreign):
        with pytest.raises(streams.StreamClosedError):
            exchange(server, replace(member, tls=tls))


@pytest.mark.parametrize("data", [b"\xff" * 20, SUBSCRIBE[:-1], bytes(65 << 20)], ids=len)
def test_a_garbled_truncated_or_huge_envelope_closes_only_its_stream(server, member, data):
    with pytest.raises(streams.StreamClosedError):
        exchange(server, member, data)
    assert_undisturbed(server)


def test_bytes_that_are_not_grpc_close_only_their_connection(server):
    host, _, port = server.address.rpartition(":")
    with (
        socket.create_connection((host, port), timeout=30) as connection,
        suppress(ConnectionError),
    ):
        connection.sendall(b"\xff" * 100)
        while connection.recv(1024):
            pass
    assert_undisturbed(server)


@pytest.mark.parametrize(("incarnation", "warns"), [("peer", False), ("earlier", True)])
def test_a_node_warns_of_a_peer_that_it_cannot_reach_and_not_of_one_that_leaves(
    tmp_path, caplog, incarnation, warns
):
    async def leave(stream, outbox):
        return

    async def dial():
        credentials = Credentials("token", None)
        peer, port = streams.listen("127.0.0.1:0", credentials, "peer", leave)
        front = NodeServer(tmp_path, Endpoint(), credentials, "own", HealthState(), None)
        rank = RankLink(tmp_path)
        await asyncio.gather(peer.start(), front.start())
        rank.send(Frame(FrameKind.DIAL, incarnation, f"127.0.0.1:{port}".encode()))
        frames = await asyncio.to_thread(next, rank.receive())
        await asyncio.gather(peer.stop(0), front.stop())
        return frames

    assert asyncio.run(dial()) == [Frame(FrameKind.CLOSE, incarnation)]
    assert ("lost the node" in caplog.text) == warns


def test_certificates_that_peers_would_refuse_are_explained_at_the_start(tls, tmp_path):
    other = certificates(tmp_path, name="elsewhere")
    for settings, words in [
        (other, "Hostname mismatch.*--tls-name"),
        (replace(tls, tls_ca=other.tls_ca), "must be signed by --tls-ca"),
        (replace(tls, tls_key=other.tls_key), "the key must be the certificate's"),
        (replace(tls, tls_ca=tmp_path / "absent"), "cannot read .*absent"),
    ]:
        with pytest.raises(BatonError, match=words):
            Tls.load(settings)


def doctor(server, tls, token):
    command = [*BATON, "doctor", "--peer", server.address, *flags_of(tls)]
    variables = environment(BATON_CLUSTER_TOKEN=token, COLUMNS="300")
    run = subprocess.run(command, env=variables, capture_output=True, text=True)
    return run.returncode, [" ".join(line.split()) for line in run.stdout.splitlines()]


def test_the_doctor_makes_a_real_transfer_over_each_transport(server, tls):
    _, lines = doctor(server, tls, "right")
    arrived = [line.partition(", in")[0] for line in lines if line.startswith("ok Peer")]
    assert {f"ok Peer, {name} 12,288 bytes arrived intact" for name in ("shm", "tcp")} <= {*arrived}
    assert_undisturbed(server)


def test_the_doctor_fails_with_a_remedy_when_it_is_refused(server, tls):
    status, [*_, problem, remedy] = doctor(server, tls, "wrong")
    assert (status, problem) == (1, f"problem Peer {server.address}: wrong BATON_CLUSTER_TOKEN")
    assert remedy.startswith("→ Give a node's `address`")
