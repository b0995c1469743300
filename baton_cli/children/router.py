"""The router's process."""

import asyncio
import gc
import sys
from threading import Thread

import uvloop

from baton_cli.children.http_server import serve_http
from baton_cli.children.pipes import Parent, run_child
from baton_cli.children.specs import RouterSpec
from router.api.served_model import ServedModel
from router.app import create_app
from router.cluster import Cluster

# While a thread prepares a long prompt, the event loop waits this long each time that it needs the
# GIL, which is several times a step. Python's default is 5 ms.
SWITCH_INTERVAL_S = 0.0002
# A step makes a few short-lived objects for each stream. At Python's 700, each would be collected.
YOUNG_OBJECTS = 20_000


async def serve(parent: Parent, spec: RouterSpec) -> None:
    loop = asyncio.get_running_loop()
    cluster = Cluster(spec.settings, spec.credentials)

    def follow_parent() -> None:
        for addresses in parent.messages(list[str]):
            loop.call_soon_threadsafe(cluster.set_addresses, addresses)

    Thread(target=follow_parent, daemon=True).start()
    model = ServedModel(spec.model, spec.config, spec.settings)
    app = create_app(spec.settings, model, cluster)
    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(cluster.keep_time())
        tasks.create_task(serve_http(app, spec.socket_descriptor))
        await cluster.started.wait()
        parent.report(cluster.max_model_len)


def main(parent: Parent) -> None:
    sys.setswitchinterval(SWITCH_INTERVAL_S)
    gc.set_threshold(YOUNG_OBJECTS)
    uvloop.run(serve(parent, parent.read(RouterSpec)))


if __name__ == "__main__":
    run_child(main)
