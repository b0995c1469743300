"""`baton serve`: runs a cluster until it is told to stop."""

import asyncio
import json
import shlex
import socket

from baton.core.addresses import is_loopback
from baton_cli import launcher, signals


def serve(order: launcher.Order) -> None:
    with signals.interruptible(), launcher.listen(order.router.host, order.router.port) as listener:
        asyncio.run(_run(launcher.prepare(order), listener))


async def _run(plan: launcher.Plan, listener: socket.socket) -> None:
    signals.handle(drain=lambda: False)
    url = launcher.url_of(listener)
    async with launcher.launch(plan, listener) as cluster:
        signals.handle(cluster.drain)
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
    is_shut = not router.admin_key and (router.api_key or not is_loopback(router.host))
    needs = " (it needs --admin-key)" if is_shut else ""
    return (
        f"\nBaton is ready at {url} ({launcher.describe(plan)})\n\n"
        f"  {shlex.join(curl)}{key} -d {shlex.quote(json.dumps(body))}\n\n"
        f"Console: {url}/{needs}\n"
    )
