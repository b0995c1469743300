"""Runs the real dispatcher and node state machines in one process, with no sockets or tensors.

The harness turns each action of a node into queued work, and its user decides when that work
happens. The simulator follows a virtual clock. The tests choose every order.
"""

from collections import defaultdict, deque
from collections.abc import Callable, Iterable
from itertools import count
from typing import Generic, NamedTuple, TypeVar

from baton.core.kv_store import StoreCommand
from baton.core.kv_transfer import ChannelOpened, KVTransfer, PoolHandle
from baton.core.messages import Message, Subscribe
from baton.core.node import NodeInfo, NodeStatus
from baton.engine.scheduler import Scheduler
from baton.engine.step import Step
from baton.kv_cache.tiers.base import Swap
from baton.node import events
from baton.node.node_core import NodeCore
from baton.node.peers.grants import GrantManager
from baton.node.peers.pools import PeerPools
from baton.node.role import Role
from baton.node.step_stats import StepStats
from baton.node.store.source import StoreSource
from decode_node.role import DecodeRole
from prefill_node.role import PrefillRole
from router.dispatch.dispatcher import Dispatcher

ROUTER = "router"

Endpoint = tuple[str, str]  # who receives, and its name for the peer or thread that sends
Delivery = list[Message] | events.Event  # an envelope of messages, or an event


class QueuedStep(NamedTuple):
    """A step that a node has launched, and its runner has not started."""

    step: Step
    writes: list[tuple[KVTransfer, tuple[str, str]]]  # each with its target node and transport
    awaited_swaps: list[Swap]


class HarnessNode:
    """A node's state machine, and the work that it has asked of its device and transports."""

    def __init__(
        self,
        info: NodeInfo,
        scheduler: Scheduler,
        handle: PoolHandle,
        step_stats: StepStats | None = None,
        store: StoreSource | None = None,
    ) -> None:
        """The data of each address in `handle` must be the node's id."""
        self.info, self.scheduler, self.handle = info, scheduler, handle
        self.core = NodeCore(info, (handle,), scheduler, _make_roles, 0, step_stats, store)
        self.launched: deque[QueuedStep] = deque()
        # The transfers that serve the reads of peers, each with its target node and transport.
        self.reads: deque[tuple[KVTransfer, tuple[str, str]]] = deque()
        self.swaps: deque[Swap] = deque()
        self.store_commands: deque[StoreCommand] = deque()
        self.tasks: deque[events.WorkerTask] = deque()
        self.transport = handle.addresses[-1].transport  # for the next channel that it opens
        self.channels: dict[str, tuple[str, str]] = {}  # by peer: the target node and transport
        self.allowed: set[int] = set()  # the grants under which peers may write to its pool
        self.wants_exit = self.wants_restart = False


def _make_roles(
    info: NodeInfo, scheduler: Scheduler, grants: GrantManager, pools: PeerPools
) -> list[Role]:
    return [DecodeRole(info, scheduler, grants), PrefillRole(scheduler, pools)]


NodeT = TypeVar("NodeT", bound=HarnessNode)


