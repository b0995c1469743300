"""Drains the nodes of a fake cluster, so that their sequences move."""

from itertools import count

from baton.core.messages import Command, CommandType, SetRole
from baton.core.node import NodeRole
from baton.core.role_change import RoleChange
from baton_cli.planner.simulation.harness import ROUTER
from tests.support.peer_reads import ReadingCluster


class DrainingCluster(ReadingCluster):
    """A node that has left exits, and its last messages still arrive."""

    def __init__(self, nodes):
        self.exited = []
        self._nonces = count()
        super().__init__(nodes)

    def command(self, name, command_type, grace_s=0.0):
        self.send(ROUTER, name, [Command(0, command_type, grace_s)])

    def set_role(self, name, role, grace_s=0.0):
        old = self.nodes[name].core.info.role
        change = RoleChange(str(next(self._nonces)), name, old, NodeRole(role), "a test", 0.0)
        self.send(ROUTER, name, [SetRole(0, change, grace_s)])

    def evict_now(self, name, command_type=CommandType.DRAIN):
        """Ends a node's grace period before anything else happens on it."""
        self.command(name, command_type)
        end = self.far_end[ROUTER, name]
        while self.inboxes[end]:
            self.deliver(end)

    def settle_but_for_steps(self):
        """Makes all happen that does not wait for a device, as if every step were very slow."""
        while moves := [each for each in self.next_events() if each[0] != self.compute]:
            move, argument = moves[0]
            move(argument)

    def next_events(self):
        leaving = [name for name, node in self.nodes.items() if node.wants_exit]
        flushed = [name for name in leaving if not self.inboxes[ROUTER, name]]
        return super().next_events() + [(self.exit, name) for name in flushed]

    def exit(self, name):
        self.exited.append(name)
        self.kill(name)


def route_of(sequence):
    """Returns each attempt's decode node, and the node that it moved from."""
    return [(attempt.decode_node, attempt.moved_from) for attempt in sequence.record.attempts]


def assert_blameless(sequence):
    assert (sequence.error, sequence.failures, sequence.node_crashes) == (None, 0, 0)
