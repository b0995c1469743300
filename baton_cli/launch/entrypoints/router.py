"""The router process under `baton serve`. The launcher sends it the nodes' addresses."""

import asyncio
from functools import partial
from threading import Thread

import uvloop

from baton.registry.base import MemberKind
from baton.registry.in_memory import MemoryRegistry
from baton_cli.launch import signals
from baton_cli.launch.child_process import ParentPipe, call_in_loop, run_child
from router.process import RouterProcess
from router.spec import RouterSpec
from router.store.in_memory import MemoryStore


async def _serve(parent: ParentPipe, spec: RouterSpec) -> None:
    loop, registry = asyncio.get_running_loop(), MemoryRegistry()

    def receive_addresses() -> None:
        for addresses in parent.messages(list[str]):
            call_in_loop(loop, partial(registry.replace, MemberKind.NODES, addresses))

    Thread(target=receive_addresses, daemon=True).start()
    router = RouterProcess(spec, registry, MemoryStore(spec.settings), waits_for_all=True)
    signals.handle(router.drain)
    await router.run(lambda: parent.send(router.cluster.max_model_len))


def main(parent: ParentPipe) -> None:
    with signals.interruptible():
        uvloop.run(_serve(parent, parent.receive(RouterSpec)))


if __name__ == "__main__":
    run_child(main)