class ClusterHarness(Generic[NodeT]):
    """Connects a router and nodes by in-memory streams, and interprets the nodes' actions."""

    def __init__(
        self,
        dispatcher: Dispatcher,
        nodes: Iterable[NodeT],
        post: Callable[[Endpoint, Delivery], None],
    ) -> None:
        """`post` is given all that is sent. It must pass it to `receive` later, not at once."""
        self.dispatcher, self._post = dispatcher, post
        self.nodes = {node.info.id: node for node in nodes}
        self.far_end: dict[Endpoint, Endpoint] = {}  # of each open stream, in both directions
        self.exit_watchers: defaultdict[str, list[str]] = defaultdict(list)  # by watched node
        self._stream_numbers = count(1)
        for name in self.nodes:
            self._connect(ROUTER, name)
            self.send(ROUTER, name, [Subscribe()])

    def receive(self, end: Endpoint, delivery: Delivery) -> None:
        """Gives a delivery to the router or node that it is for."""
        owner, peer = end
        match delivery:
            case list() if owner != ROUTER:
                self.handle_events(owner, [events.Received(peer, message) for message in delivery])
            case [NodeInfo() as info, NodeStatus() as status, *rest]:
                self.dispatcher.node_up(info, status)
                self.receive(end, rest)
            case list():
                for message in delivery:
                    self._receive_at_router(peer, message)
                self.flush_router()
            case events.PeerLost() if owner == ROUTER:
                self.dispatcher.node_down(peer)
                self.flush_router()
            case _:
                self.handle_events(owner, [delivery])

    def handle_events(self, name: str, happened: list[events.Event]) -> None:
        """Gives events to a node, and carries out the actions that it returns."""
        node, outbox = self.nodes[name], defaultdict[str, list[Message]](list)
        for action in node.core.handle_events(happened):
            match action:
                case events.Send(peer, message):
                    outbox[peer].append(message)
                case events.LaunchStep(step, transfers):
                    writes = [(transfer, node.channels[transfer.peer]) for transfer in transfers]
                    awaited_swaps = list(node.swaps) if step.awaits_swap else []
                    node.launched.append(QueuedStep(step, writes, awaited_swaps))
                case events.SendBlocks(transfer):
                    node.reads.append((transfer, node.channels[transfer.peer]))
                case Swap():
                    node.swaps.append(action)
                case StoreCommand():
                    node.store_commands.append(action)
                case events.WorkerTask():
                    node.tasks.append(action)
                case events.PrepareSequence(sequence):
                    self._post((name, "prepared"), events.SequencePrepared(sequence))
                case events.PreprocessMedia(item, data):
                    tiles = tuple(data.ljust(tile.size_bytes) for tile in item.tiles)
                    self._post((name, "prepared"), events.PreprocessDone(item.digest, tiles))
                case events.Dial(incarnation):
                    self._connect(name, incarnation)
                case events.Disconnect(peer):
                    self.close_stream((name, peer))
                case events.WatchExit(incarnation) if incarnation in self.nodes:
                    self.exit_watchers[incarnation].append(name)
                case events.WatchExit(incarnation):
                    self._post((name, "exits"), events.PeerExited(incarnation))
                case events.OpenChannel(peer, [pool]):
                    node.channels[peer] = pool.addresses[0].data.decode(), node.transport
                    self._post((name, "messager"), ChannelOpened(peer, node.transport))
                case events.CloseChannel(peer):
                    del node.channels[peer]
                case events.AllowWrites(grant):
                    node.allowed.add(grant)
                case events.ForbidWrites(grant):
                    node.allowed.discard(grant)
                case events.Exit():
                    node.wants_exit = True
                case events.Restart():
                    node.wants_restart = True
        for peer, messages in outbox.items():
            self.send(name, peer, messages)

    def flush_router(self) -> None:
        """Lets the dispatcher place what it can, and sends its messages."""
        for name, messages in self.dispatcher.flush().items():
            self.send(ROUTER, name, messages)

    def send(self, owner: str, peer: str, messages: list[Message]) -> None:
        """Posts an envelope, unless the stream is closed."""
        if far := self.far_end.get((owner, peer)):
            self._post(far, messages)

    def close_stream(self, end: Endpoint) -> None:
        """Closes a stream, and posts `PeerLost` to both of its ends."""
        far = self.far_end.get(end)
        for side in (end, far) if far else ():
            del self.far_end[side]
            self._post(side, events.PeerLost(side[1]))

    def _receive_at_router(self, name: str, message: Message) -> None:
        self.dispatcher.receive(name, message)

    def _connect(self, caller: str, callee: str) -> None:
        near, far = (caller, callee), (callee, f"caller-{next(self._stream_numbers)}")
        self.far_end[near], self.far_end[far] = far, near
        if callee not in self.nodes:
            self.close_stream(near)
