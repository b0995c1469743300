"""Compares the router's CPU time per streamed token with that of a bare ASGI app."""

import asyncio
import json
import random
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from functools import partial

import psutil

from baton.checkpoint.config import ModelConfig
from baton.checkpoint.tokenizer import tokenizer_digest
from baton.core.settings import RouterSettings
from baton.wire.credentials import Credentials
from baton_cli.api_client import COMPLETIONS, ApiClient
from baton_cli.bench.harness import running_child
from baton_cli.bench.specs import FAKE_MODEL_NAME, BareAppSpec, FakeNodeSpec
from baton_cli.flags import ServerSettings
from baton_cli.launch import launcher
from baton_cli.launch.child_process import ChildProcess
from router.spec import RouterSpec

STREAMS, PROMPT_TOKENS, OUTPUT_TOKENS = 256, 128, 200
_ROUNDS = 3  # after one to warm up
_STEP_S = 0.02  # about a GPU's decode step at this many streams
_ROUTER = RouterSettings(port=0, served_model_name=FAKE_MODEL_NAME)


class MeteredServer:
    """An HTTP server in a child process, with the chunks it has sent and the CPU time that took."""

    def __init__(self, url: str, process: ChildProcess) -> None:
        self.process = process
        self._url = url
        self.chunks, self.cpu_s = 0, 0.0

    async def run_round(self, body: bytes, is_warm_up: bool = False) -> list[str]:
        """Sends `STREAMS` requests at once, and returns the events of the longest answer."""
        cpu_times = psutil.Process(self.process.pid).cpu_times
        async with ApiClient(ServerSettings(self._url)) as client:
            before = cpu_times()
            streams = await asyncio.gather(
                *(client.record(COMPLETIONS, body) for _ in range(STREAMS))
            )
            after = cpu_times()
        answers = [stream.raw_events() for stream in streams]
        if not is_warm_up:
            self.chunks += sum(map(len, answers))
            self.cpu_s += after.user + after.system - before.user - before.system
        return max(answers, key=len)


async def compare(
    config: ModelConfig, credentials: Credentials
) -> tuple[MeteredServer, MeteredServer]:
    """Loads the real router, on a fake node, and the bare app. Returns their totals.

    Tokens that share a chunk count as one, so the router gains nothing by falling behind.
    """
    prompt = random.Random(0).choices(range(config.vocab_size), k=PROMPT_TOKENS)
    fields = {"prompt": prompt, "max_tokens": OUTPUT_TOKENS, "ignore_eos": True, "stream": True}
    body = json.dumps(fields).encode()
    node_spec = FakeNodeSpec(
        tokenizer_digest(config.folder), config.vocab_size, _STEP_S, credentials
    )
    router_spec = partial(RouterSpec, FAKE_MODEL_NAME, config, _ROUTER, credentials=credentials)
    async with (
        running_child("baton_cli.bench.entrypoints.fake_node", node_spec) as node,
        _running_server("baton_cli.launch.entrypoints.router", router_spec) as router,
    ):
        router.process.send([await node.receive(str)])
        await router.process.receive(int)
        app_spec = partial(BareAppSpec, await router.run_round(body, is_warm_up=True), _STEP_S)
        async with _running_server("baton_cli.bench.entrypoints.bare_app", app_spec) as bare:
            await bare.process.receive(bool)
            await bare.run_round(body, is_warm_up=True)
            for server in (router, bare) * _ROUNDS:  # alternate, so that noise affects both alike
                await server.run_round(body)
    return router, bare


@asynccontextmanager
async def _running_server(
    module: str, spec_for_socket: Callable[[int], object]
) -> AsyncIterator[MeteredServer]:
    with launcher.listen(_ROUTER.host, 0) as listener:
        descriptor = listener.fileno()
        async with running_child(module, spec_for_socket(descriptor), [descriptor]) as child:
            yield MeteredServer(launcher.url_of(listener), child)
