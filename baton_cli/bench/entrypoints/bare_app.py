"""A minimal ASGI app that streams fixed events: the baseline for the router's cost per token."""

import asyncio

from starlette.types import Receive, Scope, Send

from baton_cli.launch.child_process import ParentPipe
from router.http.server import serve_http


async def main(parent: ParentPipe, events: list[str], step_s: float, listener: int) -> None:
    """Answers every request on the socket `listener` with the events, one at each step."""
    parent.exit_with_parent()
    chunks = [event.encode() for event in events]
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
        tasks.create_task(serve_http(app, listener))
        await asyncio.sleep(0)  # let the server import its modules before it is timed
        parent.send(True)
        while True:
            await asyncio.sleep(step_s)
            step.set_result(None)
            step = loop.create_future()
