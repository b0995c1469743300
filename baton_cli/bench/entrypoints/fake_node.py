"""A node without a model, for timing the router alone."""

import asyncio
import os
import random
from contextlib import suppress

from baton.core.kv import CacheSpec, Fingerprint, KVLayout
from baton.core.messages import Abort, Accepted, Ended, Message, Submit, TokenBatch, TokenOutput
from baton.core.node import (
    BlockCounts,
    FreeCapacity,
    Limits,
    NodeInfo,
    NodeRole,
    NodeState,
    NodeStatus,
)
from baton.core.request import FinishReason, Token
from baton.wire import codec, streams
from baton.wire.credentials import Credentials
from baton_cli.launch.child_process import ParentPipe

_NAME = "fake-node"
_PLENTY = 1 << 20  # blocks, sequences and tokens, so that the router never sees a limit


class FakeNode:
    """Speaks a node's gRPC protocol, and gives each request a random token at every step."""

    def __init__(
        self, tokenizer: str, vocab_size: int, step_s: float, credentials: Credentials
    ) -> None:
        self._tokenizer, self._vocab_size, self._step_s = tokenizer, vocab_size, step_s
        self._random = random.Random(0)
        self._running: dict[int, range] = {}  # each attempt's remaining output positions
        self.server, port = streams.listen("127.0.0.1:0", credentials, _NAME, self._serve)
        self.address = f"127.0.0.1:{port}"

    async def _serve(self, stream: streams.Stream, outbox: asyncio.Queue[bytes]) -> None:
        def send(messages: list[Message]) -> None:
            outbox.put_nowait(codec.encode([*messages, self._status()]))

        async def keep_stepping() -> None:
            while True:
                await asyncio.sleep(self._step_s)
                send(self._step())

        with suppress(streams.StreamClosedError):
            await stream.receive()  # the router subscribes
            send([self._info()])
            stepping = asyncio.create_task(keep_stepping())
            try:
                while True:
                    send(self._answer(codec.decode(await stream.receive())))
            finally:
                stepping.cancel()

    def _answer(self, messages: list[Message]) -> list[Message]:
        answers: list[Message] = []
        for message in messages:
            match message:
                case Submit(attempt, request):
                    self._running[attempt] = range(request.params.max_tokens)
                    answers.append(Accepted(attempt))
                case Abort(attempt) if self._running.pop(attempt, None):
                    answers.append(Ended(attempt))
        return answers

    def _step(self) -> list[Message]:
        rows = []
        endings: list[Message] = []
        for attempt, positions in list(self._running.items()):
            token_id = self._random.randrange(self._vocab_size)
            if len(positions) > 1:
                self._running[attempt] = positions[1:]
                rows.append((attempt, positions[0], token_id, 0))
            else:
                del self._running[attempt]
                last = TokenOutput(attempt, positions[0], Token(token_id), FinishReason.LENGTH)
                endings += [last, Ended(attempt)]
        return [TokenBatch(*zip(*rows, strict=True)), *endings] if rows else endings

    def _info(self) -> NodeInfo:
        return NodeInfo(
            id=_NAME,
            incarnation=_NAME,
            role=NodeRole.MIXED,
            host="localhost",
            address=self.address,
            front_pid=os.getpid(),
            ranks=(),
            fingerprint=Fingerprint(_NAME, KVLayout.of([CacheSpec(1, 1)], 16, "none", 2)),
            limits=Limits(_PLENTY, _PLENTY, _PLENTY, self._vocab_size),
            tokenizer=self._tokenizer,
        )

    def _status(self) -> NodeStatus:
        return NodeStatus(
            state=NodeState.READY,
            running=len(self._running),
            waiting=0,
            blocks=BlockCounts(_PLENTY, _PLENTY, 0, 0, 0),
            free_capacity=FreeCapacity(_PLENTY, _PLENTY),
            computed_tokens=0,
            preemptions=0,
        )


async def main(
    parent: ParentPipe, tokenizer: str, vocab_size: int, step_s: float, credentials: Credentials
) -> None:
    """Serves, and tells the parent where. `tokenizer` is the digest that the router expects."""
    parent.exit_with_parent()
    node = FakeNode(tokenizer, vocab_size, step_s, credentials)
    await node.server.start()
    parent.send(node.address)
    await node.server.wait_for_termination()
