"""The router's side of an update, with fake nodes and trainers that stop halfway."""

import asyncio

import pytest

from baton.core.errors import RequestError
from baton.core.messages import CallReply
from baton.core.settings import RouterSettings
from baton.core.weight_updates import WeightTransportKind, WeightTransportSpec
from baton.registry.in_memory import MemoryRegistry
from baton.wire.credentials import Credentials
from router.cluster.connection import ClusterConnection
from router.control import weight_updates
from router.control.cluster_control import ClusterControl, PauseMode
from router.control.weight_updates import UpdateOptions, WeightUpdater
from tests.support.fakes import FakeCluster, FakeNode, answer, expected, request

CONDUIT = WeightTransportSpec(WeightTransportKind.SHM, "bucket", 256)
TERMS = UpdateOptions("new", PauseMode.KEEP, timeout_s=0.05)


class Rig(ClusterConnection):
    """Its nodes do all that they can as soon as it sends them anything."""

    def __init__(self):
        super().__init__(RouterSettings(), Credentials("token"), "", waits_for_all=True)
        self.fakes = FakeCluster([FakeNode("mixed-0"), FakeNode("mixed-1")])
        self._dispatcher = self.fakes.dispatcher
        self.nodes = self._dispatcher.nodes.values()
        self.control = ClusterControl(self, MemoryRegistry())
        self.updates = WeightUpdater(self, self.control)

    def _flush(self):
        self.fakes.flush_router()
        self.fakes.settle()
        for (name, number), error in self.fakes.answers.items():
            self._settle(name, CallReply(number, error))

    async def update_and_serve(self):
        async with self.control.exclusively():
            await self.updates.from_folder("folder", TERMS)
        sequence = self.fakes.submit(request(5, 3))
        self.fakes.settle()
        assert answer(sequence) == expected(sequence.request, self.desired_state.weights.id)


def test_a_silent_trainer_loses_its_turn(monkeypatch):
    monkeypatch.setattr(weight_updates, "TRAINER_TIMEOUT_S", 0.01)

    async def run():
        rig = Rig()
        update_id, _ = await rig.updates.begin([], CONDUIT, TERMS)
        [watchdog] = asyncio.all_tasks() - {asyncio.current_task()}
        assert rig.desired_state.paused
        await watchdog
        assert not rig.desired_state.paused
        assert {node.status.state for node in rig.nodes} == {"stale"}
        with pytest.raises(RequestError, match="has ended"):
            await rig.updates.send_bucket(update_id, [], 0)
        await rig.update_and_serve()

    asyncio.run(run())


@pytest.mark.parametrize("call", ["folder", "begin", "bucket"])
def test_a_node_that_is_stuck_holds_an_update_only_until_its_deadline(call):
    async def update(rig, node):
        node.is_stuck = call != "bucket"
        if call == "folder":
            async with rig.control.exclusively():
                await rig.updates.from_folder("folder", TERMS)
        update_id, _ = await rig.updates.begin([], CONDUIT, TERMS)
        node.is_stuck = True
        await rig.updates.send_bucket(update_id, [], 0)
        await rig.updates.finish(update_id)

    async def run():
        rig = Rig()
        node = rig.fakes.nodes["mixed-1"]
        with pytest.raises(RequestError, match="mixed-1: it has not finished") as refusal:
            await update(rig, node)
        assert (refusal.value.status, rig.desired_state.paused) == (503, False)
        node.is_stuck = False
        await rig.update_and_serve()

    asyncio.run(run())
