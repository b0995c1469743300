"""Rank 0's loop: it feeds events to the node's state machine, and carries out its actions.

Whatever can block has a thread of its own, and reports back through one inbox. So the loop
answers peers and schedules the next step while the current one runs.
"""

import logging
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from queue import Empty, SimpleQueue
from threading import Thread

import psutil
import zmq

from baton.core.kv_transfer import TransferEvent
from baton.core.messages import Message, ProbeTransferReply
from baton.engine.step import LaunchedStep, LayerHook, Step
from baton.kv_cache.tiers.base import Swap
from baton.multimodal.preprocess_pool import PreprocessPool
from baton.node import link
from baton.node.events import (
    Action,
    AllowWrites,
    AnswerProbe,
    CancelPreprocess,
    CloseChannel,
    Dial,
    Disconnect,
    Event,
    Exit,
    ForbidWrites,
    KillWriter,
    LaunchStep,
    OpenChannel,
    PeerExited,
    PeerLost,
    PrepareSequence,
    PreprocessDone,
    PreprocessMedia,
    Received,
    Restart,
    Send,
    SequencePrepared,
    StepDone,
    SwapDone,
    Tick,
    WatchExit,
    WorkerTask,
    WorkerTaskDone,
)
from baton.node.executor.executor import Executor
from baton.node.executor.kv_sender import ShardedKVSender
from baton.node.link import Frame, FrameKind
from baton.node.node_core import NodeCore
from baton.telemetry.processes import kill, pid_scope, wait_for_exit
from baton.wire import codec

log = logging.getLogger(__name__)

TICK_S = 1.0


