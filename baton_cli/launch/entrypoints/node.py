"""The front process of a node under `baton serve`."""

import asyncio
import shutil
import time
from functools import partial
from threading import Thread

from baton.core.kv_store import LAST_WRITES_S
from baton.core.liveness import HEARTBEAT_S
from baton.node.health import HealthState
from baton.node.process import NodeProcess
from baton.node.spec import NodeSpec
from baton_cli.launch import signals
from baton_cli.launch.child_process import ParentPipe, call_in_loop, run_child
from baton_cli.launch.ranks import start_ranks
from baton_cli.launch.specs import NodeEvent


def main(parent: ParentPipe) -> None:
    node = parent.receive(NodeSpec)
    parent.clean_up = partial(shutil.rmtree, node.folder, ignore_errors=True)
    with signals.interruptible():
        asyncio.run(_serve(parent, node))


async def _serve(parent: ParentPipe, node: NodeSpec) -> None:
    loop, this_task = asyncio.get_running_loop(), asyncio.current_task()
    assert this_task

    def stop() -> None:
        """With a KV store, the node leaves by itself if its last writes end in time."""
        is_leaving = bool(node.engine.kv_store) and process.drain()
        loop.call_later(LAST_WRITES_S if is_leaving else 0, this_task.cancel)

    parent.exit_with_parent(on_exit=partial(call_in_loop, loop, stop))
    health = HealthState()
    # On a thread, because the write blocks once a suspended launcher has let the pipe fill up.
    Thread(target=_send_heartbeats, args=(parent, health), daemon=True).start()
    starter = partial(start_ranks, on_start=lambda rank: parent.send(NodeEvent(rank=rank)))
    process = NodeProcess(node, health, starter)
    signals.handle(process.drain)
    await process.run(lambda address, digest: parent.send(NodeEvent(None, address, digest)))


def _send_heartbeats(parent: ParentPipe, health: HealthState) -> None:
    while True:
        if not health.is_stuck:
            parent.send(NodeEvent())
        time.sleep(HEARTBEAT_S)


if __name__ == "__main__":
    run_child(main)
