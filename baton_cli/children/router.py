"""The router's process."""

import asyncio
import socket
from threading import Thread

import uvicorn
import uvloop

from baton_cli.children.pipes import Parent, run_child
from baton_cli.children.specs import RouterSpec
from router.api.requests import ServedModel
from router.app import create_app
from router.cluster import Cluster

# Longer than clients keep an idle connection, so that we never close one that is about to be used.
KEEP_ALIVE_S = 75


async def serve(parent: Parent, spec: RouterSpec) -> None:
    loop = asyncio.get_running_loop()
    cluster = Cluster(spec.settings, spec.credentials)

    def follow_parent() -> None:
        for addresses in parent.messages(list[str]):
            loop.call_soon_threadsafe(cluster.set_addresses, addresses)

    Thread(target=follow_parent, daemon=True).start()
    model = ServedModel(spec.settings.served_model_name or spec.model, spec.model, spec.config)
    app = create_app(spec.settings, model, cluster)
    config = uvicorn.Config(app, log_config=None, access_log=False, timeout_keep_alive=KEEP_ALIVE_S)
    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(cluster.keep_time())
        listener = socket.socket(fileno=spec.socket_descriptor)
        tasks.create_task(uvicorn.Server(config).serve([listener]))
        await cluster.started.wait()
        parent.report(cluster.max_model_len)


def main(parent: Parent) -> None:
    uvloop.run(serve(parent, parent.read(RouterSpec)))


if __name__ == "__main__":
    run_child(main)
