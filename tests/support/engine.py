"""A real runner and scheduler in this process, with two steps in flight."""

import json
from collections import defaultdict, deque

import pytest
import torch

from baton.checkpoint.config import ModelConfig
from baton.core.kv import Fingerprint, KVLayout
from baton.core.messages import MediaUpload
from baton.core.node import Limits
from baton.core.packed_ids import pack
from baton.core.request import Request, SamplingParams
from baton.core.settings import LoadFormat, Quantization
from baton.engine.encoder_cache import EncoderCacheManager
from baton.engine.outcomes import FirstTokens, PromptOutputReady, SampledToken, SequenceFailed
from baton.engine.scheduler import Scheduler
from baton.engine.sequence import Sequence
from baton.engine.step import StepTiming
from baton.kernels.kv_layout import view_as_kv_cache
from baton.kv_cache.block_pool import BlockPool
from baton.kv_cache.manager import KVCacheManager
from baton.kv_cache.tiers.host import HostTier
from baton.models.loader import load_model
from baton.multimodal.idefics3 import Idefics3Processor
from baton.node.event_bus import EventBus
from baton.node.events import PrepareSequence, PreprocessDone, Received
from baton.node.media_loader import MediaLoader
from baton.worker.grammar.compiler import GrammarCompiler
from baton.worker.model_runner import ModelRunner
from baton.worker.offload.host import HostStorage

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def request(prompt, max_tokens=10, answer=(), choices=(0,), **params):
    params = SamplingParams(max_tokens, **{"top_logprobs": 0} | params)
    return Request(pack([*prompt, *answer]), len(prompt), params, choices)


class Answer:
    """All that the engine produced for one request."""

    def __init__(self):
        self.choices, self.readings, self.failure = defaultdict(list), [], None

    @property
    def tokens(self):
        [tokens] = self.choices.values()
        return tokens

    @property
    def ids(self):
        return [token.id for token in self.tokens]


class Engine:
    """A model with a pool of 64 blocks of 8 tokens, which starts full of NaN."""

    def __init__(
        self,
        folder,
        overrides=None,
        device="cpu",
        load_format=LoadFormat.AUTO,
        fp8=False,
        group=None,
        with_mtp=False,
        seqs=8,
        budget=20,
        quantization=Quantization.NONE,
        max_len=256,
    ):
        config = ModelConfig.read(folder, json.dumps(overrides or {}), quantization)
        self.model = model = load_model(
            config, load_format, max_len, torch.float32, torch.device(device), group, with_mtp
        )
        layers, _, kv_heads, dim, is_latent = model.kv_spec
        kv_heads = len(model.group.shard.kv_heads(kv_heads))
        self._layout = KVLayout(layers, kv_heads, dim, 8, "float32", 4, is_latent)
        if fp8:
            self._layout = self._layout.in_fp8()
        self._limits = Limits(max_len, seqs, budget, config.vocab_size)
        self.files = {}  # by digest
        self._tile_tokens = (
            processor.tile_tokens if (processor := Idefics3Processor.for_model(config)) else 0
        )
        self._encoder_cache = EncoderCacheManager()
        nans = torch.full([64 * self._layout.block_bytes], 255, dtype=torch.uint8, device=device)
        self.kv = cache = view_as_kv_cache(nans, self._layout)
        self.grammar_compiler = GrammarCompiler(config)
        self.runner = ModelRunner(
            model, cache, self._limits, self.grammar_compiler, tiers=[HostStorage(cache, 64)]
        )
        if device == "cuda" and not group:
            self.runner.capture_graphs()

    def cache(self, blocks=64, host_blocks=0, shares=True):
        pool = BlockPool(blocks)
        return KVCacheManager(
            Fingerprint("", self._layout), pool, [HostTier(pool, host_blocks)], shares
        )

    def _prepare(self, scheduler, sequence):
        bus, loader = EventBus(), MediaLoader(scheduler, self._tile_tokens, 0)
        loader.register(bus)
        bus.apply(loader.load(sequence))
        for digest, data in self.files.items():
            bus.dispatch(Received("", MediaUpload(digest, data)))
        while (actions := bus.take_actions()) != [PrepareSequence(sequence)]:
            assert actions, "its media cannot be loaded"
            for action in actions:
                pixels = self.model.processor.preprocess(action.item, action.data)
                bus.dispatch(PreprocessDone(action.item.digest, pixels))

    def run(self, *requests, blocks=64, cache=None, speculator=None):
        """Runs the requests together, and returns their answers. No `cache` means no reuse."""
        cache = cache or self.cache(blocks, shares=False)
        scheduler = Scheduler(cache, self._limits, speculator, None, self._encoder_cache)
        answers, launched, swaps = {}, deque(), deque()
        for each in requests:
            sequence = Sequence(each)
            scheduler.add(sequence, scheduler.reserve(sequence))
            answers[sequence] = Answer()
        wanted, self.history = list(answers.values()), []

        while not scheduler.is_idle:
            for sequence in scheduler.take_unprepared():
                self._prepare(scheduler, sequence)
                scheduler.mark_prepared(sequence)
            while any((step := scheduler.schedule(), new_swaps := cache.take_swaps())):
                swaps += map(self.runner.swap, new_swaps)
                if step:
                    launched.append((step, self.runner.launch(step)))
            while swaps:
                swaps.popleft()()
                cache.finish_swap()
            if not launched:
                continue
            step, pending = launched.popleft()
            self.history.append((step, result := pending.result()))
            for outcome in scheduler.finish(step, result, StepTiming()):
                answer = answers[outcome.sequence]
                match outcome:
                    case SampledToken(sequence, token):
                        answer.choices[sequence.request.choices[0]].append(token)
                    case FirstTokens(prompt, tokens):
                        choices = scheduler.fork(prompt)
                        for sequence, token in zip(choices, tokens, strict=True):
                            answers[sequence] = answer
                            answer.choices[sequence.request.choices[0]].append(token)
                            if sequence.append(token.id):
                                scheduler.release(sequence)
                    case PromptOutputReady(_, reading):
                        answer.readings.append(reading)
                    case SequenceFailed(_, reason):
                        answer.failure = reason
        self.stats = scheduler.stats()
        assert self.stats.blocks.held == self.stats.host_blocks.held == 0
        return wanted
