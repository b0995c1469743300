"""All that holds a rank's memory: built at the start, taken down for sleep, and built again."""

import gc
from itertools import count

import torch

from baton.core.errands import Errand, Fetch, Inspect, Lend, Plug, Pour, Unplug
from baton.core.kv import KVLayout
from baton.core.node import Limits
from baton.core.regime import Regime
from baton.core.settings import Device, DistributedBackend
from baton.engine.runner import ModelRunner
from baton.engine.sizing import swap_policy, warm_up
from baton.engine.vocabulary import Vocabulary
from baton.engine.weights import WeightStore
from baton.kernels.cache import as_cache
from baton.media.tiling import Tiling
from baton.models.base import CausalModel
from baton.node.events import Condition
from baton_cli.children.specs import NodeSpec
from transfer import transports
from transfer.messager import CacheMessager
from transfer.pool import allocate
from transfer.transport import Site


class Plant:
    def __init__(
        self,
        node: NodeSpec,
        model: CausalModel,
        vocabulary: Vocabulary,
        limits: Limits,
        layout: KVLayout,
        num_blocks: int,
        host_blocks: int,
    ) -> None:
        self._node = node
        self._model = model
        self._shard = model.group.shard
        self._vocabulary = vocabulary
        self.tiling = Tiling.of(node.config)
        self.limits = limits
        self.layout = layout
        self.num_blocks = num_blocks
        self.host_blocks = host_blocks
        self.swap_policy = swap_policy(model, layout.on(self._shard), limits, node.engine)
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
    def condition(self) -> Condition:
        pool = (self.messager.handle,) if self._built else None
        return Condition(self._weights.id, self._weights.is_asleep, pool)

    def do(self, task: Regime | Errand) -> str | None:
        match task:
            case Regime():
                self._refit(task)
            case Inspect(_, folder):
                return self._weights.inspect(folder)
            case Lend(_, weights_id):
                return self._weights.lend(weights_id)
            case Fetch(_, weights, lender):
                self._weights.fetch(weights, lender)
            case Plug(_, tensors, conduit):
                self._weights.plug(tensors, conduit)
            case Pour():
                self._weights.pour(task)
            case Unplug():
                self._weights.unplug()
        return None

    def _refit(self, regime: Regime) -> None:
        weights = self._weights
        if weights.id != regime.weights.id:
            weights.forget()
            if self._built:
                self.runner.forget_pictures()
        try:
            if regime.pool_asleep:
                try:
                    if self._built:
                        self._take_down()
                finally:  # the others have released theirs, and will wait for a new one
                    self._model.group.release()
            else:  # before anything that may fail on this rank alone, and leave the others waiting
                self._model.group.connect()
            if regime.weights_asleep:
                # What it has recorded points into the weights. That goes first: a rank that failed
                # to sleep and kept it would not join in the calls with which the others record.
                if self._built:
                    self._record_anew(self.runner, lazily=True)
                weights.unplug()  # of an update whose router died
                weights.sleep()
            elif weights.is_asleep:
                weights.wake()
            if not (regime.pool_asleep or self._built):
                self._built = self._build(lazily=True)
        finally:
            if self._on_gpu and (weights.is_asleep or not self._built):
                torch.cuda.empty_cache()

    def _build(self, lazily: bool) -> tuple[ModelRunner, CacheMessager]:
        node, engine, layout = self._node, self._node.engine, self.layout
        pool = allocate(layout.pool(self.num_blocks, self._shard), engine.device, node.folder)
        runner = ModelRunner(
            self._model,
            as_cache(pool.data, layout.on(self._shard)),
            self.limits,
            self._vocabulary,
            self.host_blocks,
            engine.max_encoder_cache,
        )
        self._record_anew(runner, lazily)
        site = Site(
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
            runner.use_tapes()

    def _take_down(self) -> None:
        """The pool goes with its last view, so nothing can be left pointing into freed memory."""
        # NCCL cannot release a communicator while a graph holds one of its calls, and waits for
        # ever. So the graphs go before anything here can fail, and not with their last reference.
        self.runner.destroy_graphs()
        if self._on_gpu:
            torch.cuda.synchronize()
        is_first = self.messager.handle.epoch == 1
        try:
            self.messager.shut()
        finally:
            self._built = None
        if is_first:  # it was frozen with all else that the start made
            gc.unfreeze()
        gc.collect()
        if is_first:
            gc.freeze()
        if self._on_gpu:  # cuBLAS keeps one for each stream that has been used
            torch._C._cuda_clearCublasWorkspaces()
