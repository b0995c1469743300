"""Puts a rank together: model, pool, runner, scheduler, roles and cache messager."""

import gc
import logging
import os
import socket
import time
from collections.abc import Callable
from functools import cache, partial

import torch

from baton.checkpoint.digests import WeightsDigest
from baton.checkpoint.identity import RANDOM_WEIGHTS, checkpoint_settings
from baton.checkpoint.tokenizer import tokenizer_digest
from baton.core.checkpoint import Checkpoint
from baton.core.desired_state import NO_WEIGHTS_ID, DesiredState, WeightsInfo
from baton.core.errors import BatonError
from baton.core.kv import Fingerprint
from baton.core.node import Limits, NodeInfo
from baton.core.settings import DEFAULT_TOKEN_BUDGET, Device, EngineSettings, LoadFormat
from baton.core.speculation import uses_mtp
from baton.core.units import GIB, gib
from baton.distributed.tensor_parallel import TensorParallelGroup
from baton.engine.chunk_sizer import ChunkSizer
from baton.engine.encoder_cache import EncoderCacheManager
from baton.engine.scheduler import Scheduler
from baton.engine.speculation.speculator import Speculator
from baton.kv_cache.block_pool import BlockPool
from baton.kv_cache.manager import KVCacheManager
from baton.kv_cache.tiers.host import HostTier
from baton.models.loader import load_model
from baton.multimodal.idefics3 import Idefics3Processor
from baton.node.engine_loop import EngineLoop
from baton.node.executor import init_distributed
from baton.node.executor.executor import Executor
from baton.node.executor.worker_loop import WorkerLoop
from baton.node.node_core import NodeCore
from baton.node.spec import NodeSpec, RankSpec
from baton.telemetry.processes import identify_process
from baton.worker.cuda_graphs import PIECEWISE_GRAPH_SIZES
from baton.worker.grammar.compiler import GrammarCompiler
from baton.worker.memory_profile import kv_layout_of, size_pool
from baton.worker.worker import Worker
from decode_node.role import DecodeRole
from prefill_node.role import PrefillRole

log = logging.getLogger(__name__)

_CHEAP_TOKENS = {Device.CUDA: 128, Device.CPU: 16}  # in a step, beside reading the weights


