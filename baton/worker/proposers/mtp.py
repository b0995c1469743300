"""The runner's side of `mtp`: it makes a step's drafts, and keeps the prediction layer's KV.

Before the model runs, each draft takes one pass through the layer, which reads the hidden state
and the token that the pass before it made. After the model has run, the layer's KV is written from
the true hidden states, for every token of every step. Nothing here waits for the device.
"""

from collections.abc import Callable
from dataclasses import replace
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from baton.core.speculation import MAX_DRAFTS
from baton.engine.step import Step, StepShape
from baton.kernels.sampling import sample
from baton.models.base import CausalLM, ForwardContext
from baton.worker.cuda_graphs import StepGraphs, Written
from baton.worker.device_copy import upload
from baton.worker.input_buffers import Feed
from baton.worker.pending_result import Guesses

# A row keeps hidden states by position, in a ring: its next span may follow any of its drafts.
_RING = MAX_DRAFTS + 1


def _unheard(layer: int) -> None:
    """A pass's KV is not final, so no one is told of it."""


class Guesser:
    def __init__(self, model: CausalLM, cache: Tensor, feed: Feed, logits: Tensor) -> None:
        """It borrows `logits` while the model has yet to run."""
        assert model.mtp_layer
        self._model, self._predictor = model, model.mtp_layer
        self._cache, self._feed, self._logits = cache, feed, logits
        weight = model.output_embeddings
        self._hidden = weight.new_zeros(len(feed.last_sampled) * _RING, weight.shape[1])
        self._graphs: StepGraphs | None = None

    def capture_graphs(self, lazily: bool) -> None:
        self._graphs = graphs = StepGraphs(self._feed.max_spans, self._feed.max_spans)
        for shape in () if lazily else graphs.shapes:
            if shape.is_all_singles:
                graphs.get(shape, self._feed.blank, self._predict)

    def destroy_graphs(self) -> None:
        if self._graphs:
            self._graphs.destroy()
        self._graphs = None

    def guess(self, step: Step, token_ids: Tensor) -> Guesses | None:
        """Fills the step's drafts in among its input tokens."""
        spans, device = step.spans, token_ids.device
        if absent := [s.row * _RING + (s.start - 1) % _RING for s in spans if not s.continues]:
            self._hidden.index_fill_(0, upload(np.array(absent), device), 0)

        drafts: dict[int, list[int]] = {}  # their places, by row
        for place, span in enumerate(spans):
            if span.awaits_guess:
                drafts.setdefault(span.row, []).append(place)
        if not drafts:
            return None
        chains = sorted(drafts.values(), key=len, reverse=True)  # so each pass takes the first few
        places, passes = list[int](), list[Tensor]()
        for depth in range(len(chains[0])):
            wanted = [chain[depth] for chain in chains if depth < len(chain)]
            before = Step((), tuple(spans[place - 1] for place in wanted))
            passes.append(self._run_pass(before, passes[-1][: len(wanted)] if passes else None))
            places += wanted
        guessed, starts = torch.cat(passes), np.array([0, *accumulate(s.size for s in spans)])
        token_ids.index_copy_(0, upload(starts[places], device), guessed)
        return Guesses(places, guessed.to("cpu", non_blocking=True))

    def follow(
        self, run: Callable[[ForwardContext], Tensor], token_ids: Tensor, context: ForwardContext
    ) -> Tensor:
        """Runs the model, and writes the layer's KV, for which no token can stop early."""
        whole, batch = replace(context, last_tokens=None), context.attn_metadata
        hidden, rows, starts = run(whole), batch.rows, batch.query_start_loc

        # A span's first token follows a state that was kept, unless it is a draft, which follows
        # its neighbour. What is of no use goes to a place past the end.
        before, firsts = torch.cat([hidden[:1], hidden]), starts[:-1].clone()
        firsts[1:].masked_fill_(rows[1:] == rows[:-1], len(hidden))
        before[firsts] = self._hidden[_places(rows, batch.seq_lens - starts.diff() - 1)]
        ends = hidden[(starts[1:] - 1).clamp_(min=0)]
        self._hidden[_places(rows, batch.seq_lens - 1)] = ends
        self._predictor.write_kv(self._model.embed(token_ids), before[:-1], whole)
        return ends if context.last_tokens else hidden

    def _run_pass(self, step: Step, token_ids: Tensor | None) -> Tensor:
        """Guesses what each of these spans of one token will sample."""
        shape, graph, count = step.shape(), None, len(step.spans)
        if self._graphs and (padded := self._graphs.fit(shape, by_layer=False)):
            shape, graph = padded, self._graphs.get(padded, self._feed.blank, self._predict)
        inputs = self._feed.inputs(step, shape, graph)
        if token_ids is not None:
            self._feed.given(inputs, shape)[:count] = token_ids
        guessed = graph.replay(_unheard) if graph else self._predict(inputs, shape, _unheard)
        return guessed[:count].clone()  # the next pass may be the same graph

    def _predict(self, inputs: Tensor, shape: StepShape, written: Written) -> Tensor:
        """It draws with the noise that the model will have, so like scores give the same token."""
        batch, model = self._feed.batch(inputs, shape), self._model
        hidden = self._predictor.forward(
            model.embed(self._feed.token_ids(inputs, shape)),
            self._hidden[_places(batch.rows, batch.positions - 1)],
            ForwardContext(batch, self._cache, written, None),
        )
        self._hidden[_places(batch.rows, batch.positions)] = hidden
        logits = model.compute_logits(hidden, out=self._logits[: len(hidden)])
        # A layer that computes NaN only guesses badly: the model still checks each draft.
        return sample(logits, self._feed.sampling(inputs, shape)).clamp_(min=0)


def _places(rows: Tensor, positions: Tensor) -> Tensor:
    return rows * _RING + positions % _RING
