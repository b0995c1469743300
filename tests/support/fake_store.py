"""A fake cluster with a KV store, in which each rank's part of a command is an event of its own."""

from collections import defaultdict

from baton.core.kv_store import StoreCopied, StoreOp, StoreReply
from baton.kv_cache.prefix_keys import PrefixKeys
from tests.support.peer_reads import ReadingCluster

_DELETIONS = (StoreOp.CLEAR, StoreOp.REMOVE)


class RankCall:
    """One rank's part of a command. Of n ranks, each has every nth slot of a fake block."""

    def __init__(self, command, rank):
        self.command, self.rank = command, rank
        self.done = bytearray(len(command.keys))
        self.staged = None  # the blocks of a write, once they have been copied
        self.position = 0  # the next key to read or to write
        self.is_cancelled = False


class StoringCluster(ReadingCluster):
    """`entries` is the store, by key and rank. Another cluster may be started on it."""

    def __init__(self, nodes, entries=None, **options):
        self.entries = {} if entries is None else entries
        self.calls = defaultdict(list)  # by node: those that have no reply, oldest first
        self.hung = set()  # the nodes whose store processes do not answer
        super().__init__(nodes, **options)

    def handle_events(self, name, happened):
        super().handle_events(name, happened)
        node = self.nodes[name]
        while node.store_commands:
            command = node.store_commands.popleft()
            if command.op is StoreOp.CANCEL:
                for call in self.calls[name]:
                    call.is_cancelled |= call.command.number == command.number
            else:
                self.calls[name] += (RankCall(command, rank) for rank in range(node.store_ranks))

    def next_events(self):
        calls = [
            (name, call)
            for name in self.nodes
            for call in (self.calls[name] if name not in self.frozen else ())
            if self._can_go_on(name, call)
        ]
        return super().next_events() + [(self.use_store, each) for each in calls]

    def _can_go_on(self, name, call):
        if call.is_cancelled or (call.command.op is StoreOp.WRITE and call.staged is None):
            return True  # the rank does these itself
        earlier = self.calls[name][: self.calls[name].index(call)]
        writes = [x for x in earlier if x.rank == call.rank and x.command.op is StoreOp.WRITE]
        return name not in self.hung and not (call.command.op in _DELETIONS and writes)

    def use_store(self, name_and_call):
        """Takes the call's next step, which reads or writes one entry at most."""
        name, call = name_and_call
        node, command, rank = self.nodes[name], call.command, call.rank
        match command.op:
            case StoreOp.FIND:
                keys = PrefixKeys(node.layout)
                end = keys.longest_hit(command.wanted, lambda key: (key, rank) in self.entries)
                return self.answer(name, call, end=end)
            case StoreOp.TOUCH:
                call.done[:] = ((key, rank) in self.entries for key in command.keys)
            case StoreOp.REMOVE:
                for key in command.keys:
                    self.entries.pop((key, rank), None)
            case StoreOp.CLEAR:
                self.entries.clear()
            case StoreOp.WRITE if call.staged is None:
                assert all(map(node.pool.is_held, command.blocks))
                loading = {block for swap in node.swaps for _, block in swap.loads}
                assert loading.isdisjoint(command.blocks)
                call.staged = [list(node.runner.blocks[block]) for block in command.blocks]
                return self.handle_events(name, [StoreCopied(command.number)])
            case StoreOp.WRITE if call.position < len(command.keys):
                self.entries[command.keys[call.position], rank] = call.staged[call.position]
                call.done[call.position], call.position = True, call.position + 1
                return None
            case StoreOp.READ if call.position < len(command.keys) and not call.is_cancelled:
                return self._read_next(node, call)
        return self.answer(name, call)

    def _read_next(self, node, call):
        key, block = call.command.keys[call.position], call.command.blocks[call.position]
        assert node.pool.is_held(block)
        if stored := self.entries.get((key, call.rank)):
            slots = node.runner.blocks[block]
            slots += [-1] * (len(stored) - len(slots))
            own = slice(call.rank, len(stored), node.store_ranks)
            slots[own], call.done[call.position] = stored[own], True
        call.position += 1

    def answer(self, name, call, **fields):
        self.calls[name].remove(call)
        number = call.command.number
        unsaid = [StoreCopied(number)] * (call.command.op is StoreOp.WRITE and call.staged is None)
        self.handle_events(name, [*unsaid, StoreReply(number, bytes(call.done), **fields)])

    def fail_calls(self, name, rank):
        """Answers all of a rank's calls, as it does when its store process dies or is overdue."""
        for call in [call for call in self.calls[name] if call.rank == rank]:
            self.answer(name, call, error="it is down")

    def store_status(self, name):
        return self.nodes[name].core.status().store

    def assert_idle(self):
        super().assert_idle()
        assert not any(self.store_status(name).pending_blocks for name in self.nodes)
