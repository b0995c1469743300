"""A node's front process. It starts the node's rank, and neither outlives the other."""

import asyncio
import os
import shutil
import signal
import uuid
from contextlib import suppress
from functools import partial

from baton.core.errors import BatonError
from baton.node.front import Front
from baton_cli.children.pipes import Child, Parent, run_child
from baton_cli.children.specs import FrontSpec, RankSpec


async def serve(parent: Parent, spec: FrontSpec) -> None:
    loop, this_task = asyncio.get_running_loop(), asyncio.current_task()
    assert this_task
    parent.watch(when_gone=partial(loop.call_soon_threadsafe, this_task.cancel))
    loop.add_signal_handler(signal.SIGTERM, this_task.cancel)

    incarnation = uuid.uuid4().hex
    front = Front(spec.node.folder, spec.token, incarnation)
    address = front.bind("127.0.0.1")
    rank_spec = RankSpec(spec.node, incarnation, address, os.getpid())
    rank = await Child.start("rank", f"{spec.node.id} rank 0", rank_spec)
    try:
        await rank.report(bool)
        async with asyncio.TaskGroup() as tasks:
            await front.start()
            relay = tasks.create_task(front.obey_rank())
            parent.report(address)
            ending = await rank.ending()
            relay.cancel()
        raise BatonError(ending)
    finally:
        await front.stop()
        await rank.stop()


def main(parent: Parent) -> None:
    spec = parent.read(FrontSpec)
    parent.clean_up = partial(shutil.rmtree, spec.node.folder, ignore_errors=True)
    with suppress(asyncio.CancelledError):
        asyncio.run(serve(parent, spec))


if __name__ == "__main__":
    run_child(main)
