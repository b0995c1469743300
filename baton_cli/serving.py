"""`baton serve`: runs a cluster until it is told to stop."""

import asyncio
import json
import shlex
import signal
import socket
from contextlib import suppress

from baton.telemetry import logs
from baton_cli import launcher

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def serve(order: launcher.Order) -> None:
    logs.configure("launcher")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # until the event loop takes over
    with suppress(KeyboardInterrupt, asyncio.CancelledError), launcher.listen(order.router) as port:
        asyncio.run(_run(launcher.prepare(order), port))


async def _run(plan: launcher.Plan, listener: socket.socket) -> None:
    this_task = asyncio.current_task()
    assert this_task

    def stop() -> None:
        if not this_task.cancelling():  # a second Ctrl-C must not cut the clean-up short
            this_task.cancel()

    for number in _STOP_SIGNALS:
        if number is not signal.SIGHUP or signal.getsignal(number) is not signal.SIG_IGN:  # nohup
            asyncio.get_running_loop().add_signal_handler(number, stop)
    url = launcher.url_of(listener)
    async with launcher.launch(plan, listener) as cluster:
        print(_welcome(plan, url), flush=True)
        await cluster.supervise()


def _welcome(plan: launcher.Plan, url: str) -> str:
    router = plan.order.router
    body = {
        "model": router.served_model_name or plan.order.model,
        "messages": [{"role": "user", "content": "What is a relay race?"}],
        "max_tokens": 64,
    }
    curl = ["curl", f"{url}/v1/chat/completions", "-H", "Content-Type: application/json"]
    key = ' -H "Authorization: Bearer $BATON_API_KEY"' if router.api_key else ""
    return (
        f"\nBaton is ready at {url} ({launcher.describe(plan)})\n\n"
        f"  {shlex.join(curl)}{key} -d {shlex.quote(json.dumps(body))}\n"
    )
