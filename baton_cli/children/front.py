"""A node's front process. It starts the node's rank, and neither outlives the other."""

import asyncio
import logging
import os
import shutil
import signal
import uuid
from contextlib import suppress
from functools import partial

from baton.node.front import Front
from baton_cli.children.pipes import Child, Parent, run_child
from baton_cli.children.specs import NodeSpec, RankSpec

log = logging.getLogger(__name__)


async def serve(parent: Parent, node: NodeSpec) -> None:
    loop, this_task = asyncio.get_running_loop(), asyncio.current_task()
    assert this_task
    parent.watch(when_gone=partial(loop.call_soon_threadsafe, this_task.cancel))
    loop.add_signal_handler(signal.SIGTERM, this_task.cancel)
    address = "127.0.0.1:0"
    while True:
        address = await _run_incarnation(parent, node, address)
        log.warning("starting again with new memory: too much of the pool was in quarantine")


async def _run_incarnation(parent: Parent, node: NodeSpec, address: str) -> str:
    """Returns its address if the rank asks to be started again, and raises if it dies."""
    incarnation = uuid.uuid4().hex
    front = Front(node.folder, address, node.credentials, incarnation)
    spec = RankSpec(node, incarnation, front.address, os.getpid())
    rank = await Child.start("rank", f"{node.id} rank 0", spec)
    try:
        await rank.report(bool)
        await front.start()
        parent.report(front.address)
        await rank.report(bool)
    finally:
        await front.stop()
        await rank.stop()
    return front.address


def main(parent: Parent) -> None:
    node = parent.read(NodeSpec)
    parent.clean_up = partial(shutil.rmtree, node.folder, ignore_errors=True)
    with suppress(asyncio.CancelledError):
        asyncio.run(serve(parent, node))


if __name__ == "__main__":
    run_child(main)
