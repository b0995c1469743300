"""Runs steps through a model. It holds every tensor of the engine, and decides nothing."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import accumulate

import torch
from torch import Tensor

from baton.core.node import Limits
from baton.core.request import Request
from baton.engine.step import LaunchedStep, LayerHook, Span, Step, StepShape, Swap
from baton.kernels.events import record_event
from baton.kernels.kv_layout import block_size_of
from baton.kernels.sampling import sample
from baton.models.base import CausalLM, ForwardContext, VisionLanguageModel
from baton.worker.cpu_graphs import TapedForward
from baton.worker.cuda_graphs import StepGraphs, Written
from baton.worker.encoder_runner import Inlayer
from baton.worker.grammar.compiler import GrammarCompiler, GrammarError
from baton.worker.input_batch import InputLayout
from baton.worker.input_buffers import Feed
from baton.worker.offload.host import HostTier
from baton.worker.output_heads.runner import PendingReading, Readers
from baton.worker.pending_result import PendingResult, StepMarks
from baton.worker.proposers.mtp import Guesser
from baton.worker.sampler import Picks, Sampler


def _tell_all(listeners: list[Written], layer: int) -> None:
    for listener in listeners:
        listener(layer)


class ModelRunner:
    def __init__(
        self,
        model: CausalLM,
        cache: Tensor,
        limits: Limits,
        vocabulary: GrammarCompiler,
        host_blocks: int = 0,
        encoder_cache_tokens: int = 0,
    ) -> None:
        """cache: [layers, blocks, ...], as `baton.kernels.kv_layout` lays it out"""
        self._model = model
        self._run_model: Callable[[Tensor, ForwardContext], Tensor] = model.forward
        self._cache = cache
        self._device = cache.device
        self._vocabulary = vocabulary
        self._max_tokens = limits.max_num_batched_tokens
        block_size = block_size_of(cache[0], model.kv_spec.head_dim)
        self._feed = feed = Feed(limits, block_size, model.group, cache.device)
        self._logits = model.output_embeddings.new_empty(feed.max_spans, model.vocab_size)
        self._guesser = Guesser(model, cache, feed, self._logits) if model.mtp_layer else None
        self._host_tier = HostTier(cache, host_blocks)
        self._sampler = Sampler(vocabulary)
        self._readers = Readers(model)
        self._inlayer = (
            Inlayer(model, encoder_cache_tokens) if isinstance(model, VisionLanguageModel) else None
        )
        self._graphs: StepGraphs | None = None
        self._captured_head = model.head
        self._last_end = record_event(cache.device)
        nothing = StepMarks(*[self._last_end] * 3)
        self._previous = PendingResult(Step((), ()), nothing, feed.last_sampled, (), {}, {})

    @torch.inference_mode()
    def capture_graphs(self, lazily: bool = False) -> None:
        """All of them take seconds. `lazily` leaves each to the first step that needs it."""
        self._captured_head = self._model.head
        self._graphs = graphs = StepGraphs(self._feed.max_spans, self._max_tokens)
        for shape in () if lazily else graphs.shapes:
            graphs.get(shape, self._feed.blank, self._compute)
        if self._guesser:
            self._guesser.capture_graphs(lazily)

    def destroy_graphs(self) -> None:
        if self._graphs:
            self._graphs.destroy()
        self._graphs = None
        if self._guesser:
            self._guesser.destroy_graphs()

    def forget_pictures(self) -> None:
        if self._inlayer:
            self._inlayer.forget()

    @torch.inference_mode()
    def rehearse_encoder(self) -> None:
        """Gives the vision encoder, if there is one, its largest batch."""
        if self._inlayer:
            self._inlayer.rehearse()

    def prepare(self, request: Request) -> None:
        if request.params.grammar is not None:
            with suppress(GrammarError):  # the sequence's first step reports it
                self._vocabulary.matchers.prepare(request.params.grammar)

    def swap(self, swap: Swap) -> Callable[[], None]:
        return self._host_tier.start(swap).wait

    def use_cpu_graphs(self) -> None:
        self._run_model = TapedForward(self._model)

    @torch.inference_mode()
    def launch(self, step: Step, hook: LayerHook | None = None) -> LaunchedStep:
        if self._graphs and self._model.head is not self._captured_head:  # an update untied it
            self.destroy_graphs()
            self.capture_graphs(lazily=True)
        listeners: list[Written] = []
        if hook:
            hook.started()
            listeners.append(hook.written)
        if step.awaits_swap and (gate := self._host_tier.gate(step.begins_out_of_order)):
            listeners.append(gate)
        second_look = self._sampler.plan(step, self._previous.token_of)
        to_read = self._readers.plan(step)
        self._feed.apply(step)
        for source, target in step.copies:
            self._cache[:, target] = self._cache[:, source]

        shape, written = step.shape(), partial(_tell_all, listeners)
        graph, graphs = None, None if to_read or step.encoder_inputs else self._graphs
        # Every rank has to pad alike, so how far its own swap has got must not matter.
        if graphs and (padded := graphs.fit(shape, by_layer=bool(hook) or step.awaits_swap)):
            shape, graph = padded, graphs.get(padded, self._feed.blank, self._compute)
        inputs = self._feed.inputs(step, shape, graph)

        start, readings = record_event(self._device), dict[int, PendingReading]()
        guesser = self._guesser
        guesses = guesser.guess(step, self._feed.given(inputs, shape)) if guesser else None
        if to_read:
            token_ids, readings = self._compute_and_read(step, to_read, inputs, written)
        elif graph:
            token_ids = graph.replay(written)
        else:
            token_ids = self._compute(inputs, shape, written, step)
        picks, failures, deferred = list[Picks](), dict[int, str](), frozenset[int]()
        if second_look:
            picks, failures, deferred = self._sampler.finish(second_look, self._logits, token_ids)
            self._feed.remember(token_ids, inputs, shape)

        marks = StepMarks(self._last_end, start, record_event(self._device))
        self._last_end = marks.end
        self._previous = PendingResult(
            step, marks, token_ids, picks, readings, failures, guesses, deferred
        )
        return self._previous

    def _compute(
        self, inputs: Tensor, shape: StepShape, written: Written, step: Step | None = None
    ) -> Tensor:
        """Samples a token after each span. With no `step`, this is what a graph holds."""
        hidden = self._forward(inputs, shape, written, step, ends_only=True)
        return self._sample(hidden, inputs, shape)

    def _compute_and_read(
        self, step: Step, to_read: dict[int, Span], inputs: Tensor, written: Written
    ) -> tuple[Tensor, dict[int, PendingReading]]:
        shape, starts = step.shape(), [0, *accumulate(span.size for span in step.spans)]
        hidden = self._forward(inputs, shape, written, step, ends_only=False)
        readings = {
            index: self._readers.read(span, hidden[starts[index] : starts[index + 1]])
            for index, span in to_read.items()
        }
        last_tokens = inputs[InputLayout.of(shape.tokens, shape.spans).last_tokens]
        return self._sample(hidden[last_tokens], inputs, shape), readings

    def _forward(
        self, inputs: Tensor, shape: StepShape, written: Written, step: Step | None, ends_only: bool
    ) -> Tensor:
        batch, ends = self._feed.batch(inputs, shape), None
        if ends_only and not shape.is_all_singles:
            ends = self._feed.ends(inputs, shape, batch)
        token_ids = self._feed.token_ids(inputs, shape)
        embeddings = self._model.embed(token_ids)
        if step and step.encoder_inputs and self._inlayer:
            self._inlayer.lay(step, embeddings)
        context = ForwardContext(batch, self._cache, written, ends)
        run = partial(self._run_model, embeddings)
        return self._guesser.follow(run, token_ids, context) if self._guesser else run(context)

    def _sample(self, hidden: Tensor, inputs: Tensor, shape: StepShape) -> Tensor:
        """Leaves the logits in `self._logits`."""
        logits = self._model.compute_logits(hidden, out=self._logits[: len(hidden)])
        token_ids = sample(logits, self._feed.sampling(inputs, shape))
        self._feed.remember(token_ids, inputs, shape)
        return token_ids
