"""One rank's half of the KV store: it moves blocks between the pool and the store process."""

import asyncio
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import compress
from threading import Event, Thread

import torch

from baton.core.kv_store import (
    READ_BUFFERS,
    WRITE_BUFFERS,
    StoreCommand,
    StoreCopied,
    StoreEvent,
    StoreOp,
    StoreReply,
)
from baton.kernels.events import DeviceEvent
from baton.kernels.kv_layout import KVCache
from baton.kv_store.client import StoreClient
from baton.kv_store.protocol import StoreConfig
from baton.worker.offload.staging import StagingCopier, allocate_staging

OnStoreEvent = Callable[[StoreEvent], None]


@dataclass
class _Call:
    """A command, and what has come of it so far."""

    command: StoreCommand
    on_event: OnStoreEvent
    start_s: float
    done: bytearray
    end: int = 0
    damaged_entries: int = 0
    is_copied: bool = False  # of a write

    def report_copied(self) -> None:
        if self.command.op is StoreOp.WRITE and not self.is_copied:
            self.is_copied = True
            self.on_event(StoreCopied(self.command.number))


class StoreWorker:
    """Carries out rank 0's store commands on a thread of its own, beside the steps.

    That thread makes every copy to and from the pool, and waits for it. So it can answer a command
    at any moment, whatever the store process is doing, and then leaves its blocks alone.
    """

    def __init__(self, config: StoreConfig) -> None:
        """Waits until the store has been reached, or has been found to be down."""
        self.device = torch.device("cuda" if config.on_gpu else "cpu")
        self._slots = config.buffer_slots
        descriptor, self._staging = allocate_staging(config)
        self._client = StoreClient(config, descriptor, self._fail_all)
        self._copier: StagingCopier | None = None
        self._calls: dict[int, _Call] = {}  # that have no reply yet
        self._commands = asyncio.Queue[tuple[_Call, DeviceEvent | None] | None]()
        # The buffer that was used last is used next, so that on a CPU few become resident.
        self._read_buffers = asyncio.LifoQueue[int]()
        for buffer in range(READ_BUFFERS):
            self._read_buffers.put_nowait(buffer)
        self._write_buffers = list(range(READ_BUFFERS, READ_BUFFERS + WRITE_BUFFERS))
        started = Event()
        self._thread = Thread(None, asyncio.run, "store", [self._serve(started)], daemon=True)
        self._thread.start()
        started.wait()

    def close(self) -> None:
        """Ends the thread, and with it the store process."""
        self._loop.call_soon_threadsafe(self._commands.put_nowait, None)
        self._thread.join()

    def set_pool(self, kv_cache: KVCache | None) -> None:
        """Uses a new pool, or lets go of the old one. No read or write may be without a reply."""
        self._copier = StagingCopier(kv_cache, self._staging) if kv_cache else None

    def start(
        self, command: StoreCommand, on_event: OnStoreEvent, after: DeviceEvent | None = None
    ) -> None:
        """Starts a command once the device has reached `after`. Any thread may call it."""
        call = _Call(command, on_event, time.monotonic(), bytearray(len(command.keys)))
        self._loop.call_soon_threadsafe(self._commands.put_nowait, (call, after))

    async def _serve(self, started: Event) -> None:
        self._loop = asyncio.get_running_loop()
        async with asyncio.TaskGroup() as tasks:  # so that a task's exception ends the rank
            client = tasks.create_task(self._client.run())
            await self._client.has_started.wait()
            started.set()
            while item := await self._commands.get():
                call, after = item
                if after:
                    after.wait()
                if call.command.op is not StoreOp.CANCEL:
                    self._calls[call.command.number] = call
                    tasks.create_task(self._run(call))
                elif read := self._calls.get(call.command.number):
                    self._answer(read)
            client.cancel()

    async def _run(self, call: _Call) -> None:
        match call.command.op:
            case _ if self._client.problem or not self._is_open(call):
                self._answer(call, self._client.problem)
            case StoreOp.READ:
                starts = range(0, len(call.command.keys), self._slots)
                batches = iter(starts)
                await asyncio.gather(*(self._read(call, batches) for _ in starts[:READ_BUFFERS]))
                self._answer(call)
            case StoreOp.WRITE:
                await self._write(call)
            case _:
                self._pass_on(call, await self._client.call(call.command))

    async def _read(self, call: _Call, starts: Iterator[int]) -> None:
        """Reads batches until none is left. It gives up its buffer after each, for other reads."""
        for start in starts:
            buffer = await self._read_buffers.get()
            if self._is_open(call):
                await self._read_batch(call, slice(start, start + self._slots), buffer)
            self._read_buffers.put_nowait(buffer)
            await asyncio.sleep(0)  # or it would take the buffer again before those that wait

    async def _read_batch(self, call: _Call, batch: slice, buffer: int) -> None:
        keys, blocks = call.command.keys[batch], call.command.blocks[batch]
        reply = await self._client.call(self._in_buffer(StoreOp.READ, keys, buffer))
        call.damaged_entries += reply.damaged_entries
        if reply.error:
            self._answer(call, reply.error)
        if self._is_open(call) and any(reply.done):
            assert self._copier, "a pool stays while a read holds blocks"
            slots = list(compress(range(len(keys)), reply.done))
            self._copier.load(buffer, slots, list(compress(blocks, reply.done)))
            call.done[batch] = reply.done

    async def _write(self, call: _Call) -> None:
        command = call.command
        if not self._write_buffers:
            self._answer(call, "earlier writes have not ended")
            return
        assert self._copier, "a pool stays while a write holds blocks"
        self._copier.save(buffer := self._write_buffers.pop(), command.blocks)
        call.report_copied()
        reply = await self._client.call(self._in_buffer(StoreOp.WRITE, command.keys, buffer))
        self._write_buffers.append(buffer)
        self._pass_on(call, reply)

    def _in_buffer(self, op: StoreOp, keys: tuple[bytes, ...], buffer: int) -> StoreCommand:
        first = buffer * self._slots
        return StoreCommand(0, op, keys, tuple(range(first, first + len(keys))))

    def _is_open(self, call: _Call) -> bool:
        return call.command.number in self._calls

    def _pass_on(self, call: _Call, reply: StoreReply) -> None:
        call.end, call.done = reply.end, bytearray(reply.done) or call.done
        self._answer(call, reply.error)

    def _answer(self, call: _Call, error: str | None = None) -> None:
        """Sends the command's one reply, with what it has achieved so far."""
        if self._calls.pop(number := call.command.number, None):
            call.report_copied()
            time_s = time.monotonic() - call.start_s
            done, damaged = bytes(call.done), call.damaged_entries
            call.on_event(StoreReply(number, done, call.end, damaged, time_s, error))

    def _fail_all(self, problem: str) -> None:
        for call in list(self._calls.values()):
            self._answer(call, problem)
