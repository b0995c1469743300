"""A node's front process under `baton serve`."""

import asyncio
import shutil
import time
from functools import partial
from threading import Thread

from baton.node.health import HealthState
from baton.node.process import NodeProcess
from baton.node.spec import NodeSpec
from baton_cli.launch import signals
from baton_cli.launch.child_process import ParentPipe, call_in_loop, run_child
from baton_cli.launch.specs import NodeEvent

PULSE_S = 1.0


async def serve(parent: ParentPipe, node: NodeSpec) -> None:
    loop, this_task = asyncio.get_running_loop(), asyncio.current_task()
    assert this_task
    parent.exit_with_parent(when_gone=partial(call_in_loop, loop, this_task.cancel))
    health = HealthState()
    # In a thread, since a launcher that is suspended lets the pipe fill up.
    Thread(target=_show_life, args=(parent, health), daemon=True).start()
    front = NodeProcess(node, health)
    signals.handle(front.drain)
    await front.run(parent.send)


def _show_life(parent: ParentPipe, health: HealthState) -> None:
    while True:
        if not health.is_stuck:
            parent.send(NodeEvent())
        time.sleep(PULSE_S)


def main(parent: ParentPipe) -> None:
    node = parent.receive(NodeSpec)
    parent.clean_up = partial(shutil.rmtree, node.folder, ignore_errors=True)
    with signals.interruptible():
        asyncio.run(serve(parent, node))


if __name__ == "__main__":
    run_child(main)