class EngineLoop:
    def __init__(self, folder: Path, core: NodeCore, executor: Executor) -> None:
        self._core = core
        self._executor, self._worker = executor, executor.worker
        self._inbox: SimpleQueue[Event | Frame] = SimpleQueue()
        specs = [share.spec for share in executor.condition.pool or ()]
        self._messager = ShardedKVSender(lambda: executor.messagers, specs, self._inbox.put)
        self._to_launch: SimpleQueue[tuple[Step, LayerHook | None] | Swap | None] = SimpleQueue()
        self._to_collect: SimpleQueue[tuple[Step, LaunchedStep]] = SimpleQueue()
        self._swaps: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._preparers = ThreadPoolExecutor(4, "prepare")
        self._preprocess_pool = PreprocessPool(executor.worker.processor)
        self._chores = ThreadPoolExecutor(1, "chore")
        context = zmq.Context()
        self._from_front = link.unbounded(context.socket(zmq.PULL))
        self._from_front.bind(link.rank_address(folder))
        self._to_front = link.unbounded(context.socket(zmq.PUSH))
        self._to_front.connect(link.front_address(folder))

    def run(self) -> None:
        """Returns if the node has to start again with new memory.

        Steps are launched from the calling thread: torch keeps what a warm-up builds per thread.
        """
        for job in (self._listen, self._decide, self._collect, self._collect_swaps):
            Thread(target=job, daemon=True).start()
        while work := self._to_launch.get():
            if isinstance(work, Swap):
                self._swaps.put(self._executor.swap(work))
            else:
                self._to_collect.put((work[0], self._executor.launch(*work)))

    def _decide(self) -> None:
        last_tick_s = time.monotonic()
        while True:
            events = self._gather(timeout_s=max(last_tick_s + TICK_S - time.monotonic(), 0))
            if (elapsed_s := time.monotonic() - last_tick_s) >= TICK_S:
                last_tick_s += elapsed_s
                events.append(Tick(elapsed_s))
                self._executor.barrier()
                self._tell_front(Frame(FrameKind.HEARTBEAT, "", codec.encode(self._core.pulse())))
            self._perform(self._core.handle_events(events))

    def _gather(self, timeout_s: float) -> list[Event]:
        """Waits for something to happen, and returns all that has."""
        try:
            items = [self._inbox.get(timeout=timeout_s)]
        except Empty:
            return []
        items += [self._inbox.get() for _ in range(self._inbox.qsize())]
        events: list[Event] = []
        for item in items:
            if isinstance(item, Frame):
                events += self._read(item)
            elif isinstance(item, TransferEvent):
                events += self._messager.merge_event(item)
            else:
                events.append(item)
        return events

    def _read(self, frame: Frame) -> list[Event]:
        if frame.kind is FrameKind.CLOSE:
            return [PeerLost(frame.peer)]
        try:
            return [Received(frame.peer, message) for message in codec.decode(frame.body)]
        except codec.MalformedError as error:
            log.warning("closing the stream of %s: %s", frame.peer, error)
            self._tell_front(Frame(FrameKind.CLOSE, frame.peer))
            return []

    def _perform(self, actions: list[Action]) -> None:
        mail: defaultdict[str, list[Message]] = defaultdict(list)
        has_allowed = False
        for action in actions:
            match action:
                case Send(peer, message):
                    mail[peer].append(message)
                case LaunchStep(step, transfers):
                    hook = self._messager.send_blocks(transfers) if transfers else None
                    self._to_launch.put((step, hook))
                case Swap():
                    self._to_launch.put(action)
                case PrepareSequence():
                    self._preparers.submit(self._prepare, action)
                case PreprocessMedia():
                    self._cut(action)
                case CancelPreprocess(digest):
                    self._preprocess_pool.stop(digest)
                case Dial(incarnation, address):
                    self._tell_front(Frame(FrameKind.DIAL, incarnation, address.encode()))
                case Disconnect(peer):
                    self._tell_front(Frame(FrameKind.CLOSE, peer))
                case WorkerTask():
                    self._chores.submit(self._do, action)
                case Restart():
                    self._to_launch.put(None)
                case AllowWrites(grant, blocks):
                    self._messager.allow(grant, blocks)
                    has_allowed = True
                case ForbidWrites(grant):
                    self._messager.forbid(grant)
                case AnswerProbe(peer):
                    checksum = self._worker.messager.probe_checksum()
                    mail[peer].append(ProbeTransferReply(self._worker.messager.handle, checksum))
                case WatchExit(_, ranks) if all(rank.scope == pid_scope() for rank in ranks):
                    self._watch(action)
                case KillWriter():
                    _kill(action)
                case OpenChannel(peer, pool):
                    self._messager.open(peer, pool)
                case CloseChannel(peer):
                    self._messager.close(peer)
        if has_allowed:  # no grant goes out before every rank knows of it, and of those it ends
            self._executor.barrier()
        for peer, messages in mail.items():
            for envelope in codec.envelopes(messages):
                self._tell_front(Frame(FrameKind.DATA, peer, envelope))
        if actions and isinstance(actions[-1], Exit):
            self._tell_front(Frame(FrameKind.DRAINED, ""))

    def _tell_front(self, frame: Frame) -> None:
        self._to_front.send(frame.to_bytes())

    def _listen(self) -> None:
        while True:
            self._inbox.put(Frame.from_bytes(self._from_front.recv()))

    def _collect(self) -> None:
        while True:
            self._inbox.put(_outcome(*self._to_collect.get()))  # keeps no tensor while it waits

    def _collect_swaps(self) -> None:
        while True:
            self._swaps.get()()
            self._inbox.put(SwapDone())

    def _prepare(self, action: PrepareSequence) -> None:
        try:
            self._worker.runner.prepare(action.sequence.request)
        finally:
            self._inbox.put(SequencePrepared(action.sequence))

    def _cut(self, action: PreprocessMedia) -> None:
        def tell(pixels: tuple[bytes, ...], error: str | None) -> None:
            self._inbox.put(PreprocessDone(action.item.digest, pixels, error))

        self._preprocess_pool.start(action.item, action.data, tell)

    def _do(self, chore: WorkerTask) -> None:
        self._inbox.put(WorkerTaskDone(chore, *self._executor.run_task(chore.request)))

    def _watch(self, watch: WatchExit) -> None:
        def wait() -> None:
            for rank in watch.ranks:
                wait_for_exit(rank)
            self._inbox.put(PeerExited(watch.incarnation))

        Thread(target=wait, daemon=True).start()


def _kill(writer: KillWriter) -> None:
    log.warning(
        "killing %s: it is frozen, keeps too many blocks in quarantine, and has this pool open",
        writer.node_id,
    )
    for rank in writer.ranks:
        try:
            kill(rank)
        except psutil.AccessDenied:
            log.error("not allowed to kill process %d; kill it to end the quarantine", rank.pid)


def _outcome(step: Step, launched: LaunchedStep) -> StepDone:
    return StepDone(step, launched.result(), launched.timing())
