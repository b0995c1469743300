"""All that holds a rank's memory: built at the start, taken down for sleep, and built again."""

import gc
from itertools import count

import torch

from baton.core.desired_state import DesiredState, WorkerState
from baton.core.kv import KVLayout
from baton.core.node import Limits
from baton.core.settings import Device, DistributedBackend
from baton.core.weight_updates import (
    BeginUpdate,
    EndUpdate,
    LoadWeights,
    ServeWeights,
    TaskResult,
    UpdateBucket,
    ValidateCheckpoint,
    WeightUpdateRequest,
)
from baton.kernels.kv_layout import view_as_kv_cache
from baton.models.base import CausalLM
from baton.multimodal.idefics3 import Idefics3Processor
from baton.node.spec import NodeSpec
from baton.worker.grammar.compiler import GrammarCompiler
from baton.worker.memory_profile import swap_policy, warm_up
from baton.worker.model_runner import ModelRunner
from baton.worker.offload.host import HostStorage
from baton.worker.weights.store import WeightStore
from transfer import transports
from transfer.messager import CacheMessager
from transfer.pool import allocate
from transfer.transport import TransportConfig


class Worker:
    def __init__(
        self,
        node: NodeSpec,
        model: CausalLM,
        vocabulary: GrammarCompiler,
        limits: Limits,
        layout: KVLayout,
        num_blocks: int,
        host_blocks: int,
    ) -> None:
        self._node = node
        self._model = model
        self._shard = model.group.shard
        self._vocabulary = vocabulary
        self.processor = Idefics3Processor.for_model(node.config)
        self.limits = limits
        self.layout = layout
        self.num_blocks = num_blocks
        self.host_blocks = host_blocks
        self.swap_policy = swap_policy(model, layout.for_shard(self._shard), limits, node.engine)
        self._on_gpu = node.engine.device is Device.CUDA
        self._weights = WeightStore(model, node.config, node.endpoint, node.credentials.token)
        self._epochs = count(1)
        self._built: tuple[ModelRunner, CacheMessager] | None = self._build(lazily=False)
        if self._on_gpu:
            warm_up(self.runner, layout, limits)

    @property
    def runner(self) -> ModelRunner:
        assert self._built, "the node is asleep"
        return self._built[0]

    @property
    def messager(self) -> CacheMessager:
        assert self._built, "the node is asleep"
        return self._built[1]

    @property
    def condition(self) -> WorkerState:
        pool = (self.messager.handle,) if self._built else None
        return WorkerState(self._weights.id, self._weights.is_asleep, pool)

    def run_task(self, task: DesiredState | WeightUpdateRequest) -> TaskResult:
        match task:
            case DesiredState():
                self._refit(task)
            case ValidateCheckpoint(_, folder):
                return TaskResult(checkpoint_digest=self._weights.validate_checkpoint(folder))
            case ServeWeights(_, weights_id):
                return TaskResult(sources=(self._weights.serve_to_peer(weights_id),))
            case LoadWeights(_, weights, sources):
                self._weights.load(weights, sources[0] if sources else None)
            case BeginUpdate(_, tensors, conduit):
                self._weights.begin_update(tensors, conduit)
            case UpdateBucket():
                self._weights.write_bucket(task)
            case EndUpdate():
                self._weights.end_update()
        return TaskResult()

    def _refit(self, desired_state: DesiredState) -> None:
        weights = self._weights
        if weights.id != desired_state.weights.id:
            weights.invalidate()
        try:
            if desired_state.pool_asleep:
                try:
                    if self._built:
                        self._take_down()
                finally:  # the others have released theirs, and will wait for a new one
                    self._model.group.release()
            else:  # before anything that may fail on this rank alone, and leave the others waiting
                self._model.group.connect()
            if desired_state.weights_asleep:
                # What it has recorded points into the weights. That goes first: a rank that failed
                # to sleep and kept it would not join in the calls with which the others record.
                if self._built:
                    self._record_anew(self.runner, lazily=True)
                weights.end_update()  # of an update whose router died
                weights.sleep()
            elif weights.is_asleep:
                weights.wake()
            if not (desired_state.pool_asleep or self._built):
                self._built = self._build(lazily=True)
        finally:
            if self._on_gpu and (weights.is_asleep or not self._built):
                torch.cuda.empty_cache()

    def _build(self, lazily: bool) -> tuple[ModelRunner, CacheMessager]:
        node, engine, layout = self._node, self._node.engine, self.layout
        pool = allocate(layout.pool_spec(self.num_blocks, self._shard), engine.device, node.folder)
        kv_cache = view_as_kv_cache(pool.data, layout.for_shard(self._shard))
        tiers = [HostStorage(kv_cache, self.host_blocks)]
        runner = ModelRunner(self._model, kv_cache, self.limits, self._vocabulary, engine, tiers)
        self._record_anew(runner, lazily)
        site = TransportConfig(
            engine.device,
            node.credentials.token,
            node.endpoint.host,
            node.transfer.rdma_devices,
            advertised_host=node.endpoint.advertised_host,
        )
        started = transports.start(node.transfer.cache_transfer_protocol, pool, site)
        return runner, CacheMessager(pool, started, next(self._epochs))

    def _record_anew(self, runner: ModelRunner, lazily: bool) -> None:
        engine = self._node.engine
        has_gloo = self._shard.size > 1 and engine.distributed_backend is DistributedBackend.GLOO
        if engine.enforce_eager or has_gloo:  # neither a graph nor a tape can hold its calls
            return
        if self._on_gpu:
            runner.destroy_graphs()
            runner.capture_graphs(lazily)
        else:
            runner.use_cpu_graphs()

    def _take_down(self) -> None:
        """The pool goes with its last view, so nothing can be left pointing into freed memory."""
        # NCCL cannot release a communicator while a graph holds one of its calls, and waits for
        # ever. So the graphs go before anything here can fail, and not with their last reference.
        self.runner.destroy_graphs()
        if self._on_gpu:
            torch.cuda.synchronize()
        is_first = self.messager.handle.epoch == 1
        try:
            self.messager.shutdown()
        finally:
            self._built = None
        if is_first:  # it was frozen with all else that the start made
            gc.unfreeze()
        gc.collect()
        if is_first:
            gc.freeze()
        if self._on_gpu:  # cuBLAS keeps one for each stream that has been used
            torch._C._cuda_clearCublasWorkspaces()
