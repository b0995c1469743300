"""A fake cluster in which the test, and not the router, names each request's sources."""

from dataclasses import replace

from baton.core.messages import Submit
from baton.kv_cache.block_table import held_blocks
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
        self.blocks_read += len(self.nodes[name].reads[0][0].sources)
        super().serve_read(name, error)

    def _transfer(self, name, transfer, channel, error):
        """Checks each write, since a stray one changes an answer only if its block is read."""
        assert all(map(self.nodes[name].pool.is_held, transfer.sources))
        target, transport = channel
        if node := self.nodes.get(target):
            routes = zip(transfer.targets, transfer.grants, strict=True)
            written = {at for at, grant in routes if transport == "mapped" or grant in node.allowed}
            in_use = {*node.pool.by_hash.values()}
            in_use.update(block for swap in node.swaps for block, _ in swap.saves)
            for table in (sequence.block_table for sequence in node.scheduler.running):
                in_use.update(held_blocks(table.groups, table.state))
            assert all(map(node.pool.is_held, written))
            assert in_use.isdisjoint(written)
        super()._transfer(name, transfer, channel, error)
