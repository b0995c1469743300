"""A fake cluster in which the test, and not the router, names each request's sources."""

from dataclasses import replace

from baton.core.messages import Submit
from tests.support.fakes import FakeCluster


class ReadingCluster(FakeCluster):
    """`choose_sources` is given each `Submit` with its node, and returns its sources."""

    def __init__(self, nodes, choose_sources=lambda node, submit: submit.sources):
        self.choose_sources = choose_sources
        self.blocks_read = 0
        super().__init__(nodes)

    def send(self, owner, peer, messages):
        def with_sources(message):
            if isinstance(message, Submit):
                return replace(message, sources=tuple(self.choose_sources(peer, message)))
            return message

        super().send(owner, peer, list(map(with_sources, messages)))

    def serve_read(self, name, error=None):
        node = self.nodes[name]
        transfer, _ = node.reads[0]
        assert all(map(node.pool.is_held, transfer.sources))
        self.blocks_read += len(transfer.sources)
        super().serve_read(name, error)
