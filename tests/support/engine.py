"""A real runner and scheduler in this process, with two steps in flight."""

import json
from collections import defaultdict, deque

import pytest
import torch

from baton.checkpoint.config import ModelConfig
from baton.core.kv import KVLayout
from baton.core.node import Limits, blocks_to_reserve
from baton.core.request import Request, SamplingParams
from baton.core.settings import LoadFormat
from baton.engine.block_pool import BlockPool
from baton.engine.outcomes import Drawn, Failed, Read, Sample
from baton.engine.runner import ModelRunner
from baton.engine.scheduler import Scheduler
from baton.engine.sequence import Sequence
from baton.engine.vocabulary import Vocabulary
from baton.models.loader import load

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def request(prompt, max_tokens=10, answer=(), choices=(0,), **params):
    params = SamplingParams(max_tokens, **{"top_logprobs": 0} | params)
    return Request((*prompt, *answer), len(prompt), params, choices)


class Answer:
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
    def __init__(self, folder, overrides=None, device="cpu", load_format=LoadFormat.AUTO):
        config = ModelConfig.read(folder, json.dumps(overrides or {}))
        model = load(config, load_format, 256, torch.float32, torch.device(device))
        layers, _, kv_heads, dim = model.geometry
        self._layout = KVLayout(layers, kv_heads, dim, 8, "float32", 4)
        self._limits = Limits(256, 8, 20, config.vocab_size)
        cache = model.output_embeddings.new_full(self._layout.shape(64), torch.nan)
        self.vocabulary = Vocabulary(config)
        self._runner = ModelRunner(model, cache, self._limits, self.vocabulary)
        if device == "cuda":
            self._runner.capture_graphs()

    def run(self, *requests, blocks=64):
        """All at once, in chunks."""
        scheduler = Scheduler(BlockPool(blocks), 8, self._limits)
        answers, spares, launched = {}, {}, deque()
        for each in requests:
            sequence = Sequence(each)
            reserved = scheduler.reserve(blocks_to_reserve(each, self._layout), len(each.choices))
            if sequence.stops_at_draw:
                reserved, spares[sequence] = reserved.split(
                    self._layout.blocks_for(each.prompt_len)
                )
            scheduler.add(sequence, reserved)
            answers[sequence] = Answer()
        wanted = list(answers.values())

        while scheduler.running or scheduler.preempted or launched:
            for sequence in scheduler.take_unprepared():
                sequence.is_prepared = True
            launched += [(s, self._runner.launch(s)) for s in iter(scheduler.schedule, None)]
            step, pending = launched.popleft()
            for outcome in scheduler.finish(step, pending.result()):
                answer = answers[outcome.sequence]
                match outcome:
                    case Sample(sequence, token):
                        answer.choices[sequence.request.choices[0]].append(token)
                    case Drawn(prompt, tokens):
                        choices = scheduler.fork(prompt, spares[prompt])
                        for sequence, token in zip(choices, tokens, strict=True):
                            answers[sequence] = answer
                            answer.choices[sequence.request.choices[0]].append(token)
                            if sequence.append(token.id):
                                scheduler.release(sequence)
                    case Read(_, reading):
                        answer.readings.append(reading)
                    case Failed(_, reason):
                        answer.failure = reason
        assert scheduler.pool.free == blocks
        self.preemptions = scheduler.preemptions
        return wanted
