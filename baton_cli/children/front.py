"""A node's front process under `baton serve`."""

import asyncio
import shutil
import time
from functools import partial
from threading import Thread

from baton.node.vitals import Vitals
from baton_cli import signals
from baton_cli.children.pipes import Parent, pass_to, run_child
from baton_cli.children.specs import NodeNews, NodeSpec
from baton_cli.front_process import FrontProcess

PULSE_S = 1.0


async def serve(parent: Parent, node: NodeSpec) -> None:
    loop, this_task = asyncio.get_running_loop(), asyncio.current_task()
    assert this_task
    parent.watch(when_gone=partial(pass_to, loop, this_task.cancel))
    vitals = Vitals()
    # In a thread, since a launcher that is suspended lets the pipe fill up.
    Thread(target=_show_life, args=(parent, vitals), daemon=True).start()
    front = FrontProcess(node, vitals)
    signals.handle(front.drain)
    await front.run(parent.report)


def _show_life(parent: Parent, vitals: Vitals) -> None:
    while True:
        if not vitals.is_stuck:
            parent.report(NodeNews())
        time.sleep(PULSE_S)


def main(parent: Parent) -> None:
    node = parent.read(NodeSpec)
    parent.clean_up = partial(shutil.rmtree, node.folder, ignore_errors=True)
    with signals.interruptible():
        asyncio.run(serve(parent, node))


if __name__ == "__main__":
    run_child(main)
