"""The logits processors that make the same edit at every token."""

import math
from collections.abc import Sequence

import numpy as np

from baton.core.request import SamplingParams
from baton.worker.grammar.compiler import GrammarCompiler
from baton.worker.logits_processors.base import LogitsProcessor
from baton.worker.logits_processors.edits import AllowList, Bias, Edit, MaxLogitGap


class LogitBias(LogitsProcessor):
    """Adds the request's `logit_bias` to the logits."""

    @staticmethod
    def applies(params: SamplingParams) -> bool:
        return bool(params.biases)

    def __init__(self, params: SamplingParams, prompt: Sequence[int], _: GrammarCompiler) -> None:
        ids = np.array([bias.token_id for bias in params.biases], np.int64)
        self._edit = Bias(ids, np.array([bias.amount for bias in params.biases], np.float32))

    def next_edit(self) -> Edit:
        return self._edit


class AllowedTokens(LogitsProcessor):
    """Keeps only the request's `allowed_token_ids`."""

    @staticmethod
    def applies(params: SamplingParams) -> bool:
        return bool(params.allowed_token_ids)

    def __init__(self, params: SamplingParams, prompt: Sequence[int], _: GrammarCompiler) -> None:
        self._edit = AllowList(np.unique(np.array(params.allowed_token_ids, np.int64)))

    def next_edit(self) -> Edit:
        return self._edit


class MinP(LogitsProcessor):
    """Keeps the tokens that, at the temperature, are at least `min_p` as likely as the best."""

    @staticmethod
    def applies(params: SamplingParams) -> bool:
        return params.min_p > 0 and params.temperature > 0

    def __init__(self, params: SamplingParams, prompt: Sequence[int], _: GrammarCompiler) -> None:
        self._edit = MaxLogitGap(-params.temperature * math.log(params.min_p))

    def next_edit(self) -> Edit:
        return self._edit
