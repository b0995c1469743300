"""A minimal ASGI app that streams fixed events: the baseline for the router's cost per token."""

import asyncio

import uvloop
from starlette.types import Receive, Scope, Send

from baton_cli.bench.specs import BareAppSpec
from baton_cli.launch.child_process import ParentPipe, run_child
from router.http.server import serve_http


async def serve(parent: ParentPipe, spec: BareAppSpec) -> None:
    chunks = [event.encode() for event in spec.events]
    loop = asyncio.get_running_loop()
    step = loop.create_future()  # shared by all streams, which is the cheapest way to wait

    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        await receive()
        headers = [(b"content-type", b"text/event-stream")]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        for chunk in chunks[:-1]:
            await step
            await send({"type": "http.response.body", "body": chunk, "more_body": True})
        await step
        await send({"type": "http.response.body", "body": chunks[-1] + b"data: [DONE]\n\n"})

    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(serve_http(app, spec.socket_descriptor))
        await asyncio.sleep(0)  # let the server import its modules before it is timed
        parent.send(True)
        while True:
            await asyncio.sleep(spec.step_s)
            step.set_result(None)
            step = loop.create_future()


def main(parent: ParentPipe) -> None:
    spec = parent.receive(BareAppSpec)
    parent.exit_with_parent()
    uvloop.run(serve(parent, spec))


if __name__ == "__main__":
    run_child(main)