def assemble(spec: RankSpec) -> tuple[EngineLoop | WorkerLoop, str]:
    """Returns the rank's loop, and the digest of the weights that the node first started from."""
    node = spec.node
    digest = _start_hashing(node)
    if node.engine.device is Device.CPU and len(node.environments) > 1:  # they compute at once
        torch.set_num_threads(max(torch.get_num_threads() // len(node.environments), 1))
    try:
        loop = _follower(node, spec.rank, digest) if spec.rank else _leader(spec, digest)
    except torch.OutOfMemoryError as error:
        raise BatonError(
            f"too little memory: {node.id} ran out of it on the GPU while starting; lower "
            "--gpu-memory-utilization or --max-num-batched-tokens, or run fewer nodes"
        ) from error
    gc.freeze()  # a full collection would walk all of torch's objects between two steps
    return loop, node.weights_digest or digest()


def _start_hashing(node: NodeSpec) -> Callable[[], str]:
    """Returns a function that waits for the digest of the weight files."""
    if node.load_format is LoadFormat.DUMMY:
        return lambda: RANDOM_WEIGHTS
    return cache(WeightsDigest(node.config.folder).result)


def _leader(spec: RankSpec, digest: Callable[[], str]) -> EngineLoop:
    node, engine = spec.node, spec.node.engine
    group, followers, others = init_distributed.lead(node)
    worker = _worker(node, group, digest)
    executor = Executor(worker, followers)
    pool = executor.condition.pool
    assert pool
    size = gib(sum(share.spec.size_bytes for share in pool))
    log.info(f"{worker.num_blocks:,} KV blocks of {engine.block_size} tokens, {size}")

    drafter = "mtp" if uses_mtp(engine.speculative_config) else ""
    checkpoint = Checkpoint(node.weights_digest or digest(), checkpoint_settings(node.config))
    weights = WeightsInfo(executor.condition.weights_id)
    info = NodeInfo(
        id=node.id,
        incarnation=spec.incarnation,
        role=node.role,
        host=socket.gethostname(),
        address=spec.address,
        front_pid=spec.front_pid,
        ranks=(identify_process(os.getpid()), *others),
        fingerprint=Fingerprint(
            checkpoint.id(weights), worker.layout, weights=weights.id, drafter=drafter
        ),
        limits=worker.limits,
        tokenizer=tokenizer_digest(node.config.folder),
        caches_prefixes=engine.enable_prefix_caching,
        transports=tuple(address.transport for address in pool[0].addresses),
        checkpoint=checkpoint,
        started_unix_s=time.time(),
    )
    blocks, limits = BlockPool(worker.num_blocks), worker.limits
    tiers = [HostTier(blocks, worker.host_blocks, worker.swap_policy)]
    scheduler = Scheduler(
        KVCacheManager(info.fingerprint, blocks, tiers, engine.enable_prefix_caching),
        limits,
        _speculator(engine),
        _sizer(engine, limits),
        EncoderCacheManager(limits.tile_tokens, engine.max_encoder_cache),
    )
    roles = DecodeRole(info, scheduler, pool), PrefillRole(info, scheduler)
    core = NodeCore(info, pool, scheduler, roles, int(engine.mm_processor_cache_gb * GIB))
    return EngineLoop(node.folder, core, executor)


def _follower(node: NodeSpec, rank: int, digest: Callable[[], str]) -> WorkerLoop:
    group, line = init_distributed.follow(node, rank)
    return WorkerLoop(line, partial(_worker, node, group, digest))


def _worker(node: NodeSpec, group: TensorParallelGroup, digest: Callable[[], str]) -> Worker:
    engine, limits = node.engine, _wanted_limits(node)
    dtype, device = getattr(torch, engine.dtype), torch.device(engine.device)
    with_mtp = uses_mtp(engine.speculative_config)
    model = load_model(
        node.config, node.load_format, limits.max_model_len, dtype, device, group, with_mtp
    )
    layout, vocabulary = kv_layout_of(model.kv_spec, engine), GrammarCompiler(node.config)
    own = layout.for_shard(group.shard)
    num_blocks, limits = size_pool(model, vocabulary, own, limits, engine, node.budget_bytes)
    block_bytes = sum(layout.for_shard(shard).block_bytes for shard in group.shard.all_shards)
    host_blocks = int(engine.swap_space * GIB) // block_bytes
    worker = Worker(node, model, vocabulary, limits, layout, num_blocks, host_blocks)
    _check_ranks_agree(digest(), group, device)
    if node.weights_digest not in (None, digest()):
        log.warning(
            "the weights in %s have changed since %s first started; it takes no work until it has "
            "the cluster's",
            node.config.folder,
            node.id,
        )
        worker.run_task(DesiredState(weights=WeightsInfo(NO_WEIGHTS_ID)))
    return worker


def _check_ranks_agree(digest: str, group: TensorParallelGroup, device: torch.device) -> None:
    digests = group.all_gather(torch.tensor(list(digest.encode()), device=device))
    if (digests != digests[0]).any():
        raise BatonError("this node's hosts have different weights; give them the same checkpoint")


def _speculator(engine: EngineSettings) -> Speculator | None:
    if engine.speculative_config is None:
        return None
    return Speculator(engine.speculative_config, _CHEAP_TOKENS[engine.device])


def _sizer(engine: EngineSettings, limits: Limits) -> ChunkSizer | None:
    is_padded = engine.device is Device.CUDA and not engine.enforce_eager  # to fit a graph
    paddings = PIECEWISE_GRAPH_SIZES if is_padded else ()
    return ChunkSizer.of(engine.slo, limits.max_num_batched_tokens, paddings)


def _wanted_limits(node: NodeSpec) -> Limits:
    engine, processor = node.engine, Idefics3Processor.for_model(node.config)
    return Limits(
        max_model_len=engine.max_model_len or node.config.max_positions,
        max_num_seqs=engine.max_num_seqs,
        max_num_batched_tokens=engine.max_num_batched_tokens or DEFAULT_TOKEN_BUDGET[engine.device],
        vocab_size=node.config.vocab_size,
        tile_tokens=processor.tile_tokens if processor else 0,
    )
