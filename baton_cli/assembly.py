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
from baton.checkpoint.identity import RANDOM_WEIGHTS, settings_of
from baton.checkpoint.tokenizer import tokenizer_digest
from baton.core.checkpoint import Checkpoint
from baton.core.errors import BatonError
from baton.core.kv import Fingerprint
from baton.core.node import Limits, NodeInfo
from baton.core.regime import NO_WEIGHTS, Regime, Weights
from baton.core.settings import TOKEN_BUDGET, Device, EngineSettings, LoadFormat
from baton.core.speculation import SpeculativeConfig, wants_predictor
from baton.core.units import GIB, gib
from baton.engine.drafters.speculator import Speculator
from baton.engine.graphs import MIXED_SIZES
from baton.engine.prefix_cache import PrefixCache
from baton.engine.scheduler import Scheduler
from baton.engine.sizing import layout_of, size_pool
from baton.engine.step_sizer import StepSizer
from baton.engine.vocabulary import Vocabulary
from baton.media.tiling import Tiling
from baton.models.group import Group
from baton.models.loader import load
from baton.node.crew.follower import FollowerLoop
from baton.node.crew.leader import Crew
from baton.node.keeper import Keeper
from baton.node.machine import NodeMachine
from baton.node.rank import RankLoop
from baton.telemetry.processes import identify
from baton_cli import grouping
from baton_cli.children.specs import NodeSpec, RankSpec
from baton_cli.plant import Plant
from decode_node.role import DecodeRole
from prefill_node.role import PrefillRole

log = logging.getLogger(__name__)

_CHEAP_TOKENS = {Device.CUDA: 128, Device.CPU: 16}  # in a step, beside reading the weights


def assemble(spec: RankSpec) -> tuple[RankLoop | FollowerLoop, str]:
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


def _leader(spec: RankSpec, digest: Callable[[], str]) -> RankLoop:
    node, engine = spec.node, spec.node.engine
    group, followers, others = grouping.lead(node)
    plant = _plant(node, group, digest)
    crew = Crew(plant, followers)
    pool = crew.condition.pool
    assert pool
    size = gib(sum(share.spec.size_bytes for share in pool))
    log.info(f"{plant.num_blocks:,} KV blocks of {engine.block_size} tokens, {size}")

    drafter = "mtp" if wants_predictor(engine.speculative_config) else ""
    checkpoint = Checkpoint(node.weights_digest or digest(), settings_of(node.config))
    weights = Weights(crew.condition.weights_id)
    info = NodeInfo(
        id=node.id,
        incarnation=spec.incarnation,
        role=node.role,
        host=socket.gethostname(),
        address=spec.address,
        front_pid=spec.front_pid,
        ranks=(identify(os.getpid()), *others),
        fingerprint=Fingerprint(
            checkpoint.id(weights), plant.layout, weights=weights.id, drafter=drafter
        ),
        limits=plant.limits,
        tokenizer=tokenizer_digest(node.config.folder),
        caches_prefixes=engine.enable_prefix_caching,
        transports=tuple(address.transport for address in pool[0].addresses),
        checkpoint=checkpoint,
        started_unix_s=time.time(),
    )
    blocks, shares = (plant.num_blocks, plant.host_blocks), engine.enable_prefix_caching
    prefixes = PrefixCache(info.fingerprint, *blocks, shares, plant.swap_policy)
    scheduler = Scheduler(prefixes, plant.limits, _speculator(engine), _sizer(engine, plant.limits))
    roles = DecodeRole(info, scheduler, pool), PrefillRole(info, scheduler)
    keeper = Keeper(info, pool)
    machine = NodeMachine(keeper, scheduler, roles, int(engine.mm_processor_cache_gb * GIB))
    return RankLoop(node.folder, machine, crew)


def _follower(node: NodeSpec, rank: int, digest: Callable[[], str]) -> FollowerLoop:
    group, line = grouping.follow(node, rank)
    return FollowerLoop(line, partial(_plant, node, group, digest))


def _plant(node: NodeSpec, group: Group, digest: Callable[[], str]) -> Plant:
    engine, limits = node.engine, _wanted_limits(node)
    dtype, device = getattr(torch, engine.dtype), torch.device(engine.device)
    predicts = wants_predictor(engine.speculative_config)
    model = load(
        node.config, node.load_format, limits.max_model_len, dtype, device, group, predicts
    )
    layout, vocabulary = layout_of(model.geometry, engine), Vocabulary(node.config)
    own = layout.on(group.shard)
    num_blocks, limits = size_pool(model, vocabulary, own, limits, engine, node.budget_bytes)
    block_bytes = sum(layout.on(shard).block_bytes for shard in group.shard.all)
    host_blocks = int(engine.swap_space * GIB) // block_bytes
    plant = Plant(node, model, vocabulary, limits, layout, num_blocks, host_blocks)
    _check_ranks_agree(digest(), group, device)
    if node.weights_digest not in (None, digest()):
        log.warning(
            "the weights in %s have changed since %s first started; it takes no work until it has "
            "the cluster's",
            node.config.folder,
            node.id,
        )
        plant.do(Regime(weights=Weights(NO_WEIGHTS)))
    return plant


def _check_ranks_agree(digest: str, group: Group, device: torch.device) -> None:
    digests = group.gather(torch.tensor(list(digest.encode()), device=device))
    if (digests != digests[0]).any():
        raise BatonError("this node's hosts have different weights; give them the same checkpoint")


def _speculator(engine: EngineSettings) -> Speculator | None:
    if engine.speculative_config is None:
        return None
    config = SpeculativeConfig.parse(engine.speculative_config)
    return Speculator(config, _CHEAP_TOKENS[engine.device])


def _sizer(engine: EngineSettings, limits: Limits) -> StepSizer | None:
    is_padded = engine.device is Device.CUDA and not engine.enforce_eager  # to fit a graph
    paddings = MIXED_SIZES if is_padded else ()
    return StepSizer.of(engine.targets, limits.max_num_batched_tokens, paddings)


def _wanted_limits(node: NodeSpec) -> Limits:
    engine, tiling = node.engine, Tiling.of(node.config)
    return Limits(
        max_model_len=engine.max_model_len or node.config.max_positions,
        max_num_seqs=engine.max_num_seqs,
        max_num_batched_tokens=engine.max_num_batched_tokens or TOKEN_BUDGET[engine.device],
        vocab_size=node.config.vocab_size,
        tile_tokens=tiling.tile_tokens if tiling else 0,
    )
