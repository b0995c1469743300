"""The router's process under `baton serve`, which tells it where the nodes are."""

import asyncio
from functools import partial
from threading import Thread

import uvloop

from baton.registry.base import Members
from baton.registry.in_memory import MemoryRegistry
from baton_cli import signals
from baton_cli.children.pipes import Parent, pass_to, run_child
from baton_cli.children.specs import RouterSpec
from baton_cli.router_process import RouterProcess


async def serve(parent: Parent, spec: RouterSpec) -> None:
    loop, registry = asyncio.get_running_loop(), MemoryRegistry()

    def follow_parent() -> None:
        for addresses in parent.messages(list[str]):
            pass_to(loop, partial(registry.replace, Members.NODES, addresses))

    Thread(target=follow_parent, daemon=True).start()
    router = RouterProcess(spec, registry, waits_for_all=True)
    signals.handle(router.drain)
    await router.run(lambda: parent.report(router.cluster.max_model_len))


def main(parent: Parent) -> None:
    with signals.interruptible():
        uvloop.run(serve(parent, parent.read(RouterSpec)))


if __name__ == "__main__":
    run_child(main)
